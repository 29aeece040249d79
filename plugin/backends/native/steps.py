"""The records that a plan is written in, each named after the C++ struct in ops/native that reads it.

A struct reads its members in order, so the fields here are in that order too. A test compares the two.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from recexport.backends.native.views import Operand


@dataclass(frozen=True)
class Real:
    """A float32, which a plan holds as its bits."""

    value: float

    def __int__(self) -> int:
        return int(torch.tensor(self.value, dtype=torch.float32, device="cpu").view(torch.uint32))


class Integers(NamedTuple):
    """An int32 or int64 tensor among the call's arguments. The defaults mean that there is none."""

    argument: int = -1
    bytes: int = 0


class Batch(NamedTuple):
    keys: int
    ids: Integers
    lengths: Integers
    strides: Integers
    inverse: Integers
    sizes: int  # the first of three arguments: the numbers of ids, bags and samples
    limits: list[int]  # of each key's ids, or 0 for a key that is not checked


class Shard(NamedTuple):
    data: int  # an address
    first_row: int
    rows: int
    pitch: int  # in bytes


class Table(NamedTuple):
    """One block of columns of the table that a key reads."""

    key: int
    column: int  # of the result
    dim: int
    row_bytes: int
    format: str
    limit: int  # of ids
    rows: int
    absent_id: int
    skips_bad_ids: bool
    mean: bool
    pruning: int  # the address of the mapping from ids to rows, or 0
    pruning_bytes: int
    fp8: int  # the address of the format's codebook, or 0
    shards: list[Shard]


class Map(NamedTuple):
    function: str  # one of those in kernels/pointwise.h
    shape: list[int]
    views: list[Operand]  # the operands, and then the result


class Pool(NamedTuple):
    batch: int
    weights: int  # an argument, or -1
    tables: list[Table]
    out: Operand


class Padded(NamedTuple):
    batch: int
    width: int
    exact: bool  # whether each sample must have `width` ids
    padding: Real
    tables: list[Table]
    out: Operand


class Rows(NamedTuple):
    ids: Integers
    width: int
    tables: list[Table]
    out: Operand


class Sequences(NamedTuple):
    batch: int
    tables: list[Table]
    out: Operand


class Lengths(NamedTuple):
    batch: int
    key: int
    out: Operand


class Linear(NamedTuple):
    kind: str
    inputs: int
    outputs: int
    weights: int  # this and the next three are addresses
    bias: int
    weight_scales: int
    weight_sums: int
    rectifies: bool
    shape: list[int]
    source: Operand
    addend: Operand
    out: Operand
    live: Operand


class Matmul(NamedTuple):
    rows: int
    depth: int
    columns: int
    left_stride: int
    right_stride: int
    right_column_stride: int
    out_stride: int
    shape: list[int]
    left: Operand
    right: Operand
    out: Operand


class DotPairs(NamedTuple):
    vectors: int
    depth: int
    firsts: list[int]
    seconds: list[int]
    source: Operand
    out: Operand


class GatherRows(NamedTuple):
    source: int  # an argument, whose number of rows is the next one
    width: int
    index: Integers  # type: ignore[assignment]
    out: Operand


class Pick(NamedTuple):
    places: list[int]
    source: Operand
    out: Operand


class Reduce(NamedTuple):
    kind: str
    factor: Real
    length: int
    a_stride: int
    b_stride: int
    shape: list[int]
    a: Operand
    b: Operand
    out: Operand


class Softmax(NamedTuple):
    is_safe: bool
    length: int
    shape: list[int]
    source: Operand
    out: Operand


class Plan(NamedTuple):
    scratch_per_row: int
    work_per_row: int
    most_rows: int  # in a tile
    least_rows: int
    batches: list[Batch]
    steps: list[tuple[str, "Step"]]  # each after its class's name in snake case


Step = tuple[object, ...]
