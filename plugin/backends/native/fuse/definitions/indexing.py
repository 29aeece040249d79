"""Reading and writing by flat indices, by a mask's count, and by segments."""

import math
from typing import Any

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import along, defines
from recexport.ops.checks import require

aten = torch.ops.aten


@defines(aten.take.default)
def _take(x: Tensor, places: Tensor) -> Tensor:
    return x.flatten()[places.flatten()].reshape(places.shape)


@defines(aten.take_along_dim.default)
def _take_along_dim(x: Tensor, places: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        return _take(x, places.flatten())
    x, places = x.movedim(dim, -1), places.movedim(dim, -1)
    rows = torch.broadcast_shapes(x.shape[:-1], places.shape[:-1])
    places = torch.where(places < 0, places + x.shape[-1], places)
    return x.expand(*rows, -1).gather(-1, places.expand(*rows, -1)).movedim(-1, dim)


@defines(aten.put.default)
def _put(x: Tensor, places: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put((places.flatten(),), source.flatten(), accumulate).reshape(x.shape)


@defines(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The nth place that the mask selects gets the nth element of `source`."""
    x, mask = torch.broadcast_tensors(x, mask)
    require(mask.sum() <= source.numel(), "masked_scatter has too few values for its mask")
    counts = mask.flatten().cumsum(0).clamp_max(source.numel()).reshape(mask.shape)
    return torch.where(mask, _take(torch.cat([source.new_zeros(1), source.flatten()]), counts), x)


@defines(aten.embedding_renorm.default)
def _embedding_renorm(table: Tensor, ids: Tensor, most: float, p: float) -> Tensor:
    norms = torch.linalg.vector_norm(rows := table[ids.flatten()], p, 1, keepdim=True)
    return table.index_put((ids.flatten(),), torch.where(norms > most, rows * (most / (norms + 1e-7)), rows))


_EMPTY_SEGMENT = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}


@defines(aten.segment_reduce.default, when=lambda x, how, lengths, indices, offsets, axis, *_: axis == 0)
def _segment_reduce(x: Tensor, how: str, lengths: Any, _: object, offsets: Any, *options: Any) -> Tensor:
    (_, unsafe, initial), places = options, torch.arange(x.shape[0])
    if offsets is None:
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        if not unsafe:
            require(offsets[-1] == x.shape[0], "the lengths of the segments do not add up")
    require(offsets.diff() >= 0, "a segment has a negative length")
    require((offsets >= 0) & (offsets <= x.shape[0]), "a segment lies outside its data")
    # Two spare segments take the rows before the first offset, and after the last.
    segments, count = torch.searchsorted(offsets.long(), places, right=True), offsets.shape[0] - 1
    totals = x.new_full((count + 2, *x.shape[1:]), _EMPTY_SEGMENT[how] if initial is None else initial)
    function = {"mean": "sum", "max": "amax", "min": "amin"}.get(how, how)
    totals = totals.scatter_reduce(0, along(segments, 0, x.dim()).expand(x.shape), x, function)
    totals = totals.index_select(0, torch.arange(count) + 1)
    if how != "mean":
        return totals
    return totals / along(offsets.diff().clamp_min(initial is not None), 0, x.dim())
