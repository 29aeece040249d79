"""The model's checks on floats from the data, such as `x.max().item() <= 1`. torch assumes some and asserts nothing."""

import sys
import traceback

import torch
from torch.fx.experimental.sym_node import SymNode

from recexport.capture.errors.diagnosis import users_frame
from recexport.capture.sizes.guards import is_checked_by_the_model, required_answer
from recexport.capture.tracing.substitution import stock, substitutes_in_export
from recexport.internals import is_from_data, is_never_asserted

_guard_bool, _expect_true = stock(SymNode.guard_bool), stock(SymNode.expect_true)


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
