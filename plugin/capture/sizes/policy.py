"""What becomes of each guard of a trace. None is dropped without a proof.

| The guard                                                | Becomes                                        |
| -------------------------------------------------------- | ---------------------------------------------- |
| The model's check, or an operator's equation             | A rule of the schema                           |
| An operator's bound that no tensor in memory reaches     | A rule too                                     |
| The value of a size that was turned into a plain number  | A rule too, which `narrowing.py` reports       |
| An operator's shortcut, as `ops/shortcuts.py` proves it  | Nothing                                        |
| The model's branch, a `squeeze`, or any other            | *Open*: the search traces its other side too   |
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import sympy

from recexport.capture.sizes.guards import Guard, Kind
from recexport.capture.sizes.narrowing import BY_A_PLAIN_NUMBER, with_losses, with_narrowings
from recexport.capture.sizes.shapes import InputShapes, holds_at, symbols_in
from recexport.ops.shortcuts import is_shortcut

_BEYOND_MEMORY = 2**36  # no size this large can be traced, since a trace starts from real tensors


def is_equation(guard: Guard) -> bool:
    return isinstance(guard.condition, sympy.Eq) and guard.kind not in (Kind.BRANCH, Kind.SQUEEZE)


def has_a_new_small_size(shapes: InputShapes, before: InputShapes) -> bool:
    """Whether solving has made a free symbol, such as the candidates for each user, that was traced at 0 or 1."""
    return not shapes.small() <= before.hints.keys()


def _is_a_shortcut_taken(guard: Guard, shapes: InputShapes) -> bool:
    """Whether an operator has found a size to be 0 or 1, which only this trace's small hints make it."""
    is_small = guard.kind is Kind.OPERATOR and getattr(guard.condition, "rhs", None) in (0, 1)
    return is_small and symbols_in(shapes.simplified(guard.condition)) <= shapes.small()


def required(shapes: InputShapes, guards: Sequence[Guard]) -> InputShapes:
    """`shapes`, with the guards that no request may break. It stops at a new size that is 0 or 1 in this trace."""
    start, rules = shapes, [guard.condition for guard in guards if is_equation(guard) or guard.kind is Kind.CHECK]

    def assuming(guard: Guard) -> InputShapes:
        found = shapes.assuming(guard.condition, guard.where)
        if guard.specialises:
            return with_narrowings(found, shapes, symbols_in(guard.condition), BY_A_PLAIN_NUMBER, guard.where)
        return with_losses(found, shapes, guard.condition, rules, guard.where)

    for guard in guards:
        if (is_equation(guard) and not _is_a_shortcut_taken(guard, shapes)) or guard.kind is Kind.CHECK:
            shapes = assuming(guard)
        if has_a_new_small_size(shapes, start):
            return shapes
    for guard in guards:
        condition = shapes.simplified(guard.condition) if guard.kind is Kind.OPERATOR else None
        if isinstance(condition, sympy.Or) and not is_shortcut(condition):  # as in broadcasting: `a == 1 or a == b`
            shapes = assuming(guard)
        elif (
            isinstance(condition, sympy.Le | sympy.Lt) and condition.rhs.is_Integer and condition.rhs >= _BEYOND_MEMORY
        ):
            shapes = shapes.assuming(condition, guard.where)  # as `quantile` asks whether a length is below 2**53
        # gather and scatter only bound one batch size by the other.
        elif isinstance(condition, sympy.Le | sympy.Ge) and set(condition.args) <= shapes.batches:
            is_equal = shapes.hint(condition.lhs) == shapes.hint(condition.rhs)
            shapes = shapes.assuming(sympy.Eq(*condition.args)) if is_equal else shapes
    return shapes


def below_the_bound(shapes: InputShapes, guards: Sequence[Guard]) -> InputShapes | None:
    """`shapes` with a smaller hint, if an operator has fixed a size at its upper bound.

    It may only have found that a slice such as `mask[:n, :n]` is the whole tensor, and so is contiguous.
    """
    for guard in guards:
        if guard.kind is Kind.OPERATOR and is_equation(guard) and len(own := symbols_in(guard.condition)) == 1:
            for symbol in symbols_in(*map(shapes.simplified, own)):
                (least, most), hint = shapes.bounds_of(symbol), shapes.hints[symbol]
                if hint == most and hint > max(least, 2) and symbol not in shapes.assuming(guard.condition).hints:
                    return dataclasses.replace(shapes, hints=shapes.hints | {symbol: hint - 1})
    return None


def is_open(
    guard: Guard, shapes: InputShapes, valid: InputShapes, sizes: Callable[[InputShapes], Iterable[sympy.Expr]]
) -> bool:
    """Whether a request might take the other side of `guard`.

    shapes: what is known when the guard is made, by which the model's own branches are judged.
    valid: what the whole trace requires, by which an operator's guards are.
    sizes: gives the sizes of the trace's tensors.
    """
    if guard.kind in (Kind.BRANCH, Kind.SQUEEZE):
        return not shapes.implies(guard.condition)
    if guard.kind is not Kind.OPERATOR or is_equation(guard) or valid.implies(guard.condition):
        return False
    return not is_shortcut(valid.simplified(guard.condition), sizes=sizes(valid))


def hints_where(condition: sympy.Basic, base: InputShapes, *likely: InputShapes) -> Iterator[dict[sympy.Symbol, int]]:
    """Sizes at which to trace the side where `condition` holds. Those related as in `likely` come first."""
    numbers = [int(abs(number)) for number in base.simplified(condition).atoms(sympy.Integer)]
    near = [number + step for number in numbers for step in (0, 1, -1)]
    near += [a * b + step for a, b in itertools.combinations(numbers, 2) for step in (0, a, b)]
    for shapes in (*likely, base):
        for symbol in sorted(symbols_in(shapes.simplified(condition)), key=str, reverse=True):
            hint = shapes.hints[symbol]
            trials = dict.fromkeys([2 * hint, *near, hint + 1, *shapes.hints.values(), 2, 3, 1009, 2**20, 1, 0])
            for number in sorted((each for each in trials if each < _BEYOND_MEMORY), key=lambda each: each < 2):
                moved = dataclasses.replace(shapes, hints=shapes.hints | {symbol: number})
                with contextlib.suppress(ZeroDivisionError):
                    hints = {own: moved.hint(base.in_dims(own)) for own in base.hints}
                    if base.allows(hints) and holds_at(base.simplified(condition), hints):
                        yield hints
                        break
