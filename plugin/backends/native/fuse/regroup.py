"""A region has one kind of row. These rewrites give one to the nodes that would have none, or two."""

import contextlib

import torch
from torch import fx

from recexport.backends.native.lower.tiles.support import why_not
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.graph import Graph
from recexport.ir.loops import product
from recexport.ir.nodes import argument, is_call, is_tensor, operand, rank_of, shape_of
from recexport.ir.rows import Rowwise
from recexport.ir.views import symbolic_dims
from recexport.ops import fused

aten = torch.ops.aten


def flatten_rows(graph: Graph) -> int:
    """Made one size of the several that vary ahead of a layer."""
    build, count = Builder(graph, is_final=True), 0
    for node in graph.calls(aten.linear.default, aten.layer_norm.default):
        build.visit(node)
        x, own = operand(node), len(argument(node, "normalized_shape") or [0])
        rows, features = shape_of(x)[:-own], shape_of(x)[-own:]
        is_plain = build.constants.issuperset(node.all_input_nodes[1:]) and x not in build.unranked
        if is_plain and not symbolic_dims(features) and symbolic_dims(rows) > 1:
            with contextlib.suppress(CannotBuild):
                flat = build.call_like(node, {x: build.reshape(x, (product(rows), *features))})
                node.replace_all_uses_with(build.reshape(flat, shape_of(node)))
                count += 1
    return count


def _coarse_operands(node: fx.Node, rows: Rowwise) -> list[fx.Node]:
    """Those that hold several of the node's rows for each sample, where another operand does not know of samples."""
    if node in rows.axes or not is_tensor(node) or symbolic_dims(shape_of(node)) != 1 or is_call(node, fused.regrouped):
        return []
    axes = {
        x: axis
        for x in filter(is_tensor, node.all_input_nodes)
        if (axis := rows.axis(x)) and rank_of(x) == rank_of(node)
    }
    if len(set(axes.values())) < 2 or any(shape_of(x)[0] != shape_of(node)[0] or axis.dim for x, axis in axes.items()):
        return []
    return [x for x in axes if not rows.is_plain(x)]


def regroup_rows(graph: Graph) -> int:
    """Counted a sample's rows one by one where they meet tokens."""
    build, count = Builder(graph), 0
    while True:
        rows = Rowwise(graph, lambda node, found: why_not(node, found) is None)
        if (node := next((each for each in graph.nodes if _coarse_operands(each, rows)), None)) is None:
            return count
        build.visit(node)
        for x in _coarse_operands(node, rows):
            node.replace_input_with(x, build.define(fused.regrouped, (x,), x, shape_of(x)))
        count += 1
