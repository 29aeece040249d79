"""The guards of a trace, which are its assumptions about sizes, and which code made each. `policy.py` judges them."""

import enum
import sys
import traceback
from dataclasses import dataclass
from types import FrameType

import sympy
import torch
from torch import nn
from torch.fx.experimental.sym_node import SymNode

from recexport.capture.errors.diagnosis import Code, locate, users_frame
from recexport.capture.python.handlers import divide
from recexport.capture.python.types import as_in_eager
from recexport.capture.sizes.assertions import checked_parts
from recexport.ir.source import is_machinery

# Methods of a tensor that give Python one of its values, or one for each row.
TESTS = ("__bool__", "is_nonzero", "equal", "allclose", "__contains__")
_CONVERSIONS = ("__int__", "__index__", "__float__", "__iter__", "unbind", "tolist")
_ASKING_FOR_THE_MODEL = (as_in_eager.__code__, divide.__code__)
_SPECIALISING = (SymNode.guard_int.__code__, SymNode.guard_float.__code__)


class Kind(enum.Enum):
    OPERATOR = enum.auto()  # an operator checks its operands, or chooses between two equal ways
    CHECK = enum.auto()  # the model raises otherwise
    BRANCH = enum.auto()  # the model's Python chooses
    SQUEEZE = enum.auto()  # a rank depends on it
    CONVERSION = enum.auto()  # the model's Python wants a plain number


@dataclass
class Guard:
    condition: sympy.Basic
    kind: Kind
    function: str | None  # the name of the torch function that the model was calling
    where: str | None
    stack_trace: str  # as a node holds it
    code: Code | None  # the model's function at that line
    specialises: bool = False  # whether a size was turned into a plain number, by the model or by an operator


def _asker(frames: list[FrameType]) -> tuple[FrameType | None, str | None]:
    """The Python frame that asks about a size, if any does, and the method by which it asks."""
    for frame in frames:
        name = frame.f_code.co_name if frame.f_code.co_filename == torch.__file__ else None
        if name in ("__bool__", *_CONVERSIONS) and (caller := frame.f_back):
            # One such method may call another, as `SymFloat.__int__` calls `SymInt.__int__`.
            if caller.f_code.co_filename != torch.__file__ or caller.f_code.co_name not in ("__bool__", *_CONVERSIONS):
                return caller, name
        elif name in ("_check", "_check_value", "_check_index", "_check_is_size"):
            return frame.f_back, "_check"
    return None, None


def _question(function: str | None) -> tuple[FrameType | None, str | None]:
    """As `_asker`, for the current stack. What helpers and NumPy ask on the model's behalf counts as the model's."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    if function in (*TESTS, *_CONVERSIONS):
        return users_frame(frames), function
    asker, method = _asker(frames)
    if asker is not None and asker.f_code in _ASKING_FOR_THE_MODEL:
        return users_frame(frames), method
    if asker is not None and asker.f_code is torch._assert.__code__:
        return next((frame for frame in frames if not is_machinery(frame.f_code.co_filename)), None), "_check"
    if asker is not None and asker.f_globals.get("__name__", "").startswith("numpy."):
        return users_frame(frames), "__index__"
    return asker, method


def guard_here(condition: sympy.Basic, function: str | None, paths: dict[nn.Module, str]) -> Guard:
    """The guard for a condition that is being assumed now. `function` is the torch function that is running, if any."""
    asker, method = _question(function)
    if asker is None or is_machinery(asker.f_code.co_filename):
        kind = Kind.OPERATOR
    elif method in _CONVERSIONS:
        kind = Kind.CONVERSION
    else:
        kind = Kind.CHECK if method == "_check" or checked_parts(asker) else Kind.BRANCH
    stack = list(traceback.walk_stack(sys._getframe(1)))
    where, frame = locate(reversed(stack), paths), users_frame([frame for frame, _ in stack])
    specialises = any(each.f_code in _SPECIALISING for each, _ in stack)
    if frame is None:
        return Guard(condition, kind, function, where, "", None, specialises)
    line = "".join(traceback.StackSummary.extract([(frame, frame.f_lineno)]).format())
    return Guard(condition, kind, function, where, line, Code.of(frame), specialises)


def required_answer(claim: sympy.Basic, function: str | None) -> bool | None:
    """The answer without which the code that asks would raise, if it is a check."""
    asker, method = _question(function)
    parts = checked_parts(asker) if asker is not None and method in ("__bool__", *TESTS) else []
    answers = set()
    for is_unequal, passes in parts:
        # Tuples that are compared by != ask each pair of sizes by ==.
        answers.add(passes != (is_unequal and isinstance(claim, sympy.Eq) and function not in TESTS))
    return answers.pop() if len(answers) == 1 else None


def is_checked_by_the_model() -> bool:
    """Whether the model's own code is calling `torch._check`."""
    asker, method = _question(None)
    return method == "_check" and asker is not None and not is_machinery(asker.f_code.co_filename)


def is_asked_by_an_operator(function: str | None) -> bool:
    """Whether the current question about a size comes from torch's operators or layers, and not from the model."""
    asker, _ = _question(function)
    if function is not None:
        return function not in (*TESTS, *_CONVERSIONS) and (asker is None or is_machinery(asker.f_code.co_filename))
    return asker is not None and asker.f_globals.get("__name__", "").startswith("torch.nn.")
