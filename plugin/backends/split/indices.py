"""Checks on the indices that a model takes from its batch. An engine reads zeros for a bad one, and CUDA aborts."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from recexport.internals import expression_of
from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, arguments, aten_name, dtype_of, is_call, is_view, operand, shape_of, value
from recexport.ir.source import locate_node
from recexport.ops.checks import BAD_BATCH
from recexport.ops.errors import ExportError

aten = torch.ops.aten
GATHERS = (aten.index.Tensor, aten.index_select.default, aten.gather.default)
# By name, for all of their overloads. The first take `indices`, as `x[i, j]` does; the others a `dim` and an `index`.
_BY_INDICES = {"index", "index_put", "_unsafe_index", "_unsafe_index_put"}
_ALONG_A_DIM = {"index_select", "gather", "scatter", "scatter_add", "scatter_reduce"}
_ALONG_A_DIM |= {"index_add", "index_copy", "index_fill", "index_reduce"}
# The argument that holds the indices of each other one.
_OTHERS = {"one_hot": "self", "take": "index", "put": "index", "embedding": "indices"}
_TAKE_NEGATIVES = {*_BY_INDICES, "take", "put", "index_fill"}
_FIND_PLACES = {"argmax", "argmin", "argsort", "topk", "sort", "max", "min", "kthvalue", "median", "mode"}


def indices_of(node: fx.Node) -> Iterator[tuple[int, fx.Node]]:
    """Each integer index tensor of any call, with the dimension that it runs along."""
    name = aten_name(node)
    if name in _ALONG_A_DIM:
        yield argument(node, "dim"), operand(node, "index")
    elif name in _OTHERS and argument(node, "num_classes") != -1:
        yield 0, operand(node, _OTHERS[name])
    dim = 0
    for index in argument(node, "indices") if name in _BY_INDICES else ():
        is_mask = index is not None and value(index).dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield dim, index
        dim += value(index).dim() if is_mask else 1


def index_range(node: fx.Node, dim: int, get: Callable[[Any], Any] = value) -> tuple[Any, Any]:
    """The least index, and one more than the most. `get` gives an argument's value: by default, a fake one."""
    name, source = aten_name(node), get(node.args[0])
    if name == "one_hot":
        return 0, get(argument(node, "num_classes"))
    size = source.numel() if name in ("take", "put") else source.shape[dim] if source.dim() else 1
    return -size if name in _TAKE_NEGATIVES else 0, size


def unviewed(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = operand(node)
    return node


def is_clamped_inside(node: fx.Node, dim: int, index: fx.Node) -> bool:
    if not is_call(index := unviewed(index), aten.clamp.default):
        return False
    low, high, (least, size) = argument(index, "min"), argument(index, "max"), index_range(node, dim)
    return all(isinstance(each, int) for each in (low, high, size)) and least <= low <= high < size


def is_surely_inside(node: fx.Node, dim: int, index: fx.Node) -> bool:
    """Whether the index is a place along a dimension that is no longer, as from `argmax` or `arange`."""
    is_picked = is_call(index := unviewed(index), operator.getitem)
    finder = operand(index) if is_picked else index
    if is_call(finder, aten.arange.default):
        length = shape_of(finder)[0]
    elif aten_name(finder) in _FIND_PLACES and argument(finder, "dim") is not None and (not is_picked or index.args[1]):
        length = shape_of(operand(finder))[argument(finder, "dim")]
    else:
        return False
    size = expression_of(index_range(node, dim)[1])
    return length == size or (isinstance(length, int) and isinstance(size, int) and length <= size)


def size_along(graph: Graph, node: fx.Node, dim: int) -> int | fx.Node:
    if isinstance(size := index_range(node, dim)[1], int):
        return size
    if aten_name(node) == "one_hot":
        return argument(node, "num_classes")
    if aten_name(node) in ("take", "put"):
        return graph.call(node, aten.sym_numel.default, operand(node))
    return graph.call(node, aten.sym_size.int, operand(node), dim)


def replace_index(node: fx.Node, dim: int, new: fx.Node) -> None:
    name, given = aten_name(node), arguments(node)
    if name in _BY_INDICES:
        indices, old = list(given["indices"]), dict(indices_of(node))
        places = [at for at, index in enumerate(indices) if index in old.values()]
        indices[dict(zip(old, places))[dim]] = new
        node.update_arg(1, indices)
    else:
        node.update_arg(list(given).index(_OTHERS.get(name, "index")), new)


def _known_size(graph: Graph, node: fx.Node, dim: int, early: set[fx.Node]) -> int | fx.Node:
    """The size along `dim`, read from a tensor in `early`, so that the check need not wait for the dense side."""
    size = index_range(node, dim)[1]
    if isinstance(size, int):
        return size
    for earlier in graph.nodes[: graph.nodes.index(node)]:
        for at, other in enumerate(getattr(value(earlier), "shape", ()) if earlier in early else ()):
            if str(other) == str(size):
                return graph.call(node, aten.sym_size.int, earlier, at)
    return size_along(graph, node, dim)


def refuse_an_empty_source(graph: Graph, node: fx.Node, dim: int, index: fx.Node, early: set[fx.Node]) -> None:
    """Assert on the host that the indexed tensor is not empty, since a bad index can then not be replaced by 0."""
    if statically_known_true(index_range(node, dim)[1] >= 1):
        return
    size = _known_size(graph, node, dim, early)
    if statically_known_true(value(index).numel() >= 1):
        holds = graph.call(node, operator.ge, size, 1)
    else:
        count = graph.call(node, aten.sym_numel.default, index)
        holds = graph.call(node, operator.le, count, graph.call(node, operator.mul, size, count))
    graph.call(node, aten._assert_scalar.default, holds, BAD_BATCH + "an index is into an empty tensor")


def is_inside(graph: Graph, node: fx.Node, dim: int, index: fx.Node, early: set[fx.Node]) -> fx.Node:
    """A mask of the elements of `index` that are in range."""
    call, size = functools.partial(graph.call, node), _known_size(graph, node, dim, early)
    least: int | fx.Node = 0
    if aten_name(node) in _TAKE_NEGATIVES:
        least = -size if isinstance(size, int) else call(operator.mul, size, -1)
    return call(aten.logical_and.default, call(aten.ge.Scalar, index, least), call(aten.lt.Scalar, index, size))


def check_index(graph: Graph, node: fx.Node, dim: int, index: fx.Node, early: set[fx.Node]) -> None:
    """Assert that `index` is in range, and make it harmless if it is not."""
    call, inside = functools.partial(graph.call, node), is_inside(graph, node, dim, index, early)
    call(aten._assert_async.msg, call(aten.all.default, inside), BAD_BATCH + "an index is out of range")
    harmless = call(aten.masked_fill.Scalar, index, call(aten.logical_not.default, inside), 0)
    replace_index(node, dim, harmless)


def nan_unless_inside(graph: Graph, masks: list[fx.Node]) -> None:
    """Make every float result NaN unless all of these masks hold. It is how an engine that runs alone can refuse."""
    call = functools.partial(graph.call, graph.output)
    if not any(dtype_of(result).is_floating_point for result in graph.results):
        raise ExportError(
            "an index may be out of range, and the dense side has no float result by which to say so",
            where=locate_node(masks[0]),
            hint="clamp the index, or use compile(), which checks it",
        )
    outside = [call(aten.any.default, call(aten.logical_not.default, mask)) for mask in masks]
    is_bad = functools.reduce(functools.partial(call, aten.logical_or.default), outside)
    results = [
        call(aten.masked_fill.Scalar, result, is_bad, math.nan) if dtype_of(result).is_floating_point else result
        for result in graph.results
    ]
    graph.output.args = (tuple(results),)
