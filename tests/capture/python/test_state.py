"""State outside the model's own attributes: a later call may not read it, and export leaves it as it was."""

import collections
import contextlib
import functools
import itertools
import sys
import threading

import numpy as np
import pytest
import torch
from batches import assert_same
from routes import Forward
from torch import nn, randn

import recexport

calls, COUNTS, TICKETS, STEPS, MASKS, mask = 0, collections.Counter(), itertools.count(), np.zeros(1), {}, None
served = 0


class Shared:
    calls, mask = 0, None


def in_a_global(self, x):
    global calls
    calls += 1
    return x if calls < 1000 else -x


def in_its_module(self, x):
    globals()["calls"] += 1
    return x * calls


def in_a_class(self, x):
    Shared.calls += 1
    return x * Shared.calls


def in_a_dict(self, x):
    COUNTS["calls"] += 1
    return x * COUNTS["calls"]


def in_an_array(self, x):
    STEPS[0] += 1
    return x * float(STEPS[0])


def in_a_window(self, x):
    global calls
    calls += 1
    return -x if 100 < calls < 200 else x


def once_in_a_while(self, x):
    Shared.calls -= 1
    return -x if Shared.calls % 97 == 50 else x


def keeps_a_draw(self, x):
    self.noise = self.noise if "noise" in vars(self) else randn(3)
    return x + self.noise


def in_a_closure():
    count = 0

    def function(self, x):
        nonlocal count
        count += 1
        return x * count

    return function


@pytest.mark.parametrize(
    "function",
    [
        *(in_a_global, in_its_module, in_a_class, in_a_dict, in_an_array, in_a_closure(), in_a_window, once_in_a_while),
        *(keeps_a_draw, lambda self, x: x * next(TICKETS)),
    ],
)
def test_a_counter_is_refused(function):
    with pytest.raises(recexport.ExportError, match=r"(?s)(leaves state in|outlives the call).*\.py:"):
        recexport.export(Forward(function), (randn(2, 3),))
    assert (calls, Shared.calls, COUNTS, STEPS[0]) == (0, 0, {}, 0)


@pytest.mark.exhaustive
def test_a_counter_that_only_decides_what_is_logged_exports():
    def function(self, x):
        global calls
        calls += 1
        if calls % 100 == 0:
            print(calls)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    program, x = recexport.export(Forward(function), (randn(2, 3),)), torch.rand(5, 3)
    assert calls == 0
    assert_same((program(x), program(-x)), (x.sin(), x.cos()))


@functools.lru_cache(maxsize=4)
def bounded(width):
    return torch.ones(width, width).tril()


@functools.cache
def unbounded(width):
    return torch.ones(width, width).triu()


def by_default(width, held={}):  # noqa: B006
    return held.setdefault(width, torch.eye(width))


def by_a_hidden_name():
    return MASKS.setdefault("hidden", torch.eye(3) * 2)


class Caching(nn.Module):
    def __init__(self, fails):
        super().__init__()
        self.fails = fails

    @functools.cached_property
    def scale(self):
        return torch.arange(3.0)

    def forward(self, x):
        global mask
        mask = torch.eye(3) if mask is None else mask
        Shared.mask = torch.eye(3) if Shared.mask is None else Shared.mask
        hidden = getattr(sys.modules[__name__], "".join(["by_a_", "hidden_name"]))()
        x = x @ bounded(3) @ unbounded(3) @ by_default(3) @ mask @ Shared.mask @ hidden * self.scale
        return -x if self.fails and x.sum() > 0 else x


def test_no_fake_tensor_stays_in_a_cache():
    earlier = bounded(2), unbounded(2)
    for fails in (True, False, False):
        model = Caching(fails)
        with pytest.raises(recexport.ExportError) if fails else contextlib.nullcontext():
            program = recexport.export(model, (randn(2, 3),))
        assert (mask, Shared.mask, by_default.__defaults__, "scale" in vars(model)) == (None, None, ({},), False)
        assert all(type(each) is torch.Tensor for each in MASKS.values())
        assert bounded.cache_info().currsize == unbounded.cache_info().currsize == 1
    assert bounded(2) is earlier[0] and unbounded(2) is earlier[1]
    assert_same(program(x := randn(5, 3)), model(x))
    assert [bounded(width).shape[0] for width in (*range(8), 3)] == [*range(8), 3]


def test_what_another_thread_writes_meanwhile_stays():
    answers = {}

    def serve():
        global served
        served += 1
        answers["count"] = torch.tensor(served)

    def function(self, x):
        other = threading.Thread(target=serve)
        other.start(), other.join()
        return x * 2

    recexport.export(Forward(function), (randn(2, 3),))
    assert served >= 1 and answers["count"] == served
