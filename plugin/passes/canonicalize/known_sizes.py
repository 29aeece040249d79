"""A size that an input has is read from that input, and an assertion that cannot fail is dropped."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from recexport.internals import expression_of
from recexport.ir.graph import Graph
from recexport.ir.nodes import is_call, value
from recexport.ir.rows import Rowwise

aten = torch.ops.aten


def _is_certain(claim: Any) -> bool:
    if is_call(claim, operator.eq, operator.le, operator.ge) and claim.args[0] is claim.args[1]:
        return True
    return is_call(claim, operator.ge) and is_call(claim.args[0], aten.sym_size.int) and claim.args[1] == 0


def _input_sizes(graph: Graph) -> dict[Any, tuple[fx.Node, int]]:
    found: dict[Any, tuple[fx.Node, int]] = {}
    for node in graph.inputs:
        for dim, size in enumerate(value(node).shape if isinstance(value(node), Tensor) else ()):
            found.setdefault(expression_of(size), (node, dim))
    return found


def known_sizes(graph: Graph) -> int:
    """Took sizes from the inputs, and dropped assertions that then always hold."""
    rows, sources, count = Rowwise(graph), _input_sizes(graph), 0
    # The trace gives a data-dependent size the name of the one that it is asserted to equal, so the name
    # counts only for what is computed from tensors whose sizes are certain.
    certain = {*graph.placeholders, *graph.calls(torch.ops.recexport.checked_lengths.default)}
    for node in graph.nodes:
        indexes_batch = is_call(
            node,
            torch.ops.recexport.pooled_lookup.default,
            torch.ops.recexport.padded_lookup.default,
            torch.ops.recexport.single_lookup.default,
            torch.ops.recexport.key_lengths.default,
        )
        operands = [other for other in node.all_input_nodes if other not in rows.constants]
        if node in rows.axes and indexes_batch:
            sized_by = node.args[1 if node.target is torch.ops.recexport.key_lengths.default else 3]
            if sized_by in certain:
                certain.add(node)
        elif (node in rows.axes or is_call(node, aten.sym_size.int, operator.mul)) and certain.issuperset(operands):
            certain.add(node)
    first = next(node for node in graph.nodes if node.op != "placeholder")
    read: dict[Any, fx.Node] = {}
    for node in graph.calls(aten.sym_size.int):
        size = expression_of(value(node))
        if node in certain and size in sources:
            if size not in read:
                read[size] = graph.insert(first, aten.sym_size.int, sources[size], {}, value(node))
            node.replace_all_uses_with(read[size])
            count += node.args != sources[size]
    for node in graph.calls(aten._assert_scalar.default, aten.sym_constrain_range_for_size.default):
        if _is_certain(node.args[0]) or (is_call(node.args[0], aten.sym_size.int) and not node.kwargs):
            graph.module.graph.erase_node(node)
            count += 1
    graph.prune()
    return count
