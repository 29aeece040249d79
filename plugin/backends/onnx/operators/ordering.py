"""Sorting and searching. In torch's order NaN is the largest number."""

import math

import torch

from recexport.backends.onnx.builder import OnnxOps, Operand, Size, Value
from recexport.backends.onnx.operators.arithmetic import common_type
from recexport.backends.onnx.operators.indexing import at_least_1d, like_result
from recexport.backends.onnx.operators.reductions import LONGEST
from recexport.backends.onnx.operators.registry import translates

aten = torch.ops.aten
_FEW = 32  # up to here, comparing with each element is cheaper than a binary search


def _keys(op: OnnxOps, x: Value) -> Value:
    """Numbers in the same order as `x`, without NaN."""
    if not x.dtype.is_floating_point:
        return x.wide()
    x = x.to(torch.float64)
    return op.Where(op.IsNaN(x), math.inf, op.Min(x, torch.finfo(torch.float64).max))


def _top(op: OnnxOps, x: Value, count: Size, dim: int, largest: bool) -> list[Value]:
    """A stable top-k: equal elements keep their order."""
    keys, axis = _keys(op, x), x.axis(dim)
    _, index = op.node("TopK", [keys, [count]], [keys.dtype, torch.int64], axis=axis, largest=int(largest))
    return [op.GatherElements(x, index, axis=axis), index]


@translates(aten.topk)
def _(op: OnnxOps, x: Value, count: Size, dim: int, largest: bool, ordered: bool) -> list[Value]:
    return [
        like_result(op, each, op.result[0]) for each in _top(op, at_least_1d(x), count if x.rank else 1, dim, largest)
    ]


@translates(aten.sort.default, aten.sort.stable)
def _(op: OnnxOps, x: Value, dim: int, descending: bool, stable: bool = True) -> list[Value]:
    x = at_least_1d(x)
    return [like_result(op, each, op.result[0]) for each in _top(op, x, op.size(x, dim), dim, descending)]


def _ranked(op: OnnxOps, x: Value, dim: int, rank: Value, keepdim: bool) -> list[Value]:
    """`rank` has the shape of `x`, but for a size of 1 along `dim`."""
    axis = x.axis(dim)
    found = [op.GatherElements(each, rank, axis=axis) for each in _top(op, x, op.size(x, dim), dim, False)]
    return found if keepdim else [op.Squeeze(each, [axis]) for each in found]


def _one_along(op: OnnxOps, x: Value, dim: int) -> list[Size]:
    return [1 if each == x.axis(dim) else size for each, size in enumerate(op.sizes(x))]


@translates(aten.kthvalue.default)
def _(op: OnnxOps, x: Value, k: Size, dim: int, keepdim: bool) -> list[Value]:
    rank, x = x.rank, at_least_1d(x)
    return _ranked(op, x, dim, op.expand(op.vector([k - 1]), _one_along(op, x, dim)), keepdim and rank > 0)


@translates(aten.median.dim)
def _median(op: OnnxOps, x: Value, dim: int, keepdim: bool) -> list[Value]:
    """The lower of two middle elements, or the first NaN."""
    rank, x = x.rank, at_least_1d(x)
    size = op.vector([op.size(x, dim)])
    numbers = op.ReduceSum(op.Equal(x.wide(), x.wide()).to(torch.int64), [x.axis(dim)])
    return _ranked(op, x, dim, op.Where(numbers < size, numbers, (size - 1) / 2), keepdim and rank > 0)


@translates(aten.median.default)
def _(op: OnnxOps, x: Value) -> Value:
    flat = op.reshape(x, [-1]).shaped([math.prod(x.shape)])
    empty = op.constant(math.nan if x.dtype.is_floating_point else torch.iinfo(x.dtype).min, x.dtype)
    if 0 in x.shape:
        return empty
    return op.branch(op.Size(x) > 0, lambda: _median(op, flat, 0, False)[:1], lambda: [empty])[0]


def _count_before(op: OnnxOps, ordered: Value, sought: Value, right: bool) -> Value:
    """Both have one type, and sizes that differ only in the last dimension."""
    size, axis = op.size(ordered, -1), ordered.rank - 1

    def is_before(element: Value, x: Value) -> Value:
        return ~(element > x if right else element >= x)

    if isinstance(size, int) and size <= _FEW and not axis:
        before = is_before(op.Unsqueeze(ordered, [1]), sought)
        return op.ReduceSum(before.to(torch.int32), [0], keepdims=0).to(torch.int64)
    # A binary search, unrolled.
    low, high = op.full(op.Shape(sought), 0, torch.int64), op.expand(op.vector([size]), op.Shape(sought))
    ordered = op.Pad(ordered, [0, 1], None, [axis])
    for _ in range((size if isinstance(size, int) else LONGEST).bit_length()):
        middle = (low + high) / 2
        before = is_before(op.GatherElements(ordered, middle, axis=axis), sought)
        low, high = op.Where(before, op.Min(middle + 1, high), low), op.Where(before, high, middle)
    return low


@translates(aten.searchsorted)
def _searchsorted(
    op: OnnxOps,
    ordered: Value,
    sought: Operand,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    dtype = common_type(ordered, sought)
    ordered, sought = ordered.to(dtype).wide(), op.tensor(sought, dtype).wide()
    if sorter is not None:
        op.check((sorter >= 0) & (sorter < op.vector([op.size(ordered, -1)])), "an index is out of range")
        ordered = op.GatherElements(ordered, sorter, axis=ordered.rank - 1).shaped(ordered.shape)
    if ordered.rank == sought.rank:
        return _count_before(op, ordered, sought, right or side == "right")
    flat = _count_before(op, ordered, op.reshape(sought, [-1]), right or side == "right")
    return op.reshape(flat, op.sizes(sought))


@translates(aten.bucketize)
def _(op: OnnxOps, sought: Operand, boundaries: Value, *, out_int32: bool, right: bool) -> Value:
    return _searchsorted(op, boundaries, sought, out_int32=out_int32, right=right)


@translates(aten.isin)
def _(op: OnnxOps, sought: Operand, among: Operand, *, assume_unique: bool, invert: bool) -> Value:
    dtype = common_type(sought, among)
    sought, among = op.tensor(sought, dtype).wide(), op.tensor(among, dtype).wide()
    flat, among = op.reshape(sought, [-1]), op.reshape(among, [-1]).shaped([math.prod(among.shape)])
    ordered = _top(op, among, op.size(among, 0), 0, False)[0].shaped(among.shape)
    at = _count_before(op, _keys(op, ordered).shaped(among.shape), _keys(op, flat), False)
    found = op.Equal(op.GatherElements(op.Pad(ordered, [0, 1]), at), flat) & (at < op.Shape(among))
    return op.reshape(~found if invert else found, op.sizes(sought))


def _runs(op: OnnxOps, flat: Value) -> list[Value]:
    """Finds the runs of equal neighbours: each run's value, the run of each element, and each run's length."""
    wide, size = flat.wide(), op.Shape(flat)
    changes = ~op.Equal(op.Slice(wide, [1], size), op.Slice(wide, [0], [-1]))
    begins = op.Slice(op.Concat(op.constant([True], torch.bool), changes, axis=0), [0], size)
    starts = op.Squeeze(op.NonZero(begins), [0])
    lengths = op.Slice(op.Concat(starts, size, axis=0), [1], size + 1) - starts
    return [op.GatherElements(flat, starts), op.CumSum(begins.to(torch.int64), 0) - 1, lengths]


@translates(aten.unique_consecutive)
def _(op: OnnxOps, x: Value, inverse: bool, counts: bool, dim: int | None) -> list[Value]:
    if dim is not None and x.rank != 1:
        return NotImplemented
    values, runs, lengths = _runs(op, op.reshape(x, [-1]))
    return [values, op.reshape(runs, op.sizes(x)), lengths]


@translates(aten._unique2, aten._unique)
def _(op: OnnxOps, x: Value, ordered: bool, inverse: bool, counts: bool = False) -> list[Value]:
    """By sorting, since ONNX Runtime's Unique takes NaN for equal to everything."""
    flat = op.reshape(x, [-1]).shaped([math.prod(x.shape)])
    flat, order = _top(op, flat, op.size(flat, 0), 0, False)
    values, runs, lengths = _runs(op, flat)
    return [values, op.reshape(op.ScatterElements(runs, order, runs), op.sizes(x)), lengths]


@translates(aten.unique_dim)
def _(op: OnnxOps, x: Value, dim: int, ordered: bool, inverse: bool, counts: bool) -> list[Value]:
    rows = x.to(torch.float64 if x.dtype.is_floating_point else torch.int64)
    if x.dtype.is_floating_point:
        op.check(~op.IsNaN(rows), "ONNX cannot find the unique rows among some that hold NaN")
    values, _, runs, lengths = op.node("Unique", [rows], [rows.dtype, *[torch.int64] * 3], axis=x.axis(dim))
    return [values, runs, lengths]
