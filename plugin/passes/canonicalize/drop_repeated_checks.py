"""A lookup checks its own batch, so the check at the graph's entry is needed only for other readers."""

from typing import Any

import torch

from recexport.ir.graph import Graph

ops = torch.ops.recexport


def batch_of(lookup: Any) -> tuple[Any, Any, Any, Any]:
    """The ids, lengths, strides and inverse indices that a lookup takes."""
    if lookup.target is ops.pooled_lookup.default:
        return lookup.args[2], lookup.args[3], lookup.args[5], lookup.args[6]
    return (*lookup.args[2:5], None) if lookup.target is ops.sequence_lookup.default else (lookup.args[2], *[None] * 3)  # type: ignore[return-value]


def drop_repeated_checks(graph: Graph) -> int:
    """Left the check of a batch to the lookup that reads it."""
    count = 0
    for check in graph.calls(ops.checked_lengths.default):
        values, lengths, strides, inverse = check.args[:4]
        covered = False
        for lookup in graph.lookups():
            if batch_of(lookup)[:3] == (values, check, strides):
                lookup.replace_input_with(check, lengths)  # type: ignore[arg-type]
                covered |= batch_of(lookup)[3] is inverse
                count += 1
        if covered and not check.users:
            graph.module.graph.erase_node(check)
    return count
