"""The primitives in the forms that the kernels take."""

import math

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.constants import constants
from recexport.ir.graph import Graph
from recexport.ir.nodes import arguments, operand, rank_of, retarget, shape_of
from recexport.ir.patterns import Call, Replacement, Rules, match
from recexport.ir.rows import is_transpose
from recexport.ir.views import symbolic_dims
from recexport.ops import fused
from recexport.passes.optimize.share_lookups import EXPANSION

aten = torch.ops.aten
_left_products = Rules("choose_kernels")
_MOST_WEIGHTS, _LEAST_COLUMNS = 2048, 16


@_left_products.rule(Call(aten.permute.default, Call(aten.linear.default, "x", "weight", "bias", alone=True)))
def _small_weight_on_the_left(
    build: Builder, node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None
) -> Replacement:
    """linear(x.mT, w).mT -> w @ x, where the two transposes would cost as much as the product"""
    if not is_transpose(node) or not is_transpose(x) or rank_of(x) < 3 or symbolic_dims(shape_of(node)[-2:]):
        return None
    if weight not in build.constants or rank_of(weight) != 2 or (bias and shape_of(bias) != shape_of(weight)[:1]):
        return None
    if math.prod(shape_of(weight)) > _MOST_WEIGHTS or shape_of(node)[-1] < _LEAST_COLUMNS:
        return None
    found = build.call(aten.matmul.default, weight, operand(x))
    return build.call(aten.add.Tensor, found, build.reshape(bias, (*shape_of(weight)[:1], 1))) if bias else found


def choose_kernels(graph: Graph) -> int:
    """Gave linear layers and repeated rows their own kernels."""
    count, fixed = _left_products(graph), constants(graph)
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
