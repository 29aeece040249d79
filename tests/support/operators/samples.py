"""Valid arguments for each operator, at any batch size and id count."""

import itertools

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen

from recexport.ops.tables.layout import Feature, Layout, Shard, Table, float_table

KEYS = 3
ROWS = 11


def ints(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def longs(*numbers):
    return torch.tensor(numbers, dtype=torch.int64)


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths.flatten().tolist())], dtype=lengths.dtype)


class Draw:
    """Random tensors for a batch of `batch` samples with `count` ids in all."""

    def __init__(self, batch, count):
        self.batch, self.count = batch, count
        self.generator = torch.Generator().manual_seed(1000 * batch + count)

    def below(self, limit, *shape, dtype=torch.int64):
        return torch.randint(limit, shape, generator=self.generator, dtype=dtype)

    def floats(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def ids(self, limit=ROWS, dtype=torch.int64):
        return self.below(limit, self.count, dtype=dtype)

    def rows(self, *shape):
        return self.floats(self.count, *shape)

    def cut(self, total, runs):
        return torch.bincount(self.below(runs, total), minlength=runs).int()

    def lengths(self, keys=1):
        return self.cut(self.count, keys * self.batch)

    def keyed_lengths(self):
        return self.lengths(KEYS).view(KEYS, self.batch)

    def offsets(self, keys=1):
        return offsets_of(self.lengths(keys))

    def short_offsets(self):
        """Runs that are as even as can be, and so no longer than 8."""
        return (torch.arange(self.batch + 1) * self.count // self.batch).int()

    def nested_offsets(self):
        inner = 2 * self.batch + 1
        return [offsets_of(self.cut(inner, self.batch)), offsets_of(self.cut(self.count, inner))]

    def permutation(self):
        return torch.randperm(self.batch, generator=self.generator).int()

    def picks(self):
        return self.below(self.batch, self.batch + 3, dtype=torch.int32)

    def variable_batch(self):
        """Lengths, strides and inverse indices."""
        strides = longs(self.batch, 1, (self.batch + 1) // 2)
        inverse = torch.stack([self.below(rows, self.batch) for rows in strides.tolist()])
        return self.cut(self.count, int(strides.sum())), strides, inverse


def jagged_permutation(draw):
    lengths, permute = draw.lengths(), draw.permutation()
    return permute, offsets_of(lengths), offsets_of(lengths[permute]), draw.count


def selected_samples(draw, weighted):
    lengths = draw.lengths(KEYS)
    return draw.ids(), lengths, offsets_of(lengths), draw.picks(), draw.batch, draw.rows() if weighted else None


def selected_runs(draw, sized):
    lengths, indices = draw.lengths().long(), (draw.permutation() if sized else draw.picks()).long()
    return draw.rows(2), indices, lengths.cumsum(0), lengths[indices].cumsum(0), draw.count if sized else None


def batched_selection(draw, interleave):
    counts = [draw.batch, draw.batch if interleave else draw.batch + 2]
    return draw.floats(4 * 3 + 5 * 2), draw.below(4, sum(counts)), counts, [4, 5], [3, 2], interleave


def permuted_columns(draw):
    return draw.floats(draw.batch, 9), longs(0, 2, 5, 9), longs(2, 0, 1), longs(0, 4, 6, 9), longs(1, 2, 0)


GROUPING = [["a", "b"], ["c", "d"]], [[2, 3], [4, 1]], [["c", "a"], ["b", "a", "c"], ["a"]]


def pooled_pair(draw):
    return [draw.floats(draw.batch, 5), draw.floats(draw.batch, 5)]


def regrouping(draw):
    pooled = pooled_pair(draw)
    return pooled, *torch.ops.fbgemm.kt_regroup_arguments(pooled[0], *GROUPING)


def hashing(draw, *, identities=torch.int64, buckets=False, fallback=True, reserved=-1):
    """Some ids are in the table, at any distance from their first slot, and some are not."""
    known = longs(3, -7, 2**40 + 5, -(2**62), 2**63 - 1, 0, 12, 99, 2**31 - 1, -(2**31), 17, 2**33)
    table = known if identities == torch.int64 else known.fmod(2**31 - 1).int()
    ids = torch.cat([known, longs(1, -1, 2**50)])[draw.ids(15)]
    bucket = draw.ids(2)
    local = (5 + 2 * bucket, 5 * bucket) if buckets else (None, None)
    options = None, False, not fallback, False, None, -1, 0, 100 if reserved > 0 else -1, reserved
    return ids, table[:, None], 4, True, -1, True, *local, *options


def bucketing(draw, *, dtype=torch.int64, uneven=False, variable=False):
    """The first ten arguments. Some ids are beyond the last block, and some negative."""
    lengths, strides, _ = draw.variable_batch() if variable else (draw.lengths(KEYS), None, None)
    bounds = [longs(0, 2, 9), longs(0, 0, 30), longs(0, 7, 12)] if uneven else None
    blocks = torch.tensor([4, 0, 7], dtype=dtype)
    ids = draw.ids(24, dtype) - (0 if uneven else 3)
    return lengths, ids, True, True, blocks, 2, draw.rows(), strides.int() if variable else None, -1, bounds


def array_pruning():
    return ints(2, -1, 0, 1, -1, 3, -1, 4, 5, -1, 6, *range(ROWS - 1, -1, -1)), longs(0, ROWS, ROWS, 2 * ROWS)


def hash_pruning(draw):
    slots, bounds = torch.full((20, 2), -1, dtype=torch.int32), longs(0, 9, 9, 20)
    kept = ints(0, 2, 3, 5, 7, 8, 10, 1, 2, 3, 4, 5, 6, 8, 9, 10)
    torch.ops.fbgemm.pruned_hashmap_insert(kept, torch.arange(16).int(), ints(0, 7, 7, 16), slots, bounds)
    return draw.ids(dtype=torch.int32), draw.offsets(KEYS), slots, bounds


def bounds_check(draw, mode, variable=False):
    lengths, strides, _ = draw.variable_batch() if variable else (draw.lengths(KEYS), None, None)
    ids = draw.ids(4) - 1 if mode == 0 else draw.ids() - 3
    bags = (offsets_of(strides).int(), draw.batch) if variable else (None, -1)
    return longs(3, 5, 7), ids, offsets_of(lengths).long(), mode, longs(5), None, *bags


def quantized_lookup(draw, formats, dims, pooling, *, weighted=False, output="FP32", alignment=1, pruned=True):
    """The last feature shares the first one's table."""
    specs = [("", ROWS, dim, SparseType[format], EmbeddingLocation.HOST) for format, dim in zip(formats, dims)]
    features = [*range(len(specs)), 0]
    module = IntNBitTableBatchedEmbeddingBagsCodegen(specs, features, device="cpu", row_alignment=alignment)
    module.initialize_weights()
    for format, (rows, scale_bias) in zip(formats, module.split_embedding_weights()):
        if format in ("FP32", "FP16"):
            values = draw.floats(ROWS, rows.shape[1]).to(SparseType[format].as_dtype())
            rows.copy_(values.view(torch.uint8)[:, : rows.shape[1]])
        else:
            rows.copy_(draw.below(256, *rows.shape))
        if scale_bias is not None:
            scale_bias.copy_((draw.floats(ROWS, 2) / 16).half().view(torch.uint8))
    ids = draw.ids(ROWS + 1, torch.int32) - 1 if pruned else draw.ids(dtype=torch.int32)
    names = "weights_host weights_uvm weights_placements weights_offsets weights_tys D_offsets total_D"
    widths = "max_int2_D max_int4_D max_int8_D max_float16_D max_float32_D"
    return (
        *(getattr(module, name) for name in f"{names} {widths}".split()),
        *(ids, draw.offsets(len(features)), pooling, draw.rows() if weighted else None, SparseType[output].as_int()),
        *(None, None, alignment, module.max_float8_D, module.fp8_exponent_bits, module.fp8_exponent_bias),
    )


def tables(draw, poolings):
    """Storage and layout: a float table that two keys share, one with a padding id, and an int4 one."""
    scale_bias = draw.floats(ROWS, 2).half().view(torch.uint8)
    storage = [draw.floats(ROWS, 4), draw.floats(ROWS, 3), torch.cat([scale_bias, draw.below(256, ROWS, 2).byte()], 1)]
    found = (
        float_table("shared", 0, ROWS, 4, torch.float32, None),
        float_table("padded", 1, ROWS, 3, torch.float32, 2),
        Table("small", ROWS, 4, "int4", (Shard(2, ROWS, 4, pitch=6),)),
    )
    features = tuple(Feature(*reads, pooling) for reads, pooling in zip([(2, 0), (1, 1), (0, 0), (1, 2)], poolings))
    return storage, Layout(("a", "b", "c"), found, features).dumps()


def pooled_lookup(draw, poolings, *, weighted=False, variable=False):
    lengths, strides, inverse = draw.variable_batch() if variable else (draw.keyed_lengths(), None, None)
    return *tables(draw, poolings), draw.ids(), lengths, draw.rows() if weighted else None, strides, inverse


def padded_lookup(draw, variable):
    batch = draw.variable_batch() if variable else (draw.keyed_lengths(), None, None)
    return *tables(draw, ["none"] * 4), draw.ids(), *batch, 0 if variable else 3, 3, -1.5


def single_lookup(draw, variable):
    lengths, strides, inverse = draw.variable_batch() if variable else (draw.keyed_lengths(), None, None)
    lengths.view(-1)[-(int(strides[2]) if variable else draw.batch) :] = 1
    return *tables(draw, ["none"] * 4), draw.below(ROWS, int(lengths.sum())), lengths, strides, inverse, 0


def joined_lookup(draw, variable):
    batch = draw.variable_batch() if variable else (draw.keyed_lengths(), None, None)
    stacked = (Table(f"t{at}", ROWS, 4, "fp32", (Shard(0, ROWS, 4, pitch=4, offset=at * ROWS * 4),)) for at in range(3))
    layout = Layout(("a", "b", "c"), tuple(stacked), tuple(Feature(at, 2 - at, "none") for at in range(3)))
    return [draw.floats(3 * ROWS, 4)], layout.dumps(), draw.ids(), *batch, [2, 0], 3, -1.5


def lookup_backward(draw):
    storage, layout, *batch = pooled_lookup(draw, ["sum", "mean", "sum", "sum"], weighted=True)
    wanted = [True, True, False, False, False, True, False, False]
    return "_pooled", [draw.floats(draw.batch, 15)], storage, layout, batch, wanted
