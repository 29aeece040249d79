"""Turns the symbolic sizes of a capture into a schema's: readable names, with their bounds and relations."""

from collections.abc import Callable

import sympy
from torch import Tensor

from recexport.batch.schema import Condition, Polynomial, Size
from recexport.capture.sizes.shapes import InputShapes, is_polynomial, symbols_in
from recexport.internals import expression_of
from recexport.ir.size_rules import Bounds, linear_form
from recexport.ops.errors import ExportError


class SizeNames:
    """Collects a schema's named sizes. `translate` writes a size of the graph in the symbols that are named here."""

    def __init__(self, translate: Callable[[sympy.Expr], sympy.Expr] = lambda size: size) -> None:
        self._translate = translate
        self._names: dict[sympy.Expr, str] = {}
        self.bounds: dict[str, list[int | None]] = {}
        self.derived: dict[str, Polynomial] = {}
        self.conditions: list[Condition] = []
        self.origins: dict[str, str] = {}

    def add(self, size: sympy.Expr, name: str, bounds: Bounds) -> None:
        if size not in self._names:
            self._names[size] = name if name not in self.bounds else f"{name}_{len(self.bounds)}"
            self.bounds[self._names[size]] = list(bounds)

    def shape(self, tensor: Tensor) -> list[int | Size | None]:
        return [self._size(expression_of(size)) for size in tensor.shape]

    def _size(self, size: int | sympy.Expr) -> int | Size | None:
        if isinstance(size, int) or (size := self._translate(size)).is_Integer:
            return int(size)
        if size in self._names:
            return Size(self._names[size])
        if (form := linear_form(size)) is None or (symbol := min(size.free_symbols)) not in self._names:
            return None
        return Size(self._names[symbol], form.scale, form.offset)

    def _terms(self, size: sympy.Expr) -> Polynomial:
        symbols = sorted(size.free_symbols, key=self._names.__getitem__)
        return [
            [int(factor), *(self._names[symbol] for symbol, power in zip(symbols, powers) for _ in range(power))]
            for powers, factor in sympy.Poly(size, *symbols).terms()
        ]

    def _add_condition(self, condition: sympy.Basic, where: str | None) -> None:
        if not isinstance(condition, sympy.Rel) or not is_polynomial(condition):
            raise ExportError(
                f"the trace holds only while {condition}, which a schema cannot express",
                where=where,
                hint="state how these sizes are related, with torch._check or with dynamic_shapes",
            )
        if condition.rel_op in ("==", "!="):
            relation, size = condition.rel_op, condition.lhs - condition.rhs
        else:
            relation, size = ">=", condition.gts - condition.lts - int(condition.rel_op in ("<", ">"))
        self.conditions.append(Condition(self._terms(size), relation))

    def add_inputs(self, names: list[str], shapes: InputShapes) -> None:
        dims = [
            (f"{name}_size{dim or ''}", shapes.sizes[symbol])
            for name, shape in zip(names, shapes.dims)
            for dim, symbol in enumerate(shape)
            if symbols_in(shapes.simplified(symbol))
        ]
        batches = batch_symbols(shapes)
        for name, size in dims:
            if linear_form(size):
                (symbol,) = size.free_symbols
                self.add(symbol, "batch" if symbol in batches else name, shapes.bounds_of(symbol))
        for name, size in dims:
            if not linear_form(size):
                for symbol in sorted(size.free_symbols, key=str):
                    self.add(symbol, f"{name}_each", shapes.bounds_of(symbol))
                self.add(size, name, Bounds())
                self.derived[self._names[size]] = self._terms(size)
        for condition in shapes.conditions:
            if symbols_in(own := shapes.simplified(condition)):
                self._add_condition(own, shapes.facts.get(condition))
        for fact, where in shapes.facts.items():
            is_tie = isinstance(fact, sympy.Eq) and fact.lhs.is_Symbol and fact.rhs.is_Symbol
            if is_tie or where is None:
                continue
            for dim in fact.free_symbols:
                if (size := shapes.sizes[dim]).is_Integer:
                    self.origins[str(dim)] = where
                for named in [size] if size in self._names else size.free_symbols:
                    self.origins[self._names[named]] = where


def batch_symbols(shapes: InputShapes) -> frozenset[sympy.Symbol]:
    """The free symbols that count samples. In a dimension of `users * candidates`, that is `users`."""
    found = [symbols_in(shapes.sizes[dim]) for dim in shapes.batches]
    return frozenset(s for symbols in found for s in symbols if len(symbols) == 1 or s not in shapes.quotients)
