"""Views, joins, and tensors that are made from sizes alone."""

from collections.abc import Callable

import sympy
import torch
from torch import fx

from recexport.backends.native.lower.tensors.writer import NoKernel, Strided, Writer, computes, size_of
from recexport.backends.native.plan import calls
from recexport.internals import expression_of
from recexport.ir.axes.table import permutation
from recexport.ir.layouts import is_alias
from recexport.ir.nodes import (
    RESHAPES,
    Shape,
    Target,
    argument,
    cat_dim,
    dtype_of,
    is_tensor,
    operand,
    parts_of,
    rank_of,
    shape_of,
    tensor_of,
    value,
)
from recexport.ir.views import Size
from recexport.ops import fused

aten = torch.ops.aten
_ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
_ONES = (aten.ones.default, aten.ones_like.default, aten.new_ones.default)
_FULL = (aten.full.default, aten.full_like.default, aten.new_full.default, aten.scalar_tensor.default)


@computes(*RESHAPES)
def reshape(writer: Writer, node: fx.Node) -> Strided:
    return writer.reshape(writer.view(operand(node)), shape_of(node))


@computes(aten.expand.default)
def expand(writer: Writer, node: fx.Node) -> Strided:
    return writer.view(operand(node)).expanded(shape_of(node))


@computes(aten.permute.default, aten.transpose.int)
def permute(writer: Writer, node: fx.Node) -> Strided:
    return writer.view(operand(node)).permuted(permutation(node) if rank_of(node) else [])


@computes(aten._to_copy.default, aten.clone.default, aten.alias.default, aten.detach.default, fused.regrouped)
def convert(writer: Writer, node: fx.Node) -> Strided:
    return writer.cast(writer.view(operand(node)), dtype_of(node))


def _from_the_front(index: Size, size: Size) -> Size:
    index = sympy.sympify(index)
    if not index.is_negative and not index.is_nonnegative:
        return index - size * sympy.Max(sympy.Min(index, 0), -1)
    return index + size if index.is_negative else index


@computes(aten.view.dtype, aten.view_as_real.default, aten.view_as_complex.default)
def reinterpret(writer: Writer, node: fx.Node) -> Strided:
    source, shape = writer.view(operand(node)), shape_of(node)
    flat = writer.value(writer.reshape(source, [sympy.prod(source.shape)]))
    return writer.reshape(writer.call(calls.Reinterpret, dtype_of(node), [sympy.prod(shape)], flat), shape)


# Each of these gives the part of a view, with this shape, that an operator reads and that its `_scatter` form writes.
Window = Callable[[Writer, fx.Node, Strided, Shape], Strided]


def _slice(writer: Writer, node: fx.Node, source: Strided, shape: Shape) -> Strided:
    dim = argument(node, "dim") % len(shape)
    start = sympy.Max(_from_the_front(size_of(argument(node, "start") or 0), source.shape[dim]), 0)
    part = source.narrowed(dim, start, shape[dim], size_of(argument(node, "step")))
    return part.restrided(shape, part.strides)


def _select(writer: Writer, node: fx.Node, source: Strided, shape: Shape) -> Strided:
    source = source.moved(argument(node, "dim"), 0)
    index = _from_the_front(size_of(argument(node, "index")), size := source.shape[0])
    writer.require_below(index, size)
    return source.restrided(source.shape[1:], source.strides[1:], index * source.strides[0])


def _diagonal(writer: Writer, node: fx.Node, source: Strided, shape: Shape) -> Strided:
    dims, offset = [argument(node, name) % len(source.shape) for name in ("dim1", "dim2")], argument(node, "offset")
    down, right = (source.strides[dim] for dim in dims)
    strides = [stride for dim, stride in enumerate(source.strides) if dim not in dims]
    return source.restrided(shape, [*strides, down + right], offset * right if offset > 0 else -offset * down)


def _unfold(writer: Writer, node: fx.Node, source: Strided, shape: Shape) -> Strided:
    if not (strides := list(source.strides)):
        return source.restrided(shape, [0])
    stride = strides[dim := argument(node, "dimension")]
    strides[dim] *= argument(node, "step")
    return source.restrided(shape, [*strides, stride])


_READS: dict[Target, Window] = {
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.diagonal.default: _diagonal,
    aten.unfold.default: _unfold,
}
_WRITES: dict[Target | str, Window] = {
    aten.slice_scatter.default: _slice,
    aten.select_scatter.default: _select,
    aten.diagonal_scatter.default: _diagonal,
}


@computes(*_READS)
def window(writer: Writer, node: fx.Node) -> Strided:
    assert callable(node.target)
    return _READS[node.target](writer, node, writer.view(operand(node)), shape_of(node))


def _overwritten(writer: Writer, old: Strided, part_of: Callable[[Strided], Strided], new: Strided) -> Strided:
    """A copy of `old`, with `new` in a part of it."""
    part, new = part_of(result := writer.define(old.dtype, old.shape)), writer.cast(new, old.dtype)
    new = writer.broadcast(new, part.shape)
    new = new if new.strides[-1:] == (1,) else writer.dense(new)  # so that whole rows are copied
    described = calls.Result(result.number, old.dtype, list(map(writer.size, part.shape)))
    writer.emit(
        calls.Scatter(described, "set", writer.value(old), writer.operand(part), writer.operand(new), [], False)
    )
    return result


@computes(*filter(callable, _WRITES))
def overwrite(writer: Writer, node: fx.Node) -> Strided:
    old, new = writer.view(operand(node)), writer.view(operand(node, "src"))
    if node.target is aten.slice_scatter.default and new.shape == old.shape:
        return writer.cast(new, old.dtype)
    is_select = node.target is aten.select_scatter.default
    if is_select and old.shape[argument(node, "dim")] == 1 and argument(node, "index") in (0, -1):
        new = writer.broadcast(writer.cast(new, old.dtype), _select(writer, node, old, ()).shape)
        return writer.reshape(new, old.shape)
    return _overwritten(writer, old, lambda whole: _WRITES[node.target](writer, node, whole, new.shape), new)


def _storage(writer: Writer, node: fx.Node) -> tuple[Strided, Size]:
    """The memory that a tensor has in eager, as a vector, and the storage offset at which that vector starts."""
    while is_alias(node) and is_tensor(base := operand(node)) and dtype_of(base) == dtype_of(node):
        if tensor_of(base).untyped_storage() is not tensor_of(node).untyped_storage():
            break
        node = base
    view, strides, count = writer.view(node), list(map(expression_of, tensor_of(node).stride())), 1
    order, left = [dim for dim, size in enumerate(view.shape) if size == 1], set(range(len(strides)))
    while left := left.difference(order):
        if (dim := next((dim for dim in left if strides[dim] == count), None)) is None:
            raise NoKernel("it reads memory that has gaps")
        order, count = [dim, *order], count * view.shape[dim]
    flat = writer.dense(writer.reshape(view.permuted(order), [count]))
    return flat, expression_of(tensor_of(node).storage_offset())


@computes(aten.as_strided.default, aten.as_strided_scatter.default)
def as_strided(writer: Writer, node: fx.Node) -> Strided:
    (memory, start), x = _storage(writer, operand(node)), tensor_of(operand(node))
    own_offset, given = expression_of(x.storage_offset()), argument(node, "storage_offset")

    def part_of(whole: Strided) -> Strided:
        sizes, strides = (map(size_of, argument(node, name)) for name in ("size", "stride"))
        return whole.restrided(sizes, strides, (own_offset if given is None else size_of(given)) - start)

    if node.target is aten.as_strided.default:
        return part_of(memory)
    memory = _overwritten(writer, memory, part_of, writer.view(operand(node, "src")))
    return memory.restrided(shape_of(node), map(expression_of, x.stride()), own_offset - start)


@computes(aten.cat.default)
def cat(writer: Writer, node: fx.Node) -> Strided:
    parts = [
        writer.cast(writer.view(part), dtype_of(node)) for part in parts_of(node) if rank_of(part) == rank_of(node)
    ]
    return writer.joined(parts, cat_dim(node), shape_of(node))


@computes(aten.constant_pad_nd.default, aten.pad.default)
def pad(writer: Writer, node: fx.Node) -> Strided:
    """A negative width crops."""
    if argument(node, "mode") not in (None, "constant"):
        raise NoKernel("it is not padding with a constant")
    widths = [sympy.sympify(size_of(width)) for width in argument(node, "pad")]
    view, filler = writer.view(operand(node)), writer.view(argument(node, "value") or 0, dtype_of(node))
    for dim, *ends in zip(reversed(range(rank_of(node))), widths[::2], widths[1::2]):
        before, after, total = *(sympy.Max(width, 0) for width in ends), shape_of(node)[dim]
        view = view.narrowed(dim, before - ends[0], view.shape[dim] + sum(ends) - before - after)
        shapes = [(*view.shape[:dim], size, *view.shape[dim + 1 :]) for size in (before, after, total)]
        view = writer.joined([filler.expanded(shapes[0]), view, filler.expanded(shapes[1])], dim, shapes[2])
    return view


@computes(*_ZEROS, *_ONES, *_FULL)
def fill(writer: Writer, node: fx.Node) -> Strided:
    given = argument(node, "s" if node.target is aten.scalar_tensor.default else "fill_value")
    return writer.view(given if node.target in _FULL else int(node.target in _ONES), dtype_of(node)).expanded(
        shape_of(node)
    )


@computes(aten.copy.default, aten.fill.Scalar, aten.fill.Tensor)
def replace(writer: Writer, node: fx.Node) -> Strided:
    return writer.cast(writer.view(node.args[1], dtype_of(node)), dtype_of(node)).expanded(shape_of(node))


@computes(aten.diff.default)
def diff(writer: Writer, node: fx.Node) -> Strided:
    dtype, shape, count = dtype_of(node), shape_of(node), argument(node, "n")
    dim = argument(node, "dim") % len(shape)
    given = (argument(node, name) for name in (("prepend", "self", "append") if count else ("self",)))
    parts = [writer.cast(writer.view(each), dtype) for each in given if each]
    whole = (*shape[:dim], sum(part.shape[dim] for part in parts), *shape[dim + 1 :])
    view = writer.joined(parts, dim, whole) if len(parts) > 1 else parts[0]
    for left in reversed(range(count)):
        size = shape[dim] if not left else sympy.Max(view.shape[dim] - 1, 0)
        later, earlier = view.narrowed(dim, 1, size), view.narrowed(dim, 0, size)
        view = writer.map("sub", dtype, dtype, later.shape, later, earlier)
    return view


@computes(aten.split_with_sizes.default, aten.split.Tensor)
def split(writer: Writer, node: fx.Node) -> list[Strided]:
    source, parts = writer.view(operand(node)), []
    dim, start = argument(node, "dim") % len(source.shape), 0
    for part in value(node):
        parts.append(source.restrided(map(expression_of, part.shape), source.strides, start * source.strides[dim]))
        start += parts[-1].shape[dim]
    writer.require_equal(
        writer.size(start),
        writer.size(source.shape[dim]),
        "the batch does not fit the model's shapes: the sizes of a split do not add up",
    )
    return parts


@computes(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(writer: Writer, node: fx.Node) -> Strided:
    start, step = argument(node, "start") or 0, argument(node, "step") or 1
    shape, dtype = shape_of(node), dtype_of(node)
    if not any(isinstance(value(each), float | torch.SymFloat) for each in (start, step)):
        return writer.cast(writer.arange(shape, size_of(start), size_of(step)), dtype)
    within = torch.float64 if dtype.is_floating_point else torch.int64
    distances = writer.map("mul", within, within, shape, writer.arange(shape, 0), writer.view(step, within))
    return writer.map("add", within, dtype, shape, distances, writer.view(start, within))
