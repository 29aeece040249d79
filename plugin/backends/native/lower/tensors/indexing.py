"""Reading and writing at indices that depend on the request."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from recexport.backends.native.lower.tensors.writer import NoKernel, Strided, Writer, computes
from recexport.backends.native.plan import calls
from recexport.ir.formulas import common_type
from recexport.ir.nodes import INDEX_TYPES, argument, arguments, dtype_of, operand, shape_of
from recexport.ir.views import Size, broadcast_shape

aten = torch.ops.aten


class _Indexed(NamedTuple):
    """The elements that indices select from a tensor, arranged in `shape`.

    `strides` walk the tensor's other dimensions, and `indices` has an index tensor for each indexed one.
    """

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


def _with_a_dimension(view: Strided) -> Strided:
    """torch indexes a tensor of no dimensions, and by one, as if it were a vector."""
    return view if view.shape else view.restrided([1], [1])


def _along(writer: Writer, whole: Strided, dim: int, index: Strided, is_vector: bool) -> _Indexed:
    """Indexing along one dimension: as in `index_select` if the index `is_vector`, and else as in `gather`."""
    dim, rank, shape = dim % len(whole.shape), len(whole.shape), index.shape
    if is_vector:
        index, shape = (
            _followed_by(index, rank - dim - 1),
            (*whole.shape[:dim], *shape, *whole.shape[dim + 1 :]),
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
    source, index = (_with_a_dimension(writer.view(each)) for each in (operand(node), operand(node, "index")))
    indexed = _along(writer, source, argument(node, "dim"), index, node.target is aten.index_select.default)
    return writer.reshape(_gathered(writer, source, indexed), shape_of(node))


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
_OLD_NAMES = {"add": "sum", "multiply": "prod"}  # in `scatter(reduce=...)`
_FILLS = (aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
_BY_VECTOR = (aten.index_add.default, aten.index_copy.default, aten.index_reduce.default, *_FILLS)


def _written(writer: Writer, old: Strided, indexed: _Indexed, function: str, updates: Strided) -> Strided:
    result, is_uniform = writer.define(old.dtype, old.shape), set(old.strides) == {0} and 0 not in old.shape
    call = calls.Scatter(
        calls.Result(result.number, result.dtype, list(map(writer.size, indexed.shape))),
        function,
        source=writer.value(old.restrided((), ()) if is_uniform else old),
        target=indexed.walked(writer, result),
        updates=writer.operand(writer.broadcast(updates, indexed.shape)),
        indexes=indexed.indexes(writer, result),
        wraps=indexed.wraps,
        filled=calls.Result(result.number, old.dtype, list(map(writer.size, old.shape))) if is_uniform else None,
    )
    writer.emit(call)
    return result


def _places_written(writer: Writer, node: fx.Node, old: Strided, updates: Strided) -> tuple[_Indexed, Strided]:
    """The elements of a dense copy of `old` that the node writes, and the updates in a shape that fits them."""
    whole = Strided.whole("value", -1, old.dtype, old.shape)
    if node.target is aten.index_put.default:
        indexed = _by_several(writer, whole, argument(node, "indices"))
        while len(updates.shape) > len(indexed.shape) and updates.shape[0] == 1:
            updates = writer.reshape(updates, updates.shape[1:])
        return indexed, updates
    index = _with_a_dimension(writer.view(operand(node, "index")))
    indexed = _along(writer, whole, argument(node, "dim"), index, node.target in _BY_VECTOR)
    if len(updates.shape) == len(indexed.shape):  # it may be larger than the index
        for wanted, size in zip(indexed.shape, updates.shape):
            writer.require_below(wanted, size + 1)
        updates = updates.restrided(indexed.shape, updates.strides)
    return indexed._replace(wraps=node.target in _FILLS), updates


@computes(
    *(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_add.default),
    *(aten.scatter_reduce.two, aten.index_put.default, *_BY_VECTOR),
)
def scatter(writer: Writer, node: fx.Node) -> Strided:
    given, dtype, old = arguments(node), dtype_of(node), _with_a_dimension(writer.view(operand(node)))
    if "index" in given and 0 in shape_of(given["index"]):  # torch then lets it have any rank
        return writer.view(operand(node))
    how = "sum" if given.get("accumulate") else given.get("reduce") or _COMBINES.get(node.target, "set")
    function = "sum" if how == "mean" else _OLD_NAMES.get(how, how)
    new = next(given[name] for name in ("src", "source", "values", "value") if name in given)
    updates = writer.cast(writer.view(new, dtype), dtype)
    if function != "set":
        old, updates = writer.widened(old), writer.widened(updates)
    if (alpha := given.get("alpha", 1)) != 1:
        updates = writer.map("mul", old.dtype, old.dtype, updates.shape, updates, writer.view(alpha, old.dtype))
    indexed, updates = _places_written(writer, node, old, updates)

    def combined(old: Strided, updates: Strided) -> Strided:
        if not given.get("include_self", True):
            neutral = {"sum": 0, "prod": 1}.get(function)
            old = _written(writer, old, indexed, "set", updates if neutral is None else writer.view(neutral, old.dtype))
        return _written(writer, old, indexed, function, updates)

    found = writer.cast(combined(old, updates), dtype)
    if how == "mean":
        counts = combined(writer.literal(1).expanded(old.shape), writer.literal(1))
        found = writer.map("div" if dtype.is_floating_point else "floor_div", dtype, dtype, old.shape, found, counts)
    return writer.reshape(found, shape_of(node))


@computes(aten.searchsorted.Tensor, aten.searchsorted.Scalar, aten.bucketize.Tensor, aten.bucketize.Scalar)
def search_sorted(writer: Writer, node: fx.Node) -> Strided:
    given = arguments(node)
    operands = given.get("sorted_sequence") or given["boundaries"], given["self"]
    common = common_type(*operands)
    bounds, keys = (writer.widened(writer.cast(writer.view(each, common), common)) for each in operands)
    if given.get("sorter") and 0 not in bounds.shape:
        bounds = _gathered(writer, bounds, _along(writer, bounds, -1, writer.view(given["sorter"]), False))
    rows = sympy.prod(bounds.shape[:-1])
    shapes = (rows, bounds.shape[-1]), (rows, sympy.prod(keys.shape[len(bounds.shape) - 1 :]))
    values = [writer.value(writer.reshape(each, shape)) for each, shape in zip((bounds, keys), shapes)]
    found, is_right = writer.define(torch.int64, shapes[1]), bool(given["right"]) or given.get("side") == "right"
    writer.emit(calls.SearchSorted(found.number, values[0], values[1], is_right), found)
    return writer.reshape(writer.cast(found, dtype_of(node)), shape_of(node))
