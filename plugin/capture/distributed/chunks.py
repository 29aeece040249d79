"""A trained weight as chunks on other ranks or on disk, and how it is assembled a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recexport.ops.tables.formats import Format

# The most values that are sent, or quantized, at once. The allocator keeps several freed blocks.
BLOCK = 1 << 20


class WeightChunk(NamedTuple):
    """A block of a weight. `read` fetches it, and the caller must neither keep nor change the result."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    read: Callable[[], Tensor]


class StoredWeight(NamedTuple):
    """A weight's chunks, which do not overlap."""

    shape: tuple[int, ...]
    chunks: Sequence[WeightChunk]
    has_values: bool = True

    @staticmethod
    def of(tensor: Tensor) -> "StoredWeight":
        shape = tuple(tensor.shape)
        chunks = [WeightChunk((0,) * len(shape), shape, tensor.detach)] if tensor.numel() else []
        return StoredWeight(shape, chunks, has_values=not (chunks and tensor.is_meta))

    @property
    def is_complete(self) -> bool:
        return sum(math.prod(chunk.sizes) for chunk in self.chunks) == math.prod(self.shape)


def rows_per_block(dim: int) -> int:
    return max(1, BLOCK // max(1, dim))


def whole(stored: StoredWeight, dtype: torch.dtype) -> Tensor:
    """Assemble a weight as a new tensor on the CPU."""
    result = torch.empty(stored.shape, dtype=dtype, device="cpu")
    for chunk in stored.chunks:
        box = tuple(slice(first, first + size) for first, size in zip(chunk.offsets, chunk.sizes))
        result[box].copy_(chunk.read())
    return result


def _bands(table: StoredWeight) -> Iterator[tuple[int, StoredWeight]]:
    """Runs of whole rows, each with its first row. They are as short as the chunks allow."""
    first, end, band = 0, 0, list[WeightChunk]()
    for chunk in sorted(table.chunks, key=lambda chunk: chunk.offsets):
        if band and chunk.offsets[0] >= end:
            yield first, StoredWeight((end - first, table.shape[1]), band)
            first, band = chunk.offsets[0], []
        band.append(chunk._replace(offsets=(chunk.offsets[0] - first, chunk.offsets[1])))
        end = max(end, chunk.offsets[0] + chunk.sizes[0])
    yield first, StoredWeight((end - first, table.shape[1]), band)


def _quantize_into(result: Tensor, band: StoredWeight, format: Format) -> None:
    rows = band.chunks[0].read() if len(band.chunks) == 1 else whole(band, torch.float32)
    step = rows_per_block(band.shape[1])
    for source, target in zip(rows.split(step), result.split(step)):
        target.copy_(format.encode(source.cpu()))


def quantized(table: StoredWeight, format: Format) -> Tensor:
    """The table's stored rows in `format`, as a matrix of bytes."""
    rows, dim = table.shape
    result = torch.empty(rows, format.row_bytes(dim), dtype=torch.uint8, device="cpu")
    for first, band in _bands(table):
        _quantize_into(result[first : first + band.shape[0]], band, format)
    return result
