"""The one policy on sizes of 0 and 1, and the proofs behind it, which use torch's private interval arithmetic.

Operators ask whether a size is 0 or 1 only to skip work, and their general way gives the same result there. So an
operator's question may be answered as for general sizes, those of 2 or more, where that answer can be proven.
"""

from collections.abc import Iterable, Mapping

import sympy
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

Ranges = Mapping[sympy.Symbol, ValueRanges]
_ANY_SIZE, _GENERAL = ValueRanges(0, int_oo), ValueRanges(2, int_oo)


def _natural() -> sympy.Symbol:
    return sympy.Dummy(integer=True, nonnegative=True)


def _without_floors(size: sympy.Expr, ranges: dict[sympy.Symbol, ValueRanges]) -> sympy.Expr:
    """A positive multiple of `size`, with `a // n` as `(a - r) / n`. Each remainder `r` is added to `ranges`."""
    rests: dict[sympy.Expr, sympy.Symbol] = {}

    def exact(part: sympy.Expr) -> sympy.Expr:
        if part.is_Add or part.is_Mul:
            return part.func(*map(exact, part.args))
        if not isinstance(part, FloorDiv) or not part.divisor.is_Integer or part.divisor < 1:
            return part
        ranges[rest := rests.setdefault(part, _natural())] = ValueRanges(0, part.divisor - 1)
        return (exact(part.base) - rest) / part.divisor

    return sympy.expand(exact(size)).as_content_primitive()[1]


def _fixed_quotients(size: sympy.Expr, ranges: dict[sympy.Symbol, ValueRanges]) -> dict[sympy.Expr, sympy.Expr]:
    """The quotients in `size` that keep one value while their divisor varies, as `(3*n - 1) // n` does."""
    least, found = {symbol: span.lower for symbol, span in ranges.items() if span.lower.is_Integer}, {}
    for quotient in size.atoms(FloorDiv):
        a, b = quotient.args
        if b.free_symbols and quotient.free_symbols <= least.keys() and b.xreplace(least) > 0:
            n = quotient.xreplace(least)
            if _decided(sympy.And(n * b <= a, a < (n + 1) * b), ranges) is sympy.true:
                found[quotient] = n
    return found


def _decided(claim: sympy.Basic, ranges: dict[sympy.Symbol, ValueRanges]) -> sympy.Basic:
    """`claim`, with each comparison that interval arithmetic decides replaced by its answer."""
    if isinstance(claim, sympy.And | sympy.Or | sympy.Not):
        return claim.func(*(_decided(part, ranges) for part in claim.args))
    if not isinstance(claim, sympy.Rel) or not all(isinstance(side, sympy.Expr) for side in claim.args):
        return claim
    difference = sympy.expand(claim.lhs - claim.rhs)  # so that what both sides share cancels
    difference = difference.xreplace(_fixed_quotients(difference, ranges))
    for form in dict.fromkeys((difference, _without_floors(difference, ranges))):
        if form.free_symbols <= ranges.keys() and (answers := bound_sympy(claim.func(form, 0), ranges)).is_singleton():
            return answers.lower
    return claim


def value_within(expression: sympy.Basic, ranges: Ranges) -> sympy.Basic | None:
    """The one value that `expression` is proven to have in these ranges, or else None. A key may be any size in it."""
    spans, shifted = {size: span for size, span in ranges.items() if size.is_Symbol}, {}
    for size, span in ranges.items():
        if span.lower.is_Integer:
            # With each size counted from its least value, a polynomial's sign shows in its coefficients.
            spans[excess := _natural()] = ValueRanges(0, span.upper - span.lower)
            shifted[size] = span.lower if span.is_singleton() else span.lower + excess
    found = _decided(expression.xreplace(shifted), spans)
    return None if found.free_symbols else found


def at_general_sizes(
    expression: sympy.Basic, ranges: Ranges | None = None, sizes: Iterable[int | sympy.Expr] = ()
) -> sympy.Basic | None:
    """The one value that `expression` is proven to have wherever no size is 0 or 1, or else None.

    Its symbols are sizes, but for those that `ranges` lets be negative or keeps under 2. `sizes` may name others, such
    as the `n // 2` elements of a slice.
    """
    spans = {size: _ANY_SIZE for size in sizes if isinstance(size, sympy.Expr) and size.free_symbols}
    for symbol in expression.free_symbols:
        spans.pop(symbol, None)
        if symbol.is_integer and (ranges is None or symbol in ranges):
            spans[symbol] = _ANY_SIZE if ranges is None else ranges[symbol]
    general = {size: span & _GENERAL for size, span in spans.items() if span.lower >= 0 and span.upper >= 2}
    return value_within(expression, spans | general)


def is_shortcut(guard: sympy.Basic, ranges: Ranges | None = None, sizes: Iterable[int | sympy.Expr] = ()) -> bool:
    """Whether an operator's guard is proven to fail only where a size is 0 or 1."""
    return any(at_general_sizes(guard, ranges, named) is sympy.true for named in ((), sizes))
