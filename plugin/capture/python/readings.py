"""Values from the clock, Python's or NumPy's random numbers or an `itertools.count`, which a trace would freeze.

Each is followed as a `Reading`. The model may compute with one, store it and log it. Any other use is reported.
"""

import datetime
import itertools
import math
import operator
import os
import pickle
import random
import sys
import time
import uuid
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from recexport.capture.python.bytecode import (
    Instructions,
    is_attribute,
    is_conditional_jump,
    is_plain_jump,
    statement_at,
    statements,
)
from recexport.capture.python.frames import Owner, acting_for
from recexport.ops.errors import ExportError

CLOCK, RANDOM, COUNT = "the clock", "Python's or NumPy's random numbers", "an itertools.count that outlives the call"
# A profile function sees no call of these, so their states are compared.
GENERATORS = (numpy.random.Generator, numpy.random.RandomState, numpy.random.BitGenerator, itertools.count)
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
# Given a time, these only convert it.
_CALENDAR = ("localtime", "gmtime", "ctime", "asctime", "strftime")
_NOW = frozenset(("now", "utcnow", "today"))
_FUNCTIONS = {
    **{(time.__name__, name + unit): CLOCK for name in _CLOCKS for unit in ("", "_ns")},
    **{(time.__name__, name): CLOCK for name in _CALENDAR},
    (os.name, "times"): CLOCK,
    **{(os.name, name): RANDOM for name in ("urandom", "getrandom")},
    (f"_{uuid.__name__}", "generate_time_safe"): CLOCK,
}
NAMES = {name for _, name in _FUNCTIONS} | _NOW | {"random", "getrandbits"}
_LOGGING = ("print", "pprint", "debug", "info", "warning", "warn", "error", "critical", "exception")
_HINTS = {
    COUNT: "pass the count in as a tensor",
    CLOCK: "pass the time in as a tensor",
    RANDOM: "draw with torch, as torch.rand does, or pass the numbers in as a tensor",
}


def source_of(function: Any) -> str | None:
    """What a builtin function reads."""
    name, owner = function.__name__, getattr(function, "__self__", None)
    if isinstance(owner, random.Random):
        return RANDOM if name in ("random", "getrandbits") else None
    if isinstance(owner, type) and issubclass(owner, datetime.date):
        return CLOCK if name in _NOW else None
    return _FUNCTIONS.get((getattr(owner, "__name__", ""), name))


def may_ask_for_now(code: CodeType) -> bool:
    """pandas' `Timestamp.now()` and NumPy's `datetime64("now")` are compiled, so only their spelling shows them."""
    return any(isinstance(each, str) and each in _NOW for each in (*code.co_names, *code.co_consts))


def is_date(value: object) -> bool:
    return issubclass(type(value), datetime.date | numpy.datetime64) or type(value).__name__ == "Period"


def state_of(generator: Any) -> bytes:
    if isinstance(generator, itertools.count):
        return repr(generator).encode()
    if isinstance(generator, numpy.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(getattr(generator, "bit_generator", generator).state)


def is_seeding(frame: FrameType) -> bool:
    return any(each.argval == "seed" for each in statement_at(frame) if each.opname.startswith("LOAD"))


class Origin(NamedTuple):
    source: str
    where: str | None
    report: Callable[["Origin"], None]  # hears of a use that may reach a result or a branch

    def refusal(self) -> ExportError:
        return ExportError(
            f"the model reads {self.source}, and a program would keep the value that export saw",
            where=self.where,
            hint=f'{_HINTS[self.source]}; or use torch.compile(model, backend="recexport")',
        )


def _logs(statement: Instructions) -> bool:
    return statement[-1].opname == "POP_TOP" and any(
        (is_attribute(each) or each.opname == "LOAD_GLOBAL") and each.argval in _LOGGING and not is_attribute(after)
        for each, after in itertools.pairwise(statement)
    )


def _after_logging(code: CodeType, offset: int) -> object:
    """Where `code` goes on from `offset` once it has logged. Python gives each way its own copy of a short `return`."""
    passed = set()
    while offset not in passed:
        passed.add(offset)
        first, *_ = statement = next(statements(code, offset))
        if _logs(statement):
            offset = statement[-1].offset + 1
        elif is_plain_jump(first):
            offset = first.argval
        elif statement[-1].opname.startswith("RETURN"):
            return [(each.opcode, each.arg) for each in statement]
        else:
            return first.offset
    return offset


def _is_logging(frame: FrameType) -> bool:
    """Whether `frame` works for a logger, calls one and drops the result, or decides only whether to do so."""
    frame, owner = acting_for(frame)
    if owner is not Owner.USER:
        return owner is Owner.LOGGER
    statement = statement_at(frame)
    if not is_conditional_jump(jump := statement[-1]):
        return _logs(statement)
    return _after_logging(frame.f_code, jump.offset + 1) == _after_logging(frame.f_code, jump.argval)


class Reading:
    """Stands for such a value, or for one computed from it. It is no `float`, which C code could read unnoticed."""

    __slots__ = ("_origin", "_value")

    def __init__(self, value: Any, origin: Origin) -> None:
        self._value, self._origin = value, origin

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value) if acting_for(sys._getframe(1))[1] is not Owner.TRACER else Reading

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # such as the buffer of an array
            raise AttributeError(name)
        return self.derived(getattr, self, name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = next(each for each in tree_leaves((args, kwargs)) if type(each) is Reading)
        first._origin.report(first._origin)
        raise first._origin.refusal()

    def derived(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`function` of these arguments, as a reading too."""
        args, kwargs = tree_map_only(lambda each: type(each) is Reading, lambda each: each._value, (args, kwargs))
        result = function(*args, **kwargs)
        return marked(result, self._origin)


def marked(value: Any, origin: Origin) -> Any:
    """`value` as a `Reading`. A tensor, or the None of a call such as `shuffle`, is reported at once."""
    if value is None or isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
        origin.report(origin)
        return value
    return value if type(value) is Reading else Reading(value, origin)


def following(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, whose result is a reading if an argument is."""

    def call(*args: Any, **kwargs: Any) -> Any:
        reading = next((each for each in args if type(each) is Reading), None)
        return function(*args, **kwargs) if reading is None else reading.derived(function, *args, **kwargs)

    return call


def _derives(name: str, function: Callable[..., Any]) -> None:
    setattr(Reading, f"__{name}__", lambda self, *args, **kwargs: self.derived(function, self, *args, **kwargs))


def _derives_on_either_side(name: str, function: Callable[[Any, Any], Any]) -> None:
    _derives(name, function)
    _derives(f"r{name}", lambda right, left: function(left, right))


def _reveals(name: str, function: Callable[..., Any]) -> None:
    def method(self: Reading, *args: Any, **kwargs: Any) -> Any:
        if not _is_logging(sys._getframe(1)):
            self._origin.report(self._origin)
        return function(self._value, *args, **kwargs)

    setattr(Reading, f"__{name}__", method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    _derives_on_either_side(_name, getattr(operator, f"__{_name}__"))
for _name in ("neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge", "getitem"):
    _derives(_name, getattr(operator, _name))
for _function in (round, divmod, math.floor, math.ceil, math.trunc):
    _derives(_function.__name__, _function)
_derives("call", lambda function, *args, **kwargs: function(*args, **kwargs))
for _conversion in (bool, int, float, operator.index, str, repr, format, hash, len, iter):
    _reveals(_conversion.__name__, _conversion)
_reveals("array", lambda value, *args, **kwargs: numpy.asarray(value, *args, **kwargs))
