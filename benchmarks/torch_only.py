"""The benchmark's models on torch's own lookups, for a GPU that FBGEMM has no build for, and for stock export.

A collection's tables are stacked, so that it is one lookup. No size is read from the GPU, so a CUDA graph can hold
the whole call. Nothing is checked.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from routes import Serve
from torch import Tensor, nn
from torch.nn import functional as F
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor, KeyedTensor


class Sparse(NamedTuple):
    """In place of a KeyedJaggedTensor, whose methods call FBGEMM. Its keys are in the order of the tables."""

    ids: Tensor
    lengths: Tensor
    inverse: Tensor | None = None  # of a variable batch, with the count of each key's bags
    strides: Tensor | None = None


class StackedBags(nn.Module):
    """An EmbeddingBagCollection of summed tables that have one shape."""

    def __init__(self, bags: EmbeddingBagCollection, dtype: torch.dtype) -> None:
        super().__init__()
        self.keys = [key for config in bags.embedding_bag_configs() for key in config.feature_names]
        tables = torch.stack([bag.weight.detach() for bag in bags.embedding_bags.values()])
        _, self.rows, self.dim = tables.shape
        pack = torch.ops.quantized.embedding_bag_byte_prepack if dtype == torch.int8 else torch.Tensor.contiguous
        self.register_buffer("table", pack(tables.flatten(0, 1)))

    def forward(self, sparse: Sparse) -> KeyedTensor:
        offsets, count = F.pad(sparse.lengths.cumsum(0), (1, 0)), len(self.keys)
        if sparse.strides is None:
            key_ends = offsets[1:].view(count, -1)[:, -1]
        else:
            key_ends = offsets[bag_ends := sparse.strides.cumsum(0)]
        places = torch.arange(sparse.ids.shape[0], device=offsets.device)
        ids = sparse.ids + self.rows * torch.bucketize(places, key_ends.contiguous(), right=True)
        if self.table.is_floating_point():
            pooled = F.embedding_bag(ids, self.table, offsets, mode="sum", include_last_offset=True)
        else:
            pooled = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
                self.table, ids, offsets, include_last_offset=True
            )
        if sparse.inverse is None:
            by_sample = pooled.view(count, -1, self.dim).transpose(0, 1)
        else:
            by_sample = pooled[sparse.inverse.t() + bag_ends - sparse.strides]
        return KeyedTensor(self.keys, [self.dim] * count, by_sample.flatten(1))


def padded(rows: Tensor, lengths: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Each sample's rows, with the first of all in the other places, and which places are its own."""
    lengths, steps = lengths[:, None], torch.arange(length, device=lengths.device)
    is_real = steps < lengths
    return rows[(lengths.cumsum(0) - lengths + steps) * is_real], is_real[..., None]


class History:
    """The methods of a JaggedTensor that the models call."""

    def __init__(self, table: Tensor, sparse: Sparse) -> None:
        self.table, self.sparse = table, sparse

    def values(self) -> Tensor:
        return F.embedding(self.sparse.ids, self.table)

    def lengths(self) -> Tensor:
        return self.sparse.lengths

    def offsets(self) -> Tensor:
        return F.pad(self.lengths().cumsum(0), (1, 0))

    def to_padded_dense(self, length: int) -> Tensor:
        ids, is_real = padded(self.sparse.ids, self.lengths(), length)
        return F.embedding(ids, self.table) * is_real


class OneTable(nn.Module):
    """An EmbeddingCollection of one feature."""

    def __init__(self, rows: EmbeddingCollection) -> None:
        super().__init__()
        ((self.key,),) = (config.feature_names for config in rows.embedding_configs())
        (self.table,) = rows.parameters()

    def forward(self, sparse: Sparse) -> dict[str, History]:
        return {self.key: History(self.table, sparse)}


def without_torchrec(model: nn.Module, dtype: torch.dtype, device: str) -> nn.Module:
    """A copy of `model` that takes a `Sparse`, with tables of this type."""
    replaced = {
        id(part): StackedBags(part, dtype)
        if isinstance(part, EmbeddingBagCollection)
        else copy.deepcopy(OneTable(part))
        for part in model.modules()
        if isinstance(part, EmbeddingBagCollection | EmbeddingCollection)
    }
    return copy.deepcopy(model, replaced).to(device)


class AsIndexing(torch.overrides.TorchFunctionMode):
    """Operators that stop a stock export, as plain indexing. HSTU's linear layers still see only real tokens."""

    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if function is torch.ops.fbgemm.jagged_to_padded_dense:
            rows, (offsets,), (length,) = args
            return torch.mul(*padded(rows, offsets[1:] - offsets[:-1], length))
        if function is torch.ops.fbgemm.dense_to_jagged:
            rows, (offsets,), total = args
            places = torch.arange(total, device=offsets.device)
            samples = (places[:, None] >= offsets[1:]).sum(1)
            return rows[samples, places - offsets[samples]], [offsets]
        if function is Tensor.take_along_dim:  # which would fix the batch size of an export
            (rows, indices), dim = args, kwargs["dim"]
            return rows.gather(dim, indices.expand(*rows.shape[:dim], -1, *rows.shape[dim + 1 :]))
        return function(*args, **kwargs or {})


class Unwrapping(nn.Module):
    """Called like `model`, but it only takes the KJT's tensors out, so that its trace holds only torch's operators."""

    def __init__(self, model: nn.Module, device: str) -> None:
        super().__init__()
        self.model = without_torchrec(model, torch.float32, device)
        self.eval()

    def forward(self, dense: Tensor, kjt: KeyedJaggedTensor) -> Tensor:
        with AsIndexing():
            return eager(self.model)(dense, kjt)


def eager(model: Serve) -> Serve:
    strides: dict[tuple[int, ...], Tensor] = {}

    def serve(dense: Tensor, kjt: KeyedJaggedTensor) -> Tensor:
        if not kjt.variable_stride_per_key():
            return model(dense, Sparse(kjt.values(), kjt.lengths()))
        if (counts := tuple(kjt.stride_per_key())) not in strides:
            strides[counts] = torch.tensor(counts, device=dense.device)
        return model(dense, Sparse(kjt.values(), kjt.lengths(), kjt.inverse_indices()[1], strides[counts]))

    return serve


def with_cuda_graphs(model: nn.Module, device: str) -> Serve:
    """Compiled for each batch size, with a graph for each count of ids. Only replays are timed, which flatters it."""
    options = {"triton.cudagraphs": True, "triton.cudagraph_or_error": device == "cuda"}
    compiled = torch.compile(model, fullgraph=True, dynamic=False, options=options)

    def call(dense: Tensor, sparse: Sparse) -> Tensor:
        torch._dynamo.maybe_mark_dynamic(sparse.ids, 0)
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(dense, sparse)

    return eager(call)
