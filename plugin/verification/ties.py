"""Whether a result is one that the model would give if its near ties fell another way.

Rounding can swap two scores in a top-k, a sort or an argmax, or tip a value over a step of a quantizer, and so change a
result by any amount. To tell that from a fault, the model runs again with such choices made differently:

1. Where the model returns a selection's indices, it is given the program's, if those select scores that are within the
   tolerance of its own. Whatever it gathers by them must then match.
2. In any other selection, each place takes in turn each element that is tied with its own, and values that are about to
   be rounded to integers are nudged. An element of the result must match in one of these runs.

Only the model's scores decide what is a tie, so a wrong program cannot excuse itself.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from recexport.verification.comparison import TOLERANCES, Output, scale_of

aten = torch.ops.aten
# For each operator that selects: whether it takes the largest first, unless an argument says.
_SELECTING = {
    **dict.fromkeys((aten.topk.default, aten.argmax.default, aten.max.dim), True),
    **dict.fromkeys((aten.sort.default, aten.sort.stable, aten.argmin.default, aten.min.dim), False),
}
_ROUNDING = ("round", "floor", "ceil", "trunc")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "sum", "mean", "native_layer_norm")
_COPIES = ("clone", "cat", "stack", "index", "index_select", "gather", "where", "masked_fill", "neg")
_NUDGE = 2e-6  # of a value and its tensor's scale: about what a product in fp32 is off by
_USUAL = -1  # the turn at which the model makes its own choices
_MOST_TURNS = 256
_MOST_RANKED_TURNS = 32  # fewer, since each of a user's batches may take them all
TIED = 1e-6  # of a score: equal items can get scores this far apart, by their places in a product
_RANDOM_TURNS = 24  # for results that depend on several choices at once


class _Selection(NamedTuple):
    """One call of a selecting operator, with the dimension along which it selects moved last."""

    scores: Tensor
    indices: Tensor  # that torch chose
    dim: int
    shape: torch.Size  # of the indices that it returns
    is_descending: bool
    slack: Tensor  # by how much a score may differ from that at each place. Negative where nothing else will do.

    def allows(self, indices: Tensor) -> bool:
        """Whether these are distinct indices of scores that are tied with those that torch chose."""
        if ((indices < 0) | (indices >= self.scores.shape[-1])).any() or _repeats(indices).any():
            return False
        ours, theirs = (self.scores.gather(-1, each) for each in (self.indices, indices))
        is_tied = torch.where(ours == theirs, self.slack >= 0, (ours.double() - theirs).abs() <= self.slack)
        return bool((is_tied | (indices == self.indices)).all())

    def following(self, first: Tensor) -> Tensor:
        """Indices that start with `first`, as `argsort()[:, :k]` does, and go on with the others in torch's order."""
        last = self.scores.shape[-1] - 1
        is_taken = torch.zeros_like(self.scores, dtype=torch.int8).scatter(-1, first.clamp(0, last), 1)
        rest = self.indices.gather(-1, is_taken.gather(-1, self.indices).argsort(dim=-1, stable=True))
        return torch.cat([first, rest], -1)[..., : self.indices.shape[-1]]

    def turned(self, turns: Tensor | int) -> tuple[Tensor, int]:
        """The indices with each place moved on by `turns` among those tied with it, and the most that are so tied."""
        ranked, order = (self.scores.double() * (-1 if self.is_descending else 1)).contiguous().sort(stable=True)
        places, slack = torch.arange(self.indices.shape[-1], device=order.device), self.slack.clamp(min=0)
        first = torch.searchsorted(ranked, ranked[..., places] - slack)
        count = torch.searchsorted(ranked, ranked[..., places] + slack, right=True) - first
        count = count.masked_fill((self.slack < 0) | ranked[..., places].isnan(), 1).clamp(min=1)
        moved = order.gather(-1, (first + (places - first + turns) % count).clamp(max=order.shape[-1] - 1))
        return torch.where(count > 1, moved, self.indices), int(count.max())

    def returned(self, indices: Tensor) -> Tensor:
        """Indices or their scores, in the shape in which the operator returns them."""
        return indices.movedim(-1, self.dim).reshape(self.shape).contiguous()


def _repeats(values: Tensor) -> Tensor:
    """For each row along the last dimension, whether it holds a value twice."""
    return (torch.atleast_1d(values).long().sort().values.diff() == 0).any(-1)


def _selection(func: Any, args: Sequence[Any], kwargs: dict[str, Any], indices: Tensor, tolerance: float) -> _Selection:
    """A tolerance of 0 says that the scores are exact."""
    parameters = func._schema.arguments
    given = {each.name: each.default_value for each in parameters} | dict(zip((p.name for p in parameters), args))
    given |= kwargs
    scores, dim = (args[0].flatten(), 0) if given["dim"] is None else (args[0], given["dim"] % args[0].dim())
    own = indices.reshape(*scores.shape[:dim], -1, *scores.shape[dim + 1 :]).movedim(dim, -1)
    scores = scores.movedim(dim, -1)
    # Whole numbers are counts and masks, which are exact. Of those that are equal, most operators must take the first.
    is_exact = (scores.double() == scores.double().round()).all(-1, keepdim=True) | (tolerance == 0)
    is_order_open = func is aten.topk.default or (
        func in (aten.sort.default, aten.sort.stable) and not given.get("stable")
    )
    slack = tolerance * (scores.gather(-1, own).double().abs().nan_to_num(0, 0) + scale_of(scores))
    is_descending = given.get("largest", given.get("descending", _SELECTING[func]))
    return _Selection(scores, own, dim, indices.shape, is_descending, slack.masked_fill(is_exact, is_order_open - 1))


def _storages(values: object) -> set[StorageWeakRef]:
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor) and each.layout == torch.strided)
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


class _Choices(TorchDispatchMode):
    """One run of the model. At each `turn`, tied elements move on by one place. None makes each choice at random."""

    supports_higher_order_operators = True

    def __init__(self, tolerance: float, pinned: dict[int, Tensor], turn: int | None, random: torch.Generator) -> None:
        super().__init__()
        self._tolerance, self._pinned, self._turn, self._random = tolerance, pinned, turn, random
        self._inexact: set[StorageWeakRef] = set()  # what comes from a sum, whose order is each kernel's own
        self._computed: set[StorageWeakRef] = set()  # all but the inputs, the weights and copies of them
        self.selections: list[_Selection] = []
        self.widest = 1  # the most ways in which one choice that is not pinned can fall

    def _draw(self, like: Tensor, shape: Sequence[int], end: int) -> Tensor:
        return torch.randint(end, tuple(shape), generator=self._random).to(like.device)

    def _nudged(self, values: Tensor) -> Tensor:
        self.widest = max(self.widest, 2)
        nudge = _NUDGE * (values.abs().nan_to_num(0, 0) + scale_of(values)) * (values != values.round())
        return values if self._turn == _USUAL else values + nudge * (2 * self._draw(values, values.shape, 2) - 1)

    def _selected(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        own = result if isinstance(result, Tensor) else result[1]
        # Such scores as an input's timestamps are the same in the program, unless it has narrowed their type.
        is_exact = self._computed.isdisjoint(_storages(args[0])) and self._tolerance <= TOLERANCES["fp32"]
        selection = _selection(func, args, kwargs, own, 0 if is_exact else self._tolerance)
        pinned, indices = self._pinned.get(len(self.selections)), selection.indices
        self.selections.append(selection)
        if pinned is not None:
            indices = wanted if selection.allows(wanted := selection.following(pinned)) else indices
        else:
            turns = self._draw(indices, (*indices.shape[:-1], 1), 1 << 30) if self._turn is None else self._turn
            moved, widest = selection.turned(turns)
            indices, self.widest = indices if self._turn == _USUAL else moved, max(self.widest, widest)
        if isinstance(result, Tensor):
            return selection.returned(indices)
        return selection.returned(selection.scores.gather(-1, indices)), selection.returned(indices)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "_opname", "")
        is_inexact = name in _PRODUCTS or not self._inexact.isdisjoint(_storages((args, kwargs)))
        if is_inexact and (name in _ROUNDING or "fake_quantize" in name or name == "_fused_moving_avg_obs_fq_helper"):
            args = (self._nudged(args[0]), *args[1:]) if args[0].is_floating_point() else args
        result = func(*args, **kwargs)
        if func in _SELECTING and args[0].dim() and tree_leaves(result)[0].numel():
            result = self._selected(func, args, kwargs, result)
        self._inexact |= _storages(result) if is_inexact else set()
        is_copy = name in _COPIES or getattr(func, "is_view", False)
        self._computed |= set() if is_copy and self._computed.isdisjoint(_storages(args)) else _storages(result)
        return result


def _rerun(run: Callable[[], list[Output]], choices: _Choices) -> tuple[_Choices, list[Output]]:
    with torch.inference_mode(False), torch.no_grad(), choices:
        return choices, run()


def with_ties_turned(run: Callable[[], list[Output]]) -> Iterator[list[Output]]:
    """What `run` gives as each place of a selection takes in turn each element that is tied with its own."""
    random = torch.Generator().manual_seed(0)
    for turn in range(_MOST_RANKED_TURNS):
        choices, outputs = _rerun(run, _Choices(TIED, {}, turn, random))
        yield outputs
        if turn + 1 >= choices.widest:
            return


def _returned_indices(selections: list[_Selection], outputs: list[Output]) -> Iterator[tuple[int, Tensor]]:
    """The program's indices for each selection, by its number, whose first indices are a result of the model's."""
    for (number, selection), output in itertools.product(enumerate(selections), outputs):
        rows, dim = selection.indices.shape[:-1], selection.dim
        if output.want.is_floating_point() or not output.want.numel() or output.want.numel() % rows.numel():
            continue
        got, want = (
            each.reshape(*rows[:dim], -1, *rows[dim:]).movedim(dim, -1).to(selection.indices)
            for each in (output.got, output.want)
        )
        if torch.equal(want, selection.indices[..., : want.shape[-1]]):
            yield number, got


def ties_explain(run: Callable[[], list[Output]], too_far: Callable[[Output], Tensor], tolerance: float) -> bool:
    """Whether near ties account for every element that differs.

    run: calls the model, and pairs its results with the program's.
    too_far: which elements of an output differ by more than the tolerance.
    """
    pinned: dict[int, Tensor] = {}
    random = torch.Generator().manual_seed(0)

    def rerun(turn: int | None) -> tuple[_Choices, list[Output]]:
        return _rerun(run, _Choices(tolerance, pinned, turn, random))

    choices, outputs = rerun(_USUAL)
    if pinned := dict(_returned_indices(choices.selections, outputs)):
        choices, outputs = rerun(_USUAL)
    differing = [too_far(output) for output in outputs]
    # Each place may match in another run, but an id may not come twice if it never does in the model's results.
    with_repeats = {at for at, each in enumerate(outputs) if not each.want.is_floating_point()}
    with_repeats = {at for at in with_repeats if (_repeats(outputs[at].got) & ~_repeats(outputs[at].want)).any()}
    turns = [*range(min(choices.widest, _MOST_TURNS)), *[None] * _RANDOM_TURNS] if choices.widest > 1 else []
    while with_repeats or any(map(torch.any, differing)):
        if not turns:
            return False
        for at, output in enumerate(rerun(turns.pop(0))[1]):
            differing[at] &= too_far(output)
            if at in with_repeats and (_repeats(output.want) & ~_repeats(outputs[at].want)).any():
                with_repeats.remove(at)
    return True
