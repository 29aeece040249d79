"""Reading and writing through Boolean masks, as `nonzero` and integer indices."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines
from recexport.internals import expression_of
from recexport.ir.builder import CannotBuild
from recexport.ops.checks import require

aten = torch.ops.aten
Indices = Sequence[Tensor | None]
_MISFIT = "a mask has another shape than the tensor that it indexes"


def true_places(mask: Tensor) -> Tensor:
    """The flat positions at which a mask is true."""
    return mask.flatten().nonzero()[:, 0]


def require_same_shape(a: Sequence[int], b: Sequence[int], otherwise: str) -> None:
    """Check on each call those sizes that the trace has not tied."""
    for one, other in zip(a, b, strict=True):
        if expression_of(one) != expression_of(other):
            require(torch.scalar_tensor(one, dtype=torch.int64) == other, otherwise)


def as_long_as(x: Tensor, dim: int, size: int, otherwise: str) -> Tensor:
    """`x`, checked to have this size along `dim`, and under its name, so that the two can be used together."""
    if expression_of(x.shape[dim]) == expression_of(size):
        return x
    require_same_shape([x.shape[dim]], [size], otherwise)
    return x.index_select(dim, torch.arange(size))


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _has_a_mask(x: Tensor, indices: Indices, *rest: object) -> bool:
    return any(map(_is_mask, indices))


def _with_integer_indices(x: Tensor, indices: Indices) -> tuple[Tensor, Indices]:
    """`x` with the dimensions that each mask covers flattened into one, and the masks as positions in those."""
    shape, found = list(x.shape), []
    for dim, index in enumerate(indices):
        if index is not None and _is_mask(index):
            covered = slice(dim, dim + index.dim())
            require_same_shape(index.shape, shape[covered], _MISFIT)
            shape[covered], index = [math.prod(shape[covered])], true_places(index)
        found.append(index)
    return x.reshape(shape), found


@defines(aten.index.Tensor, when=_has_a_mask)
def index(x: Tensor, indices: Indices) -> Tensor:
    return aten.index.Tensor(*_with_integer_indices(x, indices))


@defines(aten.index_put.default, when=_has_a_mask)
def fill_where(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    """`x[mask] = values`, where each place gets the same. It needs no positions, and so works sample by sample."""
    *skipped, mask = indices
    if mask is None or any(each is not None for each in skipped):
        raise CannotBuild
    after = x.dim() - len(skipped) - mask.dim()
    leading = max(values.dim() - after, 0)
    covered = x.shape[len(skipped) : x.dim() - after]
    if any(expression_of(size) != 1 for size in values.shape[:leading]):
        raise CannotBuild
    if list(map(expression_of, mask.shape)) != list(map(expression_of, covered)):
        raise CannotBuild
    values = values.reshape(values.shape[leading:]).to(x.dtype)
    return torch.where(mask.bool().reshape(*mask.shape, *[1] * after), x + values if accumulate else values, x)


@defines(aten.index_put.default, when=_has_a_mask)
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    return aten.index_put.default(*_with_integer_indices(x, indices), values, accumulate).reshape(x.shape)


@defines(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten().index_select(0, true_places(mask))


@defines(aten.where.default, aten.nonzero_numpy.default)
def nonzero_as_tuple(x: Tensor) -> list[Tensor]:
    places = (x if x.dim() else x[None]).nonzero()
    return [places[:, dim] for dim in range(places.shape[1])]


@defines(aten.nonzero_static.default)
def nonzero_static(x: Tensor, size: int, fill_value: int) -> Tensor:
    places = x.nonzero()
    return torch.cat([places, places.new_full((size, x.dim()), fill_value)]).index_select(0, torch.arange(size))
