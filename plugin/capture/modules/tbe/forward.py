"""FBGEMM's table-batched embedding (TBE) forward, and the quantized collections that are built on it."""

from typing import TypeAlias

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.quant import embedding_modules as quantized

from recexport.batch.jagged import lengths_between
from recexport.batch.vbe import expand_vbe
from recexport.capture.modules.containers import cat_for_ids
from recexport.capture.modules.lookups import collection_layout, pooled, pooling_of, runs_as, sequences
from recexport.capture.modules.tbe.tables import TBE, storage_of, tables_of
from recexport.capture.tracing.substitution import expands_sequences, static, stock, substitutes
from recexport.ops.errors import ExportError

Quantized: TypeAlias = quantized.EmbeddingBagCollection | quantized.EmbeddingCollection
ops = torch.ops.recexport
_stock_bags = stock(quantized.EmbeddingBagCollection.forward)
_stock_sequences = stock(quantized.EmbeddingCollection.forward)


class TBEWithLengths(TBE):
    """An `IntNBitTableBatchedEmbeddingBagsCodegen` that takes each bag's length in place of offsets."""

    def forward(self, indices: Tensor, lengths: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths.reshape(-1).to(indices.dtype))
        return self._forward_impl(indices, offsets, per_sample_weights)


@static
def output_dtype(tbe: TBE) -> torch.dtype:
    kind = SparseType.from_int(tbe.output_dtype)
    if kind not in (SparseType.FP32, SparseType.FP16, SparseType.BF16):
        raise ExportError(
            f"the lookup of table {tbe.embedding_specs[0][0]!r} returns {kind.value}, which is not a float type",
            hint="set its output_dtype to FP32, FP16 or BF16",
        )
    return kind.as_dtype()


@static
def _tbe_layout(tbe: TBE) -> str:
    tables, pooling = tables_of([tbe]), PoolingMode(tbe.pooling_mode).name.lower()
    return collection_layout(tables, [(tables[table].name, table, pooling) for table in tbe.feature_table_map])


@static
def _is_pooled(tbe: TBE) -> bool:
    return PoolingMode(tbe.pooling_mode) != PoolingMode.NONE


@substitutes(TBE, "forward")
@substitutes(TBE, "_forward_impl")
def forward_impl(self: TBE, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
    layout, storage = _tbe_layout(self), storage_of([self])
    lengths = lengths_between(offsets).reshape(len(self.feature_table_map), -1)
    if _is_pooled(self):
        result = ops.pooled_lookup(storage, layout, indices, lengths, per_sample_weights, None, None)
    else:
        result = cat_for_ids(ops.sequence_lookup(storage, layout, indices, lengths, None), indices)
    return result.to(storage[0].device, output_dtype(self))


@static
def _collection_layout(collection: Quantized) -> str:
    configs = [config for group in collection._key_to_tables.values() for config in group]
    features = [
        (name, index, pooling_of(config)) for index, config in enumerate(configs) for name in config.feature_names
    ]
    return collection_layout(tables_of(collection._emb_modules), features)


@static
def _can_fuse(collection: Quantized) -> bool:
    return all(runs_as(tbe, TBE) and type(tbe)._forward_impl is TBE._forward_impl for tbe in collection._emb_modules)


@static
def _sequence_names(collection: Quantized) -> tuple[str, ...]:
    return tuple(name for names in collection._embedding_names_by_batched_tables.values() for name in names)


@substitutes(quantized.EmbeddingBagCollection, "forward")
def bags(self: quantized.EmbeddingBagCollection, features: KeyedJaggedTensor) -> KeyedTensor:
    if not _can_fuse(self):
        return _stock_bags(self, expand_vbe(features))
    layout, tbes = _collection_layout(self), self._emb_modules
    return pooled(features, storage_of(tbes), layout, self._embedding_names, self.is_weighted(), output_dtype(tbes[0]))


@substitutes(quantized.EmbeddingCollection, "forward")
def quantized_sequences(self: quantized.EmbeddingCollection, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
    if not _can_fuse(self):
        if features.variable_stride_per_key() and not expands_sequences():
            raise ExportError(
                "TorchRec's quantized EmbeddingCollection misreads a variable batch, and a hook or subclass of its "
                "TBE makes us run it as it is",
                hint="export with expand_sequences=True",
            )
        return _stock_sequences(self, expand_vbe(features))
    layout, tbes = _collection_layout(self), self._emb_modules
    return sequences(
        features, storage_of(tbes), layout, _sequence_names(self), self.need_indices(), output_dtype(tbes[0])
    )
