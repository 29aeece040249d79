"""FBGEMM's inference TBE with random rows, and a plain reference that reads them bag by bag."""

import math
import struct

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen

FORMATS = [SparseType.FP32, SparseType.FP16, SparseType.FP8, SparseType.INT8, SparseType.INT4, SparseType.INT2]


def random_tbe(tables, kind=IntNBitTableBatchedEmbeddingBagsCodegen, **options):
    """`tables` are (rows, dim, format)."""
    specs = [(f"t{index}", *table, EmbeddingLocation.HOST) for index, table in enumerate(tables)]
    tbe = kind(specs, device="cpu", **{"output_dtype": SparseType.FP32, **options})
    tbe.initialize_weights()
    for (count, dim, format), (rows, scale_bias) in zip(tables, tbe.split_embedding_weights()):
        if format in (SparseType.FP32, SparseType.FP16):
            rows.copy_(torch.randn(count, dim).to(format.as_dtype()).view(torch.uint8))
        else:
            rows.random_(0, 256)
        if scale_bias is not None:
            scale_bias.copy_((torch.randn(count, 2) / 40).half().view(torch.uint8))
    return tbe


def _fp8(byte):
    exponent, mantissa = byte >> 3 & 15, byte & 7
    return (-1) ** (byte >> 7) * math.ldexp(mantissa / 8 + bool(exponent), max(exponent, 1) - 7)


def row_of(tbe, table, row):
    _, _, dim, format, _ = tbe.embedding_specs[table]
    rows, scale_bias = tbe.split_embedding_weights()[table]
    data = bytes(rows[row].tolist())
    if format in (SparseType.FP32, SparseType.FP16):
        return torch.tensor(struct.unpack(f"<{dim}{'f' if format == SparseType.FP32 else 'e'}", data))
    if format == SparseType.FP8:
        return torch.tensor([_fp8(byte) for byte in data])
    bits, (scale, bias) = format.bit_rate(), struct.unpack("<2e", bytes(scale_bias[row].tolist()))
    codes = int.from_bytes(data, "little")
    return torch.tensor([(codes >> column * bits) % 2**bits * scale + bias for column in range(dim)])


def bag_by_bag(tbe, bags, weights=None, maps=None):
    """`bags` and `weights` have a list of lists for each feature, and `maps` a pruning map or None for each table."""
    features, mode = [], tbe.pooling_mode.name
    for feature, (table, own) in enumerate(zip(tbe.feature_table_map, bags)):
        zeros, pooled = torch.zeros(tbe.embedding_specs[table][2]), []
        for sample, bag in enumerate(own):
            places = bag if not maps or maps[table] is None else [int(maps[table][id]) for id in bag]
            rows = [zeros if place == -1 else row_of(tbe, table, place) for place in places]
            scales = weights[feature][sample] if weights else [1.0] * len(bag)
            total = sum((row * scale for row, scale in zip(rows, scales)), zeros)
            pooled += rows if mode == "NONE" else [total / max(len(bag), 1) if mode == "MEAN" else total]
        features.append(torch.stack(pooled) if pooled else zeros.expand(0, -1))
    return torch.cat(features, 0 if mode == "NONE" else 1)
