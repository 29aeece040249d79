"""In a variable batch, features that repeat together are looked up once for each distinct sample."""

import operator
from collections.abc import Mapping, Sequence

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.graph import Graph
from recexport.ir.lookups import BY_SAMPLE, Batch, Lookup
from recexport.ir.nodes import argument, arguments, is_call, operand
from recexport.ir.patterns import Call
from recexport.ir.views import spans_of

aten, ops = torch.ops.aten, torch.ops.recexport
MOST_GROUPS = 4  # each costs a search for its distinct samples
SharedRows = Mapping[str, Sequence[Sequence[int]]]  # for the inverse indices of each input, its groups of keys
# What was computed for each distinct sample, for each sample.
EXPANSION = Call(
    aten.index_select.default, "rows", 0, Call(operator.getitem, Call(ops.distinct_samples.default), 1, name="index")
)


def _looked_up(build: Builder, node: fx.Node, keys: Sequence[int] | None, **changes: str) -> fx.Node:
    """The lookup `node` with these changes, and for the distinct samples of `keys` if there are any."""
    assert callable(node.target)
    given = arguments(node) | changes
    if keys is None:
        return build.call(node.target, *given.values())
    # The builder never shares a call that reads a size from the data.
    earlier = (user for user in operand(node, "inverse").users if is_call(user, ops.distinct_samples.default))
    distinct = next((each for each in earlier if list(argument(each, "keys")) == list(keys)), None)
    distinct = distinct or build.call(ops.distinct_samples.default, given["inverse"], list(keys))
    given["inverse"], index = (build.call(operator.getitem, distinct, at) for at in range(2))
    return build.call(aten.index_select.default, build.call(node.target, *given.values()), 0, index)


def _shared(build: Builder, node: fx.Node, groups: Sequence[Sequence[int]]) -> fx.Node | None:
    def group_of(key: int) -> Sequence[int] | None:
        return next((group for group in groups if key in group), None)

    if node.target is ops.key_lengths.default:
        return _looked_up(build, node, group) if (group := group_of(argument(node, "key"))) else None
    layout = Lookup.of(node).layout
    own = [group_of(feature.key) for feature in layout.features]
    if node.target is not ops.pooled_lookup.default:
        return _looked_up(build, node, group) if (group := own[argument(node, "feature")]) else None
    if not any(own):
        return None
    columns: dict[int, fx.Node] = {}
    for group in dict.fromkeys(own):
        members = [index for index, theirs in enumerate(own) if theirs == group]
        part = _looked_up(build, node, group, layout=layout.only(members).dumps())
        spans = spans_of(layout.dims[index] for index in members)
        columns |= {index: build.slice(part, 1, *span) for index, span in zip(members, spans)}
    return build.cat([columns[index] for index in range(len(own))], 1)


def share_lookups(graph: Graph, shared_rows: SharedRows) -> int:
    """Looked features that repeat across samples, such as a user's, up once for each distinct sample."""
    build, count = Builder(graph), 0
    for node in graph.nodes:
        if is_call(node, *BY_SAMPLE) and (inverse := Batch.of(node).inverse) in graph.inputs and inverse is not None:
            largest = sorted(map(tuple, shared_rows.get(inverse.name, ())), key=len, reverse=True)[:MOST_GROUPS]
            build.visit(node)
            if (found := _shared(build, node, largest)) is not None:
                node.replace_all_uses_with(found)
                count += 1
    return count
