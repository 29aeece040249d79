"""Views, joins, and tensors that are made from sizes alone."""

import sympy
import torch
from torch import fx

from recexport.backends.native.lower.tensors.writer import NoKernel, Strided, Writer, computes, size_of
from recexport.internals import expression_of
from recexport.ir.nodes import RESHAPES, argument, cat_dim, dtype_of, operand, parts_of, rank_of, shape_of, value
from recexport.ir.rows import permutation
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


@computes(aten.slice.Tensor)
def narrow(writer: Writer, node: fx.Node) -> Strided:
    source, dim = writer.view(operand(node)), argument(node, "dim") % rank_of(node)
    start = sympy.Max(_from_the_front(size_of(argument(node, "start") or 0), source.shape[dim]), 0)
    strides = list(source.strides)
    strides[dim] *= size_of(argument(node, "step"))
    return source.restrided(shape_of(node), strides, start * source.strides[dim])


@computes(aten.select.int)
def select(writer: Writer, node: fx.Node) -> Strided:
    source = writer.view(operand(node)).moved(argument(node, "dim"), 0)
    index = _from_the_front(size_of(argument(node, "index")), size := source.shape[0])
    writer.require_below(index, size)
    return source.restrided(source.shape[1:], source.strides[1:], index * source.strides[0])


@computes(aten.cat.default)
def cat(writer: Writer, node: fx.Node) -> Strided:
    parts = [
        writer.cast(writer.view(part), dtype_of(node)) for part in parts_of(node) if rank_of(part) == rank_of(node)
    ]
    return writer.joined(parts, cat_dim(node), shape_of(node))


@computes(aten.select_scatter.default, aten.slice_scatter.default)
def overwrite(writer: Writer, node: fx.Node) -> Strided:
    old, dim = writer.view(operand(node)), argument(node, "dim") % rank_of(node)
    new, size = writer.cast(writer.view(operand(node, "src")), old.dtype), old.shape[dim]
    if node.target is aten.select_scatter.default:
        writer.require_below(start := _from_the_front(size_of(argument(node, "index")), size), size)
        new = writer.reshape(new, (*old.shape[:dim], 1, *old.shape[dim + 1 :]))
    elif new.shape == old.shape:
        return new
    elif argument(node, "step") != 1:
        raise NoKernel("it writes with gaps")
    else:
        start = sympy.Min(sympy.Max(_from_the_front(size_of(argument(node, "start") or 0), size), 0), size)

    def part(first: Size, count: Size) -> Strided:
        return old.restrided((*old.shape[:dim], count, *old.shape[dim + 1 :]), old.strides, first * old.strides[dim])

    stop = start + new.shape[dim]
    return writer.joined([part(0, start), new, part(stop, size - stop)], dim, old.shape)


@computes(aten.constant_pad_nd.default, aten.pad.default)
def pad(writer: Writer, node: fx.Node) -> Strided:
    widths = [sympy.sympify(size_of(width)) for width in argument(node, "pad")]
    if argument(node, "mode") not in (None, "constant") or not all(width.is_nonnegative for width in widths):
        raise NoKernel("it is not padding with a constant")
    view, filler = writer.view(operand(node)), writer.view(argument(node, "value") or 0, dtype_of(node))
    for dim, before, after in zip(reversed(range(rank_of(node))), widths[::2], widths[1::2]):
        shapes = [(*view.shape[:dim], size, *view.shape[dim + 1 :]) for size in (before, after, shape_of(node)[dim])]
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
    dtype, dim, shape = dtype_of(node), argument(node, "dim") % rank_of(node), shape_of(node)
    if argument(node, "n") != 1 or dtype not in (torch.float32, torch.int32, torch.int64):
        raise NoKernel("it is no plain difference")
    parts = [
        writer.cast(writer.view(each), dtype)
        for each in (argument(node, name) for name in ("prepend", "self", "append"))
        if each
    ]
    whole = (*shape[:dim], sum(part.shape[dim] for part in parts), *shape[dim + 1 :])
    view = writer.joined(parts, dim, whole) if len(parts) > 1 else parts[0]
    return writer.map(
        "sub",
        dtype,
        dtype,
        shape,
        view.restrided(shape, view.strides, view.strides[dim]),
        view.restrided(shape, view.strides),
    )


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
    start, step = size_of(argument(node, "start") or 0), size_of(argument(node, "step") or 1)
    return writer.cast(writer.arange(shape_of(node), start, step), dtype_of(node))
