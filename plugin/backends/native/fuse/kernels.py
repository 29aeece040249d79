"""The primitives in the forms that the kernels take."""

import torch

from recexport.ir.constants import constants
from recexport.ir.graph import Graph
from recexport.ir.nodes import arguments, rank_of, retarget, shape_of
from recexport.ir.patterns import match
from recexport.ops import fused
from recexport.passes.optimize.share_lookups import EXPANSION

aten = torch.ops.aten


def choose_kernels(graph: Graph) -> int:
    """Gave linear layers and repeated rows their own kernels."""
    fixed, count = constants(graph), 0
    for node in graph.calls(aten.linear.default):
        x, weight, bias = arguments(node).values()
        if weight in fixed and x not in fixed and rank_of(weight) == 2 and rank_of(x) >= 2:
            is_vector = bias in fixed and shape_of(bias) == shape_of(weight)[:1]
            retarget(node, fused.linear, x, weight, *((bias, None) if is_vector else (None, bias)), None, None)
            count += 1
    for node in graph.calls(fused.grouped_linear):
        retarget(node, fused.linear, *node.args, None, None, None, None)
        count += 1
    for node in graph.calls(aten.index_select.default):
        if found := match(EXPANSION, node):
            retarget(node, fused.take_rows, found["rows"], found["index"])
            count += 1
    return count
