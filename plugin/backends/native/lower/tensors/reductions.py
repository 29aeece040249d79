"""Sums, extremes, running totals, softmax, sorting and products, along dimensions whose sizes may vary."""

import sys
from typing import Any

import sympy
import torch
from torch import fx

from recexport.backends.native.lower.tensors.writer import Strided, Writer, compute_type, computes, size_of
from recexport.backends.native.plan import calls
from recexport.ir.axes.table import MATMULS, SOFTMAXES, reduced_dims
from recexport.ir.nodes import argument, aten_name, dtype_of, operand, outputs_of, rank_of, shape_of
from recexport.ir.views import Size, broadcast_shape
from recexport.ops import fused
from recexport.ops.native.library import MAX_RANK

aten = torch.ops.aten
_LEAST_FOR_RADIX_SORT = 1 << 15
_REDUCTIONS: dict[Any, str] = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), "sum"),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), "mean"),
    **dict.fromkeys((aten.prod.default, aten.prod.dim_int), "prod"),
    **dict.fromkeys((aten.any.default, aten.any.dim, aten.any.dims), "any"),
    **dict.fromkeys((aten.amax.default, aten.max.default), "amax"),
    **dict.fromkeys((aten.amin.default, aten.min.default), "amin"),
    **dict.fromkeys((aten.all.default, aten.all.dim, aten.all.dims), "all"),
}


def fold(writer: Writer, function: str, view: Strided, dim: int, keeps_shape: bool = False) -> Strided:
    """The result is in the view's compute type."""
    shape = view.shape if keeps_shape else view.shape[:dim] + view.shape[dim + 1 :]
    if len(view.shape) > MAX_RANK:
        flat = writer.around(view, dim)
        flat = writer.reshape(flat, flat.shape[:2]) if dim + 1 == len(view.shape) else flat
        return writer.reshape(fold(writer, function, flat, 1, keeps_shape), shape)
    out = writer.define(compute_type(view.dtype), shape)
    writer.emit(calls.Fold(out.number, function, writer.value(view), dim), out)
    return out


def _for_folding(writer: Writer, view: Strided, dtype: torch.dtype) -> Strided:
    """The view in this type, unless `fold` itself widens it to that."""
    return view if not view.dtype.is_complex and compute_type(view.dtype) == dtype else writer.cast(view, dtype)


def _folded(writer: Writer, function: str, view: Strided, dims: list[int]) -> Strided:
    """Reduce over these dimensions, which are in rising order."""
    first = dims[0] if dims and dims[-1] - dims[0] < len(dims) else len(view.shape) - len(dims)
    order = [dim for dim in range(len(view.shape)) if dim not in dims]
    order[first:first] = dims
    view = view.permuted(order)
    shape = (*view.shape[:first], sympy.prod(view.shape[first : first + len(dims)]), *view.shape[first + len(dims) :])
    return fold(writer, function, writer.reshape(view, shape), first)


@computes(*_REDUCTIONS)
def reduce(writer: Writer, node: fx.Node) -> Strided:
    source, function, given = writer.view(operand(node)), _REDUCTIONS[node.target], argument(node, "dim")
    is_logic, rank = dtype_of(node) == torch.bool or function in ("any", "all"), len(source.shape)
    source = _for_folding(writer, source, torch.bool if is_logic else dtype_of(node))
    takes_all = given is None or (not given and node.target not in (aten.any.dims, aten.all.dims))
    dims = [given] if isinstance(given, int) else range(rank) if takes_all else given
    dims = sorted(dim % rank for dim in dims) if rank else []
    count = writer.arange((), sympy.prod(source.shape[dim] for dim in dims)) if function in ("mean", "all") else None
    found = _folded(writer, "sum" if function in ("any", "all", "mean") else function, source, dims)
    if function == "mean" and count:
        found = writer.map("div", found.dtype, found.dtype, found.shape, found, count)
    elif is_logic:
        found = writer.map(
            "eq" if count else "ne", torch.int64, dtype_of(node), found.shape, found, count or writer.view(0)
        )
    return writer.reshape(writer.cast(found, dtype_of(node)), shape_of(node))


@computes(fused.sum_product)
def sum_product(writer: Writer, node: fx.Node) -> Strided:
    dtype, (a, b) = dtype_of(node), (writer.view(argument(node, name)) for name in "ab")
    terms = writer.map("mul", dtype, compute_type(dtype), broadcast_shape([a.shape, b.shape]), a, b)
    return writer.reshape(writer.cast(_folded(writer, "sum", terms, reduced_dims(node)), dtype), shape_of(node))


def _along(writer: Writer, node: fx.Node, dtype: torch.dtype | None = None) -> tuple[Strided, int]:
    """The operand, with at least one dimension, and the dimension that the node works along."""
    view, dim = writer.view(operand(node)), argument(node, "dim")
    view = writer.reshape(view, [sympy.prod(view.shape)]) if dim is None or not view.shape else view
    return writer.cast(view, dtype or view.dtype), (dim or 0) % len(view.shape)


@computes(aten.cumsum.default, aten.cumprod.default, aten.logcumsumexp.default)
def running(writer: Writer, node: fx.Node) -> Strided:
    view, dim = _along(writer, node)
    totals = fold(writer, aten_name(node), _for_folding(writer, view, dtype_of(node)), dim, keeps_shape=True)
    return writer.reshape(writer.cast(totals, dtype_of(node)), shape_of(node))


@computes(aten.cummax.default, aten.cummin.default)
def running_extreme(writer: Writer, node: fx.Node) -> list[Strided]:
    """An index is that of the last element so far that was the extreme, or a NaN."""
    view, dim = _along(writer, node)
    shape, dtype = view.shape, view.dtype
    found = [extremes := fold(writer, aten_name(node), view, dim, keeps_shape=True)]
    if 1 in outputs_of(node):
        places = writer.arange([shape[dim]], 0).restrided(shape, [int(at == dim) for at in range(len(shape))])
        is_extreme = writer.map("eq", dtype, torch.bool, shape, view, extremes)
        is_nan = writer.map("ne", dtype, torch.bool, shape, view, view)
        is_taken = writer.map("or", torch.int64, torch.bool, shape, is_extreme, is_nan)
        taken = writer.map("mul", torch.int64, torch.int64, shape, places, is_taken)
        found.append(fold(writer, "cummax", taken, dim, keeps_shape=True))
    return [writer.reshape(each, shape_of(operand(node))) for each in (writer.cast(extremes, dtype), *found[1:])]


@computes(*SOFTMAXES)
def softmax(writer: Writer, node: fx.Node) -> Strided:
    view, dim = _along(writer, node, dtype_of(node))
    function = "safe_softmax" if node.target is aten._safe_softmax.default else "softmax"
    found = fold(writer, function, view.moved(dim, -1), len(view.shape) - 1, keeps_shape=True)
    return writer.reshape(writer.cast(found, dtype_of(node)).moved(-1, dim), shape_of(node))


def _best(writer: Writer, node: fx.Node, k: Size | None, **options: Any) -> list[Strided]:
    """The first `k` in sorted order along the node's dimension, or all of them, and their indices."""
    view, dim = _along(writer, node)
    rows = writer.widened(view.moved(dim, -1))
    shape = (*rows.shape[:-1], rows.shape[-1] if k is None else k)
    values, indices = writer.define(rows.dtype, shape), writer.define(torch.int64, shape)
    call = calls.TopK(values.number, indices.number, writer.value(rows), writer.size(shape[-1]), **options)
    writer.emit(call, values, indices)
    found = [writer.cast(values, view.dtype).moved(-1, dim), indices.moved(-1, dim)]
    return found if rank_of(operand(node)) else [writer.reshape(each, ()) for each in found]


@computes(aten.topk.default)
def top_k(writer: Writer, node: fx.Node) -> list[Strided]:
    options = {name: bool(argument(node, name)) for name in ("largest", "sorted")}
    return _best(writer, node, size_of(argument(node, "k")), **options)


@computes(fused.largest)
def largest(writer: Writer, node: fx.Node) -> Strided:
    return _best(writer, node, argument(node, "k"), largest=True)[0]


@computes(aten.sort.default, aten.sort.stable, fused.first_sorted)
def sort(writer: Writer, node: fx.Node) -> list[Strided]:
    """Unless it must be stable, torch's sort is std::sort, or a radix sort of a long vector of integers."""
    x, descending = operand(node), bool(argument(node, "descending"))
    by_radix = rank_of(x) == 1 and not descending and not dtype_of(x).is_floating_point and dtype_of(x) != torch.bool
    introsort = 0 if argument(node, "stable") else _LEAST_FOR_RADIX_SORT - 1 if by_radix else sys.maxsize
    return _best(writer, node, argument(node, "k"), largest=descending, stable=True, introsort=introsort)


@computes(aten.max.dim, aten.min.dim, aten.argmax.default, aten.argmin.default)
def extreme(writer: Writer, node: fx.Node) -> Strided | list[Strided]:
    found = _best(
        writer, node, 1, largest=node.target in (aten.max.dim, aten.argmax.default), stable=True, takes_nan=True
    )
    if node.target in (aten.argmax.default, aten.argmin.default):
        return writer.reshape(found[1], shape_of(node))
    dim = argument(node, "dim") % max(len(shape := found[0].shape), 1)
    return (
        found if argument(node, "keepdim") else [writer.reshape(each, shape[:dim] + shape[dim + 1 :]) for each in found]
    )


def _type_of_product(dtype: torch.dtype, depth: Size) -> torch.dtype:
    """A float type, which is the quickest, if it holds each sum of `depth` products exactly."""
    if not dtype.is_floating_point and not dtype.is_complex and isinstance(depth, int):
        for exact, bits in ((torch.float32, 24), (torch.float64, 53)):
            if depth << 2 * (8 * dtype.itemsize - dtype.is_signed) <= 1 << bits:
                return exact
    return compute_type(dtype)


@computes(*MATMULS, aten.mm.default, aten.mm.dtype, aten._int_mm.default)
def matmul(writer: Writer, node: fx.Node) -> Strided:
    left, right = (writer.view(each) for each in node.args[:2])
    depth = left.shape[-1]
    dtype = _type_of_product(min(left.dtype, right.dtype, key=lambda each: each.is_signed), depth)
    left = writer.cast(left if left.shape[1:] else writer.reshape(left, (1, depth)), dtype)
    right = writer.cast(right if right.shape[1:] else writer.reshape(right, (depth, 1)), dtype)
    left = left if left.strides[-1] == 1 else writer.dense(left)
    right = right if 1 in right.strides[-2:] else writer.dense(right)
    stack, rows, columns = broadcast_shape([left.shape[:-2], right.shape[:-2]]), left.shape[-2], right.shape[-1]
    left, right = left.expanded((*stack, rows, depth)), right.expanded((*stack, depth, columns))
    if len(left.shape) > MAX_RANK:
        stack = (sympy.prod(stack),)
        left, right = (writer.reshape(each, (*stack, *each.shape[-2:])) for each in (left, right))
    operands = writer.operand(left), writer.operand(right)
    found = writer.call(calls.MatmulCall, dtype, (*stack, rows, columns), *operands, writer.size(depth))
    # An integer wraps as it is narrowed, where a float would overflow.
    found = writer.cast(writer.cast(found, compute_type(dtype_of(node))), dtype_of(node))
    return writer.reshape(found, shape_of(node))


@computes(fused.retrieval)
def retrieval(writer: Writer, node: fx.Node) -> list[Strided]:
    rows, k, constants = writer.view(operand(node)), argument(node, "k"), writer.function.constants
    weight, bias = constants.of_node(operand(node, "weight")), argument(node, "bias")
    writer.function.tables.constants_read.add(weight)
    values, indices = (writer.define(dtype, (rows.shape[0], k)) for dtype in (torch.float32, torch.int64))
    source = calls.RowsByToken(writer.value(rows))
    call = calls.Retrieval(values.number, indices.number, source, weight, bias and constants.of_node(bias), k)
    writer.emit(call, values, indices)
    return [values, indices]
