"""Operators that only move elements."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from recexport.backends.onnx.builder import END, OnnxOps, Operand, Size, Value
from recexport.backends.onnx.checks import check_range
from recexport.backends.onnx.operators.registry import translates
from recexport.internals import expression_of

aten, prims = torch.ops.aten, torch.ops.prims


def result_shape(op: OnnxOps) -> tuple[Any, ...]:
    return tuple(map(expression_of, op.result.shape))


def product(sizes: Sequence[Size]) -> Size:
    total: Size = math.prod(size for size in sizes if isinstance(size, int))
    for size in sizes:
        if isinstance(size, Value):
            total = size if total == 1 else size * total
    return total


def _constant_target(op: OnnxOps, x: Value) -> Value | None:
    """The reshape to the result's shape, if that needs no size to be read."""
    shape = result_shape(op)
    if shape == x.shape:
        return x
    dynamic = [dim for dim, size in enumerate(shape) if not isinstance(size, int)]
    if not dynamic:
        return op.reshape(x, shape)
    if 0 not in shape and len(dynamic) == 1:
        return op.Reshape(x, [size if isinstance(size, int) else -1 for size in shape])
    if 0 not in shape and all(dim < x.rank and shape[dim] == x.shape[dim] for dim in dynamic):
        return op.Reshape(x, [size if isinstance(size, int) else 0 for size in shape])
    return None


@translates(aten.view.default, aten.reshape, aten._unsafe_view, aten.view_copy.default, prims.reshape)
def reshape(op: OnnxOps, x: Value, sizes: Sequence[Size]) -> Value:
    known = [size if isinstance(size, int) else given for size, given in zip(result_shape(op), sizes, strict=True)]
    return _constant_target(op, x) or op.reshape(x, known)


@translates(aten.view_as, aten.reshape_as)
def _(op: OnnxOps, x: Value, like: Value) -> Value:
    return reshape(op, x, op.sizes(like))


@translates(aten.flatten.using_ints, prims.collapse_view, prims.collapse)
def _(op: OnnxOps, x: Value, start: int, end: int) -> Value:
    sizes, start, end = op.sizes(x), x.axis(start), x.axis(end) + 1
    return reshape(op, x, [*sizes[:start], product(sizes[start:end]), *sizes[end:]])


@translates(aten.unflatten.int)
def _(op: OnnxOps, x: Value, dim: int, parts: Sequence[Size]) -> Value:
    sizes, dim = op.sizes(x), x.axis(dim)
    rest = op.vector([product([part for part in parts if part != -1])])
    parts = [op.vector([sizes[dim]]) / rest if part == -1 else part for part in parts]
    return reshape(op, x, [*sizes[:dim], *parts, *sizes[dim + 1 :]])


@translates(aten.unsqueeze, aten.unsqueeze_copy)
def _(op: OnnxOps, x: Value, dim: int) -> Value:
    return op.Unsqueeze(x, [dim % (x.rank + 1)])


@translates(aten.squeeze, aten.squeeze_copy, prims.squeeze)
def _(op: OnnxOps, x: Value, dims: int | Sequence[int] | None = None) -> Value:
    if op.result.dim() == x.rank:
        return x
    asked = range(x.rank) if dims is None else map(x.axis, [dims] if isinstance(dims, int) else dims)
    return op.Squeeze(x, sorted(dim for dim in asked if x.shape[dim] == 1))


@translates(aten.permute, aten.permute_copy, prims.transpose)
def permute(op: OnnxOps, x: Value, dims: Sequence[int]) -> Value:
    order = [x.axis(dim) for dim in dims]
    return x if order == sorted(order) else op.Transpose(x, perm=order).shaped(x.shape[dim] for dim in order)


@translates(aten.transpose.int, aten.transpose_copy, aten.swapaxes, aten.swapdims, aten.t, aten.t_copy, aten.mT)
def transpose(op: OnnxOps, x: Value, first: int = -2, second: int = -1) -> Value:
    swapped = {x.axis(first): second, x.axis(second): first}
    return permute(op, x, [swapped.get(dim, dim) for dim in range(x.rank)])


@translates(aten.expand, aten.expand_copy, aten.broadcast_to)
def expand(op: OnnxOps, x: Value, sizes: Sequence[Size]) -> Value:
    old, new = (None,) * (len(sizes) - x.rank) + x.shape, result_shape(op)
    if old == new:
        return x
    return op.expand(x, [1 if size == -1 or was == now else size for size, was, now in zip(sizes, old, new)])


@translates(aten.expand_as)
def _(op: OnnxOps, x: Value, like: Value) -> Value:
    return expand(op, x, op.sizes(like))


@translates(prims.broadcast_in_dim)
def _(op: OnnxOps, x: Value, sizes: Sequence[Size], kept: Sequence[int]) -> Value:
    if added := [dim for dim in range(len(sizes)) if dim not in kept]:
        x = op.Unsqueeze(x, added).shaped(x.shape[kept.index(dim)] if dim in kept else 1 for dim in range(len(sizes)))
    return expand(op, x, sizes)


@translates(aten.repeat)
def _(op: OnnxOps, x: Value, times: Sequence[Size]) -> Value:
    added = list(range(len(times) - x.rank))
    x = x.wide() if x.dtype.is_floating_point else x
    return op.Tile(op.Unsqueeze(x, added) if added else x, times) if times else x


@translates(aten.cat, aten.concat, aten.concatenate, prims.cat)
def _(op: OnnxOps, parts: Sequence[Value], dim: int) -> Value:
    """torch skips a part of shape [0], whatever the others' rank."""
    parts = [part.to(op.dtype) for part in parts if part.rank == op.result.dim()]
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=dim % op.result.dim())


@translates(aten.stack)
def _(op: OnnxOps, parts: Sequence[Value], dim: int) -> Value:
    dim %= op.result.dim()
    return op.Concat(*(op.Unsqueeze(part.to(op.dtype), [dim]) for part in parts), axis=dim)


@translates(aten.slice.Tensor, aten.slice_copy)
def sliced(op: OnnxOps, x: Value, dim: int, start: Size | None, end: Size | None, step: Size = 1) -> Value:
    start, end = 0 if start is None else start, END if end is None else end
    if start == 0 and step == 1 and end in (END, x.shape[dim]):
        return x
    return op.Slice(x, [start], [end], [x.axis(dim)], [step])


@translates(aten.narrow.default, aten.narrow_copy)
def _(op: OnnxOps, x: Value, dim: int, start: Size, length: Size) -> Value:
    if isinstance(start, Value):
        start = op.Where(start < 0, start + op.vector([op.size(x, dim)]), start)
    elif start < 0:
        start = start + op.size(x, dim)
    return sliced(op, x, dim, start, length if start == 0 else start + length)


def check_position(op: OnnxOps, x: Value, dim: int, index: Size) -> None:
    """Check one index, unless the trace has."""
    if isinstance(size := op.size(x, dim), Value) or isinstance(index, Value):
        check_range(op, op.vector([index]), size, from_end=True)


@translates(aten.select.int, aten.select_copy)
def select(op: OnnxOps, x: Value, dim: int, index: Size) -> Value:
    check_position(op, x, dim, index)
    return op.Gather(x, op.tensor(index, torch.int64), axis=x.axis(dim))


@translates(aten.unbind.int, aten.unbind_copy)
def _(op: OnnxOps, x: Value, dim: int) -> list[Value]:
    return [select(op, x, dim, index) for index in range(len(op.result))]


@translates(aten.split_with_sizes, aten.split_with_sizes_copy, aten.split.sizes, aten.unsafe_split_with_sizes)
def _split(op: OnnxOps, x: Value, sizes: Sequence[Size], dim: int) -> list[Value]:
    x = x.wide() if x.dtype == torch.bfloat16 else x
    return op.node("Split", [x, sizes], [x.dtype] * len(sizes), axis=x.axis(dim))


@translates(aten.split.Tensor, aten.split_copy, aten.unsafe_split, aten.chunk, aten.unsafe_chunk)
def _(op: OnnxOps, x: Value, how: Size, dim: int) -> list[Value]:
    sizes = [expression_of(part.shape[dim]) for part in op.result]
    if not all(isinstance(size, int) for size in sizes):  # their count is fixed, and the last takes the rest
        whole, is_count = op.tensor(op.size(x, dim), torch.int64), "chunk" in str(op.source.target)
        each = (whole + (how - 1)) / how if is_count else how
        sizes = [*[each] * (len(sizes) - 1), whole - each * (len(sizes) - 1)]
    return _split(op, x, sizes, dim)


@translates(aten.flip, prims.rev)
def _(op: OnnxOps, x: Value, dims: Sequence[int]) -> Value:
    count = len(dims) if x.rank else 0
    return op.Slice(x, [-1] * count, [-END] * count, [x.axis(dim) for dim in dims], [-1] * count) if count else x


@translates(aten.roll)
def _(op: OnnxOps, x: Value, shifts: Sequence[Size], dims: Sequence[int]) -> Value:
    if not dims or not x.rank:
        return NotImplemented
    rolled = x
    for shift, dim in zip(shifts, dims):
        cut = op.Mod(-op.vector([shift]), op.Max(op.vector([op.size(x, dim)]), 1))
        parts = sliced(op, rolled, dim, cut, None), sliced(op, rolled, dim, None, cut)
        rolled = op.Concat(*parts, axis=x.axis(dim)).shaped(x.shape)
    return rolled


@translates(aten.constant_pad_nd)
def _constant_pad(op: OnnxOps, x: Value, pads: Sequence[Size], filling: Operand) -> Value:
    """By concatenation: ONNX Runtime folds a Pad into a MaxPool that follows, which changes the result."""
    sizes = op.sizes(x)
    for dim, before, after in zip(reversed(range(x.rank)), pads[::2], pads[1::2]):
        if before == 0 and after == 0:
            continue
        more = [op.Max(pad, 0) if isinstance(pad, Value) else max(pad, 0) for pad in (before, after)]
        ends = [
            [] if size == 0 else [op.full([*sizes[:dim], size, *sizes[dim + 1 :]], filling, x.dtype)] for size in more
        ]
        x, sizes[dim] = op.Concat(*ends[0], x, *ends[1], axis=dim), sizes[dim] + before + after
        if more != [before, after]:
            start = more[0] - before
            x = op.Slice(x, [start], [start + sizes[dim]], [dim])
    return x


@translates(aten.pad)
def _(op: OnnxOps, x: Value, pads: Sequence[Size], mode: str, filling: Operand | None) -> Value:
    return _constant_pad(op, x, pads, filling or 0) if mode == "constant" else NotImplemented


@translates(aten.triu)
def _(op: OnnxOps, x: Value, diagonal: Size) -> Value:
    return op.Trilu(x if x.dtype == torch.bool else x.wide(), op.tensor(diagonal, torch.int64), upper=1)


@translates(aten.tril)
def _(op: OnnxOps, x: Value, diagonal: Size) -> Value:
    return op.Trilu(x if x.dtype == torch.bool else x.wide(), op.tensor(diagonal, torch.int64), upper=0)


def _diagonal_positions(op: OnnxOps, rows: Size, columns: Size, offset: int) -> Value:
    """In the flattened matrix."""
    row, column = max(-offset, 0), max(offset, 0)
    count = op.Max(op.Min(op.vector([rows - row]), op.vector([columns - column])), 0)
    return op.arange(count) * op.vector([columns + 1]) + op.vector([columns * row + column])


def _matrices_last(op: OnnxOps, x: Value, first: int, second: int) -> tuple[Value, list[int]]:
    order = [
        *(dim for dim in range(x.rank) if dim not in (x.axis(first), x.axis(second))),
        x.axis(first),
        x.axis(second),
    ]
    return permute(op, x, order), order


@translates(aten.diagonal.default, aten.diagonal_copy)
def _(op: OnnxOps, x: Value, offset: int, first: int, second: int) -> Value:
    x, _ = _matrices_last(op, x, first, second)
    *batch, rows, columns = op.sizes(x)
    flat = op.reshape(x, [*batch, rows * columns])
    return op.Gather(flat, _diagonal_positions(op, rows, columns, offset), axis=len(batch))


@translates(aten.diagonal_scatter)
def _(op: OnnxOps, x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    x, order = _matrices_last(op, x, first, second)
    *batch, rows, columns = sizes = op.sizes(x)
    index = op.expand(_diagonal_positions(op, rows, columns, offset), op.sizes(source))
    flat = op.ScatterElements(op.reshape(x, [*batch, rows * columns]), index, source.to(x.dtype), axis=len(batch))
    return op.Transpose(op.reshape(flat, sizes), perm=[order.index(dim) for dim in range(x.rank)])


@translates(aten.unfold, aten.unfold_copy)
def _(op: OnnxOps, x: Value, dim: int, size: int, step: int) -> Value:
    if not x.rank:
        return op.expand(x, [size])
    dim = x.axis(dim)
    starts = op.Range(0, op.Squeeze(op.vector([op.size(x, dim) - size + 1])), step)
    windows = op.Gather(x, op.Unsqueeze(starts, [1]) + op.arange(size), axis=dim)
    return op.Transpose(windows, perm=[*(each for each in range(x.rank + 1) if each != dim + 1), dim + 1])
