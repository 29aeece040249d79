"""A sequence lookup that is only padded afterwards writes the padded tensor itself."""

import operator
from typing import Any

import torch

from recexport.ir.graph import Graph
from recexport.ir.nodes import RESHAPES, argument, is_call, outputs_of, retarget, shape_of
from recexport.ops.tables.layout import parse

aten, ops = torch.ops.aten, torch.ops.recexport
CHECK = ops.checked_lengths.default


def _unchecked(lengths: Any) -> Any:
    return lengths.args[1] if is_call(lengths, CHECK) else lengths


def _row(node: Any) -> tuple[Any, int] | None:
    """(matrix, k) for `matrix[k]`."""
    is_row = is_call(node, aten.select.int) and node.args[1] == 0 and isinstance(node.args[2], int)
    return (node.args[0], node.args[2] % shape_of(node.args[0])[0]) if is_row else None


def _variable_rows(node: Any) -> tuple[Any, Any, int] | None:
    """(lengths, strides, k) for the lengths of key k of a variable batch."""
    if is_call(node, operator.getitem) and is_call(node.args[0], ops.split_by_lengths.default):
        return _unchecked(node.args[0].args[0]), node.args[0].args[1], node.args[1]
    return None


def _taken(node: Any) -> tuple[Any, Any] | None:
    """(values, index) for `segments.take(values, index)`."""
    while is_call(node, *RESHAPES) and len(shape_of(node)) == 1:
        node = node.args[0]
    if not is_call(node, aten.index_select.default):
        return None
    joined, _, index = node.args
    if not is_call(joined, aten.cat.default) or not is_call(index, aten.clamp.default):
        return None
    values, least, most = joined.args[0][0], argument(index, "min"), argument(index, "max")
    fits = least == 0 and is_call(most, aten.sym_size.int) and most.args == (values, 0)
    return (values, index.args[0]) if fits else None


def _read_lengths_by_key(graph: Graph, ids: Any, lengths: Any, strides: Any, inverse: Any) -> None:
    for node in graph.calls(aten.select.int, aten.index_select.default):
        if not ids < node:
            continue  # the model hashes or remaps the ids only after it has read these lengths
        if strides is None and (row := _row(node)) and _unchecked(row[0]) is lengths:
            retarget(node, torch.ops.recexport.key_lengths.default, ids, lengths, None, None, row[1])
        taken = _taken(node)
        row = taken and _row(taken[1])
        if taken and row and row[0] is inverse and _variable_rows(taken[0]) == (lengths, strides, row[1]):
            retarget(node, torch.ops.recexport.key_lengths.default, ids, lengths, strides, inverse, row[1])


def _expansions(rows: Any, lengths: Any, strides: Any, key: int) -> list[tuple[Any, Any]]:
    """Each node that repeats a key's deduplicated `rows` for the full batch, with its inverse indices."""
    found = []
    for user in rows.users:
        index: Any = user.args[2] if is_call(user, aten.index_select.default) and user.args[:2] == (rows, 0) else None
        row = _row(index.args[2]) if is_call(index, ops.segment_index.default) else None
        if row and row[1] == key and _variable_rows(index.args[1]) == (lengths, strides, key):
            found.append((user, row[0]))
    return found


def _fuse(graph: Graph, lookup: Any) -> int:
    storage, layout, ids, lengths, strides = lookup.args
    lengths, count, parsed = _unchecked(lengths), 0, parse(layout)
    per_sample = [
        (feature, rows, inverse)
        for feature, own in outputs_of(lookup).items()
        for rows, inverse in (
            [(own, None)] if strides is None else _expansions(own, lengths, strides, parsed.features[feature].key)
        )
    ]
    for inverse in dict.fromkeys(inverse for _, _, inverse in per_sample):
        _read_lengths_by_key(graph, ids, lengths, strides, inverse)
    for feature, rows, inverse in per_sample:
        batch, key = (ids, lengths, strides, inverse), parsed.features[feature].key
        user: Any
        for user in [user for user in rows.users if is_call(user, ops.to_padded.default)]:
            _, own, width, padding = user.args
            if (
                isinstance(width, int)
                and is_call(own, torch.ops.recexport.key_lengths.default)
                and own.args == (*batch, key)
            ):
                retarget(
                    user, torch.ops.recexport.padded_lookup.default, storage, layout, *batch, feature, width, padding
                )
                count += 1
        if shape_of(rows)[0] == shape_of(lengths if inverse is None else inverse)[1]:
            retarget(rows, torch.ops.recexport.single_lookup.default, storage, layout, *batch, feature)
            count += 1
    return count


def fuse_padding(graph: Graph) -> int:
    """Fused a sequence lookup with its padding, or with its use as one row for each sample."""
    count = sum(_fuse(graph, lookup) for lookup in graph.calls(ops.sequence_lookup.default))
    graph.prune()
    for check in graph.calls(CHECK):
        readers = graph.calls(
            torch.ops.recexport.key_lengths.default,
            torch.ops.recexport.padded_lookup.default,
            torch.ops.recexport.single_lookup.default,
        )
        batches = [
            node.args[:4] if node.target is torch.ops.recexport.key_lengths.default else node.args[2:6]
            for node in readers
        ]
        if not check.users and check.args[:4] in batches:
            graph.module.graph.erase_node(check)
    return count
