"""How much of each top-k of the model's survives in the program's results."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from recexport.verification.accuracy import by_name
from recexport.verification.comparison import _FILL, Output
from recexport.verification.ties import TIED

_MOST_TASKS = 8  # so many columns are tasks and not items, even for a smaller k
# For an output of ids: what the model gives as its tied scores fall in other ways.
Alternatives = Callable[[Output], Iterator[Tensor]]


@dataclass(frozen=True)
class Survival:
    """The share of the model's top k that is in the program's too, over the lists that one output holds."""

    ranked: str  # what a list is, or why there is none
    k: int
    lists: int = 0
    mean: float | None = None
    worst: float | None = None

    def __str__(self) -> str:
        if not self.lists:
            return f"not ranked, since {self.ranked}"
        return (
            f"{self.mean:.1%} of the top {self.k} survives, and {self.worst:.0%} at worst, "
            f"in {self.lists:,} list{'s' * (self.lists != 1)}: {self.ranked}"
        )


def _survival(ranked: str, k: int, shares: Sequence[Tensor]) -> Survival:
    if not sum(map(len, shares)):
        return Survival(f"no list is longer than {k}: {ranked}", k)
    each = torch.cat(list(shares))
    return Survival(ranked, k, len(each), float(each.mean()), float(each.min()))


def _share(is_sure: Tensor, is_tied: Tensor, sure_places: Tensor, k: int) -> Tensor:
    """Of the program's k choices. Those that tie for the last places fill these, but replace no better one."""
    return (is_sure.sum(1) + is_tied.sum(1).minimum(k - sure_places)).double() / k


def _kept_scores(output: Output, dim: int, k: int) -> Tensor:
    got, want = (
        each.double().nan_to_num(-math.inf, math.inf, -math.inf).movedim(dim, -1).reshape(-1, each.shape[dim])
        for each in (output.got, output.want)
    )
    # A list with only k scores beside its mask's fill can lose none, and would flatter the mean.
    can_lose = ((got != want) | (want > -_FILL)).sum(1) > k
    got, want = got[can_lose], want[can_lose]
    last = want.topk(k).values[:, -1:]
    slack = TIED * last.abs().nan_to_num(0, 0)
    # Scores that only the program has made equal fall by their position, and not as the model would like.
    chosen = want.gather(1, got.argsort(dim=1, descending=True, stable=True)[:, :k])
    is_sure = chosen > last + slack
    return _share(is_sure, (chosen >= last - slack) & ~is_sure, (want > last + slack).sum(1), k)


def _is_in_order(scores: Tensor) -> bool:
    return bool((scores[..., 1:] <= scores[..., :-1]).all() or (scores[..., 1:] >= scores[..., :-1]).all())


def _of_scores(outputs: list[Output], k: int, id_shapes: set[torch.Size]) -> Survival:
    rank, width = outputs[0].want.dim(), max(output.want.shape[-1] for output in outputs)
    may_be_selected = width > _MOST_TASKS or (width > 1 and all(output.want.shape in id_shapes for output in outputs))
    if may_be_selected and all(_is_in_order(output.want) and _is_in_order(output.got) for output in outputs):
        return Survival("it is in order already, as a top-k's scores are", k)
    dim = rank - 2 if rank > 1 and width <= max(k, _MOST_TASKS) else rank - 1
    ranked = f"scores along dimension {dim}" if dim else "scores along the batch"
    ranked += f", for each of {width} columns" * (dim < rank - 1 and width > 1)
    return _survival(ranked, k, [_kept_scores(output, dim, k) for output in outputs if output.want.shape[dim] > k])


def _is_among(ids: Tensor, others: Tensor) -> Tensor:
    """Row by row. An id that comes twice, as padding does, must come twice among the others too."""
    ids, order = ids.contiguous().sort()
    others = others.contiguous().sort().values
    copies = torch.searchsorted(others, ids, right=True) - torch.searchsorted(others, ids)
    earlier = torch.arange(ids.shape[1]) - torch.searchsorted(ids, ids)
    return torch.empty_like(ids, dtype=torch.bool).scatter(1, order, earlier < copies)


def _kept_ids(output: Output, width: int, k: int, alternatives: Alternatives) -> Tensor:
    def best(ids: Tensor) -> Tensor:
        return ids.long().reshape(-1, width)[:, :k]

    got, want = best(output.got), best(output.want)
    is_always = is_ever = _is_among(got, want)
    is_sure_place = torch.ones_like(is_ever)
    for other in () if is_ever.all() else map(best, alternatives(output)):
        is_found = _is_among(got, other)
        is_always, is_ever = is_always & is_found, is_ever | is_found
        is_sure_place &= _is_among(want, other)
    return _share(is_always, is_ever & ~is_always, is_sure_place.sum(1), want.shape[1])


def _of_ids(outputs: list[Output], k: int, alternatives: Alternatives) -> Survival:
    # A top-k of one request's candidates repeats no id, and an argmax for each sample does.
    are_single = outputs[0].want.dim() == 1 and any(len(each.want.unique()) < len(each.want) for each in outputs)
    widths = [1 if are_single else output.want.shape[-1] for output in outputs]
    shares = [_kept_ids(output, width, k, alternatives) for output, width in zip(outputs, widths)]
    return _survival("each id alone" if are_single else "the first ids of each row", min(k, max(widths)), shares)


def survivals(batches: Sequence[Sequence[Output]], k: int, alternatives: Alternatives) -> dict[str, Survival]:
    """For each output of scores or of ids. A choice between scores that the model ties is no loss.

    Higher scores are better. They are ranked along the last dimension or, if that is no longer than k or than a few
    tasks, along the one before it. Integers are ids, with the best first.
    """
    named = {}
    for name, outputs in by_name(batches).items():
        rank = max(output.want.dim() for output in outputs)  # a model's squeeze() drops a batch of 1
        outputs = [output for output in outputs if output.want.dim() == rank and output.want.numel()]
        if rank and outputs and outputs[0].want.dtype != torch.bool:
            named[name] = outputs
    ids = {name for name, outputs in named.items() if not outputs[0].want.is_floating_point()}
    id_shapes = {output.want.shape for name in ids for output in named[name]}
    return {
        name: _of_ids(outputs, k, alternatives) if name in ids else _of_scores(outputs, k, id_shapes)
        for name, outputs in named.items()
    }
