"""Stacks the tables of one format and width into one matrix, so that one of torch's operators can read them all."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup, change_tables
from recexport.ir.nodes import weight_name
from recexport.ops.tables.layout import Shard, Table
from recexport.ops.tables.rows import shard_matrix


class _Stacks:
    """Matrices under construction, one for each kind of row and device."""

    def __init__(self) -> None:
        self.parts: list[list[Tensor]] = []
        self.names: list[str] = []
        self._places: dict[tuple[str, int, torch.device], int] = {}
        self._rows: dict[int, int] = {}

    def add(self, table: Table, shard: Shard, parts: list[Tensor]) -> Shard:
        kind = (table.format, shard.dim, parts[0].device)
        if kind not in self._places:
            self._places[kind] = len(self.parts)
            self.parts += [[] for _ in parts]
            self.names += [f"{table.format}x{shard.dim}{suffix}" for suffix in ("", "_scales")[: len(parts)]]
        place, pitch = self._places[kind], parts[0].shape[1]
        first = self._rows.get(place, 0)
        self._rows[place] = first + shard.rows
        for stack, part in zip(self.parts[place:], parts):
            stack.append(part)
        scales = place + 1 if len(parts) > 1 else None
        return dataclasses.replace(shard, storage=place, offset=first * pitch, pitch=pitch, scales=scales)

    def add_map(self, mapping: Tensor) -> int:
        self.parts.append([mapping])
        self.names.append(f"pruning_{len(self.names)}")
        return len(self.parts) - 1


def _joined(shards: list[Shard]) -> tuple[Shard, ...]:
    """Merge the row shards that are now adjacent in a matrix."""
    joined = shards[:1]
    for shard in shards[1:]:
        last = joined[-1]
        follows = (shard.storage, shard.offset) == (last.storage, last.offset + last.rows * last.pitch)
        if follows and (shard.first_column, shard.first_row) == (last.first_column, last.first_row + last.rows):
            joined[-1] = dataclasses.replace(last, rows=last.rows + shard.rows)
        else:
            joined.append(shard)
    return tuple(joined)


def _identity(table: Table, names: list[str]) -> Hashable:
    """A key that is equal for tables that read the same stored rows, whichever lookups hold them."""
    shards = tuple((names[shard.storage], shard.offset, shard.rows, shard.dim) for shard in table.shards)
    return table.format, shards, table.pruning and (names[table.pruning.storage], table.pruning.offset)


def stack_tables(graph: Graph) -> int:
    """Stacked the tables of each format and width into one matrix."""
    lookups = [node for node in graph.lookups() if all(map(weight_name, Lookup.of(node).storage))]
    stacks, layouts = _Stacks(), []
    stacked: dict[Hashable, dict[str, Any]] = {}
    for lookup in lookups:
        held, layout = Lookup.of(lookup)[:2]
        names = [node.meta["weight"] for node in held]
        storage, tables = [graph.weights[name] for name in names], []
        for table in layout.tables:
            # A table that several lookups read is stacked once.
            if (identity := _identity(table, names)) not in stacked:
                shards = sorted(table.shards, key=lambda shard: (shard.first_column, shard.first_row))
                moved = [
                    stacks.add(table, shard, table.row_format.parts(shard_matrix(storage, shard), shard.dim))
                    for shard in shards
                ]
                pruning = table.pruning
                if pruning is not None:
                    mapping = storage[pruning.storage][pruning.offset : pruning.offset + pruning.ids]
                    pruning = dataclasses.replace(pruning, storage=stacks.add_map(mapping), offset=0)
                stacked[identity] = {"shards": _joined(moved), "pruning": pruning}
            tables.append(dataclasses.replace(table, **stacked[identity]))
        layouts.append(dataclasses.replace(layout, tables=tuple(tables)))

    matrices = [parts[0].contiguous() if len(parts) == 1 else torch.cat(parts) for parts in stacks.parts]
    nodes = [graph.add_weight(f"stacked_{name}", matrix) for name, matrix in zip(stacks.names, matrices)]
    for lookup, layout in zip(lookups, layouts):
        change_tables(lookup, nodes, layout)
    return len(lookups)
