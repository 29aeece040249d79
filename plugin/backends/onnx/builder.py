"""Building an ONNX graph node by node, with torch's types."""

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor, fx

from recexport.backends.onnx.files import Weight
from recexport.ir.nodes import Shape, value
from recexport.ops.checks import BAD_BATCH

OPSET = 18
END = 2**63 - 1  # of any dimension, for Slice
Scalar = bool | int | float

_RESULT_TYPES = {
    **dict.fromkeys(["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf", "IsNaN"], torch.bool),
    **dict.fromkeys(["ArgMax", "ArgMin", "NonZero", "Shape", "Size"], torch.int64),
}
# ONNX Runtime has no float64 kernel for these.
_FLOAT32_ONLY = {"Acos", "Asin", "Atan", "AveragePool", "Conv", "ConvTranspose", "Erf", "GRU", "LSTM", "RNN"}
_NEVER_SHARED = {"If", "RandomNormalLike", "RandomUniformLike"}


class Unsupported(Exception):
    """Why this call of an operator has no translation."""


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type to compute in. ONNX Runtime has all its kernels only for types of 32 and 64 bits."""
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    alike = wide.is_floating_point == narrow.is_floating_point and wide.is_signed
    return narrow == torch.bool or (alike and wide.itemsize > narrow.itemsize)


def _wraps(old: torch.dtype, new: torch.dtype) -> bool:
    integers = not (old.is_floating_point or new.is_floating_point or new == torch.bool)
    return integers and new.itemsize < old.itemsize


def _binary(operator: str, reflected: bool = False) -> Callable[["Value", "Value | Scalar"], "Value"]:
    return lambda x, y: x.op.call(operator, y, x) if reflected else x.op.call(operator, x, y)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the graph. Python's operators add ONNX's, which promote no types: `/` truncates integers."""

    op: "OnnxOps"
    raw: ir.Value
    dtype: torch.dtype
    known_shape: Shape | None = None  # of what a torch operator takes or returns

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__, __xor__ = _binary("And"), _binary("Or"), _binary("Xor")

    def __neg__(self) -> "Value":
        return self.op.Neg(self)

    def __invert__(self) -> "Value":
        return self.op.Not(self)

    @property
    def shape(self) -> Shape:
        assert self.known_shape is not None
        return self.known_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def shaped(self, shape: Iterable[Any] | None) -> "Value":
        """The same value, known to have this shape."""
        return dataclasses.replace(self, known_shape=None if shape is None else tuple(shape))

    def to(self, dtype: torch.dtype) -> "Value":
        if dtype == self.dtype:
            return self
        cast = source = self.narrowest()
        if dtype != source.dtype:
            if _wraps(source.dtype, dtype) and getattr(source.raw.producer(), "op_type", None) == "Cast":
                source = self.op.BitwiseAnd(source, -1)  # ONNX Runtime would make one cast of two, which does not wrap
            (cast,) = self.op.node("Cast", [source], [dtype], to=from_torch_dtype(dtype))
            if _holds(dtype, source.dtype):
                self.op.widenings[cast.raw] = source
        return dataclasses.replace(self, raw=cast.raw, dtype=dtype)

    def narrowest(self) -> "Value":
        """The same numbers, before any cast to a wider type."""
        return self.op.widenings.get(self.raw, self)

    def wide(self) -> "Value":
        return self.to(widened(self.dtype))


class Number(Value):
    """A Python number that each run computes, such as a size. It has the shape [1], as ONNX's sizes do."""


Operand = Value | Scalar
Size = Value | int


@dataclass
class _Scope:
    """The main graph, or a branch."""

    graph: ir.Graph
    nodes: ChainMap[Hashable, list[Value]]
    constants: dict[Hashable, Value] = field(default_factory=dict)
    checks: dict[str, Value] = field(default_factory=dict)


class OnnxOps:
    """`op.Add(x, 1)` adds a node, or finds an equal one.

    A number among the inputs takes the type of the tensors beside it, and a list becomes an int64 vector.
    """

    def __init__(self) -> None:
        self.graph = ir.Graph([], [], nodes=[], name="main", opset_imports={"": OPSET})
        self.widenings: dict[ir.Value, Value] = {}  # what each lossless cast was given
        self.source: fx.Node  # the call of a torch operator that is being translated
        self._scope = _Scope(self.graph, ChainMap())
        self._input_sizes: dict[Any, tuple[Value, int]] = {}
        self._doubles: dict[ir.Value, float] = {}
        self._names = 0

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self.call, operator)

    @property
    def result(self) -> Any:
        """The fake result of `source`."""
        return value(self.source)

    @property
    def dtype(self) -> torch.dtype:
        """Of the result, or of the first of several."""
        result = self.result[0] if isinstance(self.result, tuple | list) else self.result
        return result.dtype if isinstance(result, Tensor) else number_type(result)

    def _value(self, dtype: torch.dtype, name: str | None = None) -> Value:
        if dtype.is_complex:
            raise Unsupported("ONNX Runtime has no complex numbers")
        self._names += 1
        # No input or output has a slash in its name.
        raw = ir.Value(name=name or f"/{self._names}", type=ir.TensorType(from_torch_dtype(dtype)))
        return Value(self, raw, dtype)

    def input(self, dtype: torch.dtype, shape: Shape) -> Value:
        given = self._value(dtype).shaped(shape)
        self.graph.inputs.append(given.raw)
        for dim, size in enumerate(shape):
            self._input_sizes.setdefault(size, (given, dim))
        return given

    def weight(self, pieces: Sequence[Tensor], name: str | None = None) -> Value:
        """The concatenation of `pieces`, which are not read until the file is written."""
        held = self._value(pieces[0].dtype, name and f"/{name}/")
        held.raw.const_value = weight = Weight(pieces)
        held.raw.shape = weight.shape
        self._scope.graph.register_initializer(held.raw)
        return held.shaped(weight.shape.numpy())

    def constant(self, numbers: Scalar | Sequence[Scalar], dtype: torch.dtype = torch.int64) -> Value:
        if (key := (repr(numbers), dtype)) not in self._scope.constants:
            self._scope.constants[key] = self.weight([_tensor(numbers, dtype)])
            if dtype == torch.float64 and isinstance(numbers, float):
                self._doubles[self._scope.constants[key].raw] = numbers
        return self._scope.constants[key]

    def tensor(self, operand: Operand, dtype: torch.dtype) -> Value:
        """A tensor of this type. A number becomes one without dimensions."""
        if isinstance(operand, Number):
            operand = self.Squeeze(operand).shaped(())
        return operand.to(dtype) if isinstance(operand, Value) else self.constant(operand, dtype)

    def vector(self, sizes: Sequence[Size]) -> Value:
        if not any(isinstance(size, Value) for size in sizes):
            return self.constant([int(size) for size in sizes])  # type: ignore[arg-type]
        parts = [size.to(torch.int64) if isinstance(size, Value) else self.constant([size]) for size in sizes]
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=0)

    def size(self, x: Value, dim: int) -> Size:
        """An int, or a vector of one element."""
        dim = x.axis(dim)
        if isinstance(size := x.shape[dim], int):
            return size
        x, dim = self._input_sizes.get(size, (x, dim))
        return number(self.Shape(x, start=dim, end=dim + 1))

    def sizes(self, x: Value) -> list[Size]:
        return [self.size(x, dim) for dim in range(x.rank)]

    def reshape(self, x: Value, sizes: "Sequence[Size] | Value") -> Value:
        return self.Reshape(x, sizes, allowzero=1)

    def full(self, sizes: "Sequence[Size] | Value", filling: Operand, dtype: torch.dtype) -> Value:
        return self.expand(self.tensor(filling, dtype), sizes)

    def expand(self, x: Value, sizes: "Sequence[Size] | Value") -> Value:
        return self.Expand(x.wide() if x.dtype == torch.bfloat16 else x, sizes).to(x.dtype)

    def arange(self, count: Size) -> Value:
        return self.Range(0, self.tensor(number(count) if isinstance(count, Value) else count, torch.int64), 1)

    def call(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        operands = inputs[1:] if operator == "Where" else inputs
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        if dtype == torch.float64 and (exact := self._near_identity(operator, *inputs)) is not None:
            return exact
        given = [self.constant(x, dtype) if isinstance(x, Scalar) else x for x in inputs]
        return self.node(operator, given, [_RESULT_TYPES.get(operator, dtype)], **attributes)[0]

    def _near_identity(self, operator: str, *inputs: Any) -> Value | None:
        """ONNX Runtime drops an operation whose constant would change nothing as a float32, such as `+ 1e-300`."""
        neutral = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(operator)
        numbers = [self._doubles.get(x.raw) if isinstance(x, Value) else x for x in inputs]
        if neutral is None or not any(
            n not in (None, neutral) and _tensor(n, torch.float32) == neutral for n in numbers
        ):
            return None
        x, y = (self.tensor(each, torch.float64) for each in inputs)
        if not neutral:
            return self.Sum(x, y if operator == "Add" else -y)
        return self.call(operator, -x, -y)

    def node(
        self, operator: str, inputs: Sequence[Any], dtypes: Sequence[torch.dtype], **attributes: Any
    ) -> list[Value]:
        """A node with results of these types."""
        values = [self.vector(x) if isinstance(x, list | tuple) else x for x in inputs]
        if operator in _FLOAT32_ONLY and values[0].dtype != torch.float32:
            raise Unsupported(f"ONNX Runtime has no {operator} for {values[0].dtype}")
        raws = [None if x is None else x.raw for x in values]
        key = object() if operator in _NEVER_SHARED else (operator, *raws, len(dtypes), repr(attributes))
        if key not in self._scope.nodes:
            results = self._scope.nodes[key] = [self._value(dtype) for dtype in dtypes]
            outputs, name = [result.raw for result in results], f"{operator}_{self._names}"
            self._scope.graph.append(ir.node(operator, raws, attributes, outputs=outputs, name=name))
        return self._scope.nodes[key]

    def branch(
        self, condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """An If. Each function adds the nodes of its branch, and returns its results."""
        outer, graphs = self._scope, []
        for build in (then, otherwise):
            self._scope = _Scope(ir.Graph([], [], nodes=[], name="branch"), outer.nodes.new_child())
            try:
                results = build()
                graphs.append(self.finish(results))
            finally:
                self._scope = outer
        return self.node("If", [condition], [x.dtype for x in results], then_branch=graphs[0], else_branch=graphs[1])

    def check(self, condition: Value, message: str) -> None:
        """Make the run fail unless every element of `condition` is true."""
        if condition.known_shape not in ((), (1,)):
            condition = self.ReduceMin(condition.to(torch.uint8), keepdims=0)
        condition, checks = condition.to(torch.bool), self._scope.checks
        message = message if message.startswith(BAD_BATCH) else BAD_BATCH + message
        checks[message] = checks[message] & condition if message in checks else condition

    def finish(self, results: Sequence[Value]) -> ir.Graph:
        """Make `results` the outputs. Each depends on every check, so that no tool prunes one.

        ONNX has no assertion, so a check is a Gather whose index is out of range unless its condition holds. The node
        has the message for its name, which ONNX Runtime quotes. Some runtimes check no index, as on a GPU, so a Reshape
        of one element to two fails after those: every runtime checks shapes.
        """
        graph, one, failures = self._scope.graph, None, []
        for message, holds in self._scope.checks.items():
            failures.append(self.Where(holds, self.constant([0]), self.constant([1])))
            one = self.Gather(one or self.constant([1]), failures[-1])
            graph[-1].name = message
        if one is not None:
            one = self.Reshape(one, self.Max(*failures) + 1)
            graph[-1].name = BAD_BATCH + "a check has failed, which a run on the CPU will name"
        for result in results:
            # An output needs a value of its own.
            self._scope.nodes = ChainMap()
            if one is None:
                result = self.Identity(result)
            elif result.known_shape:
                result = self.expand(result, one)
            else:
                result = self.reshape(result, self.Shape(result) * one)
            graph.outputs.append(result.raw)
        return graph


def number(x: Value) -> Number:
    """`x`, which must have the shape [1], as a number."""
    return Number(x.op, x.raw, x.dtype, (1,))


def number_type(example: object) -> torch.dtype:
    if isinstance(example, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(example, int | torch.SymInt) else torch.float64


def _tensor(numbers: Scalar | Sequence[Scalar], dtype: torch.dtype) -> Tensor:
    """Converted as torch converts a scalar operand: an integer that is too large wraps."""
    if isinstance(numbers, int) and numbers > END:
        return torch.tensor(numbers, dtype=torch.uint64).to(dtype)
    first = numbers if isinstance(numbers, Scalar) else next(iter(numbers), 0)
    return torch.tensor(numbers, dtype=number_type(first)).to(dtype)
