"""Broadcasts, reshapes and permutations move towards the results, where they meet and cancel.

What is computed from a broadcast value is then computed once.
"""

import torch
from torch import fx

from recexport.ir.axes.table import FILLS, is_pointwise, permutation, rule_of
from recexport.ir.builder import Builder
from recexport.ir.nodes import Shape, cat_dim, dtype_of, is_call, is_tensor, operand, rank_of, shape_of
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.views import inverse_of, quotient, reshaped_part, squeezed, symbolic_dims, with_rank
from recexport.passes.canonicalize.arithmetic import fill_of

aten = torch.ops.aten
sink_views = Rules("sink_views", "Moved broadcasts, reshapes and transposes past the operators that do not need them.")


def is_elementwise(node: fx.Node) -> bool:
    return is_pointwise(node) and is_tensor(node) and not is_call(node, *FILLS, aten.clone.default)


def _tensors(node: fx.Node) -> list[fx.Node]:
    return [x for x in node.all_input_nodes if is_tensor(x) and rank_of(x)]


def _source(build: Builder, view: fx.Node, target: object) -> fx.Node | None:
    """The operand of `view`, if that is a call of `target` that may move. A leading batch dimension must stay first."""
    if view.target is not target or (source := operand(view)) in build.unranked:
        return None
    ours, theirs = shape_of(view), shape_of(source)
    if not ours or not theirs or symbolic_dims(theirs) > symbolic_dims(ours):
        return None
    leads = isinstance(ours[0], int) or (not isinstance(theirs[0], int) and quotient(ours[0], theirs[0]) is not None)
    return source if leads or target is aten.expand.default else None


def _unexpanded(build: Builder, x: fx.Node, node: fx.Node) -> fx.Node:
    """The operand `x` without its explicit broadcast, which the pointwise `node` does itself."""
    # Type promotion ranks a tensor of no dimensions lower, so the result's type could change.
    may_be_scalar = all(
        dtype_of(other) in (dtype_of(x), torch.bool) for other in filter(is_tensor, node.all_input_nodes)
    )
    if (number := fill_of(x)) is not None and may_be_scalar and dtype_of(x).is_floating_point:
        return build.scalar(number, x)
    if is_call(x, aten.expand.default) and operand(x) not in build.unranked:
        x = operand(x)
    if is_call(x, aten.reshape.default):
        shape = shape_of(x)
        first = next((dim for dim, size in enumerate(shape) if size != 1), len(shape) - (not may_be_scalar))
        return build.reshape(x, shape[first:]) if first > 0 else x
    return x


@sink_views.rule(is_elementwise)
def _past_broadcasts(build: Builder, node: fx.Node) -> Replacement:
    operands = {x: _unexpanded(build, x, node) for x in _tensors(node)}
    if all(new is old for old, new in operands.items()):
        return None
    return build.expand(build.call_like(node, operands), shape_of(node))


def _leading_operands(node: fx.Node) -> list[fx.Node]:
    """The operands that decide the node's layout: those of its size, and of its type if any is, so not a mask."""
    whole = [x for x in _tensors(node) if with_rank(shape_of(x), rank_of(node)) == shape_of(node)]
    return [x for x in whole if dtype_of(x) == dtype_of(node)] or whole


def _in_shape(build: Builder, node: fx.Node, shape: Shape) -> Replacement:
    shapes = {x: reshaped_part(shape_of(x), shape_of(node), shape) for x in _tensors(node)}
    operands = {x: build.reshape(x, own) for x, own in shapes.items() if own is not None}
    return build.reshape(build.call_like(node, operands), shape_of(node)) if len(operands) == len(shapes) else None


@sink_views.rule(is_elementwise)
def _past_reshapes(build: Builder, node: fx.Node) -> Replacement:
    if not (leading := _leading_operands(node)):
        # Each operand is broadcast, as when positions are compared with lengths.
        shape = squeezed(shape_of(node))
        return _in_shape(build, node, shape) if 0 < len(shape) < rank_of(node) else None
    sources = [_source(build, x, aten.reshape.default) for x in leading]
    shape, *others = {shape_of(source) if source else () for source in sources}
    return _in_shape(build, node, shape) if shape and not others and shape != shape_of(node)[-len(shape) :] else None


@sink_views.rule(is_elementwise)
def _past_permutations(build: Builder, node: fx.Node) -> Replacement:
    leading, rank = _leading_operands(node), rank_of(node)
    if not leading or not all(rank_of(x) == rank and _source(build, x, aten.permute.default) for x in leading):
        return None
    order = permutation(leading[0])
    if any(permutation(x) != order for x in leading):
        return None
    aligned = {x: build.reshape(x, with_rank(shape_of(x), rank)) for x in _tensors(node)}
    operands = {x: build.permute(own, inverse_of(order)) for x, own in aligned.items()}
    return build.permute(build.call_like(node, operands), order)


def _keeps_the_last(build: Builder, view: fx.Node) -> fx.Node | None:
    """The source of a view that leaves the last dimension as it is."""
    if not is_call(view, aten.expand.default, aten.reshape.default, aten.permute.default):
        return None
    source = _source(build, view, view.target)
    if source is None or rank_of(source) < 2 or shape_of(source)[-1] != shape_of(view)[-1]:
        return None
    return None if view.target is aten.permute.default and permutation(view)[-1] != rank_of(view) - 1 else source


def _viewed_like(build: Builder, x: fx.Node, view: fx.Node, shape: Shape) -> fx.Node:
    if view.target is aten.permute.default:
        return build.permute(x, permutation(view))
    return build.expand(x, shape) if view.target is aten.expand.default else build.reshape(x, shape)


@sink_views.rule(Call((aten.linear.default, aten.layer_norm.default), "x"))
def _past_layers(build: Builder, node: fx.Node, x: fx.Node) -> Replacement:
    if (rule := rule_of(node)) is None or any(
        each.batch_dims for each in rule.operands[1:]
    ):  # a bias may differ by row
        return None
    is_by_row = len(rule.result.batch_dims) == rank_of(x) - 1
    if not is_by_row or node.args.count(x) > 1 or (source := _keeps_the_last(build, x)) is None:
        return None
    return _viewed_like(build, build.call_like(node, {x: source}), x, shape_of(node))


@sink_views.rule(Call(aten.cat.default, "parts"))
def _past_cats(build: Builder, node: fx.Node, parts: list[fx.Node]) -> Replacement:
    first, dim = parts[0], cat_dim(node)
    if any(part.target is not first.target or rank_of(part) != rank_of(node) for part in parts):
        return None
    if first.target is aten.permute.default:
        order = permutation(first)
        if all(_source(build, part, first.target) and permutation(part) == order for part in parts):
            return build.permute(build.cat(list(map(operand, parts)), order[dim]), order)
        return None
    shapes = {source and shape_of(source)[:-1] for source in (_keeps_the_last(build, part) for part in parts)}
    if dim != rank_of(node) - 1 or len(shapes) > 1 or None in shapes:
        return None
    return _viewed_like(build, build.cat(list(map(operand, parts)), -1), first, shape_of(node))


@sink_views.rule(Call(aten.reshape.default, Call(aten.expand.default, "x", name="wide")))
def _reshaped_broadcast(build: Builder, node: fx.Node, x: fx.Node, wide: fx.Node) -> Replacement:
    shape = None if x in build.unranked else reshaped_part(shape_of(x), shape_of(wide), shape_of(node))
    return None if shape is None else build.expand(build.reshape(x, shape), shape_of(node))


@sink_views.rule(Call(aten.permute.default, Call(aten.expand.default, "x")))
def _permuted_broadcast(build: Builder, node: fx.Node, x: fx.Node) -> Replacement:
    fits = rank_of(x) == rank_of(node) and x not in build.unranked
    return build.expand(build.permute(x, permutation(node)), shape_of(node)) if fits else None


@sink_views.rule(Call(aten.permute.default, Call(aten.cat.default, "parts", name="joined", alone=True)))
def _permuted_cat(build: Builder, node: fx.Node, parts: list[fx.Node], joined: fx.Node) -> Replacement:
    """Channels that are joined first and moved last, as for a convolution, are joined last."""
    order = permutation(node)
    if order[-1] != cat_dim(joined) or any(rank_of(part) != rank_of(node) or part in build.unranked for part in parts):
        return None
    cancels = any(
        is_call(part, aten.expand.default)
        or (is_call(part, aten.permute.default) and permutation(part) == inverse_of(order))
        for part in parts
    )
    return build.cat([build.permute(part, order) for part in parts], -1) if cancels else None
