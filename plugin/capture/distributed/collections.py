"""Collections whose tables we have quantized, or whose results come in a sharding plan's order. Only capture runs them.

TorchRec's quantized collections would not do: they want all their tables at once, and reorder their results.
"""

import functools
from collections.abc import Container

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from recexport.batch.jagged import bags_of
from recexport.capture.modules.float_collections import Collection, configs_of, members_of
from recexport.capture.modules.lookups import as_kjt, collection_layout, pooled, pooling_of, sequences
from recexport.ops.errors import ExportError
from recexport.ops.segments import run_of_each, take
from recexport.ops.tables.layout import Shard, Table, float_table, parse
from recexport.ops.vbe import bags_of_samples

_EPSILON = 1e-6  # TorchRec's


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


def _table(name: str, index: int, member: QuantizedTable | nn.Embedding | nn.EmbeddingBag) -> tuple[Tensor, Table]:
    rows, dim = member.num_embeddings, member.embedding_dim
    if isinstance(member, QuantizedTable):
        return member.rows, Table(name, rows, dim, member.format, (Shard(index, rows, dim, member.rows.shape[1]),))
    return member.weight, float_table(name, index, rows, dim, member.weight.dtype, member.padding_idx)


def _lookup(collection: Collection, summed: Container[str] = ()) -> tuple[list[Tensor], str, list[str]]:
    """The storage, the layout, and the names of the results. The tables in `summed` pool by sums."""
    configs, members = configs_of(collection), members_of(collection)
    storage, tables = zip(*(_table(config.name, index, members[config.name]) for index, config in enumerate(configs)))
    features = {
        name: (key, index, "sum" if config.name in summed else pooling_of(config))
        for index, (config, names) in enumerate(zip(configs, get_embedding_names_by_table(configs)))
        for key, name in zip(config.feature_names, names)
    }
    order = list(collection.result_order or features)
    return list(storage), collection_layout(tables, [features[name] for name in order]), order


def _total_weights(kjt: KeyedJaggedTensor) -> Tensor:
    """The sum of each bag's weights, as [keys, batch]."""
    _, weights, lengths, strides, inverse = bags_of(kjt)
    assert weights is not None
    totals = weights.new_zeros(lengths.numel()).index_add(0, run_of_each(lengths.flatten(), weights.shape[0]), weights)
    if strides is None or inverse is None:
        return totals.view(len(kjt.keys()), -1)
    return take(totals, bags_of_samples(strides.to(inverse.device), inverse))


class TrainedBags(EmbeddingBagCollection):
    result_order: list[str] | None = None
    sharded_by_rows: set[str] | None = None  # of a collection that stands for a sharded one: those tables

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        kjt = as_kjt(features)
        if self.sharded_by_rows is None:
            return pooled(kjt, *_lookup(self), self.is_weighted(), torch.float32)
        # A sharded collection applies whatever weights a batch has, and only those.
        if kjt.weights_or_none() is None:
            return pooled(kjt, *_lookup(self), False, torch.float32)
        # Where it shards by rows, it divides a mean by the bag's weights and not by its length.
        means = {config.name for config in configs_of(self) if pooling_of(config) == "mean"} & self.sharded_by_rows
        storage, layout, names = _lookup(self, means)
        result, parsed = pooled(kjt, storage, layout, names, True, torch.float32), parse(layout)
        if not means:
            return result
        totals = dict(zip(kjt.keys(), _total_weights(kjt)[..., None] + _EPSILON))
        parts = [
            result[name] / totals[parsed.keys[feature.key]]
            if parsed.tables[feature.table].name in means
            else result[name]
            for name, feature in zip(names, parsed.features)
        ]
        return KeyedTensor.from_tensor_list(names, parts)


class TrainedSequences(EmbeddingCollection):
    result_order: list[str] | None = None

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        return sequences(features, *_lookup(self), self.need_indices(), torch.float32)


@functools.cache
def trained_kind(kind: type) -> type:
    """A class like `kind` that uses our lookup. A user's `forward` stays, and reaches ours through `super()`."""
    ours = TrainedBags if issubclass(kind, EmbeddingBagCollection) else TrainedSequences
    return ours if issubclass(ours, kind) else type(kind.__name__, (kind, ours), {})
