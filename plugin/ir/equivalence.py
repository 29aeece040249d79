"""Whether two graphs compute the same values."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._pytree import tree_flatten

from recexport.internals import expression_of, is_from_data
from recexport.ir.axes.table import is_pointwise
from recexport.ir.graph import Graph
from recexport.ir.nodes import RESHAPES, dtype_of, is_call, is_tensor, operand, shape_of, value, weight_name

aten = torch.ops.aten
_KEEP_ELEMENTS = (*RESHAPES, aten.squeeze.default, aten.clone.default, aten.alias.default, aten.detach.default)
Translate = Callable[[Any], sympy.Expr]  # a size of one graph, in symbols that both share


def is_input_size(given: object) -> bool:
    """Whether an argument is a whole number, or is computed from the sizes of the inputs alone."""
    if not isinstance(given, fx.Node):
        return type(given) is int
    if not isinstance(value(given), torch.SymInt) or given.op != "call_function":
        return False
    if is_call(given, aten.sym_size.int):
        return operand(given).op == "placeholder" and not is_from_data(expression_of(value(given)))
    return all(map(is_input_size, given.all_input_nodes))


def paired_arguments(ours: fx.Node, theirs: fx.Node) -> list[tuple[Any, Any]] | None:
    """The arguments of two calls of one operator, side by side. None if any but numbers and nodes differ."""
    if ours.op != "call_function" or (ours.op, ours.target) != (theirs.op, theirs.target):
        return None
    if is_call(ours, aten._assert_scalar.default):  # its message names a node
        return [(ours.args[0], theirs.args[0]), (ours.args[1], ours.args[1])]
    (one, spec), (two, other_spec) = (tree_flatten((node.args, dict(node.kwargs))) for node in (ours, theirs))
    pairs = list(zip(one, two))
    constants = [(a, b) for a, b in pairs if not all(isinstance(x, fx.Node) or type(x) is int for x in (a, b))]
    return pairs if spec == other_spec and all(repr(a) == repr(b) for a, b in constants) else None


def is_same_weight(one: torch.Tensor, two: torch.Tensor) -> bool:
    if (one.shape, one.dtype, one.device) != (two.shape, two.dtype, two.device):
        return False
    return (one.data_ptr(), one.stride()) == (two.data_ptr(), two.stride()) or torch.equal(one, two)


def _source(node: fx.Node) -> fx.Node:
    while is_call(node, *_KEEP_ELEMENTS):
        node = operand(node)
    return node


def _listing(owner: torch.nn.Module, attribute: fx.Node) -> object:
    """A subgraph's calls, with its nodes by number, since each trace names them in its own way."""
    module = getattr(owner, str(attribute.target))
    numbers = {node: f"%{at}" for at, node in enumerate(module.graph.nodes)}
    return [
        _listing(module, node)
        if node.op == "get_attr"
        else (node.op == "placeholder" or node.target, repr(fx.node.map_arg((node.args, node.kwargs), numbers.get)))
        for node in numbers
    ]


class Comparison:
    """Two graphs with the same inputs. Elements are compared in row-major order, whatever the shapes that hold them."""

    def __init__(self, ours: Graph, our_size: Translate, theirs: Graph, their_size: Translate) -> None:
        self._ours, self._theirs, self._sizes = ours, theirs, (our_size, their_size)
        self._inputs = dict(zip(ours.inputs, theirs.inputs))

    def _is_same_size(self, one: Any, two: Any) -> bool:
        one, two = self._sizes[0](one), self._sizes[1](two)
        return one == two or (is_from_data(one) and is_from_data(two))

    def has_same_shape(self, one: fx.Node, two: fx.Node, last: int = 0) -> bool:
        ours, theirs = shape_of(one)[-last:], shape_of(two)[-last:]
        return len(ours) == len(theirs) and all(map(self._is_same_size, ours, theirs))

    def _ignores_shapes(self, one: fx.Node, two: fx.Node, tensors: list[tuple[fx.Node, fx.Node]]) -> bool:
        if is_call(one, aten.linear.default):
            return all(self.has_same_shape(*pair, last=int(at == 0)) for at, pair in enumerate(tensors))
        if not is_pointwise(one) or not is_tensor(one) or dtype_of(one) != dtype_of(two):
            return False
        counts = [[size(math.prod(shape_of(node))) for size, node in zip(self._sizes, pair)] for pair in tensors]
        whole = [size(math.prod(shape_of(node))) for size, node in zip(self._sizes, (one, two))]
        return all(count in (whole, [1, 1]) for count in counts)

    def _operands(self, one: fx.Node, two: fx.Node) -> list[tuple[fx.Node, fx.Node]] | None:
        """The pairs that must be the same for these two to be. None if they differ anyway."""
        if one.op == two.op == "placeholder":
            if (name := weight_name(one)) is None or (other := weight_name(two)) is None:
                return [] if self._inputs.get(one) is two else None
            is_constant = name.startswith("constant_") and other.startswith("constant_")
            is_same = (
                is_same_weight(self._ours.weights[name], self._theirs.weights[other]) if is_constant else name == other
            )
            return [] if is_same else None
        if one.op == two.op == "get_attr":
            is_same = _listing(self._ours.module, one) == _listing(self._theirs.module, two)
            return [] if is_same else None
        if (pairs := paired_arguments(one, two)) is None:
            return None
        nodes = []
        for a, b in pairs:
            if is_input_size(a) and is_input_size(b):
                if not self._is_same_size(expression_of(value(a)), expression_of(value(b))):
                    return None
            elif isinstance(a, fx.Node) != isinstance(b, fx.Node):
                return None
            elif isinstance(a, fx.Node):
                nodes.append((a, b))
        tensors = [pair for pair in nodes if all(map(is_tensor, pair))]
        fits = all(self.has_same_shape(*pair) for pair in tensors) or self._ignores_shapes(one, two, tensors)
        return nodes if fits else None

    def first_difference(self, pairs: Iterable[tuple[fx.Node, fx.Node]]) -> tuple[fx.Node, fx.Node] | None:
        """Two nodes behind these pairs that may have other values, or None if there are none."""
        waiting, seen = list(pairs), set()
        while waiting:
            one, two = map(_source, waiting.pop())
            if (one, two) not in seen:
                seen.add((one, two))
                if (operands := self._operands(one, two)) is None:
                    return one, two
                waiting += operands
        return None
