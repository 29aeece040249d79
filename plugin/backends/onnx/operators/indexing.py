"""Gathers and scatters. ONNX Runtime's ScatterND races on repeated indices, so each scatter is a ScatterElements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from recexport.backends.onnx.builder import END, OnnxOps, Operand, Scalar, Size, Value
from recexport.backends.onnx.checks import check_range
from recexport.backends.onnx.operators.arithmetic import scaled, where
from recexport.backends.onnx.operators.registry import translates
from recexport.backends.onnx.operators.shapes import check_position, permute, product

aten = torch.ops.aten
_REDUCTIONS = {
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
}


def at_least_1d(x: Value) -> Value:
    return x if x.rank else x.op.Unsqueeze(x, [0]).shaped([1])


def like_result(op: OnnxOps, x: Value, result: torch.Tensor | None = None) -> Value:
    """Undoes `at_least_1d`."""
    return x if (op.result if result is None else result).dim() else op.reshape(x, [])


def identity(reduction: str, dtype: torch.dtype) -> Scalar:
    """The number that changes nothing in this ONNX reduction."""
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    if dtype.is_floating_point:
        return -math.inf if reduction == "max" else math.inf
    return torch.iinfo(dtype).min if reduction == "max" else torch.iinfo(dtype).max


def _take(op: OnnxOps, x: Value, dim: int, index: Value) -> Value:
    # Gather makes a call for each element.
    if x.rank == 2 and index.rank == 1 and x.axis(dim) == 1:
        return op.GatherElements(x, op.expand(index, [op.size(x, 0), op.Shape(index)]), axis=1)
    return op.GatherElements(x, index) if x.rank == index.rank == 1 else op.Gather(x, index, axis=x.axis(dim))


@translates(aten.index_select.default)
def _(op: OnnxOps, x: Value, dim: int, index: Value) -> Value:
    x, index = at_least_1d(x), at_least_1d(index)
    check_range(op, index, op.size(x, dim))
    return like_result(op, _take(op, x, dim, index))


@translates(aten.embedding)
def _(op: OnnxOps, table: Value, ids: Value, *for_gradients: object) -> Value:
    check_range(op, ids, op.size(table, 0))
    return op.Gather(table, ids)


@translates(aten.gather.default)
def _(op: OnnxOps, x: Value, dim: int, index: Value) -> Value:
    if 0 in index.shape:
        return op.full(op.sizes(index), 0, op.dtype)
    x, index = at_least_1d(x), at_least_1d(index)
    check_range(op, index, op.size(x, dim))
    return like_result(op, op.GatherElements(x, index, axis=x.axis(dim)))


def _nonzero(op: OnnxOps, x: Value) -> Value:
    """[rank, count]"""
    return op.NonZero(at_least_1d(x).to(torch.bool))


@translates(aten.nonzero)
def _(op: OnnxOps, x: Value) -> Value:
    found = _nonzero(op, x)
    return op.Transpose(found if x.rank else op.Slice(found, [0], [0]))


@translates(aten.nonzero_static.default)
def _(op: OnnxOps, x: Value, *, size: Size, fill_value: int) -> Value:
    found = op.Slice(_nonzero(op, x), [0, 0], [x.rank, size])
    return op.Transpose(
        op.Concat(found, op.full([x.rank, size - op.Shape(found, start=1)], fill_value, torch.int64), axis=1)
    )


@translates(aten.masked_select)
def _(op: OnnxOps, x: Value, mask: Value) -> Value:
    x, mask = op.expand(x, op.Shape(mask)), op.expand(mask, op.Shape(x))
    return op.Compress(op.reshape(x, [-1]), op.reshape(mask, [-1]), axis=0)


@translates(aten.masked_scatter)
def _(op: OnnxOps, x: Value, mask: Value, source: Value) -> Value:
    x = op.expand(x, op.Shape(mask))
    at = op.Squeeze(op.NonZero(op.reshape(op.expand(mask, op.Shape(x)), [-1])), [0])
    values = op.Slice(op.reshape(source, [-1]), [0], op.Shape(at))
    return op.reshape(op.ScatterElements(op.reshape(x, [-1]), at, values), op.Shape(x))


def _wrapped(op: OnnxOps, index: Value, size: Size) -> Value:
    """`index` counted from the start. It is checked, since one that is out of range would reach into the next row."""
    index, limit = index.to(torch.int64), op.tensor(size, torch.int64)
    op.check((index >= -limit) & (index < limit), "an index is out of range")
    return op.Mod(index, op.Max(limit, 1))


@dataclass(frozen=True)
class _Flattened:
    """Advanced indexing as one index into one dimension."""

    x: Value  # with the indexed dimensions side by side
    order: list[int]  # the permutation that did that
    first: int
    count: int
    index: Value

    def merged(self) -> Value:
        op, end = self.x.op, self.first + self.count
        if self.count == 1:
            return self.x
        sizes = op.sizes(self.x)
        shape = [*self.x.shape[: self.first], math.prod(self.x.shape[self.first : end]), *self.x.shape[end:]]
        return op.reshape(self.x, [*sizes[: self.first], product(sizes[self.first : end]), *sizes[end:]]).shaped(shape)


def _flattened(op: OnnxOps, x: Value, indices: Sequence[Value | None]) -> _Flattened:
    dims: list[int] = []
    parts: list[tuple[Value, Size, bool]] = []  # an index, the size that it indexes, and whether it is in range
    dim = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        covered = range(dim, dim := dim + (index.rank if index is not None and is_mask else 1))
        if index is None:
            continue
        dims += covered
        if is_mask:
            flat = index if index.rank == 1 else op.reshape(index, [-1])
            index = op.Squeeze(op.NonZero(flat), [0]).shaped([None])
        size = product([op.size(x, each) for each in covered])
        parts.append((index, size if len(covered) == 1 or isinstance(size, int) else op.Squeeze(size), is_mask))
    first = dims[0] if dims == list(range(dims[0], dims[-1] + 1)) else 0
    others = [each for each in range(x.rank) if each not in dims]
    order, total = [*others[:first], *dims, *others[first:]], parts[0][0]
    if len(parts) > 1:
        for at, (index, size, in_range) in enumerate(parts):
            index = index if in_range else _wrapped(op, index, size)
            total = total * op.tensor(size, torch.int64) + index if at else index
        total = total.shaped([None] * max(index.rank for index, _, _ in parts))
    elif not parts[0][2]:
        check_range(op, total, parts[0][1], from_end=True)
    return _Flattened(permute(op, x, order), order, first, len(dims), total)


@translates(aten.index.Tensor, aten._unsafe_index.Tensor)
def _(op: OnnxOps, x: Value, indices: Sequence[Value | None]) -> Value:
    flat = _flattened(op, x, indices)
    return _take(op, flat.merged(), flat.first, flat.index)


def _scatter(op: OnnxOps, x: Value, dim: int, index: Value, source: Value, reduce: str | None, keep: bool) -> Value:
    """`index` and `source` have one shape. Unless told to `keep` them, the elements of `x` there take no part."""
    if reduce is None:
        return op.ScatterElements(x, index, source.to(x.dtype), axis=dim)
    reduction, x, source = _REDUCTIONS[reduce], x.wide(), source.to(x.dtype).wide()

    def filled(like: Value, number: Scalar) -> Value:
        return op.full(op.Shape(like), number, x.dtype)

    def scattered(start: Value, updates: Value, how: str) -> Value:
        return op.ScatterElements(start, index, updates, axis=dim, reduction=how)

    x = x if keep else scattered(x, filled(index, identity(reduction, x.dtype)), "none")
    result = scattered(x, source, reduction)
    if reduce == "mean":
        result = result.to(op.dtype).wide()
        counts = op.Max(scattered(filled(x, int(keep)), filled(index, 1), "add"), 1)
        return result / counts if x.dtype.is_floating_point else (result - op.Mod(result, counts)) / counts
    if reduction in ("max", "min") and x.dtype.is_floating_point:  # which lose a NaN
        return result + scattered(op.Clip(x, 0, 0), op.Clip(source, 0, 0), "add")
    return result


@translates(aten.scatter, aten.scatter_reduce.two)
def scatter(
    op: OnnxOps,
    x: Value,
    dim: int,
    index: Value,
    source: Operand,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Value:
    if 0 in index.shape:
        return x
    x, index, source = at_least_1d(x), at_least_1d(index), op.tensor(source, x.dtype)
    check_range(op, index, op.size(x, dim))
    if not source.rank:
        source = op.expand(source, op.sizes(index))
    elif source.shape != index.shape:
        source = op.Slice(source, [0] * index.rank, op.sizes(index))
    return like_result(op, _scatter(op, x, x.axis(dim), index, source, reduce, include_self))


@translates(aten.scatter_add.default)
def _(op: OnnxOps, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(op, x, dim, index, source, "sum")


def _scatter_slices(
    op: OnnxOps, x: Value, dim: int, index: Value, source: Value, reduce: str | None, keep: bool = True
) -> Value:
    """`index` is a vector: where along `dim` each of `source`'s slices goes."""
    if x.rank > 1:
        index = op.expand(op.Unsqueeze(index, [each for each in range(x.rank) if each != dim]), op.Shape(source))
    return _scatter(op, x, dim, index, source, reduce, keep)


@translates(aten.index_reduce, aten.index_copy.default)
def _index_reduce(
    op: OnnxOps,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Value:
    x, index, source = at_least_1d(x), at_least_1d(index), at_least_1d(source)
    check_range(op, index, op.size(x, dim))
    return like_result(op, _scatter_slices(op, x, x.axis(dim), index, source, reduce, include_self))


@translates(aten.index_add.default)
def _(op: OnnxOps, x: Value, dim: int, index: Value, source: Value, *, alpha: Operand) -> Value:
    return _index_reduce(op, x, dim, index, scaled(source.wide(), alpha).shaped(source.shape), "sum")


@translates(aten.index_put, aten._unsafe_index_put)
def _(op: OnnxOps, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    mask = indices[0]
    if len(indices) == 1 and mask and mask.dtype == torch.bool and not values.rank and not accumulate:
        return where(op, op.Unsqueeze(mask, list(range(mask.rank, x.rank))) if mask.rank < x.rank else mask, values, x)
    flat = _flattened(op, x, indices)
    merged, index = flat.merged(), flat.index
    before, after = op.sizes(merged)[: flat.first], op.sizes(merged)[flat.first + 1 :]
    values = op.expand(values, op.Concat(op.vector(before), op.Shape(index), op.vector(after), axis=0))
    index = index if index.rank == 1 else op.reshape(index, [-1])
    values = op.reshape(values, [*before, op.Shape(index), *after])
    result = _scatter_slices(op, merged, flat.first, index, values, "sum" if accumulate else None)
    result = op.reshape(result, op.sizes(flat.x)) if flat.count > 1 else result
    return permute(op, result.shaped(flat.x.shape), [flat.order.index(dim) for dim in range(x.rank)])


@translates(aten.slice_scatter)
def _(op: OnnxOps, x: Value, source: Value, dim: int, start: Size | None, end: Size | None, step: Size) -> Value:
    dim, source = x.axis(dim), source.to(x.dtype)
    start, end = 0 if start is None else start, END if end is None else end
    if step != 1:
        index = op.Slice(op.arange(op.size(x, dim)), [start], [end], [0], [step])
        return _scatter_slices(op, x, dim, index, source, None)
    if source.shape == x.shape:
        return source
    head = op.Slice(x, [0], [start], [dim])
    known = isinstance(start, int) and start >= 0
    cut = (start if known else op.Shape(head, start=dim, end=dim + 1)) + op.size(source, dim)
    return op.Concat(*([] if start == 0 else [head]), source, op.Slice(x, [cut], [END], [dim]), axis=dim)


@translates(aten.select_scatter)
def _(op: OnnxOps, x: Value, source: Value, dim: int, index: Size) -> Value:
    check_position(op, x, dim, index)
    return _scatter_slices(op, x, x.axis(dim), op.vector([index]), op.Unsqueeze(source, [x.axis(dim)]), None)


@translates(aten.one_hot)
def _(op: OnnxOps, ids: Value, classes: Size) -> Value:
    if classes == -1:
        classes = op.Unsqueeze(op.ReduceMax(ids, keepdims=0) + 1, [0])
    op.check((ids >= 0) & (ids < op.vector([classes])), "a class is outside one_hot's range")
    return op.Equal(op.Unsqueeze(ids, [ids.rank]), op.arange(classes))
