"""Rewrites a graph into the forms that the passes on sequences and the native kernels expect."""

import torch
from torch import fx

from recexport.internals import expression_of
from recexport.ir.axes.table import is_pointwise, is_reshape
from recexport.ir.builder import RENAMES, Builder, CannotBuild
from recexport.ir.graph import Graph
from recexport.ir.loops import product
from recexport.ir.nodes import (
    argument,
    arguments,
    dtype_of,
    is_call,
    is_tensor,
    operand,
    rank_of,
    shape_of,
    tensor_of,
    value,
)
from recexport.ir.patterns import Replacement, Rules
from recexport.ir.tokens import places_of
from recexport.ir.views import symbolic_dims, with_rank
from recexport.ops.checks import BAD_BATCH
from recexport.passes.sequences.attention.triangles import compare_positions
from recexport.passes.sequences.padding.moves import PAD
from recexport.passes.sequences.padding.sizes import feeds_an_assertion

aten, ops = torch.ops.aten, torch.ops.recexport
_rules = Rules("prepare_sequences")


@_rules.rule(lambda node: is_tensor(node) and is_pointwise(node))
def _rename_equal_sizes(build: Builder, node: fx.Node) -> Replacement:
    """Give an operand the result's symbols, where the trace has asserted that two different ones are equal."""
    renamed = {}
    for x in filter(is_tensor, node.all_input_nodes):
        own = with_rank(shape_of(x), rank_of(node))
        shape = tuple(1 if size == 1 else wanted for size, wanted in zip(own, shape_of(node)))
        if shape != own:
            renamed[x] = build.define(aten.reshape.default, (x, list(map(build.size, shape))), x, shape)
            renamed[x].meta[RENAMES] = True
    return build.call_like(node, renamed) if renamed else None


def _padded_by_offsets(build: Builder, node: fx.Node) -> fx.Node:
    values, lengths, width, padding = arguments(node).values()
    lengths = build.cast(lengths, torch.int64)
    offsets = build.call(aten.constant_pad_nd.default, build.call(aten.cumsum.default, lengths, 0), [1, 0], 0)
    total, count = build.call(aten.select.int, offsets, 0, -1), build.size(shape_of(values)[0])
    build.call(aten._assert_async.msg, build.call(aten.eq.Scalar, total, count), f"{BAD_BATCH}lengths do not add up")
    if width is None:
        longest = build.call(aten.max.default, build.call(aten.constant_pad_nd.default, lengths, [1, 0], 0))
        width = build.graph.insert(node, aten.item.default, (longest,), {}, tensor_of(node).shape[1])
    return build.define(PAD, (values, offsets, width, padding), node, shape_of(node))


def _as_places(build: Builder, node: fx.Node, nonzero: fx.Node) -> fx.Node:
    """`mask.nonzero()[:, 0]`, which `x[mask]` is defined by, in the form that tells `Demands` of the mask."""
    mask, (count, _) = operand(nonzero), shape_of(nonzero)
    is_column = is_reshape(node) or (is_call(node, aten.select.int) and argument(node, "dim") in (1, -1))
    if not is_column or shape_of(node) != (count,) or (dtype_of(mask), rank_of(mask)) != (torch.bool, 1):
        raise CannotBuild
    build.visit(nonzero)
    places = places_of(build, operand(mask) if is_reshape(mask) else mask, count)
    for user in [user for user in nonzero.users if is_call(user, aten.sym_size.int) and argument(user, "dim") == 0]:
        user.args = (places, 0)
    return places


def _on_flat_ids(build: Builder, node: fx.Node) -> fx.Node:
    """A lookup's kernel takes ids whose first size alone varies."""
    ids = operand(node, "ids")
    if not symbolic_dims(shape_of(ids)[1:]):
        raise CannotBuild
    flat = build.call_like(node, {ids: build.reshape(ids, [product(shape_of(ids))])})
    return build.reshape(flat, shape_of(node))


def prepare_sequences(graph: Graph) -> int:
    """Wrote triangles, padding, lookups and indexing by masks in the forms that the native kernels take."""
    count, build = compare_positions(graph) + _rules(graph), Builder(graph, is_final=True)
    for node in graph.nodes:
        build.visit(node)
        if node.op != "call_function" or not build.unranked.isdisjoint([node, *node.all_input_nodes]):
            continue
        try:
            if is_call(node, ops.to_padded.default):
                new = _padded_by_offsets(build, node)
            elif is_tensor(node) and node.args and is_call(node.args[0], aten.nonzero.default):
                new = _as_places(build, node, operand(node))
            elif is_call(node, ops.row_lookup.default):
                new = _on_flat_ids(build, node)
            elif is_call(node, aten.sym_size.int) and not feeds_an_assertion(node):
                # A tensor whose size is read would have to be computed whole.
                if isinstance(first := build.size(expression_of(value(node))), fx.Node) and first is not node:
                    node.replace_all_uses_with(first)
                continue
            else:
                continue
        except CannotBuild:
            continue
        node.replace_all_uses_with(new)
        count += 1
    graph.prune()
    return count
