"""Errors that the model catches while it is traced. Its handler belongs in the program only if eager runs it too."""

import ast
import functools
import linecache
import re
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch

from recexport.capture.errors.diagnosis import is_limit_of_tracing
from recexport.capture.python.bytecode import instructions_of
from recexport.capture.python.frames import Owner, Stack, owner_of, package_of
from recexport.capture.tracing.substitution import substitutes_in_export
from recexport.ops.errors import ExportError

_TRACED_VALUE = re.compile(r"Sym(Int|Float|Bool)|Fake|Listed|Pieces|Reading|ndarray|\b(s|u|zu?f)\d+\b")
_PYTHONS_OWN = (LookupError, AttributeError, ImportError, NameError, OSError, ZeroDivisionError)


class Caught(NamedTuple):
    """An error, and the stack from the innermost of the user's frames that it reached."""

    error: Exception
    stack: Stack

    @property
    def event(self) -> tuple[type, str, int]:
        """A key for the error that is the same whether a trace or an eager run raises it."""
        frame, line = self.stack[-1]
        return type(self.error), frame.f_code.co_filename, line

    def is_same_in_eager(self) -> bool | None:
        """Whether eager raises it too. None if only running the model can tell."""
        said, is_installed = str(self.error), package_of(self.event[1]) is not None
        if is_installed and isinstance(self.error, TypeError) and "unhashable" in said:
            return True  # as einops does, a library passes over its cache for a size that varies
        if self._is_raised_by_the_model():
            return True
        if is_limit_of_tracing(self.error):
            return False
        frames = [frame for frame, _ in traceback.walk_tb(self.error.__traceback__)]
        if _TRACED_VALUE.search(said) or any(frame.f_code.co_name == "__torch_function__" for frame in frames):
            return None
        return True if isinstance(self.error, _PYTHONS_OWN) else None

    def _is_raised_by_the_model(self) -> bool:
        last = self.error.__traceback__
        while last and last.tb_next:
            last = last.tb_next
        if last is None or owner_of((code := last.tb_frame.f_code).co_filename) is not Owner.USER:
            return False
        return any(each.offset == last.tb_lasti and each.opname == "RAISE_VARARGS" for each in instructions_of(code))

    def refusal(self, where: str | None) -> ExportError:
        said = str(self.error).strip().partition("\n")[0][:100]
        error = ExportError(
            f"the model catches an error that tracing causes ({type(self.error).__name__}: {said}), so a program "
            "would run its handler where eager does not",
            where=where,
            hint="take this line out of the `try` to see why it cannot be traced; "
            'or use torch.compile(model, backend="recexport")',
        )
        error.__context__ = self.error
        return error


@functools.lru_cache(maxsize=64)
def handled_lines(source: str) -> frozenset[int]:
    """The numbers of the lines inside a `try` that has a handler which does not end by raising."""
    try:
        tries = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Try)]
    except SyntaxError:
        return frozenset()
    bodies = [node.body for node in tries if not all(isinstance(each.body[-1], ast.Raise) for each in node.handlers)]
    return frozenset(line for body in bodies for line in range(body[0].lineno, (body[-1].end_lineno or 0) + 1))


def is_in_a_try(frame: FrameType) -> bool:
    """Whether the frame's line has a handler around it that does not end by raising."""
    return frame.f_lineno in handled_lines("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))


def _may_catch_a_division_by_zero(frame: FrameType) -> bool:
    if owner_of(frame.f_code.co_filename) is not Owner.USER:
        return False
    is_named = not {"ZeroDivisionError", "ArithmeticError"}.isdisjoint(frame.f_code.co_names)
    return is_named or is_in_a_try(frame)


def divide(usual: Callable[[Any, Any], Any], is_reflected: bool, number: Any, other: Any) -> Any:
    """Divide, with a guard on whether the divisor is 0, since eager then raises and may run a handler."""
    divisor = number if is_reflected else other
    is_symbolic = isinstance(divisor, torch.SymInt | torch.SymFloat)
    if is_symbolic and _may_catch_a_division_by_zero(sys._getframe(2)) and divisor == 0:
        raise ZeroDivisionError("division by zero")
    return usual(number, other)


for _kind in (torch.SymInt, torch.SymFloat):
    for _name in ("truediv", "floordiv", "mod"):
        for _side in ("", "r"):
            if _usual := getattr(_kind, _method := f"__{_side}{_name}__", None):
                substitutes_in_export(_kind, _method)(functools.partial(divide, _usual, bool(_side)))
