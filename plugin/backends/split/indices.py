"""Checks on the indices that a model takes from its batch. An engine reads zeros for a bad one, and CUDA aborts."""

import operator
from collections.abc import Iterator

import torch
from torch import fx

from recexport.ir.graph import Graph
from recexport.ir.nodes import Target, argument, is_call, operand, value
from recexport.ops.checks import BAD_BATCH

aten = torch.ops.aten
GATHERS = (aten.index.Tensor, aten.index_select.default, aten.gather.default)


def indices_of(gather: fx.Node) -> Iterator[tuple[int, fx.Node]]:
    """Each integer index tensor, with the dimension that it runs along."""
    if not is_call(gather, aten.index.Tensor):
        yield argument(gather, "dim"), operand(gather, "index")
        return
    dim = 0
    for index in argument(gather, "indices"):
        is_mask = index is not None and value(index).dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield dim, index
        dim += value(index).dim() if is_mask else 1


def size_along(graph: Graph, gather: fx.Node, dim: int) -> int | fx.Node:
    size = value(operand(gather)).shape[dim]
    return size if isinstance(size, int) else graph.call(gather, aten.sym_size.int, operand(gather), dim)


def replace_index(gather: fx.Node, dim: int, new: fx.Node) -> None:
    if not is_call(gather, aten.index.Tensor):
        return gather.update_arg(2, new)
    indices = list(argument(gather, "indices"))
    old = dict(indices_of(gather))
    places = [at for at, index in enumerate(indices) if index in old.values()]
    indices[dict(zip(old, places))[dim]] = new
    return gather.update_arg(1, indices)


def _known_size(graph: Graph, gather: fx.Node, dim: int, early: set[fx.Node]) -> int | fx.Node:
    """The size along `dim`, read from a tensor in `early`, so that the check need not wait for the dense side."""
    size = value(operand(gather)).shape[dim]
    if isinstance(size, int):
        return size
    for node in graph.nodes[: graph.nodes.index(gather)]:
        for at, other in enumerate(getattr(value(node), "shape", ()) if node in early else ()):
            if str(other) == str(size):
                return graph.call(gather, aten.sym_size.int, node, at)
    return size_along(graph, gather, dim)


def check_index(graph: Graph, gather: fx.Node, dim: int, index: fx.Node, early: set[fx.Node]) -> None:
    """Assert that `index` is in range, and make it harmless if it is not."""

    def call(target: Target, *args: fx.node.Argument) -> fx.Node:
        return graph.call(gather, target, *args)

    size = _known_size(graph, gather, dim, early)
    least: int | fx.Node = 0
    if is_call(gather, aten.index.Tensor):
        least = -size if isinstance(size, int) else call(operator.mul, size, -1)
    inside = call(aten.logical_and.default, call(aten.ge.Scalar, index, least), call(aten.lt.Scalar, index, size))
    call(aten._assert_async.msg, call(aten.all.default, inside), BAD_BATCH + "an index is out of range")
    harmless = call(aten.masked_fill.Scalar, index, call(aten.logical_not.default, inside), 0)
    replace_index(gather, dim, harmless)
