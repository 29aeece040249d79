"""The one policy on sizes of 0 and 1, and the proofs behind it, which use torch's private interval arithmetic.

Operators ask whether a size is 0 or 1 only to skip work, and their general way gives the same result there. So an
operator's question may be answered as for general sizes, those of 2 or more, where that answer can be proven.
"""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
from torch.utils._sympy import functions
from torch.utils._sympy.functions import FloorDiv, Max, Min
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

Ranges = Mapping[sympy.Symbol, ValueRanges]
_ANY_SIZE, _GENERAL = ValueRanges(0, int_oo), ValueRanges(2, int_oo)
ROUNDINGS = (functions.TruncToInt, functions.FloorToInt, functions.CeilToInt, functions.RoundToInt)
_TICKS = 1024  # in 1. float64 arithmetic on a size below 2**40 errs by less than one.
_MOST_CLAMPS = 6  # each doubles the cases of a proof


def clamps_in(size: sympy.Basic) -> list[sympy.Expr]:
    """The minima and maxima in a size, inner ones first. Slices make them: `x[:50]` has `Min(50, n)` rows."""
    return sorted(size.atoms(Min, Max), key=lambda clamp: (len(clamp.atoms(Min, Max)), str(clamp)))


def choosing(clamp: sympy.Expr, chosen: sympy.Expr) -> sympy.Basic:
    """The condition under which a minimum or a maximum equals this operand."""
    return sympy.And(*(chosen <= other if isinstance(clamp, Min) else chosen >= other for other in clamp.args))


def bounds_from(condition: sympy.Basic) -> list[sympy.Basic]:
    """The bounds that an equation on a clamp amounts to, as `Min(50, n) == n` does to `n <= 50`."""
    difference = sympy.expand(condition.lhs - condition.rhs) if isinstance(condition, sympy.Eq) else None
    cases = ((clamp, chosen) for clamp in clamps_in(condition) for chosen in clamp.args)
    return [choosing(clamp, chosen) for clamp, chosen in cases if difference in (clamp - chosen, chosen - clamp)]


def _natural() -> sympy.Symbol:
    return sympy.Dummy(integer=True, nonnegative=True)


def _as_rational(number: sympy.Expr) -> sympy.Expr | None:
    """A float that is made from sizes by sums, and by products with constants, as if it were computed exactly."""
    if number.is_Number:
        return sympy.Rational(number) if number.is_finite else None
    if isinstance(number, functions.ToFloat):
        return number.args[0]
    if isinstance(number, functions.IntTrueDiv):
        return number.args[0] / number.args[1] if number.args[1].is_Integer else None
    is_quotient = isinstance(number, functions.FloatTrueDiv) and number.args[1].is_Number
    if not (number.is_Add or is_quotient or (number.is_Mul and len(number.args) == 2 and number.args[0].is_Number)):
        return None
    parts: list[Any] = [_as_rational(part) for part in number.args]
    return None if None in parts else parts[0] / parts[1] if is_quotient else number.func(*parts)


def _without_rounding(size: sympy.Expr, ranges: dict[sympy.Symbol, ValueRanges]) -> sympy.Expr:
    """`size`, with `a // n` as `(a - r) / n`, and a rounded float likewise. Each remainder `r` is added to `ranges`."""
    rests: dict[sympy.Expr, sympy.Symbol] = {}

    def rest(part: sympy.Expr, most: int) -> sympy.Symbol:
        ranges[rests.setdefault(part, _natural())] = ValueRanges(0, most)
        return rests[part]

    def exact(part: sympy.Expr) -> sympy.Expr:
        if part.is_Add or part.is_Mul:
            return part.func(*map(exact, part.args))
        if isinstance(part, FloorDiv) and part.divisor.is_Integer and part.divisor >= 1:
            return (exact(part.base) - rest(part, part.divisor - 1)) / part.divisor
        if not isinstance(part, ROUNDINGS) or (number := _as_rational(part.args[0])) is None:
            return part
        if isinstance(part, functions.TruncToInt) and not sympy.expand(number).is_nonnegative:
            return part
        rise = {functions.CeilToInt: _TICKS, functions.RoundToInt: _TICKS // 2}.get(type(part), 0)
        return exact(number) + (rise + 1 - rest(part, _TICKS + 2)) / _TICKS

    return sympy.expand(exact(size))


def _fixed_quotients(size: sympy.Expr, ranges: dict[sympy.Symbol, ValueRanges]) -> dict[sympy.Expr, sympy.Expr]:
    """The quotients in `size` that keep one value while their divisor varies, as `(3*n - 1) // n` does."""
    least, found = {symbol: span.lower for symbol, span in ranges.items() if span.lower.is_Integer}, {}
    for quotient in size.atoms(FloorDiv):
        a, b = quotient.args
        if not (b.free_symbols and quotient.free_symbols <= least.keys()):
            continue
        with contextlib.suppress(ZeroDivisionError):
            n = quotient.xreplace(least)
            if _decided(sympy.And(n * b <= a, a < (n + 1) * b), ranges) is sympy.true:
                found[quotient] = n
    return found


def _sign(difference: sympy.Expr, relation: Any, ranges: dict[sympy.Symbol, ValueRanges]) -> sympy.Basic | None:
    """Whether `difference` has this relation to 0, if interval arithmetic decides that."""
    difference = sympy.expand(difference)  # so that what both sides share cancels
    difference = difference.xreplace(_fixed_quotients(difference, ranges))
    for form in dict.fromkeys((difference, _without_rounding(difference, ranges))):
        if not form.free_symbols <= ranges.keys():
            continue
        scale, whole = form.as_content_primitive()
        span, number = bound_sympy(whole, ranges), sympy.Dummy(integer=True)
        if not (span.is_int and difference.is_integer):
            answers = bound_sympy(relation(whole, 0), ranges)
        else:  # a whole number lies between the whole numbers inside its bounds
            least = sympy.ceiling(scale * span.lower) if span.lower.is_Integer else span.lower
            most = sympy.floor(scale * span.upper) if span.upper.is_Integer else span.upper
            answers = bound_sympy(relation(number, 0), {number: ValueRanges(least, max(least, most))})
        if answers.is_singleton():
            return answers.lower
    return None


def _decided(claim: sympy.Basic, ranges: dict[sympy.Symbol, ValueRanges]) -> sympy.Basic:
    """`claim`, with each comparison that can be proven or refuted replaced by its answer."""
    if isinstance(claim, sympy.And | sympy.Or | sympy.Not):
        return claim.func(*(_decided(part, ranges) for part in claim.args))
    if not isinstance(claim, sympy.Rel) or not all(isinstance(side, sympy.Expr) for side in claim.args):
        return claim
    if (answer := _sign(claim.lhs - claim.rhs, claim.func, ranges)) is not None:
        return answer
    if not 0 < len(clamps := clamps_in(claim)) <= _MOST_CLAMPS:
        return claim
    # A clamp is one of its operands: the one that is proven to be chosen, or else any.
    clamp = clamps[0]
    chosen = [operand for operand in clamp.args if _decided(choosing(clamp, operand), ranges) is sympy.true]
    answers = {_decided(claim.xreplace({clamp: operand}), ranges) for operand in chosen[:1] or clamp.args}
    return answers.pop() if answers in ({sympy.true}, {sympy.false}) else claim


def value_within(expression: sympy.Basic, ranges: Ranges) -> sympy.Basic | None:
    """The one value that `expression` is proven to have in these ranges, or else None. A key may be any size in it."""
    spans, shifted = {size: span for size, span in ranges.items() if size.is_Symbol}, {}
    for size, span in ranges.items():
        if span.lower.is_Integer:
            # With each size counted from its least value, a polynomial's sign shows in its coefficients.
            spans[excess := _natural()] = ValueRanges(0, span.upper - span.lower)
            shifted[size] = span.lower if span.is_singleton() else span.lower + excess
    try:
        found = _decided(expression.xreplace(shifted), spans)
    except ZeroDivisionError:  # a case of the proof has a divisor of 0
        return None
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
