"""A model that takes a pooled collection apart by key, and joins it again, needs neither step."""

import operator
from typing import Any

import torch

from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, cat_dim, is_call, shape_of

aten = torch.ops.aten


def as_range(node: Any, dim: int) -> tuple[Any, int, int] | None:
    """(source, start, stop), if `node` is a fixed range of another tensor along `dim`."""
    if is_call(node, aten.slice.Tensor) and argument(node, "step") == 1:
        source, along, start = node.args[0], argument(node, "dim"), argument(node, "start") or 0
    elif is_call(node, operator.getitem) and is_call(node.args[0], aten.split_with_sizes.default):
        (source, sizes), along = node.args[0].args[:2], argument(node.args[0], "dim")
        start = sum(sizes[: node.args[1]]) if all(isinstance(size, int) for size in sizes) else None
    else:
        return None
    whole, part = shape_of(source), shape_of(node)
    if along % len(whole) != dim or not all(isinstance(size, int) for size in (start, whole[dim], part[dim])):
        return None
    start = slice(start, None).indices(whole[dim])[0]
    return source, start, start + part[dim]


def merge_slices(graph: Graph) -> int:
    """Joined neighbouring slices of one tensor that were concatenated again."""
    count = 0
    for node in graph.calls(aten.cat.default):
        dim, parts = cat_dim(node), node.args[0]
        runs: list[tuple[Any, Any]] = []
        for part in parts:  # type: ignore[union-attr]
            found, last = as_range(part, dim), runs[-1][1] if runs else None
            if found and last and last[0] is found[0] and last[2] == found[1]:
                runs[-1] = (None, (found[0], last[1], found[2]))
            else:
                runs.append((part, found))
        if len(runs) == len(parts):  # type: ignore[arg-type]
            continue
        merged = []
        for part, span in runs:
            if part is None:
                source, start, stop = span
                is_whole = stop - start == shape_of(source)[dim]
                part = source if is_whole else graph.call(node, aten.slice.Tensor, source, dim, start, stop)
            merged.append(part)
        node.args, node.kwargs = (merged, dim), {}
        count += 1
    return count
