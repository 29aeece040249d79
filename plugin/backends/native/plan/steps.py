"""The steps of a plan, each named after the struct in ops/native/kernels that reads its fields by name.

Saved plans hold these names: add fields with defaults, and rename none.
"""

from typing import NamedTuple

from recexport.backends.native.plan.views import LoopOperand


class TableRead(NamedTuple):
    """Which table a key's ids are looked up in, how their rows are pooled, and where in the result they go."""

    key: int
    table: int  # among the plan's
    column: int  # of the result
    pooling: str


class Map(NamedTuple):
    function: str  # one of those in kernels/functions.h
    shape: list[int]
    operands: list[LoopOperand]
    out: LoopOperand


class Pool(NamedTuple):
    batch: int
    weights: int | None  # a value
    features: list[TableRead]
    skips_bad_ids: bool
    out: LoopOperand


class Padded(NamedTuple):
    batch: int
    width: int
    exact: bool  # whether each sample must have `width` ids
    padding: float
    places: int | None  # a value, if the rows are tokens
    features: list[TableRead]
    skips_bad_ids: bool
    out: LoopOperand


class RowLookup(NamedTuple):
    """The rows of a dense tensor of ids."""

    name: str  # of the ids, for errors
    ids: dict[str, int]  # a "value" or a "constant"
    width: int
    places: int | None
    columns: dict[str, int] | None  # if the ids are columns of a matrix: the "first", and how many it has "in_all"
    features: list[TableRead]
    skips_bad_ids: bool
    out: LoopOperand


class Sequence(NamedTuple):
    batch: int
    features: list[TableRead]
    skips_bad_ids: bool
    out: LoopOperand


class Lengths(NamedTuple):
    batch: int
    key: int
    out: LoopOperand


class Linear(NamedTuple):
    layer: str | None  # its name, by which `precision="auto"` finds it, to set its precision and "input_exponents"
    precision: str
    weight: int  # this and the bias are constants. A stack of matrices has a layer for each group.
    bias: int | None
    rectifies: bool
    activation: str | None  # any other than a ReLU
    is_rectified: bool  # whether the source comes from a ReLU, and so has many zeros
    shape: list[int]
    source: LoopOperand
    addend: LoopOperand
    out: LoopOperand
    needed: LoopOperand  # a row is left out where it is 0
    group_strides: list[int] | None  # of the four operands


class Matmul(NamedTuple):
    rows: int
    depth: int
    columns: int
    left_stride: int
    right_stride: int
    right_column_stride: int
    out_stride: int
    shape: list[int]
    left: LoopOperand
    right: LoopOperand
    out: LoopOperand


class DotPairs(NamedTuple):
    vectors: int
    depth: int
    firsts: list[int]
    seconds: list[int]
    source: LoopOperand
    out: LoopOperand


class GatherRows(NamedTuple):
    source: int  # this and the index are values
    width: int
    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    fill: float | None
    out: LoopOperand


class Pick(NamedTuple):
    places: list[int]
    source: LoopOperand
    out: LoopOperand


class Reduce(NamedTuple):
    kind: str
    factor: float
    length: int
    a_stride: int
    b_stride: int
    shape: list[int]
    a: LoopOperand
    b: LoopOperand
    out: LoopOperand


class Distances(NamedTuple):
    """The distances from a vector of `a` to each of `count` vectors of `b`."""

    power: int  # of the norm: 1 or 2
    length: int
    count: int  # type: ignore[assignment]
    b_stride: int
    shape: list[int]
    a: LoopOperand
    b: LoopOperand
    out: LoopOperand


class Softmax(NamedTuple):
    is_safe: bool
    length: int
    shape: list[int]
    source: LoopOperand
    out: LoopOperand


class LayerNorm(NamedTuple):
    length: int
    epsilon: float
    shape: list[int]
    source: LoopOperand
    weight: LoopOperand
    bias: LoopOperand
    out: LoopOperand


class Largest(NamedTuple):
    length: int
    k: int
    source_stride: int
    out_stride: int
    shape: list[int]
    source: LoopOperand
    out: LoopOperand


Step = tuple[object, ...]
SAVED_NAMES: dict[type, str] = {RowLookup: "rows"}  # any other step is saved under its own name, in snake case
