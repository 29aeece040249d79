"""A concatenation's parts stay visible: to another concatenation, and to a slice that lies within one part."""

from typing import Any

import torch

from recexport.ir.graph import Graph
from recexport.ir.nodes import cat_dim, is_call, retarget, shape_of, value
from recexport.ops import fused
from recexport.passes.canonicalize.merge_slices import as_range

aten = torch.ops.aten


def _slice_of_part(node: Any) -> bool:
    joined = node.args[0]
    if not is_call(joined, aten.cat.default) or (span := as_range(node, dim := cat_dim(joined))) is None:
        return False
    _, start, stop = span
    for part in joined.args[0]:
        width = shape_of(part)[dim] if len(shape_of(part)) == len(shape_of(joined)) else 0
        if start >= 0 and stop <= width and value(part).dtype == value(joined).dtype:
            retarget(node, aten.slice.Tensor, part, dim, start, stop)
            return True
        start, stop = start - width, stop - width
    return False


def _is_repeated(part: Any) -> bool:
    return is_call(part.args[0] if is_call(part, aten.slice.Tensor) else part, fused.expand_rows)


def _flatten(node: Any) -> bool:
    def is_nested(part: Any) -> bool:
        if (
            not is_call(part, aten.cat.default)
            or cat_dim(part) != cat_dim(node)
            or value(part).dtype != value(node).dtype
        ):
            return False
        # One that others read as a whole is built anyway, and is opened only to show its repeated rows.
        return len(part.users) == 1 or any(map(_is_repeated, part.args[0]))

    if not any(map(is_nested, node.args[0])):
        return False
    parts = [inner for part in node.args[0] for inner in (part.args[0] if is_nested(part) else [part])]
    retarget(node, aten.cat.default, parts, cat_dim(node))
    return True


def open_cats(graph: Graph) -> int:
    """Read the parts of a concatenation where they are."""
    calls = graph.calls(aten.cat.default, aten.slice.Tensor)
    return sum(_flatten(node) if node.target is aten.cat.default else _slice_of_part(node) for node in calls)
