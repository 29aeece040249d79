"""Caches and dicts that the model's code looks into."""

import functools
from collections import defaultdict

import pytest
import torch
from batches import assert_same
from routes import Forward
from torch import randn

import recexport


@functools.lru_cache
def triangle(length):
    return torch.ones(length, length).tril()


def in_a_dict(self, length):
    if (length, "causal") not in self.masks:
        self.masks[length, "causal"] = torch.ones(length, length).tril()
    return self.masks[length, "causal"]


def in_an_attribute(self, length):
    if self.length != length:
        self.length, self.mask = length, torch.ones(length, length).tril()
    return self.mask


@pytest.mark.parametrize("is_warm", [pytest.param(False, marks=pytest.mark.exhaustive), True])
@pytest.mark.parametrize("mask_of", [in_a_dict, in_an_attribute, lambda self, length: triangle(length)])
def test_a_cache_may_be_keyed_by_a_length_that_is_constant(mask_of, is_warm):
    def function(self, flat, gate):
        tokens = flat.view(gate.shape[0], -1, 2)
        return mask_of(self, tokens.shape[1]) @ (tokens * gate[..., None])

    model, example = Forward(function, masks={}, length=None), (randn(4, 10), randn(4, 5))
    triangle.cache_clear()
    if is_warm:
        model(*example)
    before = dict(model.masks), triangle.cache_info().currsize
    program = recexport.export(model, example)
    assert (model.masks, triangle.cache_info().currsize) == before
    assert_same(program(*(request := (randn(7, 10), randn(7, 5)))), model(*request))


def catches_type_errors(self, x):
    try:
        return x * {2: 3.0}.get(x.size(0), 2.0)
    except TypeError:
        return x


@pytest.mark.parametrize("function", [lambda self, x: triangle(x.shape[0]) @ x, catches_type_errors])
def test_a_key_that_must_vary_is_refused(function):
    with pytest.raises(recexport.ExportError, match="specialises"):
        recexport.export(Forward(function), (randn(2, 3),))


def test_a_defaultdict_may_be_read():
    model = Forward(lambda self, x: x * self.scales["absent"], scales=defaultdict(lambda: 2.0))
    assert_same(recexport.export(model, (randn(4, 3),))(x := randn(2, 3)), x * 2)
    assert not model.scales


def test_an_argument_may_be_a_defaultdict_that_lacks_a_key():
    model = Forward(lambda self, batch: batch["x"] + batch["bias"])
    program = recexport.export(model, (defaultdict(lambda: 1.0, x=randn(4, 3)),))
    assert_same(program({"x": (x := randn(2, 3))}), x + 1)
    with pytest.raises(recexport.InputError, match="bias"):
        program({"x": x, "bias": x})
