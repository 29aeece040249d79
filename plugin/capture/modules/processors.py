"""Modules that change a batch before its lookup: position weights and managed collision."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules import feature_processor_, fp_embedding_modules, mc_modules

from recexport.batch.jagged import Bags, bags_of, flat_lengths, keyed
from recexport.capture.modules.containers import by_key, cat_for_ids, permute, split
from recexport.capture.modules.expanded import compact, expanded_like
from recexport.capture.tracing.substitution import eagerly, is_exporting, static, stock, substitutes
from recexport.ops.errors import ExportError
from recexport.ops.segments import ids_per_key, positions_in_runs
from recexport.ops.tables.layout import Feature, Layout, float_table

ops = torch.ops.recexport
_stock_collision = stock(mc_modules.ManagedCollisionCollection.forward)


@static
def _position_layout(key: str, positions: int, dtype: torch.dtype) -> str:
    table = float_table(f"position weights of {key}", 0, positions, 1, dtype, None)
    return Layout((key,), (table,), (Feature(0, 0),)).dumps()


def _weights_by_position(key: str, weights: Tensor, jagged: JaggedTensor) -> Tensor:
    """Look up each id's weight by its position, so that a bag longer than the weights is refused as a bad id is."""
    positions = positions_in_runs(flat_lengths(jagged), jagged.values().shape[0])
    layout = _position_layout(key, int(weights.shape[0]), weights.dtype)
    return ops.row_lookup([weights[:, None]], layout, positions)[:, 0].to(weights.dtype)


def _reweighted(kjt: KeyedJaggedTensor, weights: list[Tensor]) -> KeyedJaggedTensor:
    bags = bags_of(kjt)
    joined = cat_for_ids(weights, bags.values)
    return keyed(kjt.keys(), Bags(bags.values, joined, bags.lengths, bags.strides, bags.inverse))


def _ones(jagged: JaggedTensor) -> Tensor:
    return torch.ones_like(jagged.values(), dtype=torch.float32)


@substitutes(feature_processor_.PositionWeightedModule, "forward")
def position_weighted(self: feature_processor_.PositionWeightedModule, features: JaggedTensor) -> JaggedTensor:
    weights = _weights_by_position("a feature", self.position_weight, features)
    return JaggedTensor(features.values(), weights, flat_lengths(features))


@substitutes(feature_processor_.PositionWeightedModuleCollection, "forward")
def position_weighted_collection(
    self: feature_processor_.PositionWeightedModuleCollection, features: KeyedJaggedTensor
) -> KeyedJaggedTensor:
    known, kjt = self.position_weights, compact(features)
    weights = [
        _weights_by_position(key, known[key], jagged) if key in known else _ones(jagged)
        for key, jagged in by_key(kjt).items()
    ]
    return expanded_like(features, _reweighted(kjt, weights))


@substitutes(fp_embedding_modules, "apply_feature_processors_to_kjt")
def apply_processors(features: KeyedJaggedTensor, feature_processors: Mapping[str, nn.Module]) -> KeyedJaggedTensor:
    kjt = compact(features)
    weights = [
        feature_processors[key](jagged).weights() if key in feature_processors else _ones(jagged)
        for key, jagged in by_key(kjt).items()
    ]
    return expanded_like(features, _reweighted(kjt, weights))


def only_keys(kjt: KeyedJaggedTensor, keys: list[str]) -> KeyedJaggedTensor:
    return kjt if keys == kjt.keys() else permute(kjt, [kjt.keys().index(key) for key in keys])


@substitutes(fp_embedding_modules.FeatureProcessedEmbeddingBagCollection, "forward")
def processed_bags(
    self: fp_embedding_modules.FeatureProcessedEmbeddingBagCollection, features: KeyedJaggedTensor
) -> KeyedTensor:
    processors = self._feature_processors
    if isinstance(processors, feature_processor_.FeatureProcessorsCollection):
        return self._embedding_bag_collection(processors(features))
    kjt = only_keys(compact(features), sorted(self._feature_names))
    parts = [processors[key](jagged) for key, jagged in by_key(kjt).items()]
    values, weights = torch.cat([part.values() for part in parts]), torch.cat([part.weights() for part in parts])
    given = bags_of(kjt)
    bags = Bags(values, weights, torch.cat([part.lengths() for part in parts]), given.strides, given.inverse)
    return self._embedding_bag_collection(expanded_like(features, keyed(kjt.keys(), bags)))


@substitutes(mc_modules.ManagedCollisionCollection, "forward")
def managed_collision(
    self: mc_modules.ManagedCollisionCollection, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True
) -> KeyedJaggedTensor:
    if not is_exporting() and any(module.training for module in self._managed_collision_modules.values()):
        # Older TorchRec has no such argument.
        return eagerly(_stock_collision, self, features, *([] if mutate_miss_lengths else [False]))
    kjt, values, lengths = only_keys(compact(features), self._feature_names), [], []
    # TorchRec pairs the maps with the tables by position, whatever their names, and training has filled them so.
    for (table, module), part in zip(self._managed_collision_modules.items(), split(kjt, self._table_feature_splits)):
        own = bags_of(part)
        if module.training:
            raise ExportError(
                f"the managed collision module of table {table!r} is in training mode, where each call changes it",
                hint="call model.eval() first",
            )
        # TorchRec passes each key's id count in the place of weights.
        given = JaggedTensor(own.values, ids_per_key(own.lengths, own.strides), own.lengths.reshape(-1))
        remapped = module({table: given}, mutate_miss_lengths=mutate_miss_lengths)[table]
        values.append(remapped.values())
        lengths.append(remapped.lengths())
    bags = bags_of(kjt)
    joined = Bags(torch.cat(values), bags.weights, torch.cat(lengths), bags.strides, bags.inverse)
    return expanded_like(features, keyed(kjt.keys(), joined))


@substitutes(mc_modules, "_mch_remap")
def sorted_remap(
    features: dict[str, JaggedTensor], mch_sorted_raw_ids: Tensor, mch_remapped_ids_mapping: Tensor, zch_index: int
) -> dict[str, JaggedTensor]:
    remapped = {}
    for name, feature in features.items():
        ids = feature.values()
        slot = torch.searchsorted(mch_sorted_raw_ids[:-1], ids.long())
        rows = torch.where(mch_sorted_raw_ids[slot] == ids, mch_remapped_ids_mapping[slot], zch_index)
        remapped[name] = JaggedTensor(rows.to(ids.dtype), feature.weights_or_none(), flat_lengths(feature))
    return remapped
