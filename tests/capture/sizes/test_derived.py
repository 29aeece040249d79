"""Slices and fractions of a length that varies leave it free, or bound it just as the model does."""

import math

import pytest
import torch
from batches import assert_same
from routes import Forward, check_routes, package
from torch import nn, randn
from torch.export import Dim

import recexport

BOTH = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
pytestmark = pytest.mark.filterwarnings("error:the program takes fewer sizes")


def with_parts(function):
    return Forward(function, layer=nn.Linear(8, 3), places=randn(1, 30, 8), causal=torch.ones(30, 30).tril())


def steps(*lengths):
    return [(randn(2, length, 8),) for length in lengths]


@torch.no_grad()
def check_natively(model, example, requests, dims=(BOTH,)):
    program = recexport.export(model, example, dynamic_shapes=(dims,))
    compiled = program.compile()
    assert "In torch" not in compiled.explain()
    for request in (example, *requests):
        assert_same([program(*request), compiled(*request)], [model(*request)] * 2)
    return program


def sweep(cases, quick):
    return [pytest.param(name, marks=() if name == quick else pytest.mark.exhaustive) for name in cases]


FREE = {
    "the last 20": lambda self, x: self.layer(x[:, -20:]).flatten(1),
    "the first 20": lambda self, x: self.layer(x[:, :20]).contiguous().view(x.size(0), -1),
    "from 20 before the end": lambda self, x: x[:, x.size(1) - 20 :].sum(1),
    "the last third": lambda self, x: x[:, -(x.size(1) // 3) :].sum(1),
    "a quarter, rounded up": lambda self, x: self.layer(x[:, : math.ceil(x.size(1) / 4)]),
    # At 90 this keeps 63, where 0.7 times the length keeps 62.
    "all but a share": lambda self, x: self.layer(x[:, : int(x.size(1) - 0.3 * x.size(1))]),
    "the best share": lambda self, x: x.topk(max(1, int(0.3 * x.size(1))), 1).values,
    "a square root": lambda self, x: x.sum(1) / math.sqrt(x.size(1)),
}


@pytest.mark.parametrize("name", sweep(FREE, "the last 20"))
def test_the_length_stays_free(name):
    program = check_natively(with_parts(FREE[name]), *steps(12), steps(1, 2, 3, 19, 20, 21, 90))
    assert not list(program._graph.calls(torch.ops.higher_order.cond))


def fraction_of_the_last(self, x):
    recent = x[:, -95:]
    return self.layer(recent[:, int(recent.size(1) * 0.7) :])


@pytest.mark.exhaustive
def test_a_fraction_rounds_as_in_python_on_each_route(tmp_path):
    check_routes(with_parts(fraction_of_the_last), *steps(10), steps(1, 90, 99), tmp_path, dynamic_shapes=((BOTH,),))


@pytest.mark.slow
def test_a_fraction_rounds_as_in_python_in_a_package(tmp_path):
    model, requests = with_parts(fraction_of_the_last), steps(1, 90, 99)
    check_routes(model, *steps(10), requests, tmp_path, files=package, dynamic_shapes=((BOTH,),))


BOUNDED = {
    "positions": (lambda self, x: x + self.places[:, : x.size(1)].expand(*x.shape), 12, 30),
    "positions after two": (lambda self, x: x + self.places[:, 2 : x.size(1) + 2], 12, 28),
    "the last positions": (lambda self, x: x + self.places[:, -x.size(1) :], 12, 30),
    "a causal mask": (lambda self, x: self.causal[: x.size(1), : x.size(1)] @ x, 12, 30),
    "the whole mask": (lambda self, x: self.causal[: x.size(1), : x.size(1)] @ x, 30, 30),
}


@pytest.mark.parametrize("name", sweep(BOUNDED, "positions"))
def test_a_buffer_that_is_sliced_to_the_length_bounds_it(name):
    function, example, most = BOUNDED[name]
    program = check_natively(with_parts(function), *steps(example), steps(1, 2, most - 1, most))
    assert f"to {most}: Forward (the model), {__file__}" in program.explain()
    with pytest.raises(recexport.InputError, match=f"to {most}"):
        program(*steps(most + 1)[0])


@pytest.mark.exhaustive
def test_a_slice_to_another_inputs_length_does_not_tie_the_two():
    def request(short, long):
        return randn(2, short, 8), randn(2, long)

    model = with_parts(lambda self, x, mask: x * mask[:, -x.size(1) :, None])
    check_natively(model, request(6, 6), [request(1, 5), request(3, 9)], (BOTH, BOTH))
