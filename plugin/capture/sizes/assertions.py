"""Recognising the model's own checks, `assert` and `if ...: raise`, from its source or else its bytecode."""

import ast
import functools
import linecache
from collections.abc import Iterator
from types import FrameType

from recexport.capture.python.bytecode import instructions_of, required_truth
from recexport.capture.python.handlers import handled_lines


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


def checked_parts(frame: FrameType) -> list[tuple[bool, bool]]:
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
