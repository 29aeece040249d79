"""The Python function of a program that is not wholly native: it calls the plan's functions, and torch for the rest."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from recexport.backends.native.plan.views import Fields
from recexport.files.code import dump_code, parse_code
from recexport.ir.limits import SIZE_CHECKS
from recexport.ir.nodes import Target, argument, is_call, operand
from recexport.ir.partition import Run
from recexport.ops import fused

aten = torch.ops.aten


def call_native(functions: Sequence[Run], number: int, *inputs: Tensor) -> Sequence[Tensor]:
    return functions[number](*inputs)


def _check(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


# A region's result has its own strides, which a view might not allow. The others spare the dispatcher.
_REPLACEMENTS: dict[Target | str, Target] = {
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
    aten._assert_scalar.default: _check,
}
# What saved code may call beside operators, by the names that plans hold.
_OURS: dict[str, Callable[..., Any]] = {
    "call_native": call_native,
    **{each.__name__: each for each in SIZE_CHECKS},
    **{record.reference.__name__: record.reference for record in fused.RECORDS.values() if record.may_be_saved},
}


def _executable(module: fx.GraphModule) -> Callable[..., Any]:
    code = fx.Graph()
    code.output(code.graph_copy(module.graph, {}))
    for node in code.nodes:
        if is_call(node, aten.sym_size.int):
            node.args, node.kwargs = (operand(node), argument(node, "dim")), {}
            node.op, node.target = "call_method", "size"
        elif node.op == "call_function":
            node.target = _REPLACEMENTS.get(node.target, node.target)
    return fx.GraphModule(module, code).forward


class Residual:
    """Two FX graphs. `fold` computes constants from the named `weights`, once.

    `body` runs on each call, and takes the plan's functions, those constants and the inputs.
    """

    def __init__(self, weights: list[str], fold: fx.GraphModule, body: fx.GraphModule) -> None:
        self._weights, self._code = weights, {"fold": fold, "body": body}
        self._fold, self._body = _executable(fold), _executable(body)

    def bind(self, functions: Sequence[Run], weights: dict[str, Tensor]) -> Run:
        return functools.partial(self._body, functions, *self._fold(*(weights[name] for name in self._weights)))

    def fields(self) -> Fields:
        return {"weights": self._weights, **{name: dump_code(code, _OURS) for name, code in self._code.items()}}

    @staticmethod
    def from_fields(fields: Fields) -> "Residual":
        return Residual(fields["weights"], parse_code(fields["fold"], _OURS), parse_code(fields["body"], _OURS))
