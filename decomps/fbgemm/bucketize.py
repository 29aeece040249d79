"""FBGEMM's routing of ids to the shards of row-wise sharded tables. It reads ids as unsigned."""

from typing import Any

import torch
from torch import Tensor

from recexport.decomps.fbgemm import unsigned
from recexport.decomps.fbgemm.checks import feature_of_each, locate, read
from recexport.decomps.jagged import partition
from recexport.decomps.registry import decomposes
from recexport.ops.checks import require
from recexport.ops.fbgemm.fakes import unsupported
from recexport.ops.segments import offsets_of

_NO_BOUNDARY = 2**63 - 1


def _even(ids: Tensor, block: Tensor, blocks: Tensor, buckets: int) -> tuple[Tensor, Tensor]:
    """Each id's bucket, and its row there. Ids beyond the last block go to the buckets round-robin."""
    own_blocks = (blocks // buckets).clamp(min=1)
    span, inside = (block * own_blocks).clamp(min=1), (ids >= 0) & (ids < block * blocks)
    turn, dealt = unsigned.divide(ids, blocks)
    return torch.where(inside, ids // span, dealt // own_blocks), torch.where(inside, ids % span, turn)


def _uneven(
    ids: Tensor, block: Tensor, blocks: Tensor, buckets: int, boundaries: list[Tensor], feature: Tensor
) -> tuple[Tensor, Tensor]:
    """As `_even`, where each feature lists the first id of each bucket. A block size of 0 scales ids to fit."""
    widest = max(each.shape[0] for each in boundaries)
    rows = [
        torch.cat([b.long(), b.new_full((widest - b.shape[0],), _NO_BOUNDARY, dtype=ids.dtype)]) for b in boundaries
    ]
    table = torch.stack(rows).to(ids.device)
    last = read(torch.stack([each[-1] for each in boundaries]).to(ids), feature)
    turn, dealt = unsigned.divide(ids, blocks)
    scaled = torch.where(block == 0, dealt * last // blocks, ids)
    found = torch.where(scaled < 0, buckets, (read(table, feature) <= scaled[:, None]).sum(1) - 1)
    spill_row, spill_bucket = unsigned.divide(ids, buckets)
    row = torch.where(found < buckets, ids - read(table.flatten(), feature * widest + found), spill_row)
    return torch.where(found < buckets, found, spill_bucket), torch.where(block == 0, turn, row)


@decomposes("fbgemm.block_bucketize_sparse_features_inference")
def bucketize_with_mapping(
    lengths: Tensor,
    ids: Tensor,
    positions: bool,
    sequence: bool,
    block_sizes: Tensor,
    buckets: int,
    weights: Tensor | None = None,
    strides: Tensor | None = None,
    max_stride: int = -1,
    boundaries: list[Tensor] | None = None,
    mapping: bool = False,
    keep_ids: bool = False,
    total_blocks: Tensor | None = None,
    keep_ids_per_feature: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    if weights is not None and weights.dim() != 1:
        raise unsupported("block_bucketize_sparse_features", "weights of more than one dimension")
    count, bags, wide = ids.shape[0], lengths.numel(), unsigned.as_unsigned(ids)
    offsets = offsets_of(partition(lengths.flatten(), count))
    bag, position = locate(offsets, count)
    if strides is None:
        feature = feature_of_each(offsets, block_sizes.shape[0], count)
    else:
        feature = locate(read(offsets, offsets_of(partition(strides, bags, "strides"))), count)[0]

    block = read(block_sizes.long(), feature)
    blocks = (
        torch.full_like(block, buckets) if total_blocks is None else read(total_blocks.long(), feature).clamp(min=1)
    )
    if boundaries:
        bucket, row = _uneven(wide, block, blocks, buckets, boundaries, feature)
    else:
        bucket, row = _even(wide, block, blocks, buckets)
    require((bucket >= 0) & (bucket < buckets), "an id belongs to no bucket")
    bucket = bucket.clamp(0, buckets - 1)
    if keep_ids_per_feature is not None:
        row = torch.where(read(keep_ids_per_feature, feature), wide, row)
    elif keep_ids:
        row = wide

    # A counting sort. The ids are already sorted by bag, so it only has to sort them by bucket.
    member = (bucket == torch.arange(buckets, device=ids.device)[:, None]).long()
    place = ((member.cumsum(1) + offsets_of(member.sum(1))[:-1, None] - 1) * member).sum(0)
    order = torch.zeros_like(place).scatter(0, place, torch.arange(count, device=ids.device))
    new_lengths = offsets.new_zeros(buckets * bags + 1).scatter_add(0, bucket * bags + bag, torch.ones_like(bag))
    return (
        new_lengths.narrow(0, 0, buckets * bags).to(lengths.dtype),
        row.index_select(0, order).to(ids.dtype),
        None if weights is None else read(weights, order),
        position.index_select(0, order).to(ids.dtype) if positions else None,
        place.to(ids.dtype) if sequence else None,
        bucket.to(ids.dtype) if mapping else None,
    )


@decomposes("fbgemm.block_bucketize_sparse_features")
def bucketize(*args: Any) -> tuple[Tensor | None, ...]:
    # The same arguments, but for `mapping`.
    if len(args) > 10:
        args = (*args[:10], False, *args[10:])
    return bucketize_with_mapping(*args)[:5]
