"""Remove calls that give back what they were given."""

import sys
from typing import Any

import torch
from torch import Tensor, fx

from recexport.internals import expression_of
from recexport.ir.graph import Graph
from recexport.ir.nodes import RESHAPES, argument, is_call, is_view, shape_of, value

aten = torch.ops.aten
_COPIES = (
    aten.alias.default,
    aten.detach.default,
    aten.clone.default,
    aten.lift_fresh_copy.default,
    aten._to_copy.default,
    aten.expand.default,
)


def _interchangeable(node: fx.Node, other: Any) -> bool:
    ours, theirs = value(node), value(other)
    if not isinstance(theirs, Tensor) or (ours.dtype, ours.device) != (theirs.dtype, theirs.device):
        return False
    if shape_of(node) != shape_of(other):
        return False
    strides = zip(shape_of(node), ours.stride(), theirs.stride())
    return all(size == 1 or expression_of(one) == expression_of(two) for size, one, two in strides)


def _source(node: fx.Node) -> Any:
    if is_call(node, aten.cat.default):
        parts: Any = node.args[0]
        return parts[0] if len(parts) == 1 and _interchangeable(node, parts[0]) else None
    if is_call(node, aten.slice.Tensor):
        start, end, step = argument(node, "start"), argument(node, "end"), argument(node, "step")
        return node.args[0] if start in (0, None) and end in (sys.maxsize, None) and step == 1 else None
    if is_call(node, aten.permute.default):
        return node.args[0] if node.args[1] == list(range(value(node).dim())) else None
    source, found = node, None
    while is_call(source, *RESHAPES) or (source is node and is_call(source, *_COPIES)):
        was_copy, source = is_call(source, *_COPIES), source.args[0]  # type: ignore[assignment]
        found = source if _interchangeable(node, source) else found
        if was_copy:
            break
    return found


def simplify(graph: Graph) -> int:
    """Removed copies, casts and reshapes that change nothing."""
    count = 0
    for node in graph.calls(*RESHAPES, *_COPIES, aten.cat.default, aten.slice.Tensor, aten.permute.default):
        if (source := _source(node)) is None:
            continue
        # A result that is a copy must stay one: the caller may write to it.
        is_copy = is_call(
            node, aten.clone.default, aten.lift_fresh_copy.default, aten._to_copy.default, aten.cat.default
        )
        if is_copy and (source.op == "placeholder" or is_view(source)) and _reaches_output(node):
            continue
        node.replace_all_uses_with(source)
        count += 1
    return count


def _reaches_output(node: fx.Node) -> bool:
    return any(user.op == "output" or (is_view(user) and _reaches_output(user)) for user in node.users)
