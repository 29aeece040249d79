"""The clock and Python's and NumPy's random numbers are refused where they reach a result or a branch."""

import contextlib
import datetime
import functools
import itertools
import logging
import os
import random
import time
import types
import uuid
from time import monotonic as seconds

import numpy as np
import pandas
import pytest
import torch
from batches import assert_same
from routes import Forward
from torch import randn

import recexport

GENERATOR = np.random.default_rng(0)
UTC_TIME = functools.partial(datetime.datetime.now, datetime.timezone.utc)


def shuffled(x):
    random.shuffle(order := [0, 1, 2])
    return x[:, order]


def skips_a_step(x):
    for step in range(2):
        if time.time() < step:
            logging.warning("early")
            continue
        x = x + 1
    return x


def returns_early(x, other):
    if time.time() < 0:
        logging.warning("early")
        return x
    return other


def logs_after_a_comprehension(x):
    hours = [int(time.time()) // 3600 for _ in range(2)]
    logging.warning("read")
    return x * hours[0]


CLOCKS = {
    "a step of a loop": lambda self, x: skips_a_step(x),
    "which return": lambda self, x: returns_early(x, -x),
    "in a comprehension": lambda self, x: logs_after_a_comprehension(x),
    "a filter": lambda self, x: x * len([step for step in range(2) if time.time() > step]),
    "in all": lambda self, x: x * 2 if all(time.time() > step for step in range(2)) else x,
    "in any": lambda self, x: x * any(time.time() < step for step in range(2)),
    "in a tuple": lambda self, x: x * tuple(time.time() for _ in range(2))[1],
    "starred": lambda self, x: x * time.clock_gettime(*[time.CLOCK_REALTIME]),
    "an operand": lambda self, x: time.time() - x,
    "renamed": lambda self, x: x * seconds(),
    "the hour": lambda self, x: x + int(time.time()) // 3600,
    "the day": lambda self, x: x * 2 if datetime.date.today().weekday() == 9 else x,
    "as text": lambda self, x: x * 2 if f"{datetime.datetime.now():%Y}" == "1999" else x,
    "in a tensor": lambda self, x: x + torch.tensor([time.localtime().tm_year]),
    "a partial": lambda self, x: x + UTC_TIME().year,
    "pandas": lambda self, x: x + pandas.Timestamp.now().year,
    "numpy": lambda self, x: x + float(np.datetime64("today").astype(int)),
}
DRAWS = {
    "a rare branch": lambda self, x: x * 0 if random.random() < 1e-9 else x,
    "an instance": lambda self, x: x * self.random.randint(1, 9),
    "a new instance": lambda self, x: x * random.Random().gauss(0, 1),
    "in place": lambda self, x: shuffled(x),
    "numpy": lambda self, x: x + torch.from_numpy(np.random.rand(3)),
    "a generator": lambda self, x: x[:, GENERATOR.permutation(3)],
    "a new generator": lambda self, x: x * np.random.default_rng().normal(),
    "uuid": lambda self, x: x * (uuid.uuid4().int % 2),
    "urandom": lambda self, x: x * os.urandom(1)[0],
}


@pytest.mark.parametrize(
    ("function", "source"),
    [
        *(pytest.param(function, "the clock", id=name) for name, function in CLOCKS.items()),
        *(pytest.param(function, "Python's or NumPy's random", id=name) for name, function in DRAWS.items()),
    ],
)
def test_a_reading_that_is_used_is_refused(function, source):
    model = Forward(function, random=random.Random(0))
    with pytest.raises(recexport.ExportError, match=f"(?s)reads {source}.*{__file__}:"):
        recexport.export(model, (randn(2, 3),))


@pytest.mark.parametrize(
    ("bound", "function"),
    [
        (types.MethodType(time.clock_gettime, time.CLOCK_REALTIME), lambda self, x: x * self.clock()),
        (types.MethodType(datetime.datetime.now, datetime.timezone.utc), lambda self, x: x + self.clock().year),
    ],
)
def test_a_clock_that_is_bound_as_a_method_is_refused(bound, function):
    with pytest.raises(recexport.ExportError, match="reads the clock"):
        recexport.export(Forward(function, clock=bound), (randn(2, 3),))


@contextlib.contextmanager
def timed(model):
    start = time.perf_counter()
    yield
    model.seconds += time.perf_counter() - start


def times_itself(self, x):
    start, chance = time.time(), random.random()
    with timed(self):
        x = x * 0 if self.training and chance < 0.1 else x.relu()
    logging.getLogger(__name__).warning("request %s took %.1f ms", uuid.uuid4(), (time.time() - start) * 1000)
    self.milliseconds = max(1, int((time.time() - start) * 1000))
    if time.time() - start > 60:
        logging.warning("slow")
    print(f"{datetime.datetime.now():%H:%M}: {int(time.time() - start)} s")
    return x


def logs_if_slow(self, x):
    start = time.time()
    for _ in range(2):
        x = x.sin()
        if time.time() - start > 60:
            logging.warning("slow at %s", {name: x.dim() for name in "ab"})
    print(f"{time.time() - start:.1f} s for {[x.dim() for _ in range(2)]}")
    if time.time() - start > 60:
        logging.warning("slow")
    else:
        logging.debug("fast")
    return x + 1


def logs_with_generators(self, x):
    start = time.time()
    if any(time.time() - start > limit for limit in (60, 600)):
        logging.warning("slow")
    if time.time() - start > 60:
        logging.warning("slow at %s", tuple(x.dim() for _ in range(2)))
    print(f"{time.time() - start:.1f} s", all(each.dim() == 2 for each in tuple(x for _ in range(2))))
    return x + 1


def seeds_its_generators(self, x):
    np.random.seed([3 * word for word in range(2)])
    return x * random.Random(1).random() + np.random.default_rng(2).normal() + np.random.rand()


@pytest.mark.parametrize("function", [times_itself, logs_if_slow, logs_with_generators, seeds_its_generators])
def test_a_reading_that_changes_no_result_exports(function):
    model, x = Forward(function, seconds=0.0), randn(5, 3)
    program = recexport.export(model, (randn(2, 3),))
    assert type(model.seconds) is float and model.seconds == 0
    assert_same(program(x), model(x))


def counts_in_a_loop(self, x):
    for step in itertools.islice(self.steps, 1):
        x = x * step if x.dim() else x
    return x


@pytest.mark.parametrize(
    "function",
    [
        counts_in_a_loop,
        lambda self, x: x * tuple(step for step in itertools.islice(self.steps, 2))[1],
        lambda self, x: x * 2 if any(step > 1000 for step in itertools.islice(self.steps, 1)) else x,
    ],
)
def test_a_count_that_a_loop_advances_is_refused(function):
    with pytest.raises(recexport.ExportError, match=f"(?s)reads an itertools.count.*{__file__}:"):
        recexport.export(Forward(function, steps=itertools.count(1)), (randn(2, 3),))


def test_a_reading_that_a_later_call_uses_is_refused():
    def function(self, x):
        result, self.last = x * 2 if self.last > 1e12 else x, time.time()
        return result

    with pytest.raises(recexport.ExportError, match=__file__):
        recexport.export(Forward(function, last=0.0), (randn(2, 3),))
