"""Collections whose tables we have quantized, or whose results come in a sharding plan's order. Only capture runs them.

TorchRec's quantized collections would not do: they want all their tables at once, and reorder their results.
"""

import functools
from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_modules import EmbeddingCollectionInterface, get_embedding_names_by_table

from recexport.batch.jagged import bags_of
from recexport.capture.modules.expanded import compact
from recexport.capture.modules.float_collections import Collection, configs_of, members_of
from recexport.capture.modules.lookups import as_kjt, collection_layout, pooled, pooling_of, sequences
from recexport.ops.errors import ExportError
from recexport.ops.segments import run_of_each, take
from recexport.ops.tables.layout import Shard, Table, float_table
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
    if isinstance(member, QuantizedTable):
        rows, dim = member.num_embeddings, member.embedding_dim
        return member.rows, Table(name, rows, dim, member.format, (Shard(index, rows, dim, member.rows.shape[1]),))
    rows, dim = map(int, member.weight.shape)
    return member.weight, float_table(name, index, rows, dim, member.weight.dtype, getattr(member, "padding_idx", None))


class _Result(NamedTuple):
    key: str
    table: str


def _results(collection: Collection) -> dict[str, _Result]:
    """What each result is of, by its name, in the order in which the collection returns them."""
    configs = configs_of(collection)
    found = {
        name: _Result(key, config.name)
        for config, names in zip(configs, get_embedding_names_by_table(configs))
        for key, name in zip(config.feature_names, names)
    }
    return {name: found[name] for name in collection.result_order or found}


def _lookup(collection: Collection, summed: Container[str] = ()) -> tuple[list[Tensor], str, list[str]]:
    """The storage, the layout, and the names of the results. The tables in `summed` pool by sums."""
    configs, members = configs_of(collection), members_of(collection)
    storage, tables = zip(*(_table(config.name, index, members[config.name]) for index, config in enumerate(configs)))
    ways = {
        each.name: (index, "sum" if each.name in summed else pooling_of(each)) for index, each in enumerate(configs)
    }
    results = _results(collection)
    return (
        list(storage),
        collection_layout(tables, [(key, *ways[table]) for key, table in results.values()]),
        [*results],
    )


def _totals(kjt: KeyedJaggedTensor) -> Tensor:
    """The sum of each bag's weights, or else its length, as [keys, batch]."""
    _, weights, lengths, strides, inverse = bags_of(kjt)
    totals = lengths = lengths.flatten()
    if weights is not None:
        totals = weights.new_zeros(lengths.numel()).index_add(0, run_of_each(lengths, weights.shape[0]), weights)
    if strides is None or inverse is None:
        return totals.view(len(kjt.keys()), -1)
    return take(totals, bags_of_samples(strides.to(inverse.device), inverse))


def mean_tables(collection: Collection) -> set[str]:
    return {config.name for config in configs_of(collection) if pooling_of(config) == "mean"}


def _divided(collection: Collection) -> set[str]:
    """The results that a sharded collection divides by `_totals`.

    A mean that is sharded by rows is summed, and divided afterwards. That division covers the collection's whole
    result, and TorchRec spares only the sums that are sharded by rows: for each of their keys, its first result.
    """
    configs, by_rows, means = configs_of(collection), collection.sharded_by_rows, mean_tables(collection)
    if not means & by_rows:
        return set()
    divided = set(results := _results(collection))
    for key in {own.key for own in results.values() if own.table in by_rows - means}:
        first, *others = (name for name, own in results.items() if own.key == key)
        if others and len(by_rows) < len(configs):
            raise ExportError(
                f"feature {key!r} has a sum that is sharded by rows and another table, beside a mean that is sharded "
                "by rows, and which of the two the job divides depends on the other tables' shards",
                hint="train the means in a collection of their own",
            )
        divided.remove(first)
    return divided


class TrainedBags(EmbeddingBagCollection):
    result_order: list[str] | None = None
    sharded_by_rows: set[str] | None = None  # of a collection that stands for a sharded one: those tables

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        kjt = compact(as_kjt(features))
        if self.sharded_by_rows is None:
            return pooled(kjt, *_lookup(self), self.is_weighted(), torch.float32)
        # A sharded collection applies whatever weights a batch has, and only those.
        weighted, results, divided = kjt.weights_or_none() is not None, _results(self), _divided(self)
        summed = mean_tables(self) & self.sharded_by_rows
        if not summed or (not weighted and divided == {name for name in results if results[name].table in summed}):
            return pooled(kjt, *_lookup(self), weighted, torch.float32)
        result = pooled(kjt, *_lookup(self, summed), weighted, torch.float32)
        totals = dict(zip(kjt.keys(), _totals(kjt)[..., None] + _EPSILON))
        parts = [result[name] / totals[own.key] if name in divided else result[name] for name, own in results.items()]
        return KeyedTensor.from_tensor_list(list(results), parts)


class TrainedSequences(EmbeddingCollection):
    result_order: list[str] | None = None

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        return sequences(features, *_lookup(self), self.need_indices(), torch.float32)


def has_sharded_sequences(model: object) -> bool:
    """Whether a collection stands for a sharded `EmbeddingCollection`, which expands a variable batch."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return any(
        isinstance(each, EmbeddingCollectionInterface) and getattr(each, "result_order", None) for each in modules
    )


@functools.cache
def trained_kind(kind: type) -> type:
    """A class like `kind` that uses our lookup. A user's `forward` stays, and reaches ours through `super()`."""
    ours = TrainedBags if issubclass(kind, EmbeddingBagCollection) else TrainedSequences
    if issubclass(kind, ours):
        return kind
    return ours if issubclass(ours, kind) else type(kind.__name__, (kind, ours), {})
