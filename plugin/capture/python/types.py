"""Tests of a traced value's type, answered as in eager: a size is an `int`, and a fake tensor a `Tensor`."""

import contextlib
import dis
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from recexport.capture.modules.recurrent import Packed, Pieces
from recexport.capture.python.bytecode import Hook, Instructions, is_attribute, is_called, names_in, nested
from recexport.capture.python.conversions import Listed
from recexport.capture.python.readings import Reading
from recexport.capture.tracing.call import WatchedDict
from recexport.capture.tracing.substitution import is_exporting, is_tracing_python, patched
from recexport.internals import is_fake, traced_numpy

_IS = dis.opmap["IS_OP"]


@functools.cache
def _eager_types() -> dict[type, type]:
    numbers = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    containers = {WatchedDict: dict, Listed: list, Pieces: tuple, Packed: nn.utils.rnn.PackedSequence}
    return {**numbers, **containers, traced_numpy().ndarray: numpy.ndarray}


def _eager_type(given: Any) -> type:
    if is_fake(given):
        return nn.Parameter if isinstance(given, nn.Parameter) else Tensor
    if type(given) is Reading:
        return type(given._value)
    return _eager_types().get(type(given), type(given))


def _type(*args: Any, **kwargs: Any) -> type:
    return _eager_type(args[0]) if len(args) == 1 else type(*args, **kwargs)


def as_in_eager(value: Any, name: str) -> Any:
    """The hook for `type` where it is called, for the owner of a `__class__`, and for what is compared by `is True`."""
    if not is_tracing_python():
        return value
    if name == "type":
        return _type if value is type else value
    if name == "__class__":
        return type("Owner", (), {"__class__": _eager_type(value)})() if is_fake(value) else value
    return bool(value) if type(value) is torch.SymBool else value


def type_tests(instructions: Instructions) -> Iterator[Hook]:
    """Hooks for `type(x)`, `x.__class__` and `x is True`, which no method of a traced value can answer."""
    for index, each in enumerate(instructions):
        if each.opname == "LOAD_GLOBAL" and each.argval == "type" and is_called(instructions, index):
            yield Hook(index, as_in_eager, "type")
        elif is_attribute(each) and each.argval == "__class__":
            yield Hook(index, as_in_eager, "__class__", before=True)
        elif each.opname == "LOAD_CONST" and type(each.argval) is bool and instructions[index + 1].opname == "IS_OP":
            yield Hook(index, as_in_eager, "is", before=True)


def may_test_types(code: CodeType) -> bool:
    """Whether `type_tests` might find anything. This is much cheaper than disassembling the code."""
    return not names_in(code).isdisjoint(("type", "__class__")) or any(_IS in own.co_code[::2] for own in nested(code))


@contextlib.contextmanager
def classes_as_in_eager(
    is_models: Callable[[FrameType], bool], on_missing: Callable[[str, FrameType], None]
) -> Iterator[None]:
    """Give the model's code eager's `__class__`, on which `isinstance`, `match` and `singledispatch` fall back.

    `on_missing` is called with each attribute that the model asks for and that only eager's type has.
    """

    def attribute_of(kind: type, eager: type) -> Any:
        fetch: Any = kind.__getattribute__
        lacking = {name for name in dir(eager) if not hasattr(kind, name) and not name.startswith("_")}
        special = {"__class__", *(lacking if eager in (int, float, bool) else ())}

        def attribute(self: object, name: str) -> Any:
            if name in special and is_exporting() and is_models(sys._getframe(1)):
                if name == "__class__":
                    return eager
                on_missing(name, sys._getframe(1))
            return fetch(self, name)

        return attribute

    with contextlib.ExitStack() as undo:
        for kind, eager in _eager_types().items():
            undo.enter_context(patched(kind, "__getattribute__", attribute_of(kind, eager)))
        yield
