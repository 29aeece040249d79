"""Order statistics and histograms. Where values tie, `kthvalue` may give another of their indices than eager does."""

import functools
from typing import Any

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines
from recexport.ops.checks import require

aten = torch.ops.aten


def _ranked(x: Tensor, dim: int, keepdim: bool, rank_in: Any, stable: bool = True) -> tuple[Tensor, Tensor]:
    """The value and the index at the rank that `rank_in` finds in each sorted row. NaNs come last."""
    values, indices = torch.atleast_1d(x).movedim(dim, -1).sort(stable=stable)
    ranks = rank_in(values).expand(values.shape[:-1]).unsqueeze(-1)
    found = (each.gather(-1, ranks).movedim(-1, dim) for each in (values, indices))
    return tuple(each if keepdim and x.dim() else each.squeeze(dim) for each in found)  # type: ignore[return-value]


@defines(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """A sort of which only the first k are read leaves the others unsorted."""
    found = (each.narrow(dim, 0, k).select(dim, k - 1) for each in torch.atleast_1d(x).sort(dim=dim, stable=True))
    return tuple(each.unsqueeze(dim) if keepdim and x.dim() else each for each in found)  # type: ignore[return-value]


@defines(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    def middle_or_first_nan(rows: Tensor) -> Tensor:
        numbers = (rows == rows).sum(-1)
        return torch.where(numbers == rows.shape[-1], (numbers - 1) // 2, numbers)

    return _ranked(x, dim, keepdim, middle_or_first_nan)


@defines(aten.nanmedian.dim)
def _nanmedian(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    def middle(rows: Tensor) -> Tensor:
        numbers = (rows == rows).sum(-1)
        return (torch.where(numbers > 0, numbers, rows.shape[-1]) - 1) // 2

    return _ranked(x, dim, keepdim, middle)


def _or_nan(x: Tensor) -> tuple[Tensor, Tensor]:
    """The elements in order, with the median of none at the end, and how many are numbers."""
    nothing = torch.full((1,), torch.nan).to(x.dtype)  # torch casts it to an integer too
    return torch.cat([x.flatten().sort(stable=True).values, nothing]), (x == x).sum()


@defines(aten.median.default)
def _median_of_all(x: Tensor) -> Tensor:
    values, numbers = _or_nan(x)
    return values.take(torch.where(numbers == x.numel(), (numbers - 1) // 2, -1))


@defines(aten.nanmedian.default)
def _nanmedian_of_all(x: Tensor) -> Tensor:
    values, numbers = _or_nan(x)
    return values.take((numbers - 1) // 2)


def _quantile(skips_nan: bool, x: Tensor, q: Tensor | float, dim: int | None, keepdim: bool, how: str) -> Tensor:
    if isinstance(q, Tensor):
        require((q >= 0) & (q <= 1), "a quantile is not between 0 and 1")
    q = q if isinstance(q, Tensor) else x.new_full((), q)
    rows = (x.flatten() if dim is None or not x.dim() else x.movedim(dim, -1)).sort(stable=True).values
    numbers = (rows == rows).sum(-1, keepdim=True)
    ranks = q.flatten().clamp(0, 1) * (numbers - 1).clamp_min(0)
    ranks = ranks if skips_nan else ranks.masked_fill(numbers < rows.shape[-1], rows.shape[-1] - 1)
    below, above = (rows.gather(-1, each.long()) for each in (ranks.floor(), ranks.ceil()))
    if how in ("linear", "midpoint"):
        found = below.lerp(above, ranks - ranks.floor() if how == "linear" else torch.full_like(ranks, 0.5))
    else:
        found = {"lower": below, "higher": above, "nearest": rows.gather(-1, ranks.round().long())}[how]
    kept = [1 if dim is None or at == dim % x.dim() else size for at, size in enumerate(x.shape)]
    return found.movedim(-1, 0).reshape([*q.shape, *(kept if keepdim else rows.shape[:-1])])


defines(aten.quantile.default, aten.quantile.scalar)(functools.partial(_quantile, False))
defines(aten.nanquantile.default, aten.nanquantile.scalar)(functools.partial(_quantile, True))


@defines(aten.mode.default)
def _mode(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    def end_of_the_first_longest_run(rows: Tensor) -> Tensor:
        places = torch.arange(rows.shape[-1])
        starts = torch.where(rows != rows.index_select(-1, (places - 1).clamp_min(0)), places, 0)
        return (places - starts.cummax(-1).values).argmax(-1)

    return _ranked(x, dim, keepdim, end_of_the_first_longest_run, stable=False)


@defines(aten.histc.default)
def _histc(x: Tensor, bins: int, least: Any, most: Any) -> Tensor:
    x = x.flatten()
    least, most = (x.new_full((), least), x.new_full((), most)) if least != most else (x.min(), x.max())
    require(least.isfinite() & most.isfinite(), "the range of a histogram is not finite")
    least, most = least - (is_a_point := (least == most).to(x.dtype)), most + is_a_point
    is_inside = (x >= least) & (x <= most)
    places = torch.where(is_inside, (x - least) * bins / (most - least), 0).long().clamp_max(bins - 1)
    return places.new_zeros(bins).index_add(0, places, is_inside.long()).to(x.dtype)
