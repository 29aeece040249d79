"""Strided views of a function's values, with symbolic sizes, and the calls that compute new values from them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

import sympy
import torch
from torch import fx

from recexport.backends.native.plan import calls
from recexport.backends.native.plan.calls import Expression
from recexport.backends.native.plan.expressions import UnknownSize, applied, expression, not_computable, of_symbols
from recexport.backends.native.plan.function import Function
from recexport.internals import expression_of
from recexport.ir.loops import exactly_over
from recexport.ir.nodes import Target, dtype_of, is_tensor, outputs_of, shape_of, tensor_of, value
from recexport.ir.views import Size
from recexport.ops.checks import DOES_NOT_FIT
from recexport.ops.native.library import MAX_RANK
from recexport.ops.native.tensors import CODES

_Fields = ParamSpec("_Fields")
_NUMBER_TYPES = {torch.SymBool: torch.bool, torch.SymFloat: torch.float64}


class NoKernel(Exception):
    """The calls cannot compute this use of an operator exactly."""


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which the calls compute on such elements: float32, float64, int64 or uint64, which holds them all."""
    if dtype.is_complex:
        raise NoKernel(f"it computes in {dtype}")
    if dtype.is_floating_point:
        return torch.float64 if dtype == torch.float64 else torch.float32
    return torch.uint64 if dtype == torch.uint64 else torch.int64


def dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(sympy.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _check_rank(shape: Sequence[Size]) -> None:
    """A view may have any number of dimensions, but a value or a constant may not."""
    if len(shape) > MAX_RANK:
        raise NoKernel(f"it needs a tensor of more than {MAX_RANK} dimensions")


def _is_same(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(x == y or exactly_over(x, y) == 1 for x, y in zip(a, b))


@dataclass(frozen=True)
class Strided:
    space: str  # "value" or "constant"
    number: int
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0
    is_whole: bool = False  # whether it is the value itself, in its own shape
    is_reshape: bool = False  # whether it has all the value's elements, in their order

    @staticmethod
    def whole(space: str, number: int, dtype: torch.dtype, shape: Sequence[Size]) -> "Strided":
        return Strided(space, number, dtype, tuple(shape), dense_strides(shape), is_whole=True, is_reshape=True)

    def restrided(self, shape: Iterable[Size], strides: Iterable[Size], skipped: Size = 0) -> "Strided":
        changes: Any = {"shape": tuple(shape), "strides": tuple(strides), "offset": self.offset + skipped}
        is_same = all(getattr(self, name) == new for name, new in changes.items())
        return self if is_same else dataclasses.replace(self, **changes, is_whole=False, is_reshape=False)

    def permuted(self, order: Sequence[int]) -> "Strided":
        return self.restrided((self.shape[dim] for dim in order), (self.strides[dim] for dim in order))

    def moved(self, source: int, destination: int) -> "Strided":
        order = list(range(len(self.shape)))
        order.insert(destination % len(order), order.pop(source))
        return self.permuted(order)

    def narrowed(self, dim: int, start: Size, count: Size, step: Size = 1) -> "Strided":
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = count, strides[dim] * step
        return self.restrided(shape, strides, start * self.strides[dim])

    def expanded(self, shape: Sequence[Size]) -> "Strided":
        if len(shape) < len(self.shape):
            raise NoKernel("it drops dimensions")
        own = list(zip(self.shape, self.strides, shape[len(shape) - len(self.shape) :], strict=True))
        if any(size != 1 and not _is_same([size], [wanted]) for size, _, wanted in own):
            raise NoKernel("two sizes are not known to be equal")
        strides = [0 if size == 1 else stride for size, stride, _ in own]
        return self.restrided(shape, [0] * (len(shape) - len(own)) + strides)


def _with_fewer_dimensions(shape: Sequence[Size], views: Sequence[Strided]) -> tuple[list[Size], list[Strided]]:
    """Join the neighbouring dimensions of `shape` that each of these views of it walks as one."""
    sizes: list[Size] = []
    steps: list[list[Size]] = []
    for size, *own in zip(shape, *(view.strides for view in views)):
        if sizes and _is_same(steps[-1], [stride * size for stride in own]):
            sizes[-1], steps[-1] = sizes[-1] * size, own
        elif size != 1:
            sizes.append(size)
            steps.append(own)
    return sizes, [view.restrided(sizes, (own[at] for own in steps)) for at, view in enumerate(views)]


Lower = Callable[["Writer", fx.Node], Strided | Sequence[Strided]]
OPERATORS: dict[Any, Lower] = {}


def computes(*targets: Target) -> Callable[[Lower], Lower]:
    """Register a function that gives the view of these operators' result, or of each, or raises `NoKernel`."""

    def register(lower: Lower) -> Lower:
        assert OPERATORS.keys().isdisjoint(targets)
        OPERATORS.update(dict.fromkeys(targets, lower))
        return lower

    return register


def size_of(number: object) -> Size:
    """An argument that is a whole number, or a node that computes one."""
    if not isinstance(found := value(number), int | torch.SymInt):
        raise NoKernel("a number is not whole")
    return expression_of(found)


class Writer:
    """Adds nodes to a function. A view costs nothing until a region or a result needs it as a value."""

    def __init__(self, function: Function, constants: Collection[fx.Node]) -> None:
        self.function, self._constants = function, constants
        self._views: dict[fx.Node, Strided] = {}
        self._sizes: dict[Any, Expression] = {}

    def learn_sizes(self, nodes: Iterable[fx.Node]) -> None:
        """Let later calls read their sizes from these values, which have been computed."""
        for node in nodes:
            if isinstance(value(node), torch.SymInt):
                self.learn(size_of(node), {"element_of": self.function.value(node)})
            elif is_tensor(node):
                for dim, size in enumerate(shape_of(node)):
                    self.learn(size, {"value": self.function.value(node), "dim": dim})
        self._learn_factors()

    def _learn_factors(self) -> None:
        """Solve each known product for its one unknown factor, such as the width of `ids.view(len(mask), -1)`."""
        for product, measured in list(self._sizes.items()):
            factors = sympy.Mul.make_args(product) if getattr(product, "is_Mul", False) else ()
            unknown = [each for each in factors if not each.free_symbols <= self._sizes.keys()]
            if len(unknown) == 1 and unknown[0].is_Symbol and product.is_integer:
                others = applied("max", self.size(product / unknown[0]), 1)  # it is 0 in an empty batch
                self._sizes[unknown[0]] = applied("floordiv", measured, others)

    def learn_shapes(self, values: Iterable[Strided]) -> None:
        """Let later calls read from these values each size that has a symbol that no earlier value has."""
        for view in values:
            for dim, size in enumerate(view.shape):
                if not isinstance(size, int) and not size.free_symbols <= self._sizes.keys():
                    self.learn(size, {"value": view.number, "dim": dim})

    def learn_number(self, size: Size, view: Strided) -> None:
        """Let later calls read a size from a view of one element."""
        self.learn(size, {"element_of": self.value(view)})

    def number_in(self, view: Strided) -> Size:
        """A new symbol for the one element of a view."""
        self.learn_number(size := sympy.Dummy(integer=True), view)
        return size

    def learn(self, size: Size, measured: Expression) -> None:
        """Let later calls compute a size by this expression, unless they can already."""
        if isinstance(size, int | float) or size in self._sizes:
            return
        self._sizes[size] = measured
        if not getattr(size, "is_integer", False):
            return
        offset, rest = size.as_coeff_Add()
        scale, rest = rest.as_coeff_Mul()
        if offset.is_Integer and scale.is_Integer:
            self._sizes.setdefault(rest, applied("floordiv", applied("sub", measured, int(offset)), int(scale)))

    def for_a_branch(self, constants: Collection[fx.Node]) -> "Writer":
        """A writer for a nested list of calls. It knows the sizes so far, and those that it learns stay in it."""
        (other := Writer(self.function, constants))._sizes.update(self._sizes)
        return other

    def is_constant(self, node: fx.Node) -> bool:
        return node in self._constants

    def size(self, size: Size) -> Expression:
        try:
            return of_symbols(size, self._sizes)
        except UnknownSize:
            raise NoKernel("no value has one of its sizes") from None

    def number(self, node: fx.Node) -> Expression:
        """A node that gives an integer, a float or a truth value."""
        if not_computable(node):
            raise NoKernel("the library cannot compute one of its numbers")
        return expression(self.function, node)

    def require_below(self, index: Size, size: Size) -> None:
        """Refuse a request unless `index` is in [0, size)."""
        at, limit = self.size(index), self.size(size)
        if not (sympy.sympify(index).is_nonnegative and sympy.sympify(size - index).is_positive):
            holds = applied("and", applied("le", 0, at), applied("gt", limit, at))
            self.function.check(holds, f"{DOES_NOT_FIT}an index is out of range")

    def require_equal(self, a: Expression, b: Expression, otherwise: str) -> None:
        self.function.check(applied("eq", a, b), otherwise)

    def broadcast(self, view: Strided, shape: Sequence[Size]) -> Strided:
        """As `expanded`, but two sizes that are not known to be equal are compared on each request."""
        sizes = list(view.shape)
        for dim in range(-min(len(sizes), len(shape)), 0):
            if not isinstance(sizes[dim], int) and not _is_same([sizes[dim]], [shape[dim]]):
                message = f"{DOES_NOT_FIT}two indices differ in length"
                self.require_equal(self.size(sizes[dim]), self.size(shape[dim]), message)
                sizes[dim] = shape[dim]
        return view.restrided(sizes, view.strides).expanded(shape)

    def add(self, node: fx.Node) -> None:
        if node in self._views:  # a `getitem`
            return
        tensors = [each for each in (node, *node.all_input_nodes) if is_tensor(each)]
        if node.target not in OPERATORS or not all(
            each.dtype in CODES and each.is_cpu for each in map(tensor_of, tensors)
        ):
            raise NoKernel("it has no kernel")
        found = self._empty(node) or OPERATORS[node.target](self, node)
        results = (
            {node: found} if isinstance(found, Strided) else {user: found[at] for at, user in outputs_of(node).items()}
        )
        for result, view in results.items():
            if view.dtype != dtype_of(result) or not _is_same(view.shape, shape_of(result)):
                raise NoKernel("its shape is not known to be the traced one")
            self._views[result] = view = dataclasses.replace(view, shape=shape_of(result))
            self.function.defer(result, functools.partial(self.value, view))

    def _empty(self, node: fx.Node) -> Strided | None:
        """The result of a node that never has elements, unless only the node itself can tell its other sizes."""
        if not is_tensor(node) or 0 not in (shape := shape_of(node)):
            return None
        is_known = all(sympy.sympify(size).free_symbols <= self._sizes.keys() for size in shape)
        return self.literal(0, dtype_of(node)).expanded(shape) if is_known else None

    def view(self, operand: object, dtype: torch.dtype | None = None) -> Strided:
        """A tensor's view, or a number as a tensor of this type."""
        if is_tensor(operand):
            if operand in self._views:
                return self._views[operand]
            _check_rank(shape_of(operand))
            if operand in self._constants:
                return Strided.whole(
                    "constant", self.function.constants.of_node(operand), dtype_of(operand), shape_of(operand)
                )
            return Strided.whole("value", self.function.value(operand), dtype_of(operand), shape_of(operand))
        if isinstance(operand, fx.Node):
            out = self.define(dtype or _NUMBER_TYPES.get(type(value(operand)), torch.int64), ())
            self.emit(calls.Scalar(out.number, out.dtype, self.number(operand)))
            return out
        return self.literal(operand, dtype)

    def literal(self, number: Any, dtype: torch.dtype | None = None) -> Strided:
        """A Python number as a constant. It is rounded or wrapped to this type, as torch does to an operand."""
        if isinstance(number, int):
            exact = torch.bool if isinstance(number, bool) else torch.int64 if number < 2**63 else torch.uint64
        else:
            exact = torch.float64 if isinstance(number, float) else torch.complex128
        literal = torch.tensor(number, dtype=exact, device="cpu").to(dtype or exact)
        return Strided.whole("constant", self.function.constants.of_literal(literal), literal.dtype, ())

    def operand(self, view: Strided) -> calls.Operand:
        return calls.Operand(self.size(view.offset), list(map(self.size, view.strides)), **{view.space: view.number})

    def define(self, dtype: torch.dtype, shape: Sequence[Size]) -> Strided:
        """A new value, for a call to compute."""
        _check_rank(shape)
        return Strided.whole("value", self.function.define(), dtype, shape)

    def emit(self, call: calls.Call, *defined: Strided) -> None:
        """Add a call. Later ones may read their sizes from the values that it has `defined`."""
        self.function.calls.append(calls.fields_of(call))
        self.learn_shapes(defined)

    def call(
        self,
        record: Callable[Concatenate[calls.Result, _Fields], calls.Call],
        dtype: torch.dtype,
        shape: Sequence[Size],
        /,
        *args: _Fields.args,
        **fields: _Fields.kwargs,
    ) -> Strided:
        """Add a call whose first field is a `Result` of this type and shape, and return that result."""
        sizes, out = list(map(self.size, shape)), self.define(dtype, shape)
        self.emit(record(calls.Result(out.number, dtype, sizes), *args, **fields), out)
        return out

    def joined(self, parts: Sequence[Strided], dim: int, shape: Sequence[Size]) -> Strided:
        if len(shape) > MAX_RANK:
            parts = [self.around(part, dim) for part in parts]
            (before, _, after), size = parts[0].shape, shape[dim]
            return self.reshape(self.joined(parts, 1, (before, size, after)), shape)
        out = self.define(parts[0].dtype, shape)
        self.emit(calls.Concat(out.number, list(map(self.value, parts)), dim), out)
        return out

    def arange(self, shape: Sequence[Size], start: Size, step: Size = 1) -> Strided:
        return self.call(calls.Arange, torch.int64, shape, start=self.size(start), step=self.size(step))

    def map(
        self, function: str, domain: torch.dtype, dtype: torch.dtype, shape: Sequence[Size], *views: Strided
    ) -> Strided:
        """`function` of the views, computed in the `domain`'s compute type, and converted to `dtype`."""
        walked = [view.expanded(shape) for view in views]
        if len(shape) > MAX_RANK:
            sizes, walked = _with_fewer_dimensions(shape, walked)
            if len(sizes) > MAX_RANK:
                sizes, walked = [sympy.prod(sizes)], list(map(self._flattened, walked))
            return self.map(function, domain, dtype, sizes, *walked).restrided(shape, dense_strides(shape))
        within = None if function == "copy" else compute_type(domain)
        return self.call(calls.Elementwise, dtype, shape, function, list(map(self.operand, walked)), within)

    def _flattened(self, view: Strided) -> Strided:
        """The elements of a view of any rank, gathered by their offsets."""
        offsets = self.arange([1], 0)
        for size, stride in zip(view.shape, view.strides):
            grid, before = (offsets.shape[0], size), offsets.restrided((*offsets.shape, 1), (1, 0))
            offsets = self.map("add", torch.int64, torch.int64, grid, before, self.arange([size], 0, stride))
            offsets = self.reshape(offsets, [math.prod(grid)])
        extent = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides))
        return self.taken(view.restrided([extent], [1]), offsets)

    def taken(self, vector: Strided, index: Strided) -> Strided:
        """`vector[index]`, where no index may be negative."""
        along = calls.Index(self.operand(index), self.size(vector.shape[0]), self.size(vector.strides[0]))
        source = self.operand(vector.restrided(index.shape, [0] * len(index.shape)))
        return self.call(calls.Gather, vector.dtype, index.shape, source, [along], wraps=False)

    def cast(self, view: Strided, dtype: torch.dtype) -> Strided:
        if view.dtype == dtype:
            return view
        # The library overflows to NaN. From torch 2.13 on, this type saturates.
        if dtype == torch.float8_e4m3fn and torch.tensor(math.inf, device="cpu").to(dtype).item() < math.inf:
            for function, limit in (("minimum", torch.finfo(dtype).max), ("maximum", torch.finfo(dtype).min)):
                view = self.map(function, dtype, torch.float32, view.shape, view, self.literal(limit))
        return self.map("copy", dtype, dtype, view.shape, view)

    def widened(self, view: Strided) -> Strided:
        """In its compute type."""
        return self.cast(view, compute_type(view.dtype))

    def dense(self, view: Strided) -> Strided:
        """A value that holds the view's elements, in its shape."""
        if view.space != "value" or not view.is_reshape or len(view.shape) > MAX_RANK:
            return self.map("copy", view.dtype, view.dtype, view.shape, view)
        return view if view.is_whole else self.call(calls.Reinterpret, view.dtype, view.shape, view.number)

    def value(self, view: Strided) -> int:
        _check_rank(view.shape)
        return self.dense(view).number

    def around(self, view: Strided, dim: int) -> Strided:
        """With three dimensions: all those before `dim`, itself, and all those after."""
        return self.reshape(view, (sympy.prod(view.shape[:dim]), view.shape[dim], sympy.prod(view.shape[dim + 1 :])))

    def reshape(self, view: Strided, shape: Sequence[Size]) -> Strided:
        kept = [(size, stride) for size, stride in zip(view.shape, view.strides) if size != 1]
        sizes, strides = [size for size, _ in kept], [stride for _, stride in kept]
        if sizes == [size for size in shape if size != 1]:
            found = view.restrided(shape, [0 if size == 1 else strides.pop(0) for size in shape])
        else:
            view = view if _is_same(strides, dense_strides(sizes)) else self.dense(view)
            found = view.restrided(shape, dense_strides(shape))
        return dataclasses.replace(found, is_reshape=view.is_reshape)
