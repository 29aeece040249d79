"""What each varying size counts, and which assertions on sizes hold for each request if they hold for all."""

import operator
from collections.abc import Hashable
from typing import NamedTuple

import sympy
import torch
from torch import fx

from recexport.backends.native.merge.joins import Joins, multiple_of
from recexport.backends.native.plan.views import Fields
from recexport.internals import expression_of
from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, is_call, shape_of, value
from recexport.ir.views import Size

_SIGNS = {operator.ge: (1, 0), operator.gt: (1, 1), operator.le: (-1, 0), operator.lt: (-1, 1)}


class KeyIds(NamedTuple):
    bags: int  # among `Joins.bags`
    key: int


def size_of(number: object) -> sympy.Expr:
    return sympy.sympify(expression_of(value(number)))


class Domains:
    """A domain is a set of rows to which each request adds its own, such as the samples or one key's ids.

    It is named by a size of the inputs, by a `KeyIds`, or by the node that defines it, such as computed lengths.
    """

    def __init__(self, graph: Graph, joins: Joins) -> None:
        of_inputs = {axis.samples for axis in joins.axes.values()} | {each.samples for each in joins.offsets.values()}
        in_order = {node: axis for node, axis in joins.axes.items() if node not in joins.by_key}
        self._inputs = {shape_of(node)[axis.dim]: joins.inputs.index(node) for node, axis in in_order.items()}
        self._counted: dict[Size, Hashable] = {size: size for size in of_inputs}
        bounds = {size: graph.ranges[size].lower for size in of_inputs if size in graph.ranges}
        self._least = {size: least for size, least in bounds.items() if least.is_Integer}
        self.equal_counts: list[Fields] = []  # counts that must be equal in a request, for it to be merged
        self.equal_sizes: dict[Size, Size] = {}  # from each of several equal sizes to one of them

    def of(self, size: Size) -> Hashable:
        """The domain that a size counts. None if the size is not known to be a sum over the requests."""
        return self._counted.get(size)

    def define(self, size: Size, domain: Hashable) -> bool:
        """Record that `size` counts `domain`. False if it already counts one that may differ in some request.

        The trace gives one symbol to two sizes that are asserted equal, but equal sums may have unequal parts.
        """
        return isinstance(size, sympy.Symbol) and self.are_same(self._counted.setdefault(size, domain), domain)

    def are_same(self, first: Hashable, second: Hashable) -> bool:
        """Whether each request has as many rows in both. For a key's ids, this may add a check to `equal_counts`."""
        if first == second:
            return first is not None
        ids, other = (first, second) if isinstance(first, KeyIds) else (second, first)
        if not isinstance(ids, KeyIds):
            return False
        if isinstance(other, KeyIds) and other.bags == ids.bags:
            condition = ids._asdict() | {"other_key": other.key}
        elif other in self._inputs:
            condition = ids._asdict() | {"input": self._inputs[other]}
        else:
            return False
        if condition not in self.equal_counts:
            self.equal_counts.append(condition)
        return True

    def holds_for_each(self, assertion: fx.Node) -> bool:
        """Whether each request would pass this assertion, if the merged call does."""
        if is_call(assertion, torch.ops.aten.sym_constrain_range_for_size.default):
            return self._is_not_negative(size_of(assertion.args[0]) - (argument(assertion, "min") or 0))
        return self._is_implied(assertion.args[0])

    def _is_implied(self, condition: object, is_asserted: bool = True) -> bool:
        if not isinstance(condition, fx.Node):
            return condition is True
        if is_call(condition, operator.and_):
            return all(self._is_implied(part, is_asserted) for part in condition.args)
        if is_call(condition, operator.or_):
            return any(self._is_implied(part, is_asserted=False) for part in condition.args)
        if not is_call(condition, operator.eq, *_SIGNS):
            return False
        left, right = map(size_of, condition.args)
        if condition.target in _SIGNS:
            sign, margin = _SIGNS[condition.target]
            return self._is_not_negative(sign * (left - right) - margin, is_asserted)
        if left != right and self.are_same(self.of(left), self.of(right)):
            self.equal_sizes[right] = self.equal_sizes.setdefault(left, left)
            return True
        return left == right

    def _is_not_negative(self, size: sympy.Expr, is_asserted: bool = True) -> bool:
        """Whether `size >= 0` in each request.

        An asserted upper bound on a sum holds for its parts. A lower bound must hold for the least request.
        """
        terms = [multiple_of(term) for term in sympy.Add.make_args(size) if not term.is_Integer]
        factors = [term[0] for term in terms if term and term[1] in self._counted]
        if len(factors) < len(terms):
            return False
        if factors and max(factors) < 0:
            return is_asserted
        least = {symbol: self._least.get(symbol, 0) for symbol in size.free_symbols}
        return min(factors, default=1) > 0 and bool(size.subs(least) >= 0)
