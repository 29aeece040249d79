"""Operators on runs of elements, as scatters."""

import math

import torch
from torch import Tensor

from recexport.backends.onnx.builder import END, OnnxOps, Size, Value
from recexport.backends.onnx.operators.registry import decomposes, translates
from recexport.ops.checks import require
from recexport.ops.tables.formats import TORCH_INT8

aten = torch.ops.aten
_BAG_MODES = ("sum", "mean", "max")


@translates(aten.repeat_interleave.Tensor)
def _repeated_positions(op: OnnxOps, counts: Value, *, output_size: Size | None) -> Value:
    counts = op.reshape(counts.to(torch.int64), [-1])
    op.check(counts >= 0, "a count of repeats is negative")
    offsets = op.CumSum(op.Pad(counts, [1, 0]), 0)
    total, ends = op.Slice(offsets, [-1], [END]), op.Slice(offsets, [1], [END])
    if output_size is not None:
        op.check(op.Equal(total, output_size).shaped([1]), "the repeats do not add up to output_size")
    ones = op.full(op.Shape(ends), 1, torch.int64)
    steps = op.ScatterElements(op.full(total + 1, 0, torch.int64), ends, ones, reduction="add")
    return op.CumSum(op.Slice(steps, [0], [-1]), 0)


@translates(aten.repeat_interleave.self_Tensor, aten.repeat_interleave.self_int)
def _(op: OnnxOps, x: Value, counts: Value | int, dim: int | None, *, output_size: Size | None) -> Value:
    if dim is None or not x.rank:
        x, dim = op.reshape(x, [-1]).shaped([math.prod(x.shape)]), 0
    counts = op.expand(op.tensor(counts, torch.int64), [op.size(x, dim)])
    return op.Gather(x, _repeated_positions(op, counts, output_size=output_size), axis=x.axis(dim))


@translates(aten.bincount)
def _(op: OnnxOps, ids: Value, weights: Value | None, least: Size) -> Value:
    ids = ids.to(torch.int64)
    op.check(ids >= 0, "an index is negative")
    size = op.Max(op.ReduceMax(op.Pad(ids + 1, [0, 1])), op.vector([least]))
    terms = op.full(op.Shape(ids), 1, torch.int64) if weights is None else weights.to(op.dtype).wide()
    return op.ScatterElements(op.full(size, 0, terms.dtype), ids, terms, reduction="add")


def _reduce_runs(data: Tensor, offsets: Tensor, reduce: str, start: float) -> Tensor:
    """Along the last dimension of `offsets`. What lies before the first run or after the last goes to a spare slot."""
    axis, size = offsets.dim() - 1, data.shape[offsets.dim() - 1]
    offsets = offsets.long()
    require((offsets >= 0) & (offsets <= size), "segments reach outside their data")
    require(offsets.diff() >= 0, "a segment's length is negative")
    steps = offsets.new_zeros(*offsets.shape[:-1], size + 1).scatter_add(axis, offsets, torch.ones_like(offsets))
    slots = steps.cumsum(axis).narrow(axis, 0, size)[(..., *[None] * (data.dim() - axis - 1))].expand(data.shape)
    runs = offsets.shape[-1] - 1
    initial = data.new_full([*data.shape[:axis], runs + 2, *data.shape[axis + 1 :]], start)
    return initial.scatter_reduce(axis, slots, data, reduce).narrow(axis, 1, runs)


@decomposes(aten.segment_reduce.default)
def _(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    if offsets is None:
        assert lengths is not None
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
        if not unsafe:
            require(offsets[..., -1] == data.shape[axis], "lengths do not add up")
    how, start = {"max": ("amax", -math.inf), "min": ("amin", math.inf), "prod": ("prod", 1)}.get(reduce, ("sum", 0))
    wide = data.to(torch.promote_types(data.dtype, torch.float32))
    found = _reduce_runs(wide, offsets, how, start if initial is None else initial)
    if reduce == "mean":
        counts = offsets.diff()[(..., *[None] * (data.dim() - offsets.dim()))]
        found = found / (counts if initial is None else counts.clamp(min=1))
    return found


def _pool(rows: Tensor, offsets: Tensor, closed: bool, mode: str, counted: Tensor | None) -> Tensor:
    """`closed` offsets end with the end of the last bag."""
    offsets = offsets if closed else torch.cat([offsets, offsets.new_full([1], rows.shape[0])])
    start = -math.inf if mode == "max" else 0.0
    rows = rows if counted is None else torch.where(counted[:, None], rows, start)
    pooled = _reduce_runs(rows, offsets, "amax" if mode == "max" else "sum", start)
    if mode == "sum":
        return pooled
    counts = (offsets.diff() if counted is None else _reduce_runs(counted.long(), offsets, "sum", 0))[:, None]
    return torch.where(counts > 0, pooled, 0.0) if mode == "max" else pooled / counts.clamp(min=1)


@decomposes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
@decomposes(aten.embedding_bag.default, aten.embedding_bag.padding_idx)
def _(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor]:
    """For the bags that `onnx_pool` does not take."""
    rows = weight.index_select(0, indices).to(torch.promote_types(weight.dtype, torch.float32))
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    counted = None if padding_idx is None or padding_idx < 0 else indices != padding_idx
    return (_pool(rows, offsets, include_last_offset, _BAG_MODES[mode], counted),)


@decomposes(torch.ops.quantized.embedding_bag_byte_unpack.default)
def _decoded(stored: Tensor) -> Tensor:
    """A row is its codes, and then its scale and bias as float32."""
    width = stored.shape[-1] - TORCH_INT8.scale_bias_bytes
    scale, bias = stored[..., width:].clone().view(torch.float32).split(1, -1)
    return stored[..., :width] * scale + bias


@decomposes(torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default)
def _(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor | None = None,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    pruned_weights: bool = False,
    per_sample_weights: Tensor | None = None,
    compressed_indices_mapping: Tensor | None = None,
    include_last_offset: bool = False,
) -> Tensor:
    """The kernel adds, whatever the `mode`."""
    ids, kept = indices.flatten(), None
    if pruned_weights and compressed_indices_mapping is not None and compressed_indices_mapping.shape != (1,):
        ids = compressed_indices_mapping.index_select(0, ids)
        ids, kept = ids.clamp(min=0), ids >= 0
    rows = _decoded(weight.index_select(0, ids))
    rows = rows if per_sample_weights is None else rows * per_sample_weights.reshape(-1, 1)
    if offsets is None:
        offsets = torch.arange(indices.shape[0]) * indices.shape[1]
    return _pool(rows, offsets, include_last_offset, "sum", kept)
