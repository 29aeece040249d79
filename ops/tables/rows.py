"""Reading rows out of a table of any format. All of it traces, and decodes only the rows asked for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from recexport.ops.tables.layout import Pruning, Shard, Table


def shard_matrix(storage: Sequence[Tensor], shard: Shard) -> Tensor:
    """The shard's stored rows, as a [rows, pitch] view."""
    whole = storage[shard.storage]
    if whole.dim() == 2 and whole.shape[1] == shard.pitch:
        return whole if whole.shape[0] == shard.rows else whole.narrow(0, shard.offset // shard.pitch, shard.rows)
    return whole.reshape(-1).narrow(0, shard.offset, shard.rows * shard.pitch).view(shard.rows, shard.pitch)


def read_shard(storage: Sequence[Tensor], table: Table, shard: Shard, rows: Tensor) -> Tensor:
    matrix = shard_matrix(storage, shard)
    rows = rows.to(matrix.device)
    scale_bias = None if shard.scales is None else storage[shard.scales].index_select(0, rows + first_row_of(shard))
    return table.row_format.decode(matrix.index_select(0, rows), shard.dim, scale_bias)


def first_row_of(shard: Shard) -> int:
    """Where the shard starts in a storage that is a matrix."""
    return shard.offset // shard.pitch


def _unpruned(storage: Sequence[Tensor], pruning: Pruning, ids: Tensor) -> Tensor:
    mapping = storage[pruning.storage]
    return mapping.index_select(0, ids.to(mapping.device) + pruning.offset).to(ids.device).long()


def good_ids(storage: Sequence[Tensor], table: Table, ids: Tensor, limit: Tensor | int) -> Tensor:
    """Which of these int64 ids are below `limit`, and stay inside the table through its pruning map."""
    good = (ids >= 0) & (ids < limit)
    if table.pruning is None:
        return good
    rows = _unpruned(storage, table.pruning, torch.where(good, ids, 0))
    return good & (rows >= -1) & (rows < table.rows)


def read_rows(storage: Sequence[Tensor], table: Table, ids: Tensor) -> Tensor:
    """[ids, dim] floats on the device of `ids`, each of which must be in [0, table.id_limit)."""
    rows = _unpruned(storage, table.pruning, ids.long()) if table.pruning else ids.long()
    blocks: dict[int, Tensor] = {}
    for shard in table.shards:
        if shard.rows == table.rows and not table.pruning:
            blocks[shard.first_column] = read_shard(storage, table, shard, rows).to(ids.device)
        elif shard.rows:
            local = rows - shard.first_row
            found = read_shard(storage, table, shard, local.clamp(0, shard.rows - 1)).to(ids.device)
            inside = (local >= 0) & (local < shard.rows)
            blocks[shard.first_column] = torch.where(inside[:, None], found, blocks.get(shard.first_column, 0.0))
    ordered = [blocks[column] for column in sorted(blocks)]
    return ordered[0] if len(ordered) == 1 else torch.cat(ordered, 1)


def pool(rows: Tensor, index: Tensor, offsets: Tensor, weights: Tensor | None, maximum: bool = False) -> Tensor:
    """The sum, or maximum, of `rows[index]` over each run between two `offsets`."""
    weights = None if weights is None else weights.to(rows.dtype)
    mode = 2 if maximum else 0
    needs_grad = torch.is_grad_enabled() and (rows.requires_grad or (weights is not None and weights.requires_grad))
    kernel = torch.ops.aten._embedding_bag if needs_grad else torch.ops.aten._embedding_bag_forward_only
    return kernel.default(rows, index, offsets, False, mode, False, weights, True)[0]


def pool_int8(rows: Tensor, index: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    """`pool`, for rows in the format TORCH_INT8. It decodes as it adds."""
    weights = None if weights is None else weights.float().clone(memory_format=torch.contiguous_format)
    kernel = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default
    return kernel(rows, index, offsets, False, 0, False, weights, None, True)


def pool_rows(rows: Tensor, offsets: Tensor, weights: Tensor | None, counted: Tensor | None, pooling: str) -> Tensor:
    """Pool consecutive `rows` into bags. A row that is not `counted` is as if its id were absent."""
    every, maximum = torch.arange(rows.shape[0], device=rows.device), pooling == "max"
    if counted is not None:
        rows = torch.where(counted[:, None], rows, -torch.inf if maximum else 0.0)
        weights = None if weights is None else torch.where(counted, weights, 0.0)
    kept = offsets
    if counted is not None and pooling != "sum":
        kept = torch.nn.functional.pad(counted.long().cumsum(0), (1, 0)).index_select(0, offsets)
    if counted is not None and maximum:
        # A NaN is a bag's maximum only if it comes first, so the absent rows all go to the end of the last bag.
        every, offsets = (~counted).long().sort(stable=True).indices, torch.cat([kept[:-1], offsets[-1:]])
    # The spare row is for a batch without ids, where the kernel still wants a table.
    pooled = pool(torch.nn.functional.pad(rows, (0, 0, 0, 1)), every, offsets, weights, maximum)
    if pooling == "sum":
        return pooled
    counts = kept.diff()[:, None]
    return torch.where(counts > 0, pooled, 0.0) if maximum else pooled / counts.clamp(min=1)
