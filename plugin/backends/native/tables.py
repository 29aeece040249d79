"""A layout's tables as ops/native/kernels/table.h reads them: by address, where they are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from recexport.backends.native import steps
from recexport.backends.native.emitter import Emitter
from recexport.ops.tables.layout import Feature, Layout, Shard, Table
from recexport.ops.tables.rows import shard_matrix

INDEX_TYPES = (torch.int32, torch.int64)


def why_not_native(layout: Layout) -> str | None:
    if layout.dtype != torch.float32:
        return "its tables are float64"
    if unknown := [table.format for table in layout.tables if not table.row_format.has_native_decoder]:
        return f"the kernels do not decode {unknown[0]} rows"
    if any(feature.pooling == "max" for feature in layout.features):
        return "it pools by maximum"
    if any(not table.rows or not table.dim for table in layout.tables):
        return "a table is empty"
    return None


def _shard(emitter: Emitter, storage: Sequence[Tensor], table: Table, shard: Shard) -> steps.Shard:
    matrix = shard_matrix(storage, shard).contiguous()
    pitch = shard.pitch * matrix.element_size()
    if pitch < table.row_format.row_bytes(shard.dim) or shard.scales is not None:
        raise ValueError(f"the storage of table {table.name!r} does not fit its layout")
    return steps.Shard(data=emitter.address(matrix), first_row=shard.first_row, rows=shard.rows, pitch=pitch)


def column_blocks(
    emitter: Emitter, storage: Sequence[Tensor], layout: Layout, feature: Feature, column: int = 0
) -> list[steps.Table]:
    """One entry for each block of columns that the feature's table is sharded into, from `column` of the result on."""
    table, mapping, meanings = layout.tables[feature.table], None, None
    if table.pruning:
        mapping = storage[table.pruning.storage].narrow(0, table.pruning.offset, table.pruning.ids).contiguous()
        mapping = mapping if mapping.dtype in INDEX_TYPES else mapping.long()
    if codebook := table.row_format.codebook():
        meanings = torch.tensor(codebook, dtype=torch.float32, device="cpu")
    absent = table.padding_id if table.padding_id is not None and feature.pooling != "none" else -1
    blocks = []
    for first in sorted({shard.first_column for shard in table.shards}):
        shards = [shard for shard in table.shards if shard.first_column == first and shard.rows]
        dim = shards[0].dim
        blocks.append(
            steps.Table(
                key=feature.key,
                column=column + first,
                dim=dim,
                row_bytes=table.row_format.row_bytes(dim),
                format=table.format,
                limit=table.id_limit,
                rows=table.rows,
                absent_id=absent,
                skips_bad_ids=layout.skip_bad_ids,
                mean=feature.pooling == "mean",
                pruning=emitter.address(mapping),
                pruning_bytes=0 if mapping is None else mapping.element_size(),
                fp8=emitter.address(meanings),
                shards=[_shard(emitter, storage, table, shard) for shard in shards],
            )
        )
    return blocks


def id_limits(layout: Layout) -> dict[int, int]:
    """For each key that is read, the limit of its ids, unless bad ones are skipped."""
    limits: dict[int, int] = {}
    for feature in () if layout.skip_bad_ids else layout.features:
        limit = layout.tables[feature.table].id_limit
        limits[feature.key] = min(limit, limits.get(feature.key, limit))
    return limits
