"""A model that sums lengths into offsets, for a lookup that wants lengths, needs neither step."""

from typing import Any

import torch

from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, is_call, value

aten = torch.ops.aten
_INDEX_TYPES = (torch.int32, torch.int64)


def _uncast(node: Any) -> Any:
    while is_call(node, aten._to_copy.default) and value(node).dtype in _INDEX_TYPES:
        node = node.args[0]
    return node


def _lengths_behind(offsets: Any) -> Any:
    """`lengths`, if `offsets` is their running sum after a 0."""
    padded = _uncast(offsets)
    if not is_call(padded, aten.pad.default, aten.constant_pad_nd.default) or list(padded.args[1]) != [1, 0]:
        return None
    sums = _uncast(padded.args[0])
    is_zero_fill = all(extra in (0, None, "constant") for extra in (*padded.args[2:], *padded.kwargs.values()))
    is_running_sum = is_call(sums, aten.cumsum.default) and value(sums).dim() == 1 and value(sums).dtype in _INDEX_TYPES
    return sums.args[0] if is_zero_fill and is_running_sum else None


def _asserts_zero_start(node: Any) -> bool:
    """Whether this is the assertion of `lengths_between`, on offsets that start with 0 by construction."""
    for target in (aten.all.default, aten.eq.Scalar, aten.slice.Tensor):
        node = node.args[0]
        if not is_call(node, target) or (target is aten.eq.Scalar and node.args[1] != 0):
            return False
    is_first = argument(node, "start") in (0, None) and argument(node, "end") == 1
    return is_first and _lengths_behind(node.args[0]) is not None


def cancel_offsets(graph: Graph) -> int:
    """Used the lengths themselves in place of the differences of their offsets."""
    count = 0
    for node in graph.calls(aten.diff.default):
        lengths = _lengths_behind(node.args[0]) if len(node.args) == 1 and not node.kwargs else None
        if lengths is not None and (value(lengths).dtype, value(lengths).device) == (
            value(node).dtype,
            value(node).device,
        ):
            node.replace_all_uses_with(lengths)
            count += 1
    for node in graph.calls(aten._assert_async.msg):
        if _asserts_zero_start(node):
            graph.module.graph.erase_node(node)
            count += 1
    return count
