"""Remove calls that give back what they were given, strides included. The rest of the graph stays as it was traced."""

import torch
from torch import fx

from recexport.internals import expression_of
from recexport.ir.graph import Graph
from recexport.ir.layouts import is_alias, of_unknown_rank, read_by_strides
from recexport.ir.nodes import (
    RESHAPES,
    argument,
    is_call,
    is_whole_slice,
    operand,
    parts_of,
    rank_of,
    shape_of,
    tensor_of,
)

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten.lift_fresh_copy.default, aten._to_copy.default)
_MAYBE_IDENTITIES = (*_COPIES, aten.alias.default, aten.detach.default, aten.expand.default)


def _interchangeable(node: fx.Node, other: fx.Node) -> bool:
    ours, theirs = tensor_of(node), tensor_of(other)
    if (ours.dtype, ours.device) != (theirs.dtype, theirs.device) or shape_of(node) != shape_of(other):
        return False
    strides = zip(shape_of(node), ours.stride(), theirs.stride())
    return all(size == 1 or expression_of(one) == expression_of(two) for size, one, two in strides)


def _source(node: fx.Node) -> fx.Node | None:
    if is_call(node, aten.cat.default):
        first, *others = parts_of(node)
        return first if not others and _interchangeable(node, first) else None
    if is_call(node, aten.slice.Tensor):
        return operand(node) if is_whole_slice(node) else None
    if is_call(node, aten.permute.default):
        return operand(node) if argument(node, "dims") == list(range(rank_of(node))) else None
    if is_call(node, *_MAYBE_IDENTITIES):
        return operand(node) if _interchangeable(node, operand(node)) else None
    source, found = node, None
    while is_call(source, *RESHAPES):
        source = operand(source)
        found = source if _interchangeable(node, source) else found
    return found


def _reaches_output(node: fx.Node) -> bool:
    return any(user.op == "output" or (is_alias(user) and _reaches_output(user)) for user in node.users)


def simplify(graph: Graph) -> int:
    """Removed copies, casts and reshapes that change nothing."""
    count, unranked, strided = 0, of_unknown_rank(graph), read_by_strides(graph)
    for node in graph.calls(*RESHAPES, *_MAYBE_IDENTITIES, aten.cat.default, aten.slice.Tensor, aten.permute.default):
        if (source := _source(node)) is None or source in unranked or node in unranked or node in strided:
            continue
        # A result that is a copy must stay one: the caller may write to it.
        is_shared = source.op == "placeholder" or is_alias(source) or _reaches_output(source)
        if is_call(node, *_COPIES, aten.cat.default) and is_shared and _reaches_output(node):
            continue
        node.replace_all_uses_with(source)
        count += 1
    return count
