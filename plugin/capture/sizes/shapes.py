"""The shapes of all valid requests: each dimension is a polynomial in sizes that vary freely between bounds."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import sympy

from recexport.internals import FloorDiv, divisions_in, remainder_of, value_range
from recexport.ir.nodes import Shape
from recexport.ir.size_rules import Bounds
from recexport.ops.shortcuts import choosing, clamps_in, value_within

Symbols = frozenset[sympy.Symbol]
Substitution = dict[sympy.Symbol, sympy.Expr]
_HUGE = 2**40
_MOST_INTERVALS = 128


def size_symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def symbols_in(*sizes: object) -> Symbols:
    return frozenset(symbol for size in sizes for symbol in getattr(size, "free_symbols", ()))


def holds_at(condition: sympy.Basic, numbers: Mapping[sympy.Symbol, int]) -> bool:
    try:
        return condition.xreplace({symbol: sympy.Integer(n) for symbol, n in numbers.items()}) == sympy.true
    except (ZeroDivisionError, AssertionError):  # torch's remainder asserts that it has no negative operand
        return False


def _is_throughout(condition: sympy.Basic, answer: bool, least: int, most: int | None) -> bool:
    """Whether a condition on one size is proven to have this answer between these bounds, by bisection."""
    (symbol,), waiting = condition.free_symbols, [(least, most)] if most is None or least <= most else []
    for _ in range(_MOST_INTERVALS):
        if not waiting:
            return True
        least, most = waiting.pop()
        if holds_at(condition, {symbol: least}) != answer:
            return False
        if least != most and value_within(condition, {symbol: value_range(least, most)}) is not sympy.sympify(answer):
            middle = 2 * least + 1 if most is None else (least + most) // 2
            waiting += [(middle + 1, most), (least, middle)]
    return False


def is_polynomial(size: sympy.Basic) -> bool:
    """Whether it has only whole factors, sums and products."""
    if isinstance(size, sympy.Pow):
        return size.exp.is_Integer and size.exp > 0 and is_polynomial(size.base)
    is_compound = isinstance(size, sympy.Add | sympy.Mul | sympy.Rel)
    return size.is_Symbol or size.is_Integer or (is_compound and all(map(is_polynomial, size.args)))


def _says_a_product_is_not_0(condition: sympy.Basic) -> bool:
    """Whether it holds wherever each size is at least 1, as `a*b >= 1` does, and `2*a >= b` does not."""
    if not isinstance(condition, sympy.Ge | sympy.Gt) or not condition.lhs.is_Mul or not condition.rhs.is_Integer:
        return False
    grows = is_polynomial(condition) and not condition.lhs.has(sympy.Add) and condition.lhs.as_coeff_Mul()[0] > 0
    return bool(grows) and holds_at(condition, dict.fromkeys(condition.free_symbols, 1))


class Narrowing(NamedTuple):
    """A dimension that export has restricted, though the model may take more."""

    dim: sympy.Symbol
    kept: str  # completes "x.size(0) is ..."
    why: str
    where: str | None
    loses_large_sizes: bool


@dataclass(frozen=True)
class InputShapes:
    """The sizes that the inputs may have.

    Each dimension that may vary has a symbol. As relations are found, `sizes` writes those in fewer *free* symbols.
    Conditions are given and returned in the dimensions' symbols, so they keep their meaning as that goes on.
    """

    dims: tuple[Shape, ...]  # with a symbol of its own for each dimension that may vary
    sizes: Substitution  # each of those, in the free symbols
    hints: dict[sympy.Symbol, int]  # the free symbols, and the numbers to trace with
    bounds: dict[sympy.Symbol, Bounds] = field(default_factory=dict)
    quotients: Substitution = field(default_factory=dict)  # the free symbols that are no dimension
    conditions: tuple[sympy.Basic, ...] = ()  # the facts that neither `sizes` nor `bounds` can express
    facts: dict[sympy.Basic, str | None] = field(default_factory=dict)  # all that was assumed, and the model's line
    batches: Symbols = frozenset()  # the dimensions that count samples
    must_vary: Symbols = frozenset()  # it is an error to fix one of these dimensions
    declared: Symbols = frozenset()  # those of them that `dynamic_shapes` asks for
    narrowed: tuple[Narrowing, ...] = ()

    def simplified(self, expression: sympy.Basic | int) -> sympy.Basic:
        """`expression` in the free symbols."""
        return sympy.sympify(expression).xreplace(self.sizes)

    def in_dims(self, expression: sympy.Basic) -> sympy.Basic:
        """`expression`, which is in the free symbols, in those of the dimensions."""
        return expression.xreplace(self.quotients)

    def hint(self, size: sympy.Basic | int) -> int:
        return int(self.simplified(size).xreplace({symbol: sympy.Integer(n) for symbol, n in self.hints.items()}))

    def bounds_of(self, symbol: sympy.Symbol) -> Bounds:
        return self.bounds.get(symbol, Bounds())

    def implies(self, condition: sympy.Basic) -> bool:
        if condition in self.facts:
            return True
        try:
            own = self.simplified(condition)
        except ZeroDivisionError:
            return False
        if not own.free_symbols:
            return own == sympy.true
        ranges = {symbol: value_range(*self.bounds_of(symbol)) for symbol in own.free_symbols}
        return own in map(self.simplified, self.conditions) or value_within(own, ranges) is sympy.true

    def allows(self, hints: Mapping[sympy.Symbol, int]) -> bool:
        inside = all(self.bounds_of(symbol).clipped(number) == number for symbol, number in hints.items())
        return inside and all(holds_at(self.simplified(condition), hints) for condition in self.conditions)

    def admits(self, other: "InputShapes") -> bool:
        """Whether a request is valid that has the sizes at which `other` is traced."""
        try:
            hints = {symbol: other.hint(self.in_dims(symbol)) for symbol in self.hints}
        except ZeroDivisionError:
            return False
        moved = replace(self, hints=hints)
        return self.allows(hints) and all(moved.hint(dim) == other.hint(dim) for dim in self.sizes)

    def small(self) -> Symbols:
        """The free symbols that would be traced at 0 or 1, where operators take shortcuts."""
        return frozenset(s for s, hint in self.hints.items() if hint < 2 and self.bounds_of(s).clipped(2) >= 2)

    def enlarged(self, *, in_proportion: bool) -> "InputShapes":
        """With hints of at least 2. `in_proportion` doubles all of them, which keeps their ratios."""
        factor = 2 if in_proportion and 1 in self.hints.values() else 1
        hints = {s: self.bounds_of(s).clipped(max(hint * factor, 2) if hint else 7) for s, hint in self.hints.items()}
        return replace(self, hints=hints)

    def fixed(self, symbols: Iterable[sympy.Symbol], where: str | None = None) -> "InputShapes":
        """With these free symbols held to their hints."""
        shapes = self
        for symbol in sorted(symbols, key=str):
            shapes = shapes.assuming(sympy.Eq(self.in_dims(symbol), self.hints[symbol]), where)
        return shapes

    def assuming(self, condition: sympy.Basic, where: str | None = None, *, may_clip: bool = True) -> "InputShapes":
        """The shapes for which `condition` holds too, as it does at the hints.

        With `may_clip`, one that a schema cannot express is kept to the interval around the hint.
        """
        if isinstance(condition, sympy.And):
            first, *others = condition.args
            return self.assuming(first, where, may_clip=may_clip).assuming(sympy.And(*others), where, may_clip=may_clip)
        if self.implies(condition):
            return self
        if (reduced := self._without_factors(self.simplified(condition))) is not None:
            same = self.assuming(self.in_dims(reduced), may_clip=may_clip)
            return replace(same, facts=self.facts | {condition: where})
        # Bounds are exact, while solving `n // 4 == 1` would keep only the remainder that the hint has.
        if divisions_in(own := self.simplified(condition)):
            found = self._bounded(own) or self._solved(condition)
        else:
            found = self._solved(condition) or self._bounded(own)
        if found and may_clip and len(found.hints) < len(self.hints) and len(own.free_symbols) > 1:
            # `Min(a, b) == b` needs only `b <= a`, even if the hints are equal.
            found = wider if (wider := self._unclamped(own)) and wider._is_wider_than(found) else found
        if found is None and may_clip and not is_polynomial(own):
            found = self._bounded(own, exactly=False) or self._unclamped(own)
            if found is None and isinstance(own, sympy.Eq) and len(own.free_symbols) == 1:
                found = self.fixed(own.free_symbols)
        found = found or replace(self, conditions=(*self.conditions, condition))
        return replace(found, facts=self.facts | {condition: where})

    def on_branch(self, condition: sympy.Basic, where: str | None = None) -> "InputShapes":
        """As `assuming`. Where that keeps only some of the sizes that take the branch, the facts say which."""
        found = self.assuming(condition, where, may_clip=False)
        if not divisions_in(condition) or remainder_of(condition):
            return found
        solved = [sympy.Eq(dim, found.in_dims(size)) for dim, size in found.sizes.items() if size != self.sizes[dim]]
        return replace(found, facts=found.facts | dict.fromkeys(solved, where))

    def _without_factors(self, condition: sympy.Basic) -> sympy.Basic | None:
        """`b * f(n) == b * g(n)` as `f(n) == g(n)`, where `b` cannot be 0. None if there is no such factor."""
        if not isinstance(condition, sympy.Eq) or is_polynomial(condition) or divisions_in(condition):
            return None
        factors = sympy.Mul.make_args(sympy.factor_terms(condition.lhs - condition.rhs))
        kept = [factor for factor in factors if not (factor.is_Symbol and self.bounds_of(factor).least > 0)]
        return sympy.Eq(sympy.Mul(*kept), 0) if len(kept) < len(factors) else None

    def _unclamped(self, condition: sympy.Basic) -> "InputShapes | None":
        """Assume `condition`, and that its innermost minimum or maximum chooses as it does at the hints.

        If the hints are on the boundary between two choices, the one that leaves more sizes free is taken.
        """
        cases = (
            self.assuming(self.in_dims(choice)).assuming(self.in_dims(condition.xreplace({clamp: operand})))
            for clamp in clamps_in(condition)[:1]
            for operand in clamp.args
            if holds_at(choice := choosing(clamp, operand), self.hints)
        )
        return max(cases, key=lambda case: len(case.hints), default=None)

    def _is_wider_than(self, other: "InputShapes") -> bool:
        """Whether these shapes have more free sizes than `other`, and take all of its requests that have no size 0."""
        limits = [*self.conditions]
        for symbol in self.hints:
            (least, most), size = self.bounds_of(symbol), self.in_dims(symbol)
            limits += [size >= least] * (least > 1) + ([] if most is None else [size <= most])
        return len(self.hints) > len(other.hints) and all(map(other.implies, limits))

    def _solved(self, condition: sympy.Basic) -> "InputShapes | None":
        """With one size written in others, so that `condition` always holds. The least narrow way is tried first."""
        own = self.simplified(condition)
        if not isinstance(own, sympy.Eq | sympy.Or):
            return None
        if is_polynomial(own):
            return next(self._by_linear_solution(own), None)
        if len(own.free_symbols) == 1 and not divisions_in(own):
            return None
        for found in self._by_divisibility(own):
            if found.implies(condition):
                return found
            if is_polynomial(found.simplified(condition)) and (solved := found._solved(condition)):
                return solved
        return None

    def _in_order(self, symbols: Iterable[sympy.Symbol]) -> list[sympy.Symbol]:
        return [symbol for symbol in self.hints if symbol in symbols]

    def _by_linear_solution(self, equation: sympy.Eq) -> Iterator["InputShapes"]:
        difference, solutions = sympy.expand(equation.lhs - equation.rhs), []
        for symbol in reversed(self._in_order(difference.free_symbols)):
            factor = difference.coeff(symbol)
            if factor != 0 and symbol not in (rest := sympy.expand(symbol * factor - difference)).free_symbols:
                solution = sympy.expand(rest / factor if factor.is_Integer else sympy.cancel(rest / factor))
                offset, terms = solution.as_coeff_Add()
                grows = all(term.as_coeff_Mul()[0] >= 0 for term in sympy.Add.make_args(terms))
                if is_polynomial(solution) and grows:
                    solutions.append((bool(offset < 0), symbol, solution))
        for _, symbol, solution in sorted(solutions, key=lambda found: found[0]):
            yield self._substituted(symbol, solution)

    def _by_divisibility(self, condition: sympy.Basic) -> Iterator["InputShapes"]:
        symbols = self._in_order(condition.free_symbols)
        if (remainder := remainder_of(condition)) is not None:
            dividend, divisor = sympy.fraction(sympy.together(sympy.cancel(remainder[0] / remainder[1])))
            if len(dividend.free_symbols) == 1 and (
                divisor.is_Integer or (dividend.is_Symbol and self._is_plain(divisor))
            ):
                yield self._as_multiple(min(dividend.free_symbols), divisor)
        for dividend, divisor in divisions_in(condition):  # `items // users` is 1 if the example has as many of each
            if dividend.is_Symbol and divisor.is_Symbol and self.hints[dividend] == self.hints[divisor] > 1:
                yield self._as_multiple(dividend, divisor)
        tied, first = self, dict[int, sympy.Symbol]()
        for symbol in symbols:
            if first.setdefault(self.hints[symbol], symbol) != symbol:
                tied = tied._substituted(symbol, first[self.hints[symbol]])
        if tied is not self:
            yield tied
        for symbol, other in itertools.permutations(symbols, 2):
            if self.hints[other] and self.hints[symbol] % self.hints[other] == 0 and self._is_plain(other):
                yield self._as_multiple(symbol, other)
        for divisor in sorted({divisor for _, divisor in divisions_in(condition) if divisor.is_Integer}):
            found = self
            for symbol in self._in_order(symbols_in(*(dividend for dividend, _ in divisions_in(condition)))):
                found = found._as_multiple(symbol, divisor)
            yield found

    def _is_plain(self, divisor: sympy.Expr) -> bool:
        """Whether it is a product of sizes that can be read from dimensions, and so one term of a `SizeRule`."""
        is_read = (any(size.as_coeff_Mul()[1] == s for size in self.sizes.values()) for s in divisor.free_symbols)
        return is_polynomial(divisor) and not divisor.is_Add and all(is_read)

    def _as_multiple(self, symbol: sympy.Symbol, divisor: sympy.Expr) -> "InputShapes":
        """With `symbol` written as `divisor * quotient + rest`, for the rest that it has at the hints."""
        hint, rest = divmod(self.hints[symbol], self.hint(self.in_dims(divisor)))
        quotient = size_symbol(f"{symbol}/{divisor}")
        shapes = replace(
            self,
            hints=self.hints | {quotient: hint},
            quotients=self.quotients | {quotient: self.in_dims(FloorDiv(symbol - rest, divisor))},
        )
        for factor in divisor.free_symbols:
            shapes = shapes.assuming(self.in_dims(factor) >= 1)
        return shapes._substituted(symbol, divisor * quotient + rest)

    def _substituted(self, symbol: sympy.Symbol, size: sympy.Expr) -> "InputShapes":
        sizes = {
            dim: sympy.expand(old.xreplace({symbol: size})) if symbol in old.free_symbols else old
            for dim, old in self.sizes.items()
        }
        hints = {other: hint for other, hint in self.hints.items() if other != symbol}
        (least, most), shapes = self.bounds_of(symbol), replace(self, sizes=sizes, hints=hints, facts={})
        shapes = shapes.assuming(self.in_dims(symbol) >= least)
        shapes = shapes if most is None else shapes.assuming(self.in_dims(symbol) <= most)
        if size.as_coeff_Add()[0] < 0:
            shapes = shapes.assuming(self.in_dims(size) >= 0)
        return replace(shapes, facts=self.facts)

    def _bounded(self, condition: sympy.Basic, *, exactly: bool = True) -> "InputShapes | None":
        """With narrower bounds, if `condition` is proven to hold on an interval: if `exactly`, then nowhere else."""
        if _says_a_product_is_not_0(condition):
            ones = {s: Bounds(1, self.bounds_of(s).most) for s in condition.free_symbols if not self.bounds_of(s).least}
            return replace(self, bounds=self.bounds | ones)
        if len(condition.free_symbols) != 1 or not isinstance(condition, sympy.Rel | sympy.Or):
            return None
        (symbol,) = condition.free_symbols
        (least, most), hint = self.bounds_of(symbol), self.hints[symbol]

        def holds(number: int) -> bool:
            return holds_at(condition, {symbol: number})

        def last(inside: int, outside: int) -> int:
            while abs(outside - inside) > 1:
                middle = (inside + outside) // 2
                inside, outside = (middle, outside) if holds(middle) else (inside, middle)
            return inside

        if isinstance(condition, sympy.Ne) and is_polynomial(condition):
            if holds(least) or sympy.degree(condition.lhs - condition.rhs) != 1:
                return None
            least += 1
        else:
            least = least if holds(least) else last(hint, least)
            most = most if holds(_HUGE if most is None else most) else last(hint, _HUGE if most is None else most)
            first, final = self.bounds_of(symbol)
            outside = [(first, least - 1)] + ([] if most is None else [(most + 1, final)])
            if not _is_throughout(condition, True, least, most):
                return None
            if exactly and not all(_is_throughout(condition, False, *part) for part in outside):
                return None
        if least == most:
            return self._substituted(symbol, sympy.Integer(least))
        return replace(self, bounds=self.bounds | {symbol: Bounds(least, most)})
