"""What the lookups of a graph say about its inputs: each key's range of ids, and the keys that nothing reads."""

import dataclasses

import torch
from torch import fx

from recexport.batch.schema import Port, Schema
from recexport.ir.graph import ASSERTIONS, CHECKS, Graph
from recexport.ir.lookups import Batch, Lookup, change_tables
from recexport.ir.nodes import RESHAPES, argument, is_call, operand, rank_of, shape_of
from recexport.ops.lookup import LOOKUPS

aten = torch.ops.aten


def record_id_ranges(graph: Graph, schema: Schema) -> None:
    """Fill in each input port's `id_limits` and `unread_keys`. Ids that are hashed or remapped first get no limit."""
    for index, (port, node) in enumerate(zip(schema.inputs, graph.inputs)):
        lookups = [user for user in node.users if is_call(user, *LOOKUPS) and Batch.of(user).ids is node]
        own = [other for other in graph.inputs[index + 1 : index + 5] if any(other in Batch.of(at) for at in lookups)]
        read = set()
        for lookup in lookups:
            layout, lengths = Lookup.of(lookup).layout, Batch.of(lookup).lengths
            keys = port.keys or [port.name]
            if len(layout.keys) != len(keys) or (len(keys) > 1 and lengths not in own):
                continue
            for feature in layout.features:
                key, limit = keys[feature.key], layout.tables[feature.table].id_limit
                port.id_limits[key] = min(limit, port.id_limits.get(key, limit))
                read.add(key)
        if port.role == "values" and len(port.keys) > 1:
            _record_fields(port, node)
        if read and port.keys and all(_reads_by_key(user, port.keys, read) for at in (node, *own) for user in at.users):
            weights = [graph.inputs[index + 1]] if schema.inputs[index + 1].role == "weights" else []
            if all(_reads_by_key(user, port.keys, read) for at in weights for user in at.users):
                port.unread_keys = [key for key in port.keys if key not in read]


def _record_fields(port: Port, values: fx.Node) -> None:
    """Record the limits of a model that reshapes the ids to [keys, batch], and looks each row up in its own table."""
    for rows in values.users:
        if not is_call(rows, *RESHAPES) or rank_of(rows) != 2 or shape_of(rows)[0] != len(port.keys):
            continue
        for row in rows.users:
            if (
                not is_call(row, aten.select.int)
                or argument(row, "dim") != 0
                or not isinstance(argument(row, "index"), int)
            ):
                continue
            key = port.keys[argument(row, "index")]
            for node in [user for user in row.users if is_call(user, torch.ops.recexport.row_lookup.default)]:
                storage, layout, _, _ = Lookup.of(node)
                limit = layout.tables[layout.features[0].table].id_limit
                port.id_limits[key] = min(limit, port.id_limits.get(key, limit))
                change_tables(node, storage, dataclasses.replace(layout, keys=(key,)))


def _reads_by_key(user: fx.Node, keys: list[str], read: set[str]) -> bool:
    """Whether `user` of a jagged input looks at no key but those in `read`."""
    if is_call(user, *LOOKUPS):
        return list(Lookup.of(user).layout.keys) == keys
    if is_call(user, aten.sym_size.int):
        is_only_checked = all(is_call(at, *ASSERTIONS) for compare in user.users for at in compare.users)
        return argument(user, "dim") == 1 or is_only_checked
    if is_call(user, aten.select.int):
        index = argument(user, "index")
        is_by_key = argument(user, "dim") == 0 and shape_of(operand(user))[0] == len(keys)
        return is_by_key and isinstance(index, int) and keys[index] in read
    return is_call(user, *CHECKS) and all(_reads_by_key(at, keys, read) for at in user.users)
