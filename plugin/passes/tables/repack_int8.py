"""torch ships a kernel that pools int8 rows as it decodes them. It wants each row's scale and bias at the row's end."""

import dataclasses

import torch
from torch import fx

from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup, change_tables
from recexport.ir.nodes import weight_name
from recexport.ops.tables.formats import INT8, TORCH_INT8
from recexport.ops.tables.layout import Shard, Table
from recexport.ops.tables.rows import first_row_of


def _can_repack(graph: Graph, storage: list[fx.Node], table: Table) -> bool:
    stacked = table.format == INT8.name and all(shard.scales is not None for shard in table.shards)
    return stacked and all(graph.weights[storage[shard.storage].meta["weight"]].is_cpu for shard in table.shards)


def _repacked(shard: Shard) -> Shard:
    pitch = TORCH_INT8.row_bytes(shard.dim)
    return dataclasses.replace(shard, offset=first_row_of(shard) * pitch, pitch=pitch, scales=None)


def repack_int8(graph: Graph) -> int:
    """Repacked stacked int8 tables for torch's quantized pooling kernel."""
    lookups = [node for node in graph.lookups() if all(map(weight_name, Lookup.of(node).storage))]
    pooled = [lookup for lookup in lookups if lookup.target is torch.ops.recexport.pooled_lookup.default]

    # A matrix is repacked only if each of its readers can then use the kernel, so that none is held twice.
    scales_of: dict[fx.Node, fx.Node] = {}
    spared: set[fx.Node] = set()
    for lookup in lookups:
        storage, layout = Lookup.of(lookup)[:2]
        for feature in layout.features:
            table = layout.tables[feature.table]
            plain = len(table.shards) == 1 and not table.pruning and table.padding_id is None
            summed = lookup in pooled and feature.pooling != "max" and not layout.skip_bad_ids
            first = table.shards[0]
            if plain and summed and first.scales is not None and _can_repack(graph, storage, table):
                scales_of[storage[first.storage]] = storage[first.scales]
            else:
                spared.update(storage[shard.storage] for shard in table.shards)

    matrices = {}
    for codes, scales in scales_of.items():
        if codes not in spared:
            rows = TORCH_INT8.join(graph.weights[codes.meta["weight"]], graph.weights[scales.meta["weight"]])
            matrices[codes] = graph.add_weight(f"{weight_name(codes)}_rows", rows)
    for lookup in lookups:
        storage, layout = Lookup.of(lookup)[:2]
        tables = tuple(
            dataclasses.replace(table, format=TORCH_INT8.name, shards=(_repacked(table.shards[0]),))
            if storage[table.shards[0].storage] in matrices
            else table
            for table in layout.tables
        )
        moved = [matrices.get(node, node) for node in storage]
        change_tables(lookup, moved, dataclasses.replace(layout, tables=tables))
    return len(matrices)
