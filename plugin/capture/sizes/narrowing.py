"""Telling the user where a program takes fewer sizes than its model may.

A rule that the model itself imposes is no narrowing. A loop over a size is one, and so is a condition that a schema
can hold only in part. That is an error for a dimension that `dynamic_shapes` asks for, and otherwise a warning.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import sympy

from recexport.capture.sizes.shapes import InputShapes, Narrowing, holds_at, is_polynomial, symbols_in
from recexport.internals import remainder_of
from recexport.ir.size_rules import linear_form
from recexport.ops.errors import ExportError

BY_A_PLAIN_NUMBER = "the model turns it into a plain number, as a loop or a count of pieces does"
_MOST_TRIALS = 256


class _Span(NamedTuple):
    """The values of a dimension. A step of None stands for a product or a sum of other sizes."""

    least: int
    most: int | None
    step: int | None


def _span(shapes: InputShapes, dim: sympy.Symbol) -> _Span:
    if (size := shapes.sizes[dim]).is_Integer:
        return _Span(int(size), int(size), 1)
    if (form := linear_form(size)) is None:
        return _Span(0, None, None)
    least, most = shapes.bounds_of(min(size.free_symbols))
    return _Span(form.at(least), None if most is None else form.at(most), form.scale)


def _described(span: _Span) -> str:
    least, most, step = span
    if step is None:
        return "tied to other sizes"
    if least == most:
        return f"fixed at {least}"
    kept = f"at least {least}" if most is None else f"from {least} to {most}"
    return f"kept {kept}" + f", in steps of {step}" * (step > 1)


def with_narrowings(
    shapes: InputShapes, before: InputShapes, dims: Iterable[sympy.Symbol], why: str, where: str | None
) -> InputShapes:
    """`shapes`, with a record for each of `dims` that has lost sizes since `before`. To tie two is no such loss."""
    found = []
    for dim in sorted(dims, key=str):
        old, new = _span(before, dim), _span(shapes, dim)
        loses_large_sizes = (old.most, old.step) != (new.most, new.step)
        if loses_large_sizes or new.least > max(
            old.least, 2
        ):  # `chunk(2)` needs 2, and so does a model that unpacks it
            found.append(Narrowing(dim, _described(new), why, where, loses_large_sizes))
    return replace(shapes, narrowed=(*shapes.narrowed, *found)) if found else shapes


def with_broadcast_rows(shapes: InputShapes, dims: Iterable[sympy.Symbol], where: str | None) -> InputShapes:
    """`shapes`, with a record for each of `dims`, which were asked to vary. It is no error: the example is one case."""
    why = "the model broadcasts the example's one row; to let it vary, give it as many as the batch"
    rows = [Narrowing(dim, "fixed at 1", why, where, False) for dim in sorted(dims, key=str) if shapes.sizes[dim] == 1]
    return replace(shapes, narrowed=(*shapes.narrowed, *rows))


def _nearby(shapes: InputShapes, symbols: Sequence[sympy.Symbol]) -> Iterator[InputShapes]:
    """`shapes` with other hints for these free symbols: small ones, neighbours and multiples."""
    count = round(_MOST_TRIALS ** (1 / len(symbols)))

    def numbers(hint: int) -> list[int]:
        trials = (n for k in range(1, count) for n in (hint + k - 1, hint - k, k + 1, hint * (k + 1), hint * 2**k))
        return list(dict.fromkeys(n for n in trials if 2 <= n < 2**31))[:count]

    for trial in itertools.product(*(numbers(shapes.hints[symbol]) for symbol in symbols)):
        if shapes.allows(hints := shapes.hints | dict(zip(symbols, trial))):
            yield replace(shapes, hints=hints)


def with_losses(
    shapes: InputShapes, before: InputShapes, condition: sympy.Basic, rules: Iterable[sympy.Basic], where: str | None
) -> InputShapes:
    """`shapes`, which assume `condition`, with records if they refuse a request that satisfies it and all `rules`.

    Finding such a request proves the loss. If none is found, `explain()` still gives the restriction and its line.
    """
    if shapes is before or is_polynomial(own := before.simplified(condition)) or remainder_of(own):
        return shapes
    why = f"a schema cannot hold all the sizes for which {condition}"
    noted = with_narrowings(shapes, before, symbols_in(condition), why, where)
    if noted is shapes:
        return shapes
    related = [own, *(rule for rule in map(before.simplified, rules) if symbols_in(rule) <= own.free_symbols)]
    for trial in _nearby(before, sorted(own.free_symbols, key=str)):
        if all(holds_at(rule, trial.hints) for rule in related) and not shapes.admits(trial):
            return noted
    return shapes


def narrowing_notes(shapes: InputShapes) -> list[str]:
    """A line for each narrowing. Raises for one that takes large sizes from a dimension that was asked to vary."""
    notes = []
    for dim, kept, why, where, loses_large_sizes in shapes.narrowed:
        if loses_large_sizes and dim in shapes.declared:
            raise ExportError(
                f"dynamic_shapes asks for {dim} to vary, but it would be {kept}, since {why}",
                where=where,
                hint="compute with the size as it is; or accept fewer sizes, with a Dim's bounds or with Dim.AUTO",
            )
        notes.append(f"{dim} is {kept}, since {why}" + (f": {where}" if where else ""))
    return list(dict.fromkeys(notes))
