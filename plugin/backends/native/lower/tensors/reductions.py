"""Sums, extremes, running totals, softmax, sorting and products, along dimensions whose sizes may vary."""

import sys
from typing import Any

import sympy
import torch
from torch import fx

from recexport.backends.native.lower.tensors.writer import NoKernel, Strided, Writer, computes, size_of
from recexport.backends.native.plan import calls
from recexport.ir.nodes import INDEX_TYPES, argument, dtype_of, operand, rank_of, shape_of
from recexport.ir.rows import MATMULS, SOFTMAXES, reduced_dims
from recexport.ir.views import Size, broadcast_shape
from recexport.ops import fused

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


def widened(writer: Writer, view: Strided) -> Strided:
    """In float32 or int64, which hold it exactly."""
    if view.dtype not in (torch.float32, torch.bool, torch.uint8, torch.int8, torch.int16, *INDEX_TYPES):
        raise NoKernel(f"it computes in {view.dtype}")
    return view if view.dtype == torch.float32 else writer.cast(view, torch.int64)


def fold(writer: Writer, function: str, view: Strided, dim: int, keeps_shape: bool = False) -> Strided:
    view = widened(writer, view)
    out = writer.define(view.dtype, view.shape if keeps_shape else view.shape[:dim] + view.shape[dim + 1 :])
    writer.emit(calls.Fold(out.number, function, writer.value(view), dim), out)
    return out


def _folded(writer: Writer, function: str, view: Strided, dims: list[int]) -> Strided:
    """Over these dimensions, which are in rising order."""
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
    source = writer.cast(source, torch.bool if is_logic else dtype_of(node))
    takes_all = given is None or (not given and node.target not in (aten.any.dims, aten.all.dims))
    dims = [given] if isinstance(given, int) else range(rank) if takes_all else given
    dims = sorted(dim % rank for dim in dims) if rank else []
    count = writer.arange((), sympy.prod(source.shape[dim] for dim in dims)) if function in ("mean", "all") else None
    found = _folded(writer, "sum" if function in ("any", "all", "mean") else function, source, dims)
    if function == "mean" and count:
        found = writer.map("div", torch.float32, torch.float32, found.shape, found, count)
    elif is_logic:
        found = writer.map(
            "eq" if count else "ne", torch.int64, dtype_of(node), found.shape, found, count or writer.view(0)
        )
    return writer.reshape(writer.cast(found, dtype_of(node)), shape_of(node))


@computes(fused.sum_product)
def sum_product(writer: Writer, node: fx.Node) -> Strided:
    if (dtype := dtype_of(node)) not in (torch.float32, torch.int64):
        raise NoKernel(f"it computes in {dtype}")
    a, b = (writer.view(argument(node, name)) for name in "ab")
    terms = writer.map("mul", dtype, dtype, broadcast_shape([a.shape, b.shape]), a, b)
    return writer.reshape(_folded(writer, "sum", terms, reduced_dims(node)), shape_of(node))


def _along(writer: Writer, node: fx.Node, dtype: torch.dtype | None = None) -> tuple[Strided, int]:
    """The operand, with at least one dimension, and the dimension that the node works along."""
    view, dim = writer.view(operand(node)), argument(node, "dim")
    view = writer.reshape(view, [sympy.prod(view.shape)]) if dim is None or not view.shape else view
    return writer.cast(view, dtype or view.dtype), (dim or 0) % len(view.shape)


@computes(aten.cumsum.default, aten.cumprod.default)
def running(writer: Writer, node: fx.Node) -> Strided:
    if dtype_of(node) == torch.bool:
        raise NoKernel("it computes in booleans")
    function = "cumsum" if node.target is aten.cumsum.default else "cumprod"
    totals = fold(writer, function, *_along(writer, node, dtype_of(node)), keeps_shape=True)
    return writer.reshape(writer.cast(totals, dtype_of(node)), shape_of(node))


@computes(*SOFTMAXES)
def softmax(writer: Writer, node: fx.Node) -> Strided:
    if dtype_of(node) != torch.float32:
        raise NoKernel(f"it computes in {dtype_of(node)}")
    view, dim = _along(writer, node, torch.float32)
    function = "safe_softmax" if node.target is aten._safe_softmax.default else "softmax"
    found = fold(writer, function, view.moved(dim, -1), len(view.shape) - 1, keeps_shape=True)
    return writer.reshape(found.moved(-1, dim), shape_of(node))


def _best(writer: Writer, node: fx.Node, k: Size | None, **options: Any) -> list[Strided]:
    """The first `k` along the node's dimension, or all of them, and their indices."""
    view, dim = _along(writer, node)
    rows = widened(writer, view.moved(dim, -1))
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


@computes(*MATMULS)
def matmul(writer: Writer, node: fx.Node) -> Strided:
    left, right = (writer.view(each) for each in node.args)
    if dtype_of(node) != torch.float32 or min(len(left.shape), len(right.shape)) < 2:
        raise NoKernel("it is no product of matrices of float32")
    *stack, rows, columns = shape = shape_of(node)
    depth = left.shape[-1]
    left = left if left.strides[-1] == 1 else writer.dense(left)
    right = right if 1 in right.strides[-2:] else writer.dense(right)
    left, right = left.expanded((*stack, rows, depth)), right.expanded((*stack, depth, columns))
    operands = writer.operand(left), writer.operand(right)
    return writer.call(calls.Matmul, torch.float32, shape, *operands, writer.size(depth))


@computes(fused.retrieval)
def retrieval(writer: Writer, node: fx.Node) -> list[Strided]:
    rows, k, constants = writer.view(operand(node)), argument(node, "k"), writer.function.constants
    weight, bias = constants.of_node(operand(node, "weight")), argument(node, "bias")
    writer.function.tables.constants_read.add(weight)
    values, indices = (writer.define(dtype, (rows.shape[0], k)) for dtype in (torch.float32, torch.int64))
    source = calls.TokenRows(writer.value(rows))
    call = calls.Retrieval(values.number, indices.number, source, weight, bias and constants.of_node(bias), k)
    writer.emit(call, values, indices)
    return [values, indices]
