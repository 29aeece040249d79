"""Replaces padded or single lookups whose results are only concatenated with one gather that writes them all."""

import itertools
from collections.abc import Hashable

import torch
from torch import fx

from recexport.decomps.samples import can_join
from recexport.ir.graph import Graph
from recexport.ir.lookups import Batch, Lookup
from recexport.ir.nodes import argument, arguments, cat_dim, is_call, parts_of, rank_of, tensor_of

aten, ops = torch.ops.aten, torch.ops.recexport


def _kind(part: fx.Node) -> Hashable:
    """A key that is equal for the parts that one gather can read."""
    if not is_call(part, ops.padded_lookup.default, ops.single_lookup.default) or len(part.users) > 1:
        return part
    storage, layout, batch, _ = Lookup.of(part)
    feature, width = argument(part, "feature"), argument(part, "width")
    if not can_join(list(map(tensor_of, storage)), layout) or isinstance(width, fx.Node):
        return part
    matrix = storage[layout.tables[layout.features[feature].table].shards[0].storage]
    return matrix, tuple(storage), layout, batch, width, repr(argument(part, "padding"))


def join_features(graph: Graph) -> int:
    """Read features that are concatenated with one gather."""
    count = 0
    for cat in graph.calls(aten.cat.default):
        if cat_dim(cat) != rank_of(cat) - 1:
            continue
        parts = []
        for kind, alike in itertools.groupby(parts_of(cat), _kind):
            first, *others = run = list(alike)
            if others and not isinstance(kind, fx.Node):
                given = arguments(first)
                shared = [given[name] for name in ("storage", "layout", *Batch._fields)]
                features = [argument(part, "feature") for part in run]
                options = features, given.get("width"), given.get("padding", 0.0)
                run = [graph.call(cat, ops.joined_lookup.default, *shared, *options)]
                count += 1
            parts += run
        cat.update_arg(0, parts)
    return count
