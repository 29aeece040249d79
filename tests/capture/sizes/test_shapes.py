"""The shapes that assume a condition allow just the sizes for which it holds."""

import itertools

import pytest
import torch
from routes import Forward
from torch.utils._sympy.functions import FloorDiv, Max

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
