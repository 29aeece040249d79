"""What a trace assumed about sizes, who asked, and whether a valid request could make it false."""

import ast
import enum
import functools
import linecache
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

import sympy
import torch
from torch import nn

from recexport.capture.errors.diagnosis import Code, locate, users_frame
from recexport.capture.python.bytecode import instructions_of, required_truth
from recexport.capture.python.handlers import divide, handled_lines
from recexport.capture.python.types import as_in_eager
from recexport.ir.source import is_machinery

# Methods of a tensor that give Python one of its values, or one for each row.
_READS = ("__bool__", "is_nonzero", "equal", "allclose", "__contains__")
_CONVERSIONS = ("__int__", "__index__", "__float__", "__iter__", "unbind", "tolist")
_ASKING_FOR_THE_MODEL = (as_in_eager.__code__, divide.__code__)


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
    function: str | None  # of torch's, which the model was calling
    where: str | None
    stack_trace: str  # as a node holds it
    code: Code | None  # the model's, there


@functools.lru_cache(maxsize=64)
def _checks_in(source: str) -> list[tuple[ast.expr, bool]]:
    """The test of each `assert` and each `if ...: raise`, and the value for which it does not raise."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return []
    handled = handled_lines(source)  # a check whose error the model catches is a branch
    nodes = [node for node in nodes if getattr(node, "lineno", None) not in handled]
    raising = [node for node in nodes if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)]
    return [(node.test, True) for node in nodes if isinstance(node, ast.Assert)] + [(n.test, False) for n in raising]


def _parts(test: ast.expr, passes: bool) -> Iterator[tuple[ast.expr, bool] | None]:
    """The value that each part of a test must have. None stands for parts that leave a choice."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _parts(test.operand, not passes)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == passes:
        for part in test.values:
            yield from _parts(part, passes)
    else:
        choices = (ast.BoolOp, ast.IfExp, ast.In, ast.NotIn, ast.GeneratorExp)
        is_chain = isinstance(test, ast.Compare) and len(test.ops) > 1 and not passes
        yield None if is_chain or any(isinstance(node, choices) for node in ast.walk(test)) else (test, passes)


def _is_unequal(test: ast.expr) -> bool:
    return isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.NotEq)


def _checked_parts(frame: FrameType) -> list[tuple[bool, bool]]:
    """For each part of the check that the frame is in: whether it compares by !=, and the value that it must have."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    if not source:  # as in a console
        current = next(each for each in instructions_of(frame.f_code) if each.offset >= frame.f_lasti)
        passes, is_unequal = required_truth(frame), current.argval == "!="
        may_compare_tuples = current.opname == "COMPARE_OP" and current.argval in ("==", "!=")
        leaves_a_choice = current.opname == "CONTAINS_OP" or (may_compare_tuples and passes == is_unequal)
        return [] if passes is None or leaves_a_choice else [(is_unequal, passes)]
    for test, passes in _checks_in(source):
        if test.lineno <= frame.f_lineno <= (test.end_lineno or test.lineno):
            parts = list(_parts(test, passes))
            return [(_is_unequal(part[0]), part[1]) for part in parts if part] if all(parts) else []
    return []


def _asker(frames: list[FrameType]) -> tuple[FrameType | None, str | None]:
    """The Python frame that wants to know, if any does, and the method by which it asks."""
    for frame in frames:
        name = frame.f_code.co_name if frame.f_code.co_filename == torch.__file__ else None
        if (
            name in ("__bool__", *_CONVERSIONS)
            and frame.f_back
            and frame.f_back.f_code is not torch.SymInt.__bool__.__code__
        ):
            return frame.f_back, name
        if name in ("_check", "_check_value", "_check_index", "_check_is_size"):
            return frame.f_back, "_check"
    return None, None


def _question(function: str | None) -> tuple[FrameType | None, str | None]:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    if function in (*_READS, *_CONVERSIONS):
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
    """`condition`, as it is being assumed, during a call of torch's `function` or outside any."""
    asker, method = _question(function)
    if asker is None or is_machinery(asker.f_code.co_filename):
        kind = Kind.OPERATOR
    elif method in _CONVERSIONS:
        kind = Kind.CONVERSION
    else:
        kind = Kind.CHECK if method == "_check" or _checked_parts(asker) else Kind.BRANCH
    stack = list(traceback.walk_stack(sys._getframe(1)))
    where, frame = locate(reversed(stack), paths), users_frame([frame for frame, _ in stack])
    if frame is None:
        return Guard(condition, kind, function, where, "", None)
    line = "".join(traceback.StackSummary.extract([(frame, frame.f_lineno)]).format())
    return Guard(condition, kind, function, where, line, Code.of(frame))


def required_answer(claim: sympy.Basic, function: str | None) -> bool | None:
    """The answer without which the code that asks would raise, if it is a check."""
    asker, method = _question(function)
    parts = _checked_parts(asker) if asker is not None and method in ("__bool__", *_READS) else []
    answers = set()
    for is_unequal, passes in parts:
        # Tuples that are compared by != ask each pair of sizes by ==.
        answers.add(passes != (is_unequal and isinstance(claim, sympy.Eq) and function not in _READS))
    return answers.pop() if len(answers) == 1 else None


def is_checked_by_the_model() -> bool:
    """Whether its own code is calling `torch._check`."""
    asker, method = _question(None)
    return method == "_check" and asker is not None and not is_machinery(asker.f_code.co_filename)


def is_asked_by_an_operator(function: str | None) -> bool:
    asker, _ = _question(function)
    if function is not None:
        return function not in (*_READS, *_CONVERSIONS) and (asker is None or is_machinery(asker.f_code.co_filename))
    return asker is not None and asker.f_globals.get("__name__", "").startswith("torch.nn.")
