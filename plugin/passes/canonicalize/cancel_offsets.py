"""Cancels a round trip: lengths are summed into offsets, whose differences a lookup then takes as its lengths."""

import sys

import torch
from torch import fx

from recexport.ir.graph import Graph
from recexport.ir.nodes import INDEX_TYPES, dtype_of, is_call, operand, rank_of, shape_of, tensor_of
from recexport.ir.patterns import Call, match
from recexport.passes.canonicalize.arithmetic import fill_of

aten = torch.ops.aten
_AFTER_A_FILLER = (
    Call(aten.pad.default, "sums", [1, 0], "mode", "filler"),
    Call(aten.constant_pad_nd.default, "sums", [1, 0], "filler"),
    Call(aten.cat.default, ["filler", "sums"]),
)
_DIFFERENCES = (
    Call(aten.diff.default, "offsets", 1, "dim", None, None),
    Call(
        aten.sub.Tensor,
        Call(aten.slice.Tensor, "offsets", 0, 1, sys.maxsize, 1),
        Call(aten.slice.Tensor, "offsets", 0, 0, -1, 1),
        1,
    ),
)
# The assertion of `lengths_between`.
_STARTS_WITH_0 = Call(aten.all.default, Call(aten.eq.Scalar, Call(aten.slice.Tensor, "offsets", 0, "start", 1), 0))


def uncast(node: fx.Node) -> fx.Node:
    """`node` before it was cast from one index type to another."""
    while is_call(node, aten._to_copy.default) and {dtype_of(node), dtype_of(operand(node))} <= set(INDEX_TYPES):
        node = operand(node)
    return node


def lengths_behind(offsets: fx.Node) -> fx.Node | None:
    """`lengths`, if `offsets` is their running sum after a 0."""
    found = next(filter(None, (match(pattern, uncast(offsets)) for pattern in _AFTER_A_FILLER)), None)
    if found is None or found.get("mode", "constant") != "constant" or dtype_of(offsets) not in INDEX_TYPES:
        return None
    filler, sums = found["filler"], uncast(found["sums"])
    if isinstance(filler, fx.Node):
        starts_with_0 = shape_of(filler) == (1,) and fill_of(uncast(filler)) == 0
    else:
        starts_with_0 = not filler  # `pad` takes None for 0
    is_running_sum = is_call(sums, aten.cumsum.default) and rank_of(sums) == 1 and dtype_of(sums) in INDEX_TYPES
    return operand(sums) if is_running_sum and starts_with_0 and dtype_of(operand(sums)) in INDEX_TYPES else None


def cancel_offsets(graph: Graph) -> int:
    """Used the lengths themselves in place of the differences of their offsets."""
    count = 0
    for pattern in _DIFFERENCES:
        for node in graph.calls(*pattern.targets):
            found = match(pattern, node)
            lengths = found and lengths_behind(found["offsets"])
            if lengths and tensor_of(lengths).device == tensor_of(node).device:
                if dtype_of(lengths) != dtype_of(node):
                    lengths = graph.call(node, aten._to_copy.default, lengths, dtype=dtype_of(node))
                node.replace_all_uses_with(lengths)
                count += 1
    for node in graph.calls(aten._assert_async.msg):
        found = match(_STARTS_WITH_0, operand(node))
        if found and found["start"] in (0, None) and lengths_behind(found["offsets"]):
            graph.module.graph.erase_node(node)
            count += 1
    return count
