"""Patches to torch's private shape machinery, for sizes that are clamped or rounded, as those of slices are."""

import contextlib
import contextvars
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import fx
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.functions import Max, Min
from torch.utils._sympy.reference import PythonReferenceAnalysis

from recexport.ops.shortcuts import ROUNDINGS

_stock_has_hint = SymNode.has_hint
_ignores_layouts = contextvars.ContextVar("ignores_layouts", default=False)


def _has_hint(size: SymNode) -> bool:
    """Tell torch's C++ that a clamped or rounded size has no value in the example.

    Whether `x[:, -20:]` is contiguous depends on the length. If all sizes have values, C++ guards on that. Otherwise it
    takes the general way, which is right for any layout. Python callers, which name the method, get the true answer.
    """
    if size.expr.is_number or "has_hint" in sys._getframe(1).f_code.co_names:
        return _stock_has_hint(size)
    if _ignores_layouts.get():
        return False
    # Every stride holds `Max(1, size)`, so that one does not count.
    is_derived = size.expr.has(Min, *ROUNDINGS) or any(1 not in most.args for most in size.expr.atoms(Max))
    return not is_derived and _stock_has_hint(size)


@contextlib.contextmanager
def layouts_ignored(is_on: bool) -> Iterator[None]:
    """Inside `derived_sizes`, guard on no tensor's contiguity. That may cost copies, so it is not the default."""
    token = _ignores_layouts.set(is_on)
    try:
        yield
    finally:
        _ignores_layouts.reset(token)


def _rounding(function: Callable[[Any], int]) -> Callable[[Any, object], Any]:
    def call(number: Any, dtype: object) -> Any:
        if isinstance(number, fx.Proxy):
            return number.tracer.create_proxy("call_function", function, (number,), {})
        return function(number)

    return call


_CALLS: dict[str, Any] = {
    "trunc_to_int": staticmethod(_rounding(math.trunc)),
    "floor_to_int": staticmethod(_rounding(math.floor)),
    "ceil_to_int": staticmethod(_rounding(math.ceil)),
    "round_to_int": staticmethod(_rounding(round)),
    "int_truediv": staticmethod(operator.truediv),
}
# Turns a size's expression back into Python's calls. torch's own class lacks the above, or cannot record them.
SizeArithmetic = type("SizeArithmetic", (PythonReferenceAnalysis,), dict(_CALLS))


@contextlib.contextmanager
def derived_sizes() -> Iterator[None]:
    with mock.patch.object(SymNode, "has_hint", _has_hint), mock.patch.multiple(PythonReferenceAnalysis, **_CALLS):
        yield
