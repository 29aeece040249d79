"""Collections from `shard_quant_model`. The shards stay where the plan put them, under one lookup."""

import dataclasses
import itertools
from typing import Any, TypeAlias

from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.distributed.embedding_types import ShardedEmbeddingTable
from torchrec.distributed.quant_embedding import ShardedQuantEmbeddingCollection
from torchrec.distributed.quant_embeddingbag import ShardedQuantEmbeddingBagCollection
from torchrec.distributed.types import ParameterSharding
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from recexport.batch.vbe import expand_vbe
from recexport.capture.modules.collisions import remapped_by_shard
from recexport.capture.modules.containers import by_key
from recexport.capture.modules.expanded import can_expand
from recexport.capture.modules.lookups import collection_layout, pooled, pooling_of, sequences
from recexport.capture.modules.tbe.forward import output_dtype
from recexport.capture.modules.tbe.tables import storage_of, tables_of
from recexport.capture.tracing.substitution import expands_sequences, static, substitutes
from recexport.ops.errors import ExportError
from recexport.ops.tables.layout import Shard, Table

Sharded: TypeAlias = ShardedQuantEmbeddingBagCollection | ShardedQuantEmbeddingCollection
# A plan that names no kernel gets one of the training kernels, and TorchRec then builds the same quantized TBE.
SERVABLE_KERNELS = ("quant", "quant_uvm", "quant_uvm_caching", "dense", "fused")


def _configs(module: Sharded) -> list[BaseEmbeddingConfig]:
    is_pooled = isinstance(module, ShardedQuantEmbeddingBagCollection)
    return module.embedding_bag_configs() if is_pooled else module._embedding_configs


def _features(module: Sharded) -> dict[str, tuple[str, int]]:
    """Each output's key and table, in the order in which TorchRec's sharded module returns them."""
    configs = _configs(module)
    found = {
        name: (key, table)
        for table, (config, names) in enumerate(zip(configs, get_embedding_names_by_table(configs)))
        for key, name in zip(config.feature_names, names)
    }
    shardings = module._sharding_type_device_group_to_sharding.values()
    return {name: found[name] for sharding in shardings for name in sharding.embedding_names()}


def _joined(
    config: BaseEmbeddingConfig, plan: ParameterSharding, parts: list[tuple[Table, ShardedEmbeddingTable]]
) -> Table:
    """One table from the TBE's table for each of its shards, and the plan's metadata for that shard."""
    widths = {placed.local_metadata.shard_offsets[1]: part.dim for part, placed in parts}
    columns = dict(zip(sorted(widths), itertools.accumulate((widths[start] for start in sorted(widths)), initial=0)))
    if sum(widths.values()) != config.embedding_dim:
        raise ExportError(
            f"the shards of table {config.name!r} have {sum(widths.values())} columns, not {config.embedding_dim}",
            hint="call quant_prep_enable_quant_state_dict_split_scale_bias on the collection before quantizing it",
        )
    shards: list[Shard] = []
    # On a CPU, the shards' own placements all name rank 0.
    ranks = {tuple(shard.shard_offsets): rank for shard, rank in zip(plan.sharding_spec.shards, plan.ranks or ())}
    for part, placed in parts:
        (row, column), placement = placed.local_metadata.shard_offsets, placed.local_metadata.placement
        where = f"rank {ranks.get((row, column), placement.rank())}, {placement.device()}, kernel {plan.compute_kernel}"
        shards.append(dataclasses.replace(part.shards[0], first_row=row, first_column=columns[column], placement=where))
    rows = max(shard.first_row + shard.rows for shard in shards)
    return dataclasses.replace(parts[0][0], rows=rows, dim=config.embedding_dim, shards=tuple(shards))


@static
def _layout(module: Sharded) -> str:
    placed = [table for group in module.tbes_configs().values() for table in group.embedding_tables]
    planned = module._sharding_type_device_group_to_sharding_infos.values()
    plans = {info.embedding_config.name: info.param_sharding for infos in planned for info in infos}
    for name, plan in plans.items():
        if plan.compute_kernel not in SERVABLE_KERNELS:
            raise ExportError(
                f"table {name!r} has the compute kernel {plan.compute_kernel!r}, which cannot be served",
                hint=f"plan it on one of {', '.join(SERVABLE_KERNELS[:3])}",
            )
    parts: dict[str, list[tuple[Table, ShardedEmbeddingTable]]] = {}
    for part, place in zip(tables_of(module.tbes_configs()), placed):
        parts.setdefault(place.name, []).append((part, place))
    configs = _configs(module)
    features = [(key, table, pooling_of(configs[table])) for key, table in _features(module).values()]
    return collection_layout([_joined(config, plans[config.name], parts[config.name]) for config in configs], features)


@static
def _names(module: Sharded) -> tuple[str, ...]:
    return tuple(_features(module))


@substitutes(ShardedQuantEmbeddingBagCollection, "forward")
def bags(self: ShardedQuantEmbeddingBagCollection, features: KeyedJaggedTensor) -> Any:
    layout, tbes = _layout(self), list(self.tbes_configs())
    if hasattr(self, "feature_processors_per_rank"):
        features = self.feature_processors_per_rank[0](features)  # each rank has a copy of the same one
    collisions = getattr(self, "_managed_collision_collection", None)
    features = features if collisions is None else remapped_by_shard(collisions, features)
    result = pooled(features, storage_of(tbes), layout, _names(self), self._is_weighted, output_dtype(tbes[0]))
    return result if collisions is None else (result, None)


@substitutes(ShardedQuantEmbeddingCollection, "forward")
def sharded_sequences(self: ShardedQuantEmbeddingCollection, features: KeyedJaggedTensor) -> Any:
    layout, tbes = _layout(self), list(self.tbes_configs())
    collisions = getattr(self, "_managed_collision_collection", None)
    remapped = features if collisions is None else remapped_by_shard(collisions, features)
    result = sequences(remapped, storage_of(tbes), layout, _names(self), self._need_indices, output_dtype(tbes[0]))
    if collisions is None:
        return result
    if self._need_indices:  # these are the ids as they came
        given = by_key(expand_vbe(features) if expands_sequences() and can_expand(features) else features)
        result = {
            name: JaggedTensor(rows.values(), given[name].values(), rows.lengths()) for name, rows in result.items()
        }
    return result, remapped if self._return_remapped_features else None
