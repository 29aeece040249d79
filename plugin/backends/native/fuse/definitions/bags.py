"""torch's own pooling operators. Quantized tables go to our lookup kernel, which reads their rows where they lie."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.masks import as_long_as
from recexport.backends.native.fuse.definitions.registry import defines, fixed
from recexport.ops.checks import require
from recexport.ops.quantized_bags import ROW_FORMATS
from recexport.ops.tables.formats import TorchRowwise
from recexport.ops.tables.layout import UNNAMED, Feature, Layout, Pruning, Shard, Table

aten = torch.ops.aten
_MEAN, _MAX = 1, 2


def _lengths(ids: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor:
    """Of each bag. Without offsets, each row of the ids is one."""
    if offsets is None:
        return torch.full([ids.shape[0]], ids.shape[1])
    ends = torch.full([1], ids.shape[0])
    bounds = offsets.long() if include_last_offset else torch.cat([offsets.long(), ends])
    require((torch.cat([bounds, ends])[0] == 0), "offsets do not start at 0")
    return bounds.diff()


def quantized_bag(
    row_format: TorchRowwise,
    rows: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    scale_grad_by_freq: bool,
    mode: int,
    is_pruned: bool,
    weights: Tensor | None,
    mapping: Tensor | None,
    include_last_offset: bool,
) -> Tensor:
    """torch's kernel sums, whatever the mode."""
    count, pitch = map(fixed, rows.shape)
    dim = row_format.dim_of(pitch)
    table = Table(UNNAMED, count, dim, row_format.name, (Shard(0, count, dim, pitch),), scales_last=True)
    storage = [rows]
    # A map of one id stands for a table that is not pruned after all.
    if is_pruned and mapping is not None and fixed(mapping.numel()) != 1:
        table, storage = dataclasses.replace(table, pruning=Pruning(1, 0, mapping.numel())), [rows, mapping]
    layout = Layout((UNNAMED,), (table,), (Feature(0, 0, "sum"),)).dumps()
    lengths, weights = _lengths(ids, offsets, include_last_offset), None if weights is None else weights.flatten()
    return torch.ops.recexport.pooled_lookup(storage, layout, ids.flatten(), lengths[None], weights, None, None)


for _target, _format in ROW_FORMATS.items():
    defines(_target)(functools.partial(quantized_bag, _format))


@defines(aten.embedding_bag.default, aten.embedding_bag.padding_idx)
def public_embedding_bag(table: Tensor, *rest: Any) -> list[Tensor]:
    """Its padding id may be absent, or count from the end."""
    *given, padding_id = rest if len(rest) > 7 else (*rest, None)
    arguments: list[Any] = [*given, -1 if padding_id is None else padding_id % fixed(table.shape[0])]
    return embedding_bag(table, *arguments)


@defines(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    include_last_offset: bool,
    padding_id: int,
) -> list[Tensor]:
    """For a table that is no weight, or a direct call. The operator's other results are only for its gradient."""
    lengths = _lengths(ids, offsets, include_last_offset)
    bags = torch.repeat_interleave(lengths, output_size=ids.shape[0])
    rows = table.index_select(0, ids).to(torch.promote_types(table.dtype, torch.float32))
    if weights is not None:
        rows = rows * as_long_as(weights, 0, ids.shape[0], "there is not one weight for each id")[:, None]
    is_counted = ids != padding_id
    if padding_id >= 0:
        rows = torch.where(is_counted[:, None], rows, -torch.inf if mode == _MAX else 0)
        lengths = torch.zeros_like(lengths).index_add(0, bags, is_counted.long())
    pooled = rows.new_zeros(lengths.shape[0], table.shape[1])
    if mode == _MAX:
        # torch keeps the first row's value until another is larger, so only a NaN in that row counts.
        is_first = is_counted & (is_counted.cumsum(0) - 1 == (lengths.cumsum(0) - lengths)[bags])
        rows = rows.masked_fill(rows.isnan() & ~is_first[:, None], -torch.inf)
        pooled = pooled.scatter_reduce(0, bags[:, None].expand_as(rows), rows, "amax", include_self=False)
        return [torch.where(lengths[:, None] > 0, pooled, 0).to(table.dtype)]
    pooled = pooled.index_add(0, bags, rows)
    return [(pooled / lengths.clamp_min(1)[:, None] if mode == _MEAN else pooled).to(table.dtype)]
