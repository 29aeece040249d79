"""A trained weight as pieces that lie elsewhere, and how it is brought together a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recexport.ops.tables.formats import Format

# The most values that are sent, or quantized, at once.
BLOCK = 1 << 22


class Piece(NamedTuple):
    """A box of a weight. `read` fetches it, and the caller must neither keep nor change the result."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    read: Callable[[], Tensor]


class Stored(NamedTuple):
    """A weight's pieces, which do not overlap."""

    shape: tuple[int, ...]
    pieces: Sequence[Piece]
    has_values: bool = True

    @staticmethod
    def of(tensor: Tensor) -> "Stored":
        shape = tuple(tensor.shape)
        pieces = [Piece((0,) * len(shape), shape, tensor.detach)] if tensor.numel() else []
        return Stored(shape, pieces, has_values=not (pieces and tensor.is_meta))

    @property
    def is_complete(self) -> bool:
        return sum(math.prod(piece.sizes) for piece in self.pieces) == math.prod(self.shape)


def rows_per_block(dim: int) -> int:
    return max(1, BLOCK // max(1, dim))


def whole(stored: Stored, dtype: torch.dtype) -> Tensor:
    """A new tensor on the CPU."""
    result = torch.empty(stored.shape, dtype=dtype, device="cpu")
    for piece in stored.pieces:
        box = tuple(slice(first, first + size) for first, size in zip(piece.offsets, piece.sizes))
        result[box].copy_(piece.read())
    return result


def _bands(table: Stored) -> Iterator[tuple[int, Stored]]:
    """Runs of whole rows, each with its first row. They are as short as the pieces allow."""
    first, end, band = 0, 0, list[Piece]()
    for piece in sorted(table.pieces, key=lambda piece: piece.offsets):
        if band and piece.offsets[0] >= end:
            yield first, Stored((end - first, table.shape[1]), band)
            first, band = piece.offsets[0], []
        band.append(piece._replace(offsets=(piece.offsets[0] - first, piece.offsets[1])))
        end = max(end, piece.offsets[0] + piece.sizes[0])
    yield first, Stored((end - first, table.shape[1]), band)


def _quantize_into(result: Tensor, band: Stored, format: Format) -> None:
    rows = band.pieces[0].read() if len(band.pieces) == 1 else whole(band, torch.float32)
    step = rows_per_block(band.shape[1])
    for source, target in zip(rows.split(step), result.split(step)):
        target.copy_(format.encode(source.cpu()))


def quantized(table: Stored, format: Format) -> Tensor:
    """The table's stored rows in `format`, as a matrix of bytes."""
    rows, dim = table.shape
    result = torch.empty(rows, format.row_bytes(dim), dtype=torch.uint8, device="cpu")
    for first, band in _bands(table):
        _quantize_into(result[first : first + band.shape[0]], band, format)
    return result
