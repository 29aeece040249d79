"""Managed collision after `shard_quant_model`, where each rank has the part of the map that leads to its own rows."""

from typing import Any

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor

from recexport.batch.jagged import Bags, bags_of, keyed
from recexport.capture.modules.containers import cat_for_ids, split
from recexport.capture.modules.expanded import compact, expanded_like
from recexport.capture.modules.processors import only_keys
from recexport.capture.tracing.substitution import static
from recexport.ops.segments import constant, ids_per_key, offsets_of, take


@static
def _routing(collisions: Any, table: str) -> tuple[int, int, tuple[int, ...]]:
    """How FBGEMM deals a table's ids out to the ranks: the ids in a block, the blocks, and each rank's first row."""
    module, shards = collisions._managed_collision_modules[table], collisions._shard_metadata_per_rank
    first, rows = shards[-1][table]
    blocks = module.buckets()
    return -(-module.input_size() // blocks), blocks, (*(shard[table][0] for shard in shards), first + rows)


def _rank_of_each(collisions: Any, table: str, ids: Tensor) -> Tensor:
    block, blocks, boundaries = _routing(collisions, table)
    lengths = torch.ones_like(ids).sum(0, True)
    return torch.ops.fbgemm.block_bucketize_sparse_features_inference(
        lengths,
        ids,
        bucketize_pos=False,
        sequence=True,
        block_sizes=constant([block], ids, ids.dtype),
        my_size=len(boundaries) - 1,
        block_bucketize_pos=[constant(boundaries, ids, ids.dtype)],
        return_bucket_mapping=True,
        keep_orig_idx=True,
        total_num_blocks=constant([blocks], ids, ids.dtype),
    )[-1]


def remapped_by_shard(collisions: Any, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Each id as its row in the whole table, by the map of the rank that the id goes to."""
    kjt, values = only_keys(compact(features), collisions._feature_names), []
    tables = [table for tables in collisions._sharding_tables for table in tables]
    for table, part in zip(tables, split(kjt, collisions._table_feature_splits)):
        own = bags_of(part)
        ids, lengths = own.values, own.lengths.reshape(-1)
        if collisions.need_preprocess:
            preprocess = collisions._managed_collision_modules[table].preprocess
            ids = preprocess({table: JaggedTensor(ids, own.weights, lengths)})[table].values()
        ranks, rows = _rank_of_each(collisions, table, ids), torch.zeros_like(ids)
        for rank, modules in enumerate(collisions._managed_collision_modules_per_rank):
            is_own = ranks == rank
            places, counts = is_own.nonzero()[:, 0], take(offsets_of(is_own.long()), offsets_of(lengths)).diff()
            # TorchRec passes each key's id count in the place of weights.
            given = JaggedTensor(ids[places], ids_per_key(counts.view_as(own.lengths), own.strides), counts)
            rows = rows.index_copy(0, places, modules[table]({table: given})[table].values().to(rows.dtype))
        values.append(rows)
    bags = bags_of(kjt)
    joined = cat_for_ids(values, bags.values)
    remapped = keyed(kjt.keys(), Bags(joined, bags.weights, bags.lengths, bags.strides, bags.inverse))
    return expanded_like(features, remapped)
