"""A lookup launch's descriptor: an int64 tensor with the tables' addresses and layouts, so that none is copied.

A piece is a block of one feature's columns, and has a row of the launch's grid. The pieces come first, and then the
row shards of each.
"""

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recexport.ops.tables.formats import FORMATS, TORCH_INT8, Float
from recexport.ops.tables.layout import Shard, Table

# Of a table's storage, in bytes. Floats are read this many bytes at a time where rows allow it, and codes 4.
ALIGNMENT = 16
POOLINGS = ("none", "sum", "mean", "max")
FORMAT_BITS = {name: 1 << at for at, name in enumerate(FORMATS)}
_FEWEST_COLUMNS, _MOST_COLUMNS = 16, 128


class Read(NamedTuple):
    """A lookup of one key in one table. `storage[shard.storage]` names the weight that holds a shard."""

    storage: tuple[str, ...]
    table: Table
    key: int
    pooling: str
    skips_bad_ids: bool

    def is_addressable(self, weights: Mapping[str, Tensor]) -> bool:
        """A GPU cannot load a float from an odd address, as in a buffer of bytes that packs several tables."""
        size = self.table.row_format.bits // 8 if isinstance(self.table.row_format, Float) else 1
        spans = (_row_shard(self, shard, weights) for shard in self.table.shards)
        is_plain = all(shard.scales is None for shard in self.table.shards)
        if pruning := self.table.pruning:
            is_plain &= weights[self.storage[pruning.storage]].dtype in (torch.int32, torch.int64)
        return is_plain and not any(span.address % size or span.pitch % size for span in spans)


class Piece(NamedTuple):
    key: int
    pooling: int
    checks: bool  # whether it reports the key's bad ids
    limit: int  # ids must be below this
    rows: int
    padding_id: int
    pruning: int  # the address of the map from ids to rows, or 0
    pruning_bytes: int
    format: int
    exponent_bits: int
    exponent_bias: int
    values: int  # the byte in a stored row at which its values start
    scale: int
    width: int  # its number of columns
    earlier: int  # the total width of the results before its own
    pitch: int  # the width of its result
    column: int  # its first column there
    shards: int  # where its RowShards are, counted from its own start
    shard_count: int


class RowShard(NamedTuple):
    address: int
    pitch: int  # in bytes
    first_row: int
    rows: int


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    pieces: int
    columns: int  # of the widest piece, or more
    formats: int  # a sum of FORMAT_BITS
    aligned: int  # the formats whose rows all allow wide loads
    vector: int  # how many results can be stored at once


class _Block(NamedTuple):
    read: Read
    shards: list[Shard]  # the row shards that hold these columns
    first: int  # its first column within those shards
    width: int
    earlier: int
    pitch: int
    column: int

    @property
    def values(self) -> int:
        format = self.read.table.row_format
        return (0 if format == TORCH_INT8 else format.scale_bias_bytes) + self.first * format.bits // 8


def _row_shard(read: Read, shard: Shard, weights: Mapping[str, Tensor], start: int = 0) -> RowShard:
    size = weights[read.storage[shard.storage]].element_size()
    return RowShard(start + shard.offset * size, shard.pitch * size, shard.first_row, shard.rows)


class Descriptor:
    """Lays out one launch. Each of `results` concatenates its features, and all lie in turn in one buffer.

    The ids of the features in `checked` are checked, but not looked up.
    """

    def __init__(
        self, results: Sequence[Sequence[Read]], checked: Sequence[Read], weights: Mapping[str, Tensor]
    ) -> None:
        dims = [shard.dim for result in results for read in result for shard in read.table.shards]
        columns = 1 << (statistics.median_high(dims or [1]) - 1).bit_length()
        self._columns = min(max(columns, _FEWEST_COLUMNS), _MOST_COLUMNS)
        self._blocks = [*self._blocks_of(results), *(_Block(read, [], 0, 0, 0, 0, 0) for read in checked)]
        self.widths = [sum(read.table.dim for read in result) for result in results]
        self.weights = {name for block in self._blocks for name in block.read.storage}

        written = [block for block in self._blocks if block.width]
        formats = {block.read.table.format for block in written}
        crooked = {block.read.table.format for block in written if not _is_aligned(block, weights)}
        bits = [sum(FORMAT_BITS[name] for name in names) for names in (formats, formats - crooked)]
        places = [number for block in written for number in (block.width, block.earlier, block.pitch, block.column)]
        vector = 1 if any(number % 4 for number in places) else 4
        self.variant = Variant(len(self._blocks), self._columns, bits[0], bits[1], vector)

    def _blocks_of(self, results: Sequence[Sequence[Read]]) -> Iterator[_Block]:
        earlier = 0
        for result in results:
            *starts, pitch = itertools.accumulate((read.table.dim for read in result), initial=0)
            for read, start in zip(result, starts):
                for column in sorted({shard.first_column for shard in read.table.shards}):
                    shards = [shard for shard in read.table.shards if shard.first_column == column]
                    for first in range(0, max(shards[0].dim, 1), self._columns):
                        width = min(self._columns, shards[0].dim - first)
                        yield _Block(read, shards, first, width, earlier, pitch, start + column + first)
            earlier += pitch

    def numbers(self, weights: Mapping[str, Tensor] | None = None) -> Tensor:
        """The descriptor's tensor. The weights must be contiguous and aligned, and outlive it. With none, zeros."""
        size = len(self._blocks) * len(Piece._fields)
        if weights is None:
            shards = sum(len(block.shards) for block in self._blocks)
            return torch.zeros(size + shards * len(RowShard._fields), dtype=torch.int64, device="cpu")
        assert all(weights[name].is_contiguous() and not weights[name].data_ptr() % ALIGNMENT for name in self.weights)
        pieces: list[int] = []
        spans: list[int] = []
        for block in self._blocks:
            pieces += _piece(block, weights, size - len(pieces) + len(spans))
            for shard in block.shards:
                spans += _row_shard(block.read, shard, weights, weights[block.read.storage[shard.storage]].data_ptr())
        return torch.tensor(pieces + spans, dtype=torch.int64, device="cpu")


def _is_aligned(block: _Block, weights: Mapping[str, Tensor]) -> bool:
    format = block.read.table.row_format
    spans = [_row_shard(block.read, shard, weights) for shard in block.shards]
    counts = [block.values, *(count for span in spans for count in (span.address, span.pitch))]
    unit = ALIGNMENT if isinstance(format, Float) else 4
    return not any(count % unit for count in counts) and not block.width * format.bits % (8 * unit)


def _piece(block: _Block, weights: Mapping[str, Tensor], shards: int) -> Piece:
    read, table, pruning, pruning_bytes = block.read, block.read.table, 0, 0
    if table.pruning:
        mapping = weights[read.storage[table.pruning.storage]]
        pruning_bytes = mapping.element_size()
        pruning = mapping.data_ptr() + table.pruning.offset * pruning_bytes
    is_first = not block.shards or block.shards[0].first_column + block.first == 0
    return Piece(
        key=read.key,
        pooling=POOLINGS.index(read.pooling),
        checks=is_first and not read.skips_bad_ids,
        limit=table.id_limit,
        rows=table.rows,
        padding_id=-1 if table.padding_id is None else table.padding_id,
        pruning=pruning,
        pruning_bytes=pruning_bytes,
        format=FORMAT_BITS[table.format],
        exponent_bits=table.exponent_bits,
        exponent_bias=table.exponent_bias,
        values=block.values,
        scale=TORCH_INT8.columns(block.shards[0].dim) if block.shards and table.format == TORCH_INT8.name else 0,
        width=block.width,
        earlier=block.earlier,
        pitch=block.pitch,
        column=block.column,
        shards=shards,
        shard_count=len(block.shards),
    )
