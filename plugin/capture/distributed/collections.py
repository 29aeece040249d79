"""Collections whose tables we have quantized, or whose results come in a sharding plan's order. Only capture runs them.

TorchRec's quantized collections would not do: they want all their tables at once, and reorder their results.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from recexport.batch.jagged import bags_of
from recexport.capture.modules.float_collections import Collection, configs_of
from recexport.capture.modules.lookups import as_kjt, collection_layout, pooled, pooling_of, sequences
from recexport.capture.substitution import expands_sequences
from recexport.ops.errors import ExportError
from recexport.ops.tables.layout import Shard, Table, float_table


class QuantizedTable(nn.Module):
    """Quantized rows, in place of a collection's `nn.EmbeddingBag` or `nn.Embedding`."""

    rows: Tensor

    def __init__(self, name: str, rows: Tensor, dim: int, format: str) -> None:
        super().__init__()
        self.name, self.num_embeddings, self.embedding_dim, self.format = name, rows.shape[0], dim, format
        self.register_buffer("rows", rows)

    def _misused(self) -> ExportError:
        return ExportError(
            f"the model uses table {self.name!r} outside its collection's lookup, so it cannot be quantized",
            hint="give `quantize` a dict that leaves this table out",
        )

    @property
    def weight(self) -> Tensor:
        raise self._misused()

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        raise self._misused()


def members_of(collection: Collection) -> Any:
    """The `nn.ModuleDict` of a collection's tables."""
    return collection.embedding_bags if hasattr(collection, "embedding_bags") else collection.embeddings


def _table(name: str, index: int, member: QuantizedTable | nn.Embedding | nn.EmbeddingBag) -> tuple[Tensor, Table]:
    rows, dim = member.num_embeddings, member.embedding_dim
    if isinstance(member, QuantizedTable):
        return member.rows, Table(name, rows, dim, member.format, (Shard(index, rows, dim, member.rows.shape[1]),))
    return member.weight, float_table(name, index, rows, dim, member.weight.dtype, member.padding_idx)


def _lookup(collection: Collection) -> tuple[list[Tensor], str, list[str]]:
    """The storage, the layout, and the names of the results."""
    configs, members = configs_of(collection), members_of(collection)
    storage, tables = zip(*(_table(config.name, index, members[config.name]) for index, config in enumerate(configs)))
    features = {
        name: (key, index, pooling_of(config))
        for index, (config, names) in enumerate(zip(configs, get_embedding_names_by_table(configs)))
        for key, name in zip(config.feature_names, names)
    }
    order = list(collection.result_order or features)
    return list(storage), collection_layout(tables, [features[name] for name in order]), order


class TrainedBags(EmbeddingBagCollection):
    result_order: list[str] | None = None
    stands_for_sharded = False

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        # A sharded collection applies whatever weights a batch has, and only those.
        is_weighted = as_kjt(features).weights_or_none() is not None if self.stands_for_sharded else self.is_weighted()
        return pooled(features, *_lookup(self), is_weighted, torch.float32)


class TrainedSequences(EmbeddingCollection):
    result_order: list[str] | None = None
    stands_for_sharded = False

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        if self.stands_for_sharded and bags_of(as_kjt(features)).inverse is not None and not expands_sequences():
            warnings.warn(
                "on a variable batch, the job's sequence lookups return a row for each sample, and the program's "
                "will return each key's deduplicated rows. Pass expand_sequences=True to get the job's",
                stacklevel=2,
            )
        return sequences(features, *_lookup(self), self.need_indices(), torch.float32)


@functools.cache
def trained_kind(kind: type) -> type:
    """A class like `kind` that uses our lookup. A user's `forward` stays, and reaches ours through `super()`."""
    ours = TrainedBags if issubclass(kind, EmbeddingBagCollection) else TrainedSequences
    return ours if issubclass(ours, kind) else type(kind.__name__, (kind, ours), {})
