"""The shapes that assume a condition allow just the sizes for which it holds."""

import itertools

import pytest
import sympy
import torch
from routes import Forward
from torch.utils._sympy.functions import FloorDiv, Max, Mod

import recexport
from recexport.capture.sizes.shapes import InputShapes, holds_at, size_symbol
from recexport.internals import divisions_in

a, b = size_symbol("a"), size_symbol("b")


@pytest.mark.parametrize(
    "condition", [a * b >= 1, 2 * a >= b, 3 * a > b, a * b >= b, a * (b + 1) >= 1, -a >= -5], ids=str
)
def test_a_bound_on_a_product(condition):
    shapes = InputShapes(((a,), (b,)), {a: a, b: b}, {a: 3, b: 4}).assuming(condition)
    for numbers in itertools.product(range(9), repeat=2):
        sizes = dict(zip((a, b), numbers))
        assert shapes.allows(sizes) == holds_at(condition, sizes), sizes


@pytest.mark.parametrize(
    ("condition", "is_interval"),
    [
        (a - FloorDiv(a, 2) >= 2, True),
        (sympy.Eq(FloorDiv(3 * a - 1, a), 2), True),
        (a * a < 1000, True),
        (Mod(a, 100) < 50, False),
        (Mod(a, 100) < 90, False),
        ((a - 60) * (a - 70) > 0, False),
    ],
    ids=str,
)
def test_a_condition_is_a_bound_only_if_it_holds_on_an_interval(condition, is_interval):
    shapes = InputShapes(((a,),), {a: a}, {a: 4}).on_branch(condition)
    assert bool(shapes.conditions) != is_interval
    assert [n for n in range(300) if shapes.allows({a: n}) != holds_at(condition, {a: n})] == []


def test_a_maximum_is_no_division():
    assert divisions_in(Max(2, a, b) + FloorDiv(a, 3)) == [(a, 3)]


def at_most_two_items_for_each_user(self, users, items):
    assert 2 * users.size(0) >= items.size(0)
    return users.sum() + items


def test_a_program_checks_a_bound_by_a_multiple_of_another_size():
    program = recexport.export(Forward(at_most_two_items_for_each_user), (torch.ones(3), torch.ones(4)))
    assert program(torch.ones(2), torch.ones(4)).tolist() == [3.0] * 4
    with pytest.raises(recexport.InputError):
        program(torch.ones(2), torch.ones(5))


def test_a_count_of_chunks_keeps_the_sizes_around_the_example():
    with pytest.warns(UserWarning, match="kept at least 5"):
        program = recexport.export(Forward(lambda self, x: x.chunk(3)[1] * 2), (torch.ones(50),))
    assert [len(program(torch.ones(n))) for n in (5, 7, 99)] == [2, 3, 33]
    with pytest.raises(recexport.InputError):
        program(torch.ones(4))


def test_a_branch_on_a_quotient_takes_every_remainder():
    model = Forward(lambda self, x: x.sum() * 2 if x.size(0) // 4 == 1 else x.sum())
    program = recexport.export(model, (torch.ones(4),))
    assert [program(torch.ones(n)) for n in range(1, 10)] == [model(torch.ones(n)) for n in range(1, 10)]


def test_a_branch_that_is_traced_for_one_remainder_refuses_the_others():
    model = Forward(lambda self, x, y: x.sum() * 2 if x.size(0) // 2 == y.size(0) else x.sum() + y.sum())
    with pytest.warns(UserWarning, match="in steps of 2"):
        program = recexport.export(model, (torch.ones(4), torch.ones(2)))
    assert (program(torch.ones(6), torch.ones(3)), program(torch.ones(6), torch.ones(2))) == (12, 8)
    with pytest.raises(recexport.InputError, match="the model needs"):
        program(torch.ones(7), torch.ones(3))
