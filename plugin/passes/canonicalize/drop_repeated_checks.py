"""Drops the check of a jagged batch at the graph's entry if only lookups read it, since they check it themselves."""

import torch

from recexport.ir.graph import Graph
from recexport.ir.lookups import Batch
from recexport.ops.lookup import LOOKUPS

ops = torch.ops.recexport


def drop_repeated_checks(graph: Graph) -> int:
    """Left the check of a batch to the lookup that reads it."""
    count = 0
    for check in graph.calls(ops.checked_lengths.default):
        batch, readers = Batch.of(check), list(graph.calls(*LOOKUPS, ops.key_lengths.default))
        assert batch.lengths is not None
        for reader in readers:
            if Batch.of(reader)._replace(inverse=batch.inverse) == batch._replace(lengths=check):
                reader.replace_input_with(check, batch.lengths)
                count += 1
        if not check.users and batch in map(Batch.of, readers):
            graph.module.graph.erase_node(check)
            count += 1
    return count
