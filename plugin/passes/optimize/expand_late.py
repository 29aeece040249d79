"""What depends on repeated rows alone is computed before they are repeated."""

from typing import Any

import torch
from torch import fx

from recexport.ir.constants import is_static
from recexport.ir.graph import Graph
from recexport.ir.nodes import RESHAPES, is_call, retarget, value
from recexport.ir.rows import MATMULS, SOURCES, Rowwise, sample_shape
from recexport.ops import fused

aten = torch.ops.aten
_COSTLY = (fused.linear, fused.dot_pairs, fused.sum_product, aten.sum.dim_IntList, aten.mean.dim, *MATMULS)


def _varying_operands(node: Any) -> list[fx.Node]:
    """A reshape's or an expansion's sizes follow from its first operand."""
    operands = node.args[:1] if is_call(node, *RESHAPES, aten.expand.default) else node.all_input_nodes
    return [operand for operand in operands if not is_static(value(operand))]


def repeated(graph: Graph, rows: Rowwise) -> dict[fx.Node, fx.Node]:
    """The nodes whose samples repeat as those of an `expand_rows` do, each with that one's index."""
    found: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        if is_call(node, fused.expand_rows):
            found[node] = node.args[1]
        elif node in rows.axes and node.target not in SOURCES:
            indices = {found.get(operand) for operand in _varying_operands(node)}
            if len(indices) == 1 and None not in indices:
                found[node] = indices.pop()
    return found


def expand_late(graph: Graph) -> int:
    """Moved the expansion of repeated rows past operators that treat each row on its own."""
    rows, count = Rowwise(graph), 0
    twins: dict[fx.Node, Any] = {}
    distinct: dict[fx.Node, Any] = {}  # the number of rows before each expansion
    gains: set[fx.Node] = set()
    for node, index in repeated(graph, rows).items():
        if is_call(node, fused.expand_rows):
            twins[node], distinct[index] = node.args[0], value(node.args[0]).shape[0]
            continue
        axis, target = rows.axes[node], node.target
        shape = sample_shape(node, axis)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda operand: twins.get(operand, operand))
        if is_call(node, *RESHAPES, aten.expand.default):
            target = target if target is aten.expand.default else aten.reshape.default
            args, kwargs = (args[0], [-1 if dim == axis.dim else size for dim, size in enumerate(shape)]), {}  # type: ignore[index]
        shape[axis.dim] *= distinct[index]
        twins[node] = graph.insert(node, target, args, kwargs, graph.fake(value(node), shape))
        # Slices and the like stay after the expansion, where they cost nothing and cross as one tensor.
        if is_call(node, *_COSTLY) or gains.intersection(node.all_input_nodes):
            gains.add(node)
            if rows.is_plain(node) and not is_call(node, aten.expand.default):
                retarget(node, fused.expand_rows, twins[node], index)
                count += 1
    graph.prune()
    return count
