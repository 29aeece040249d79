"""A guard is a shortcut only if it is proven to hold at all sizes from 2."""

import itertools
import random

import pytest
import sympy
from sympy import And, Eq, Ne, Or
from torch.utils._sympy.functions import CeilToInt, FloorDiv, Max, Min, Mod, RoundToInt, ToFloat, TruncToInt
from torch.utils._sympy.value_ranges import ValueRanges

from recexport.ops.shortcuts import at_general_sizes, is_shortcut, value_within

a, b = sympy.symbols("a b", integer=True, nonnegative=True)
share = 0.7 * ToFloat(a)
SHORTCUTS = [
    *(Ne(a - Max(0, a - 20), 1), Min(a, b) + Max(0, a - 5) > 1, TruncToInt(share) < a, CeilToInt(share) <= a),
    *(Ne(a, 0), Ne(a, 1), Ne(a * b, 1), Ne(a * b, a), Ne(8 * a, 8), a * b > a, Ne(FloorDiv(a, 2), 0)),
    *(Eq(Max(1, a * b), a * b), Or(Ne(a, 1), Eq(a, b)), And(Ne(a, 1), Ne(b, 0)), 2 * FloorDiv(a - 1, 2) < a),
]
OTHERS = [
    *(Eq(Min(a, 512), a), Ne(TruncToInt(share), 1), CeilToInt(share) < a, 10 * TruncToInt(share) > 7 * a - 10),
    *(Ne(a, 7), Ne(a * b, 100), Ne(Mod(a, 97), 0), Ne(Mod(a, 97), 1), Ne(FloorDiv(a, 100), 1), Ne(a, b), Ne(a, 2 * b)),
    *(Ne(FloorDiv(a, 3), 0), a < 2**31, a * b < 2**62, Or(Eq(a, 1), Eq(a, b)), And(Ne(a, 1), Ne(b, 4)), Ne(a - b, 1)),
]


@pytest.mark.parametrize("guard", SHORTCUTS + OTHERS, ids=str)
def test_which_guards_are_shortcuts(guard):
    assert is_shortcut(guard) == (guard in SHORTCUTS)


def test_a_tensors_size_may_be_no_symbol():
    assert is_shortcut(Ne(FloorDiv(a, 100), 1), sizes=[FloorDiv(a, 100), 4])
    assert not is_shortcut(Ne(a, 7), sizes=[FloorDiv(a, 100), a - 6])


def test_a_number_that_may_be_negative_is_no_size():
    n = sympy.Symbol("n", integer=True)
    assert at_general_sizes(n < 0, {n: ValueRanges(-9, 9)}) is None
    assert at_general_sizes(n < 2, {n: ValueRanges(0, 1)}) is sympy.true
    assert at_general_sizes(n < 2, {n: ValueRanges(0, 9)}) is sympy.false


@pytest.mark.parametrize(
    "size", [FloorDiv(a, FloorDiv(b + 3, a)), FloorDiv(FloorDiv(b, a), b + 1), FloorDiv(b, Max(0, a - 3))], ids=str
)
def test_a_divisor_that_may_be_0_leaves_a_claim_open(size):
    assert value_within(Eq(size, 2), {a: ValueRanges(0, 99), b: ValueRanges(0, 99)}) is None
    assert value_within(Eq(size, 2), {a: ValueRanges(0, 0), b: ValueRanges(0, 99)}) in (None, sympy.false)


def test_no_answer_is_wrong_at_any_size():
    chance, proven = random.Random(0), 0

    def size(depth):
        if not depth:
            return chance.choice([a, b, a, b, sympy.Integer(chance.randint(1, 6))])
        x, y, n = size(depth - 1), size(chance.randrange(depth)), chance.randint(2, 5)
        rounded = chance.choice([TruncToInt, CeilToInt, RoundToInt])(0.3 * n * ToFloat(x))
        quotients = [FloorDiv(x, n), FloorDiv(x, y + 1), Mod(x, n), rounded]
        return chance.choice([x + y, x * y, *quotients, Max(x, y), Min(x, y), Max(0, x - y)])

    for _ in range(80):
        claim = chance.choice([Ne, Eq, sympy.Lt, sympy.Ge])(size(2), size(chance.randrange(2)))
        if claim.free_symbols and (answer := at_general_sizes(claim)) is not None:
            proven += 1
            for numbers in itertools.product(map(sympy.Integer, (2, 3, 4, 5, 7, 60)), repeat=2):
                assert claim.xreplace(dict(zip((a, b), numbers))) == answer, (claim, numbers)
    assert proven > 10
