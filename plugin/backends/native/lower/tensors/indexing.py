"""Reading and writing at indices that depend on the request."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from recexport.backends.native.lower.tensors.reductions import widened
from recexport.backends.native.lower.tensors.writer import NoKernel, Strided, Writer, computes
from recexport.backends.native.plan import calls
from recexport.ir.nodes import INDEX_TYPES, argument, dtype_of, operand, shape_of
from recexport.ir.views import Size, broadcast_shape

aten = torch.ops.aten


class _Indexed(NamedTuple):
    """Elements of a tensor, in this shape: `strides` walk it, and `indices` move along its other dimensions."""

    shape: tuple[Size, ...]
    strides: Sequence[Size]
    indices: dict[int, Strided]
    wraps: bool = False  # whether a negative index counts from the end

    def walked(self, writer: Writer, whole: Strided) -> calls.Operand:
        return writer.operand(whole.restrided(self.shape, self.strides))

    def indexes(self, writer: Writer, whole: Strided) -> list[calls.Index]:
        if any(index.dtype not in INDEX_TYPES for index in self.indices.values()):
            raise NoKernel("it indexes by a mask")
        return [
            calls.Index(
                writer.operand(writer.broadcast(index, self.shape)),
                writer.size(whole.shape[dim]),
                writer.size(whole.strides[dim]),
            )
            for dim, index in self.indices.items()
        ]


def _followed_by(index: Strided, dims: int) -> Strided:
    return index.restrided((*index.shape, *[1] * dims), (*index.strides, *[0] * dims))


def _along(writer: Writer, whole: Strided, dim: int, index: Strided, is_vector: bool) -> _Indexed:
    """As `index_select` has it if the index `is_vector`, and else as `gather` does."""
    if not (rank := len(whole.shape)) or len(index.shape) > rank or (len(index.shape) < rank and not is_vector):
        raise NoKernel("it has no dimensions")
    dim, shape = dim % rank, index.shape
    if is_vector:
        index, shape = (
            _followed_by(index, rank - dim - 1),
            (*whole.shape[:dim], *(shape or [1]), *whole.shape[dim + 1 :]),
        )
    for other in range(rank):
        if other != dim and shape[other] != whole.shape[other]:
            writer.require_below(shape[other], whole.shape[other] + 1)
    return _Indexed(shape, [0 if at == dim else stride for at, stride in enumerate(whole.strides)], {dim: index})


def _by_several(writer: Writer, whole: Strided, given: Sequence[fx.Node | None]) -> _Indexed:
    indices = {dim: writer.view(each) for dim, each in enumerate(given) if each is not None}
    kept = [dim for dim in range(len(whole.shape)) if dim not in indices]
    shape, strides = [whole.shape[dim] for dim in kept], [whole.strides[dim] for dim in kept]
    # Indices that are not neighbours move to the front.
    first = min(indices) if max(indices) - min(indices) < len(indices) else 0
    shape[first:first] = own = broadcast_shape([each.shape for each in indices.values()])
    strides[first:first] = [0] * len(own)
    return _Indexed(
        tuple(shape), strides, {dim: _followed_by(each, len(kept) - first) for dim, each in indices.items()}, True
    )


def _gathered(writer: Writer, source: Strided, indexed: _Indexed) -> Strided:
    if source.space == "constant":
        writer.function.tables.constants_read.add(source.number)
    walked, indexes = indexed.walked(writer, source), indexed.indexes(writer, source)
    return writer.call(calls.Gather, source.dtype, indexed.shape, walked, indexes, indexed.wraps)


@computes(aten.gather.default, aten.index_select.default)
def gather(writer: Writer, node: fx.Node) -> Strided:
    source, index = writer.view(operand(node)), writer.view(operand(node, "index"))
    return _gathered(
        writer, source, _along(writer, source, argument(node, "dim"), index, node.target is aten.index_select.default)
    )


@computes(aten.index.Tensor)
def index(writer: Writer, node: fx.Node) -> Strided:
    source = writer.view(operand(node))
    return _gathered(writer, source, _by_several(writer, source, argument(node, "indices")))


@computes(aten.flip.default)
def flip(writer: Writer, node: fx.Node) -> Strided:
    view = writer.view(operand(node))
    for dim in argument(node, "dims") if view.shape else ():
        backwards = writer.arange([view.shape[dim]], view.shape[dim] - 1, -1)
        view = _gathered(writer, view, _along(writer, view, dim, backwards, True))
    return view


_COMBINES: dict[Any, str] = {aten.scatter_add.default: "sum", aten.index_add.default: "sum"}
_BY_VECTOR = (aten.index_add.default, aten.index_copy.default, aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)


@computes(
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.scatter_reduce.two, aten.index_put.default),
    *_BY_VECTOR,
)
def scatter(writer: Writer, node: fx.Node) -> Strided:
    function = "sum" if argument(node, "accumulate") else argument(node, "reduce") or _COMBINES.get(node.target, "set")
    if function == "mean":
        raise NoKernel("it averages what it writes")
    old, dtype = writer.view(operand(node)), dtype_of(node)
    given = next(
        each for each in (argument(node, name) for name in ("src", "source", "values", "value")) if each is not None
    )
    updates = writer.cast(writer.view(given, dtype), dtype)
    if function != "set":
        old, updates = widened(writer, old), widened(writer, updates)
    if (alpha := argument(node, "alpha")) not in (None, 1):
        updates = writer.map("mul", old.dtype, old.dtype, updates.shape, updates, writer.view(alpha, old.dtype))
    whole = Strided.whole("value", -1, old.dtype, old.shape)
    if node.target is aten.index_put.default:
        indexed = _by_several(writer, whole, argument(node, "indices"))
        while len(updates.shape) > len(indexed.shape) and updates.shape[0] == 1:
            updates = writer.reshape(updates, updates.shape[1:])
    else:
        indexed = _along(
            writer, whole, argument(node, "dim"), writer.view(operand(node, "index")), node.target in _BY_VECTOR
        )
        indexed = indexed._replace(wraps=node.target in _BY_VECTOR[2:])
        if len(updates.shape) == len(indexed.shape):  # it may be larger than the index
            for wanted, size in zip(indexed.shape, updates.shape):
                writer.require_below(wanted, size + 1)
            updates = updates.restrided(indexed.shape, updates.strides)

    def written(source: Strided, function: str, updates: Strided) -> Strided:
        result = writer.define(source.dtype, source.shape)
        call = calls.Scatter(
            calls.Result(result.number, result.dtype, list(map(writer.size, indexed.shape))),
            function,
            source=writer.value(source),
            target=indexed.walked(writer, result),
            updates=writer.operand(writer.broadcast(updates, indexed.shape)),
            indexes=indexed.indexes(writer, result),
            wraps=indexed.wraps,
        )
        writer.emit(call)
        return result

    if argument(node, "include_self") is False:
        neutral = {"sum": 0, "prod": 1}.get(function)
        old = written(old, "set", updates if neutral is None else writer.view(neutral, old.dtype))
    return writer.cast(written(old, function, updates), dtype)


@computes(aten.searchsorted.Tensor, aten.bucketize.Tensor)
def search_sorted(writer: Writer, node: fx.Node) -> Strided:
    bounds, keys = (
        writer.view(argument(node, "sorted_sequence") or argument(node, "boundaries")),
        writer.view(argument(node, "self")),
    )
    if argument(node, "sorter") or not bounds.shape:
        raise NoKernel("its values are not in order")
    common, rows = torch.promote_types(bounds.dtype, keys.dtype), sympy.prod(bounds.shape[:-1])
    shapes = (rows, bounds.shape[-1]), (rows, sympy.prod(keys.shape[len(bounds.shape) - 1 :]))
    values = [
        writer.value(writer.reshape(widened(writer, writer.cast(each, common)), shape))
        for each, shape in zip((bounds, keys), shapes)
    ]
    is_right = bool(argument(node, "right")) or argument(node, "side") == "right"
    found = writer.define(torch.int64, shapes[1])
    writer.emit(calls.SearchSorted(found.number, values[0], values[1], is_right), found)
    return writer.reshape(writer.cast(found, dtype_of(node)), shape_of(node))
