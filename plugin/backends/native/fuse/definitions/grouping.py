"""Operators that group equal values, count them or repeat them.

Any length here may be 0, so none is sliced: the trace would take `x[1:]` to be one shorter than `x`.
"""

import math

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.masks import as_long_as, require_same_shape, true_places
from recexport.backends.native.fuse.definitions.registry import defines, is_fixed
from recexport.ops.ordering import row_order

aten = torch.ops.aten


def _runs(x: Tensor, order: Tensor | None = None) -> list[Tensor]:
    """The runs of equal rows in `x[order]`: the first row of each, the run of each row of `x`, and their lengths."""
    x = x if order is None else x.index_select(0, order)
    places = torch.arange(x.shape[0])
    differs = x != x.index_select(0, (places - 1).clamp_min(0))
    is_first = (differs.flatten(1).any(1) if x.dim() > 1 else differs) | (places == 0)
    firsts, runs = true_places(is_first), is_first.cumsum(0) - 1
    counts = torch.zeros_like(firsts).index_add(0, runs, torch.ones_like(runs))
    return [x.index_select(0, firsts), runs if order is None else runs.index_copy(0, order, runs), counts]


@defines(aten._unique.default, aten._unique2.default)
def unique(x: Tensor, *options: bool) -> list[Tensor]:
    """torch sorts the result whether or not it is asked to."""
    values, inverse, counts = _runs(x.flatten(), x.flatten().sort(stable=True).indices)
    return [values, inverse.reshape(x.shape), counts]


@defines(aten.unique_dim.default)
def unique_along(x: Tensor, dim: int, *options: bool) -> list[Tensor]:
    rows = x.movedim(dim, 0)
    values, *others = _runs(rows, row_order(rows.reshape(rows.shape[0], math.prod(rows.shape[1:]))))
    return [values.movedim(0, dim), *others]


@defines(aten.unique_dim_consecutive.default)
def unique_consecutive_along(x: Tensor, dim: int, *options: bool) -> list[Tensor]:
    values, *others = _runs(x.movedim(dim, 0))
    return [values.movedim(0, dim), *others]


@defines(aten.unique_consecutive.default)
def unique_consecutive(x: Tensor, return_inverse: bool, return_counts: bool, dim: int | None) -> list[Tensor]:
    if dim is not None and x.dim():
        return unique_consecutive_along(x, dim)
    values, inverse, counts = _runs(x.flatten())
    return [values, inverse.reshape(x.shape), counts]


@defines(aten.bincount.default)
def bincount(ids: Tensor, weights: Tensor | None, minlength: int) -> Tensor:
    """`index_add` refuses a negative id, as torch does."""
    if weights is None:
        weights = torch.ones_like(ids, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    weights = as_long_as(weights, 0, ids.shape[0], "bincount has not one weight for each id")
    largest = torch.cat([ids.long(), torch.full([1], minlength - 1)]).amax(0, keepdim=True)
    zeros = torch.repeat_interleave(largest + 1)  # index 0, that many times
    return zeros.to(weights.dtype).index_add(0, ids.long(), weights)


@defines(aten.repeat_interleave.self_Tensor)
def repeat_interleave(x: Tensor, repeats: Tensor, dim: int | None, output_size: int | None) -> Tensor:
    x, dim = (x.flatten(), 0) if dim is None else (x, dim)
    if is_fixed(repeats.numel()) and repeats.numel() == 1:
        repeats = repeats.reshape(1).expand(x.shape[dim])
    require_same_shape(repeats.shape, [x.shape[dim]], "repeat_interleave has not one count for each element")
    return x.index_select(dim, torch.repeat_interleave(repeats, output_size=output_size))
