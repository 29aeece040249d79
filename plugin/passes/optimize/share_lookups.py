"""In a variable batch, features that repeat together are looked up once for each distinct sample."""

import itertools
import operator
from typing import Any

import torch
from torch import fx

from recexport.ir.graph import Graph
from recexport.ir.nodes import retarget, value
from recexport.ops import fused
from recexport.ops.tables.layout import parse

aten, POOLED = torch.ops.aten, torch.ops.recexport.pooled_lookup.default
MOST_GROUPS = 4  # each costs a native call of its own


class _Group:
    """Keys that repeat together, and the nodes that find their distinct samples."""

    def __init__(self, graph: Graph, inverse: fx.Node, keys: list[int]) -> None:
        self.graph, self.keys, self.count = graph, set(keys), graph.new_size()
        first, like = next(node for node in graph.nodes if node.op != "placeholder"), value(inverse)
        fakes = graph.fake(like, (like.shape[0], self.count)), graph.fake(like.long(), like.shape[1:])
        found = graph.insert(first, torch.ops.recexport.distinct_samples.default, (inverse, keys), {}, fakes)
        self.inverse, self.index = (graph.insert(first, operator.getitem, (found, at), {}, fakes[at]) for at in (0, 1))

    def once(self, before: fx.Node, args: Any, inverse: fx.Node, shape: Any) -> tuple[fx.Node, fx.Node]:
        """The arguments of `expand_rows` for a call like `before`, of which one sample has this `shape`."""
        args = [self.inverse if arg is inverse else arg for arg in args]
        fake = self.graph.fake(value(before), (self.count, *shape))
        return self.graph.insert(before, before.target, args, {}, fake), self.index


def _split_pooled(graph: Graph, node: Any, inverse: fx.Node, groups: list[_Group]) -> bool:
    layout, batch = parse(node.args[1]), value(node).shape[0]
    dims = layout.dims
    homes = [next((group for group in groups if feature.key in group.keys), None) for feature in layout.features]
    if not any(homes):
        return False
    columns = {}
    for home in dict.fromkeys(homes):
        members = [index for index, own in enumerate(homes) if own is home]
        args, width = (
            (node.args[0], layout.only(members).dumps(), *node.args[2:]),
            sum(dims[index] for index in members),
        )
        target, args = (POOLED, args) if home is None else (fused.expand_rows, home.once(node, args, inverse, [width]))
        part = graph.insert(node, target, args, {}, graph.fake(value(node), (batch, width)))
        for index, end in zip(members, itertools.accumulate(dims[index] for index in members)):
            fake = graph.fake(value(node), (batch, dims[index]))
            columns[index] = graph.insert(node, aten.slice.Tensor, (part, 1, end - dims[index], end), {}, fake)
    retarget(node, aten.cat.default, [columns[index] for index in range(len(dims))], 1)
    return True


def _share(graph: Graph, node: Any, inverse: fx.Node, groups: list[_Group]) -> bool:
    if node.target is POOLED:
        return _split_pooled(graph, node, inverse, groups)
    key = (
        node.args[4]
        if node.target is torch.ops.recexport.key_lengths.default
        else parse(node.args[1]).features[node.args[6]].key
    )
    for group in groups:
        if key in group.keys:
            retarget(node, fused.expand_rows, *group.once(node, node.args, inverse, value(node).shape[1:]))
            return True
    return False


def share_lookups(graph: Graph, shared_rows: dict[str, list[list[int]]]) -> int:
    """Looked features that repeat across samples, such as a user's, up once for each distinct sample."""
    count = 0
    for inverse in graph.inputs:
        readers = [
            user
            for user in inverse.users
            if user.target
            in (
                POOLED,
                torch.ops.recexport.padded_lookup.default,
                torch.ops.recexport.single_lookup.default,
                torch.ops.recexport.key_lengths.default,
            )
        ]
        largest = sorted(shared_rows.get(inverse.name, ()), key=len, reverse=True)[:MOST_GROUPS]
        if readers and largest:
            groups = [_Group(graph, inverse, keys) for keys in largest]
            count += sum(_share(graph, node, inverse, groups) for node in readers)
    graph.prune()
    return count
