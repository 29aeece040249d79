"""Symbolic floats, such as `0.7 * x.size(1)` and `x.max().item()`, made to behave as Python's do.

torch reorders their arithmetic, keeps `ceil(n / 4)` in floats, and assumes some checks without asserting them.
"""

import sys
import traceback
from typing import Any

import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from recexport.capture.errors.diagnosis import users_frame
from recexport.capture.sizes.guards import is_checked_by_the_model, required_answer
from recexport.capture.tracing.substitution import stock, substitutes_in_export
from recexport.internals import expression_of, is_from_data, is_never_asserted

_guard_bool, _expect_true = stock(SymNode.guard_bool), stock(SymNode.expect_true)
_true_divide = stock(torch.SymInt.__truediv__)


def _assert_as_tensor(claim: SymNode, required: bool) -> None:
    holds = torch.sym_ite(torch.SymBool(claim), int(required), int(not required))
    frame = users_frame([frame for frame, _ in traceback.walk_stack(sys._getframe())])
    where = f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
    torch._assert_async(torch.scalar_tensor(holds, dtype=torch.int64) == 1, f"the check{where} does not hold")


@substitutes_in_export(SymNode, "guard_bool")
def _tested(claim: SymNode, file: str, line: int) -> bool:
    required = required_answer(claim.expr, None) if claim.is_bool() and is_from_data(claim.expr) else None
    if required is not None and is_never_asserted(claim.expr if required else ~claim.expr):
        _assert_as_tensor(claim, required)
    return _guard_bool(claim, file, line)


@substitutes_in_export(SymNode, "expect_true")
def _checked(claim: SymNode, file: str, line: int) -> bool:
    if is_never_asserted(claim.expr) and is_checked_by_the_model():
        _assert_as_tensor(claim, True)
    return _expect_true(claim, file, line)


def _opaque(number: SymNode) -> SymNode:
    """`number`, in a form that sympy does not look into. To divide by 1 changes no float."""
    is_compound = number.is_float() and (number.expr.is_Add or number.expr.is_Mul) and not is_from_data(number.expr)
    return number.float_truediv(number.wrap_float(1.0)) if is_compound else number


def _keep_order(name: str) -> None:
    """sympy would turn `n - 0.3 * n` into `0.7 * n`. At 90, `int` of the first is 63, and of the second 62."""
    usual = stock(getattr(SymNode, name))

    @substitutes_in_export(SymNode, name)
    def in_order(one: SymNode, two: SymNode) -> SymNode:
        return usual(_opaque(one), _opaque(two))


@substitutes_in_export(torch.SymInt, "__truediv__")
def _divided(size: torch.SymInt, divisor: Any) -> Any:
    """A quotient of whole numbers remembers them, so that rounding it can stay in whole numbers."""
    quotient = _true_divide(size, divisor)
    if isinstance(quotient, torch.SymFloat) and isinstance(divisor, int | torch.SymInt):
        vars(quotient)["whole_operands"] = size, divisor
    return quotient


def _round_exactly(name: str) -> None:
    usual = stock(getattr(torch.SymFloat, f"__{name}__"))

    @substitutes_in_export(torch.SymFloat, f"__{name}__")
    def rounded(number: torch.SymFloat) -> Any:
        size, divisor = vars(number).get("whole_operands", (-1, -1))
        if statically_known_true(size >= 0) and statically_known_true(divisor > 0):
            return (size + divisor - 1) // divisor if name == "ceil" else size // divisor
        if name == "trunc" or not is_from_data(expression_of(number)):
            return usual(number)
        return getattr(torch.scalar_tensor(number, dtype=torch.float64), name)().long().item()  # type: ignore[arg-type]


for _name in ("add", "sub", "mul"):
    _keep_order(_name)
for _name in ("ceil", "floor", "trunc"):
    _round_exactly(_name)
