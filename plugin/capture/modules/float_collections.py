"""TorchRec's collections of float tables, plain and fused."""

from typing import Any, TypeAlias

import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torchrec import EmbeddingBagCollection, EmbeddingCollection, JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection, FusedEmbeddingCollection

from recexport.batch.vbe import expand_vbe
from recexport.capture.modules.expanded import can_expand
from recexport.capture.modules.lookups import as_kjt, collection_layout, pooled, pooling_of, runs_as, sequences
from recexport.capture.tracing.substitution import eagerly, expands_sequences, is_exporting, static, stock, substitutes
from recexport.ops.tables.layout import float_table

Collection: TypeAlias = (
    EmbeddingBagCollection | EmbeddingCollection | FusedEmbeddingBagCollection | FusedEmbeddingCollection
)

_stock_bags, _stock_sequences = stock(EmbeddingBagCollection.forward), stock(EmbeddingCollection.forward)
_stock_fused_bags = stock(FusedEmbeddingBagCollection.forward)
_stock_fused_sequences = stock(FusedEmbeddingCollection.forward)


def configs_of(collection: Collection) -> list[BaseEmbeddingConfig]:
    is_pooled = hasattr(collection, "embedding_bag_configs")
    return collection.embedding_bag_configs() if is_pooled else collection.embedding_configs()


def members_of(collection: Collection) -> Any:
    """The `nn.ModuleDict` of a collection's tables."""
    return collection.embedding_bags if hasattr(collection, "embedding_bags") else collection.embeddings


def _members(collection: Collection) -> list[tuple[BaseEmbeddingConfig, nn.Embedding | nn.EmbeddingBag]]:
    """Each table's configuration and module."""
    return [(config, members_of(collection)[config.name]) for config in configs_of(collection)]


@static
def _layout_with(collection: nn.Module, *settings: Any) -> str:
    tables, features = [], []
    for index, ((config, module), (mode, padding_id)) in enumerate(zip(_members(collection), settings)):
        rows, dim = map(int, module.weight.shape)
        tables.append(float_table(config.name, index, rows, dim, module.weight.dtype, padding_id))
        features += [(name, index, mode or pooling_of(config)) for name in config.feature_names]
    return collection_layout(tables, features)


def _layout(collection: Collection) -> str:
    """The settings that each call of a table follows are read here, where Dynamo sees it and guards them."""
    members = [members_of(collection)[name] for name in _table_names(collection)]
    return _layout_with(collection, *[(getattr(m, "mode", None), getattr(m, "padding_idx", None)) for m in members])


@static
def _names(collection: nn.Module) -> tuple[str, ...]:
    return tuple(name for names in get_embedding_names_by_table(configs_of(collection)) for name in names)


@static
def _table_names(collection: nn.Module) -> tuple[str, ...]:
    return tuple(config.name for config in configs_of(collection))


@static
def _are_stock(collection: nn.Module) -> bool:
    """Whether each table is a plain module with a plain weight, and not one of torchao's, say."""
    return all(
        (runs_as(module, nn.EmbeddingBag) or runs_as(module, nn.Embedding))
        and not is_traceable_wrapper_subclass(module._parameters.get("weight"))
        for _, module in _members(collection)
    )


def _can_fuse(collection: Collection) -> bool:
    """As in `_layout`, what may be set between calls is read here."""
    return _are_stock(collection) and not any(
        m.max_norm or m.sparse or m.scale_grad_by_freq or len(m._forward_hooks) or len(m._forward_pre_hooks)
        for m in members_of(collection).values()
    )


def _pooled(collection: Collection, features: KeyedJaggedTensor) -> KeyedTensor:
    storage = [collection.embedding_bags[name].weight for name in _table_names(collection)]
    return pooled(features, storage, _layout(collection), _names(collection), collection.is_weighted(), torch.float32)


def _sequences(collection: Collection, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
    storage, layout = [collection.embeddings[name].weight for name in _table_names(collection)], _layout(collection)
    return sequences(features, storage, layout, _names(collection), collection.need_indices(), torch.float32)


def _steps_its_optimizer(fused: nn.Module) -> bool:
    """Whether a fused collection would update its tables in FBGEMM's backward, which our lookup would skip."""
    return fused.training and torch.is_grad_enabled() and not is_exporting()


@substitutes(FusedEmbeddingBagCollection, "forward")
def fused_bags(self: FusedEmbeddingBagCollection, features: KeyedJaggedTensor) -> KeyedTensor:
    return eagerly(_stock_fused_bags, self, features) if _steps_its_optimizer(self) else _pooled(self, features)


@substitutes(EmbeddingBagCollection, "forward")
def bags(self: EmbeddingBagCollection, features: KeyedJaggedTensor) -> KeyedTensor:
    if _can_fuse(self):
        return _pooled(self, features)
    return _stock_bags(self, expand_vbe(features) if expands_sequences() and can_expand(features) else features)


@substitutes(FusedEmbeddingCollection, "forward")
def fused_sequences(self: FusedEmbeddingCollection, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
    return eagerly(_stock_fused_sequences, self, features) if _steps_its_optimizer(self) else _sequences(self, features)


@substitutes(EmbeddingCollection, "forward")
def plain_sequences(self: EmbeddingCollection, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
    if _can_fuse(self):
        return _sequences(self, features)
    return _stock_sequences(self, expand_vbe(as_kjt(features)) if expands_sequences() else features)
