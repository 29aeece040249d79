"""A handler is exported only if eager runs it too."""

import contextlib
import inspect
import json

import numpy as np
import pytest
import torch
from batches import assert_same
from routes import Forward
from torch import randn

import recexport


def branches_on_data(self, x):
    try:
        return x if x.sum() > 0 else -x
    except Exception:
        return x * 0


def suppresses(self, x):
    with contextlib.suppress(BaseException):
        x = x * sorted(x.numpy().tobytes())[0]
    return x


def writes_json(self, x):
    try:
        return x * len(json.dumps([x.size(0)]))
    except TypeError:
        return x


def looks_up_a_name(self, x):
    try:
        return x * {"2": 3.0}[str(x.size(0))]
    except KeyError:
        return x


def returns_from_finally(self, x):
    try:
        x = x * 2 if x.max() > 0 else x
    finally:
        return x  # noqa: B012


@pytest.mark.parametrize("function", [branches_on_data, suppresses, writes_json, looks_up_a_name, returns_from_finally])
def test_catching_the_tracers_error_is_refused(function):
    line = inspect.getsourcelines(function)[1] + 2
    with pytest.raises(recexport.ExportError, match=f"(?s)catches an error that tracing causes.*{__file__}:{line}:"):
        recexport.export(Forward(function), (randn(2, 3),))


def takes_eagers_handlers(self, x):
    try:
        import no_such_package  # noqa: F401
    except ImportError:
        x = x + 1
    try:
        x = x * self.scale
    except AttributeError:
        x = x * 2
    try:
        x = x @ torch.ones(7, 2)
    except RuntimeError:
        x = x - 3
    try:
        x = x * len(x.size(0))
    except TypeError:
        x = x.sin()
    with contextlib.suppress(ValueError):
        x = x * float("none")
    return x


def converts_inside_a_try(self, x):
    try:
        return x * int(x.argmax()) + torch.from_numpy(np.tanh(x.numpy()))
    except Exception:
        return x


def divides_by_a_size(self, x):
    try:
        return x * (1 / (x.size(0) - 1))
    except ZeroDivisionError:
        return x


def wants_one_sample(self, x):
    try:
        return x * x[:, 0].item()
    except RuntimeError:
        return x


def asserts_inside_a_try(self, x):
    try:
        assert x.size(0) > 1
    except AssertionError:
        return x
    return x - x.mean(0)


@pytest.mark.parametrize(
    "function",
    [takes_eagers_handlers, converts_inside_a_try, divides_by_a_size, wants_one_sample, asserts_inside_a_try],
)
def test_eagers_path_through_a_try_exports(function):
    program = recexport.export(model := Forward(function), (randn(2, 3),))
    for x in (randn(1, 3), randn(5, 3)):
        assert_same(program(x), model(x))
