"""The private parts of torch's shape machinery that the cut and its back ends rely on: hints, and their guards."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.utils import _pytree as pytree

from recexport.internals import FakeCopier, is_fake, is_from_data
from recexport.ops.shortcuts import value_within


def new_fake_mode() -> FakeTensorMode:
    """In it, a tensor takes no memory."""
    return FakeTensorMode()


def hints_in(mode: FakeTensorMode) -> dict[sympy.Symbol, int]:
    """The number that a compiler takes each size for, when it must choose. A size from the data has none."""
    hints = mode.shape_env.backed_var_to_val if mode.shape_env else {}
    return {symbol: int(hint) for symbol, hint in hints.items() if isinstance(hint, sympy.Integer)}


def guards_in(mode: FakeTensorMode) -> list[sympy.Basic]:
    """What the traces so far have assumed of sizes because it held for their hints."""
    return [guard.expr for guard in mode.shape_env.guards] if mode.shape_env else []


def unchecked_bounds(mode: FakeTensorMode, ranges: Mapping[sympy.Expr, Any]) -> list[sympy.Basic]:
    """The inequalities that the traces so far have assumed, and that do not follow from these ranges."""
    claims = dict.fromkeys(mode.shape_env.replace(guard) for guard in guards_in(mode))  # type: ignore[union-attr]
    bounds = (claim for claim in claims if isinstance(claim, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge))
    return [bound for bound in bounds if value_within(bound, ranges) is not sympy.true]


def forget_guards(mode: FakeTensorMode, ranges: Mapping[sympy.Expr, Any]) -> None:
    """Drop all that the mode assumes of sizes but their equations and these ranges, which each call checks.

    Copy the mode before tracing in it: it has cached answers.
    """
    if (shapes := mode.shape_env) is None:
        return
    shapes.guards[:] = [guard for guard in shapes.guards if isinstance(guard.expr, sympy.Eq)]
    shapes.axioms = {claim: truth for claim, truth in shapes.axioms.items() if is_from_data(claim)}
    for guard in shapes.guards:
        shapes.axioms.update(shapes.get_implications(guard.expr))
    shapes.var_to_range |= {symbol: ranges[symbol] for symbol in shapes.backed_var_to_val if symbol in ranges}


class HintingCopier(FakeCopier):
    """Copies fake values into a mode in which sizes have other hints."""

    def __init__(self, mode: FakeTensorMode, hints: Mapping[sympy.Symbol, int]) -> None:
        super().__init__(mode)
        known = self._shapes.backed_var_to_val
        known |= {symbol: sympy.Integer(hint) for symbol, hint in hints.items() if symbol in known}
        for symbol, size in self._shapes.replacements.items():
            if symbol in known and (hint := size.xreplace(known)).is_Integer:
                known[symbol] = hint

    def __call__(self, found: Any) -> Any:
        if isinstance(found, torch.SymInt | torch.SymFloat | torch.SymBool):
            node = found.node
            if (key := (type(found), node._expr)) not in self._numbers:
                self._numbers[key] = type(found)(SymNode(node._expr, self._shapes, node.pytype, None, node.constant))
        return super().__call__(found)


def without_guards(fakes: Any, is_needless: Callable[[sympy.Basic], bool]) -> contextlib.AbstractContextManager[Any]:
    """Evaluate guards from the hints as usual, but do not record the needless ones.

    torch would take `size > 1` for a fact from then on, and simplify `min(size, 2)` to 2.
    """
    fake = next(filter(is_fake, pytree.tree_leaves(fakes)), None)
    if fake is None or (shapes := fake.fake_mode.shape_env) is None:
        return contextlib.nullcontext()
    evaluate = shapes.evaluate_expr

    def answered(claim: sympy.Basic, *args: Any, **kwargs: Any) -> Any:
        if claim.free_symbols and not isinstance(claim, sympy.Expr):
            with shapes.suppress_guards():
                answer = evaluate(claim, *args, **kwargs)
            if is_needless(claim if answer else sympy.Not(claim)):
                return answer
        return evaluate(claim, *args, **kwargs)

    return mock.patch.object(shapes, "evaluate_expr", answered)
