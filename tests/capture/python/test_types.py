"""A test of a size's, a number's or a tensor's type has eager's answer in a trace, and builtins stay themselves."""

import builtins
import functools
import numbers
import sys
import threading

import numpy as np
import pytest
import torch
from batches import assert_same
from routes import Forward
from torch import nn, randn

import recexport

REAL = {name: getattr(builtins, name) for name in ("int", "float", "len", "sum")}


@functools.singledispatch
def kind_of(given):
    return "other"


kind_of.register(int, lambda given: "int")


def matches(given):
    match given:
        case int():
            return True
    return False


def answers(self, x):
    rows, total = int(x.size(0)), float(x.sum())
    found = [
        type(self.scale) is int,
        type(rows) is int,
        type(len(x)) in (int, float),
        type(total) is float,
        type(rows > 1).__name__ == "bool",
        isinstance(x.size(0), int),
        isinstance(x.shape[0] / 2, float),
        isinstance(rows, numbers.Integral),
        isinstance(x.sum().item(), numbers.Real),
        isinstance(rows, float),
        isinstance(x[:, 0].tolist(), list),
        rows.__class__ is int,
        np.isscalar(rows),
        torch.is_tensor(rows),
        hasattr(rows, "__len__"),
        kind_of(rows) == "int",
        matches(rows),
        all(kind is int for kind in map(type, x.shape)),
        type(x) is torch.Tensor,
        x.__class__ is torch.Tensor,
        type(self.layer.weight) is nn.Parameter,
        isinstance(x, torch.FloatTensor),
        x.to(dtype=int).dtype == torch.int64,
    ]
    return x[:, :1] * torch.tensor(found)


def test_types_are_eagers():
    model, x = Forward(answers, scale=2, layer=nn.Linear(1, 1)), randn(5, 3)
    assert_same(recexport.export(model, (randn(2, 3),))(x), model(x))


def is_several(x):
    return (x.size(0) > 1) is True


def test_code_that_no_name_leads_to_has_eagers_answers_too():
    model = Forward(lambda self, x: x - x.mean(0) if getattr(sys.modules[__name__], "is_" + self.kind)(x) else x)
    model.kind = "several"
    program = recexport.export(model, (randn(2, 3),))
    for x in (randn(1, 3), randn(4, 3)):
        assert_same(program(x), model(x))


def shadowing(part):
    def branches(self, x):
        return sum([(part if part.size(0) > 1 else -part) * abs(-1) * part for part in (x + 1, x + 2)]) * part

    def tests_a_type(self, x):
        return sum([(lambda: part)() * (type(part.size(0)) is int) for part in (x + 1, x + 2)]) * part

    return branches, tests_a_type


@pytest.mark.parametrize("function", shadowing(3.0))
def test_a_comprehensions_variable_is_not_the_closures_of_that_name(function):
    program = recexport.export(model := Forward(function), (randn(2, 3),))
    for x in (randn(1, 3), randn(4, 3)):
        assert_same(program(x), model(x))


def test_an_attribute_that_only_a_plain_number_has_is_refused():
    model = Forward(lambda self, x: x * 2 if hasattr(x.size(0), "denominator") else x)
    with pytest.raises(recexport.ExportError, match=f"(?s)for its `denominator`.*{__file__}"):
        recexport.export(model, (randn(2, 3),))


def test_another_thread_has_the_real_builtins_and_numpy():
    seen = []

    def look():
        own = {"int": int, "float": float, "len": len, "sum": sum}
        is_plain = all(own[name] is real for name, real in REAL.items()) and not own.keys() & globals().keys()
        seen.append((is_plain, type(int(2.5)), type(np), torch.ones(1, dtype=int).dtype, max(torch.arange(3)).item()))

    def function(self, x):
        other = threading.Thread(target=look)
        other.start(), other.join()
        return x.view(int(x.size(0)), -1) * float(len(x)) + torch.from_numpy(np.arange(x.size(0)))[:, None]

    code, model, x = function.__code__, Forward(function), randn(5, 3)
    program = recexport.export(model, (randn(2, 3),))
    assert set(seen) == {(True, int, type(sys), torch.int64, 2)} and function.__code__ is code
    assert_same(program(x), model(x))


SOURCE = """
class Model(torch.nn.Module):
    def call_model(self, x):
        assert x.size(0) < 100
        return x - x.mean(0) if x.shape[0] > 1 and type(len(x)) is int else x

    def forward(self, x):
        return self.call_model(x) if x.dim() == 2 else x if x.sum() > 0 else -x
"""


@pytest.mark.parametrize("file", ["<python-input-0>", "<string>", "/nowhere/cell.py"])
def test_a_model_without_source(file):
    exec(compile(SOURCE, file, "exec"), namespace := {"torch": torch})
    model = namespace["Model"]()
    program = recexport.export(model, (randn(4, 3),))
    for x in (randn(1, 3), randn(6, 3)):
        assert_same(program(x), model(x))
    with pytest.raises(recexport.ExportError, match=f"(?s)depends on data.*{file}:8\n"):
        recexport.export(model, (randn(4),))


CHECKING = """
def forward(self, x, y):
    assert x.min() > -9 and not x.isnan().any(), "an input is too small"
    if x[x[:, 0] > 0].shape != y[y[:, 0] > 0].shape or x.max() > 9:
        raise ValueError(f"the inputs disagree: {[each.dim() for each in (x, y)]}", tuple(len(each) for each in (x, y)))
    return x + y
"""


def test_a_check_without_source_runs_on_each_call():
    exec(compile(CHECKING, "<console>", "exec"), namespace := {})
    program, x = recexport.export(Forward(namespace["forward"]), (torch.rand(2, 3), torch.rand(2, 3))), torch.rand(5, 3)
    assert_same(program(x, x), 2 * x)
    for bad in ((x - 20, x - 20), (x, -x), (x + 20, x)):
        with pytest.raises(recexport.InputError):
            program(*bad)
