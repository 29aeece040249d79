"""Writing the replacement for a node: calls in their canonical form, each of which the graph holds only once."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence

import sympy
import torch
from torch import fx
from torch.fx.node import Argument

from recexport.internals import expression_of
from recexport.ir.constants import constants, is_constant_call, is_random
from recexport.ir.graph import Graph
from recexport.ir.layouts import of_unknown_rank
from recexport.ir.nodes import (
    Shape,
    Target,
    argument,
    dtype_of,
    is_call,
    is_number,
    is_tensor,
    operand,
    origin_of,
    parameters_of,
    rank_of,
    shape_of,
    tensor_of,
    value,
)
from recexport.ir.views import Size, symbolic_dims, with_rank
from recexport.ops import fused

aten = torch.ops.aten
# sympy's and torch's functions on sizes, by the names of their classes.
_ARITHMETIC: dict[str, Target] = {"Add": operator.add, "Mul": operator.mul, "Max": torch.sym_max, "Min": torch.sym_min}
_ARITHMETIC |= dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv) | dict.fromkeys(
    ("Mod", "PythonMod"), operator.mod
)
_ARITHMETIC |= dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv)
_ARITHMETIC |= dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow)
_ARITHMETIC |= {"ToFloat": torch.sym_float, "TruncToInt": math.trunc, "FloorToInt": math.floor, "CeilToInt": math.ceil}
_ARITHMETIC |= {"OpaqueUnaryFn_sqrt": torch.sym_sqrt}
RENAMES = "renames_a_size"  # marks a reshape that only gives a size the name of one that it is asserted to equal


class CannotBuild(Exception):
    """The replacement cannot be written for every size that the graph takes, so the node stays."""


def _hashable(given: object) -> Hashable:
    if isinstance(given, list | tuple):
        return tuple(map(_hashable, given))
    # 1, 1.0 and True are equal, and give results of different types.
    return given if isinstance(given, fx.Node | str) else repr(given)


def _key(target: Target, args: Sequence[Argument], kwargs: dict[str, Argument]) -> Hashable:
    if isinstance(target, torch._ops.OpOverload):
        parameters = parameters_of(target)
        args, kwargs = list((parameters | dict(zip(parameters, args)) | kwargs).values()), {}
    return target, _hashable(args), _hashable(sorted(kwargs.items()))


def key_of(node: fx.Node) -> Hashable:
    assert callable(node.target)
    return _key(node.target, node.args, node.kwargs)


def _is_shareable(node: fx.Node) -> bool:
    """Two equal calls of it give equal results, with the same symbols in their shapes."""
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.namespace in ("aten", "recexport") and not is_random(node) and not binds_a_size(node)
    is_pure = node.target in fused.RECORDS or getattr(node.target, "__module__", None) == "_operator"
    return is_pure and not binds_a_size(node)


def binds_a_size(node: fx.Node) -> bool:
    return bool(node.meta.get("unbacked_bindings"))


class Builder:
    """Inserts calls ahead of the node `before`, and lists them in `added`. They get its source line, or `like`'s."""

    def __init__(self, graph: Graph, is_final: bool = False) -> None:
        """A graph that `is_final` is never traced again, so torch need not be able to prove that a reshape fits."""
        self.is_final = is_final
        self.graph, self.before = graph, graph.output
        self.added: list[fx.Node] = []
        self.like: fx.Node | None = None
        self.constants = constants(graph)
        self.unranked = of_unknown_rank(graph)
        self._calls: dict[Hashable, fx.Node] = {}
        self._sizes: dict[sympy.Expr, fx.Node] = {}

    def _is_available(self, node: fx.Node) -> bool:
        return not node._erased and not self.before < node

    def _earlier(self, key: Hashable) -> fx.Node | None:
        found = self._calls.get(key)
        return found if found is not None and self._is_available(found) and key_of(found) == key else None

    def visit(self, node: fx.Node) -> fx.Node:
        """Go on to `node`. Returns the first call that is equal to it."""
        self.before, self.added = node, []
        if not _is_shareable(node):
            return node
        key = key_of(node)
        self._calls[key] = self._earlier(key) or node
        return self._calls[key]

    def call(self, target: Target, *args: Argument, **kwargs: Argument) -> fx.Node:
        return self._once(_key(target, args, kwargs), lambda: self.graph.call(self.before, target, *args, **kwargs))

    def define(
        self,
        target: Target,
        args: Sequence[Argument],
        like: fx.Node,
        shape: Sequence[Size],
        dtype: torch.dtype | None = None,
    ) -> fx.Node:
        """A call that cannot run on fake tensors. Its result has the device of `like`, and by default its type."""
        return self.define_several(target, args, lambda: self.graph.fake(tensor_of(like), shape, dtype))

    def define_several(self, target: Target, args: Sequence[Argument], results: Callable[[], object]) -> fx.Node:
        return self._once(_key(target, args, {}), lambda: self.graph.insert(self.before, target, args, {}, results()))

    def _once(self, key: Hashable, insert: Callable[[], fx.Node]) -> fx.Node:
        if (node := self._earlier(key)) is None:
            try:
                self.added.append(node := insert())
            except RuntimeError as error:  # torch cannot tell that the sizes fit
                raise CannotBuild from error
            if self.like:
                node.meta |= origin_of(self.like)
            if _is_shareable(node):
                self._calls[key] = node
            if is_constant_call(node, self.constants):
                self.constants.add(node)
        return node

    @staticmethod
    def size_of(given: fx.Node | int) -> Size:
        """The inverse of `size`."""
        return expression_of(value(given))

    def size(self, size: Size) -> fx.Node | int:
        """`size` as an argument. It is read from the first node that has it, which is an input if any has."""
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size not in self._sizes or not self._is_available(self._sizes[size]):
            self._sizes[size] = self._computed(size)
        return self._sizes[size]

    def number(self, size: Size) -> fx.Node | float:
        """As `size`, for any expression in sizes. One that no node has yet is computed from its terms."""
        if isinstance(size, sympy.Float):
            return float(size)
        with contextlib.suppress(CannotBuild):
            return self.size(size)
        assert isinstance(size, sympy.Basic)
        if size.is_Symbol:
            return self._solved_for(size)
        if (function := _ARITHMETIC.get(type(size).__name__)) is None:
            raise CannotBuild
        terms, call = list(map(self.number, size.args)), functools.partial(self.call, function)
        return call(*terms) if len(terms) == 1 else functools.reduce(call, terms)

    def _solved_for(self, symbol: sympy.Basic) -> fx.Node:
        """A symbol that the inputs have only in a size such as `2 * n + 1`."""
        for node in filter(is_tensor, self.graph.inputs):
            for dim, size in enumerate(shape_of(node)):
                offset, rest = sympy.sympify(size).as_coeff_Add()
                if (scale := rest / symbol).is_Integer and scale > 0:
                    multiple = self.call(operator.sub, self.call(aten.sym_size.int, node, dim), int(offset))
                    return self.call(operator.floordiv, multiple, int(scale))
        raise CannotBuild

    def times(self, *sizes: fx.Node | int) -> fx.Node | int:
        """The product of sizes that are arguments. `size` cannot build one that sympy has expanded, such as 4*n + 4."""
        fixed = math.prod(size for size in sizes if isinstance(size, int))
        if not (varying := [size for size in sizes if isinstance(size, fx.Node)]):
            return fixed
        product = functools.reduce(functools.partial(self.call, operator.mul), varying)
        return product if fixed == 1 else self.call(operator.mul, product, fixed)

    def _computed(self, size: sympy.Expr) -> fx.Node:
        if size.is_Mul and all(factor.is_integer for factor in size.args):
            product = self.times(*map(self.size, reversed(size.args)))
            assert isinstance(product, fx.Node)
            return product
        for node in self.graph.module.graph.nodes:
            if node is self.before:
                break
            if is_number(node) and expression_of(value(node)) == size:
                return node
            if is_tensor(node) and size in shape_of(node) and node not in self.unranked:
                return self.call(aten.sym_size.int, node, shape_of(node).index(size))
        raise CannotBuild

    def scalar(self, number: float, like: fx.Node) -> fx.Node:
        """A tensor of no dimensions, with the type and the device of `like`."""
        number = float(number) if dtype_of(like).is_floating_point else number
        return self.call(aten.full.default, [], number, dtype=dtype_of(like), device=tensor_of(like).device)

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return x if dtype_of(x) == dtype else self.call(aten._to_copy.default, x, dtype=dtype)

    def reshape(self, x: fx.Node, shape: Sequence[Size]) -> fx.Node:
        shape = tuple(shape)
        while is_call(x, aten.reshape.default) and shape_of(x) != shape and RENAMES not in x.meta:
            x = operand(x)
        if shape_of(x) == shape and x not in self.unranked:
            return x
        infers = symbolic_dims(shape) == 1 and 0 not in shape
        sizes = [-1 if infers and not isinstance(size, int) else self.size(size) for size in shape]
        if self.is_final and symbolic_dims(shape):
            return self.define(aten.reshape.default, (x, sizes), x, shape)
        return self._of_shape(shape, self.call(aten.reshape.default, x, sizes))

    def permute(self, x: fx.Node, order: Sequence[int]) -> fx.Node:
        if is_call(x, aten.permute.default) and operand(x) not in self.unranked:
            x, order = operand(x), [argument(x, "dims")[dim] % rank_of(x) for dim in order]
        moved = [dim for dim in order if shape_of(x)[dim] != 1]
        if moved == sorted(moved):
            return self.reshape(x, [shape_of(x)[dim] for dim in order])
        return self.call(aten.permute.default, x, list(order))

    def transpose(self, x: fx.Node) -> fx.Node:
        """With the last two dimensions swapped."""
        *stack, rows, columns = range(rank_of(x))
        return self.permute(x, [*stack, columns, rows])

    def expand(self, x: fx.Node, shape: Sequence[Size]) -> fx.Node:
        shape = tuple(shape)
        if is_call(x, aten.expand.default) and operand(x) not in self.unranked:
            x = operand(x)
        x = self.reshape(x, with_rank(shape_of(x), len(shape)))
        if shape_of(x) == shape:
            return x
        sizes = [-1 if own == size else self.size(size) for own, size in zip(shape_of(x), shape)]
        return self._of_shape(shape, self.call(aten.expand.default, x, sizes))

    def slice(self, x: fx.Node, dim: int, start: int, stop: int) -> fx.Node:
        """Along a dimension of fixed size, with bounds inside it."""
        return x if stop - start == shape_of(x)[dim] else self.call(aten.slice.Tensor, x, dim, start, stop)

    def cat(self, parts: Sequence[fx.Node], dim: int) -> fx.Node:
        return parts[0] if len(parts) == 1 else self.call(aten.cat.default, list(parts), dim % rank_of(parts[0]))

    def call_like(self, node: fx.Node, operands: dict[fx.Node, fx.Node]) -> fx.Node:
        """The call of `node`, with some of its operands replaced."""
        assert callable(node.target)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda old: operands.get(old, old))
        return self.call(node.target, *args, **kwargs)

    @staticmethod
    def _of_shape(shape: Shape, node: fx.Node) -> fx.Node:
        if shape_of(node) != shape:
            raise CannotBuild
        return node
