"""Splits a layer that gives queries, keys and values at once, if only a few of the queries are needed."""

import itertools

import torch
from torch import fx

from recexport.ir.axes.table import is_pointwise
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.loops import LoopPiece, Loops, loops_over, pieces_of, through
from recexport.ir.nodes import argument, arguments, is_call, operand, rank_of, shape_of
from recexport.passes.sequences.padding.demands import Demands

aten = torch.ops.aten
_VIEWS = (aten.reshape.default, aten.permute.default)


def _keeps_columns_apart(node: fx.Node) -> bool:
    return is_call(node, *_VIEWS) or (is_pointwise(node) and len(node.all_input_nodes) == 1)


def _cut_dims(part: fx.Node, nodes: list[fx.Node]) -> dict[fx.Node, LoopPiece] | None:
    """Where the dimension that a slice or a selection cuts lies in each of the nodes that lead to it."""
    loops: Loops | None = loops_over(nodes[-1], [argument(part, "dim") % rank_of(nodes[-1])])
    found = {}
    for node in reversed(nodes):
        if not loops or len(pieces := pieces_of(shape_of(node), loops) or []) != 1:
            return None
        found[node], loops = pieces[0], (node is not nodes[0] and through(node, operand(node), loops)) or None
    return found


def _own_layer(build: Builder, part: fx.Node, nodes: list[fx.Node]) -> fx.Node:
    """Compute a slice of a layer's result by a smaller layer. `nodes` lead from the layer to the slice."""
    layer, start = nodes[0], argument(part, "start") or argument(part, "index") or 0
    if not is_call(part, aten.slice.Tensor, aten.select.int) or argument(part, "step") not in (None, 1):
        raise CannotBuild
    if not isinstance(start, int) or start < 0 or (cuts := _cut_dims(part, nodes)) is None:
        raise CannotBuild
    size, dim, inner = cuts[layer]
    if dim != rank_of(layer) - 1 or size * inner != shape_of(layer)[-1]:
        raise CannotBuild
    count = int(shape_of(part)[argument(part, "dim")]) if part.target is aten.slice.Tensor else 1
    x, weight, bias = arguments(layer).values()
    own = build.call(
        aten.linear.default,
        x,
        *(each and build.slice(each, 0, start * inner, (start + count) * inner) for each in (weight, bias)),
    )
    for source, node in itertools.pairwise(nodes):
        shape = [whole // size * count if at == cuts[node].dim else whole for at, whole in enumerate(shape_of(node))]
        own = build.reshape(own, shape) if is_call(node, aten.reshape.default) else build.call_like(node, {source: own})
    return build.reshape(own, shape_of(part))


def split_layers(demands: Demands) -> int:
    """Split such layers, and return how many. The demands must then be found again."""
    build, count = demands.build, 0
    for layer in build.graph.calls(aten.linear.default):
        nodes, (_, weight, bias) = [layer], arguments(layer).values()
        while len(nodes[-1].users) == 1 and _keeps_columns_apart(user := next(iter(nodes[-1].users))):
            nodes.append(user)
        parts = list(nodes[-1].users)
        if len({all(each and each.tokens.is_few for each in demands.wanted[part]) for part in parts}) < 2:
            continue
        if not build.constants.issuperset(filter(None, (weight, bias))) or (
            bias and shape_of(bias) != shape_of(weight)[:1]
        ):
            continue
        build.like = layer
        try:
            new = [_own_layer(build, part, nodes) for part in parts]
        except CannotBuild:
            continue
        for part, alone in zip(parts, new):
            part.replace_all_uses_with(alone)
        count += 1
    return count
