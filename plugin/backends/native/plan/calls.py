"""The calls of a plan's functions. Each is one record here, and a struct in ops/native that reads its fields by name.

A call reads values, which are numbered dense tensors, and defines new ones. In the plan it is a JSON object whose
"call" is the record's name in snake case, without a last "Call"; runtime/calls.cpp lists those names. A region is a
call too: emitter.py writes it, from the records of steps.py.

Saved plans hold these names: add fields with defaults, and rename none. A field that is None is left out.
"""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from recexport.backends.native.plan.views import Fields, real
from recexport.batch.schema import dtype_name

Value = int  # a number among the function's values
ConstantNumber = int  # a number among the plan's constants
Expression = int | Fields  # arithmetic on the sizes of values, which runtime/expression.h evaluates for each request
Call = tuple[object, ...]  # any of the records below


# The parts of calls.


class Result(NamedTuple):
    """The value that a call defines, where its operands do not tell its type and shape."""

    value: Value
    dtype: torch.dtype
    shape: list[Expression]


class Operand(NamedTuple):
    """A strided view of a value or of a constant, with a stride for each dimension of the call's shape."""

    offset: Expression  # this and the strides count elements
    strides: list[Expression]
    value: Value | None = None
    constant: ConstantNumber | None = None


class Index(NamedTuple):
    """A view of indices into one dimension of another operand."""

    indices: Operand
    size: Expression  # of that dimension
    stride: Expression


class Tokens(NamedTuple):
    """The positions of a [samples, width] grid that are computed."""

    width: Expression
    places: Value | None  # the flat positions in rising order, or None for all


class RowsByToken(NamedTuple):
    """A row for each token."""

    value: Value
    index: Value | None = None  # type: ignore[assignment]  # each token's row, unless they are in order


# A part that is held in a field of one of these names is written into the record around it.
_INLINED = ("result", "indices")


# Checks and control flow.


class Check(NamedTuple):
    """Refuses a request unless an expression is true."""

    holds: Expression
    message: str  # may have "{shape}", for the subject's, and "{expected}"
    subject: Value | None = None
    expected: Expression | None = None


class Require(NamedTuple):
    """Refuses a request unless a Boolean value is true throughout."""

    source: Value
    message: str


class CheckBatch(NamedTuple):
    """Refuses a jagged batch whose lengths do not cut its ids into bags."""

    batch: int  # among the function's


class Branch(NamedTuple):
    """Runs one of two lists of calls, which define the same results."""

    holds: Expression
    then: list[Fields]
    otherwise: list[Fields]


class Carried(NamedTuple):
    """A loop's state. It starts as a copy of `first`, and becomes a copy of `next` after each iteration."""

    value: Value
    first: Value
    next: Value


class Stacked(NamedTuple):
    """A loop's result with a row for each iteration, which is a copy of `part`."""

    result: Result
    part: Value


class LoopCall(NamedTuple):
    """Runs a list of calls for as long as an expression is true."""

    holds: Expression
    then: list[Fields]
    carried: list[Carried]
    stacked: list[Stacked]
    locals: list[Value]  # those that each iteration defines anew


# Making and moving elements.


class Constant(NamedTuple):
    """A constant as a value."""

    value: Value
    constant: ConstantNumber
    is_table: bool | None = None  # if so, it is read where it lies, and not copied when the weights are bound


class Convert(NamedTuple):
    """A value in another type."""

    value: Value
    source: Value
    dtype: torch.dtype


class Reinterpret(NamedTuple):
    """The bytes of a value, in another shape or type."""

    result: Result
    source: Value


class Arange(NamedTuple):
    """start, start + step, and so on, in int64. With no dimensions, it is a size as a value."""

    result: Result
    start: Expression
    step: Expression


class Scalar(NamedTuple):
    """An expression as a value of no dimensions."""

    value: Value
    dtype: torch.dtype
    number: Expression


class Random(NamedTuple):
    """Uniform random numbers, new on each run: float32 or float64 in [0, 1), or int64 in [0, below)."""

    result: Result
    below: Expression | None = None


class Concat(NamedTuple):
    value: Value
    parts: list[Value]
    dim: int


class Gather(NamedTuple):
    """For each element of the result, the source's element, moved along other dimensions by the indices."""

    result: Result
    source: Operand
    indexes: list[Index]
    wraps: bool  # whether a negative index counts from the end


class Scatter(NamedTuple):
    """A copy of `source`, with updates written into it or combined with it, in order."""

    result: Result  # its shape is that of the updates
    function: str  # "set", "sum", "prod", "amin" or "amax"
    source: Value
    target: Operand  # a view of the result
    updates: Operand
    indexes: list[Index]
    wraps: bool
    filled: Result | None = None  # the whole of the result, if `source` is one element that stands for all


# Arithmetic, in one of the compute types: float32, float64, int64 and uint64.


class Elementwise(NamedTuple):
    """A function of up to three views, converted to the result's type."""

    result: Result
    function: str  # "copy", or one of those that ir/formulas.py uses
    operands: list[Operand]
    in_: torch.dtype | None = None  # the type in which it is computed; a copy has none


class Fold(NamedTuple):
    """Combines the elements along one dimension: into one, into running totals, or into a softmax."""

    value: Value
    function: str  # a name from `Folding::Kind` in runtime/fold.h, such as "sum", "cummax" or "softmax"
    source: Value  # of any real type. The result is in its compute type
    dim: int


class MatmulCall(NamedTuple):
    """[..., rows, depth] x [..., depth, columns]."""

    result: Result
    left: Operand  # whose rows have no gaps
    right: Operand  # whose rows or whose columns have none
    depth: Expression


class TopK(NamedTuple):
    """The first `k` in order along the last dimension, with their indices. Ties come out as in torch's kernels."""

    values: Value
    indices: Value
    source: Value
    k: Expression
    largest: bool
    sorted: bool = True
    stable: bool = False  # whether ties keep their order
    takes_nan: bool = False  # whether a NaN comes first in either direction, as in argmin
    introsort: int = 0  # a row of up to this many elements gets the order of std::sort


class RowOrder(NamedTuple):
    """The indices that put the rows of an int64 or float64 matrix in lexicographic order."""

    value: Value
    source: Value


class SearchSorted(NamedTuple):
    """For each key, how many of the same row's sorted values are below it."""

    value: Value
    sorted: Value  # this and the keys are matrices
    keys: Value
    right: bool  # whether equal values count too


# Jagged tensors.


class Pad(NamedTuple):
    """From [values, ...] to [runs, width, ...], where the runs lie between offsets."""

    result: Result
    source: Value
    offsets: Value
    filler: ConstantNumber  # one element, which stands where there is no row


class Unpad(Pad):
    """The other way."""


class TakeRows(NamedTuple):
    """A row of the source for each index, and the filler for a negative one."""

    result: Result
    source: Value
    index: Value  # type: ignore[assignment]
    filler: ConstantNumber


class Mark(NamedTuple):
    """A mask that is true at each flat index that is not negative."""

    result: Result
    index: Value  # type: ignore[assignment]


class Compact(NamedTuple):
    """The flat positions at which a mask is true."""

    places: Value
    source: Value
    numbers: Value | None = None  # if wanted: for each element of the mask, its number among those, or -1


class Runs(NamedTuple):
    """Ranges of integers, one after another."""

    value: Value
    starts: Value
    counts: Value
    step: int  # 0 or 1


class DistinctSamples(NamedTuple):
    """Groups the samples of a variable batch that have the same rows for all of these keys."""

    distinct: Value  # the [keys, groups] inverse indices of one sample from each group
    index: Value  # type: ignore[assignment]  # each sample's group
    inverse: Value
    keys: list[int]


# Fused layers, in float32. ops/fused.py defines each in torch.


class Recurrent(NamedTuple):
    """A recurrent layer over each sample's tokens. It gives the state after each."""

    value: Value
    cell: Literal["gru", "lstm", "tanh", "relu"]
    is_reversed: bool
    weight: ConstantNumber  # this and the bias apply to the hidden state
    bias: ConstantNumber | None
    layer: str | None  # as for a `Linear` step
    precision: str
    samples: Expression
    tokens: Tokens
    gates: RowsByToken  # the inputs' part
    state: RowsByToken  # the first one, by sample


class Attention(NamedTuple):
    """after(softmax(logits(query . key))) x values. `PairFormulas` explains the four programs and the floor."""

    value: Value
    samples: Expression
    heads: int
    depth: int
    value_depth: int
    queries: Tokens
    keys: Tokens
    query: RowsByToken
    key: RowsByToken
    values: RowsByToken
    softmax: str
    floor: float | None
    keeps: Fields | None = None
    logits: Fields | None = None
    unmasked: Fields | None = None
    after: Fields | None = None


class Reach(NamedTuple):
    """The [samples, keys] mask of the keys that any query keeps."""

    result: Result
    queries: Tokens
    keeps: Fields
    is_soft: bool  # whether a query that keeps no key needs them all


class Retrieval(NamedTuple):
    """The top `k` of a linear layer's outputs, which are never all stored."""

    values: Value
    indices: Value
    source: RowsByToken
    weight: ConstantNumber
    bias: ConstantNumber | None
    k: int


def as_json(item: object) -> Any:
    """A record, or any of its fields, as the plan holds it."""
    if isinstance(item, torch.dtype):
        return dtype_name(item)
    if hasattr(item, "_asdict"):
        fields: Fields = {}
        for name, part in item._asdict().items():
            if name in _INLINED and isinstance(part, tuple):
                fields |= as_json(part)
            elif part is not None:
                fields[name.rstrip("_")] = as_json(part)
        return fields
    if isinstance(item, dict):
        return {name: as_json(part) for name, part in item.items()}
    if isinstance(item, Sequence) and not isinstance(item, str):
        return list(map(as_json, item))
    return real(item) if isinstance(item, float) else item


def fields_of(call: Call) -> Fields:
    name = re.sub(r"\B([A-Z])", r"_\1", type(call).__name__.removesuffix("Call")).lower()
    return {"call": name} | as_json(call)
