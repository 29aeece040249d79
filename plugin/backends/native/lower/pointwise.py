"""Pointwise operators, as formulas over the functions of kernels/pointwise.h."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from recexport.backends.native.lower.dtypes import why_not_float, why_not_logic, why_not_readable, why_not_selection
from recexport.backends.native.region import Builder
from recexport.backends.native.registry import WhyNot, lowers
from recexport.backends.native.views import View
from recexport.ir.nodes import argument, dtype_of, operand
from recexport.ir.rows import FILLS, Rowwise

aten = torch.ops.aten
_OVERLOADS = ("default", "Tensor", "Scalar", "self", "ScalarSelf", "ScalarOther")


class Call(NamedTuple):
    function: str
    operands: tuple["Formula", ...]


Formula = Call | fx.Node | float


def _call(function: str, *operands: Formula) -> Call:
    return Call(function, operands)


def _kernel(function: str) -> Callable[..., Call]:
    return functools.partial(_call, function)


def _evaluate(builder: Builder, formula: Formula, out: View | None = None) -> View:
    if not isinstance(formula, Call):
        return builder.view(formula)
    return builder.emit.map(formula.function, *(_evaluate(builder, each) for each in formula.operands), out=out)


def _pointwise(packet: Any, formula: Callable[..., Formula], why_not: WhyNot = why_not_float) -> None:
    """Register an operator's ordinary overloads. `formula` takes the operator's own arguments."""

    @lowers(*(getattr(packet, name) for name in packet.overloads() if name in _OVERLOADS), why_not=why_not)
    def lower(builder: Builder, node: fx.Node) -> View:
        return _evaluate(builder, formula(*node.args, **node.kwargs), builder.out(node))


def _scaled(x: Formula, factor: float) -> Formula:
    return x if factor == 1 else _call("mul", x, factor)


def _clamped(x: Formula, min: Formula | None = None, max: Formula | None = None) -> Formula:
    x = x if min is None else _call("maximum", x, min)
    return x if max is None else _call("minimum", x, max)


def _cast(x: fx.Node | float, dtype: torch.dtype) -> Formula:
    """Convert as torch does. A float tensor never gets here for an integer type: `why_not_selection` refuses it."""
    if not isinstance(x, fx.Node):
        return bool(x) if dtype == torch.bool else x if dtype.is_floating_point else int(x)
    return _call("ne", x, 0) if dtype == torch.bool and dtype_of(x) != torch.bool else x


_POWERS: dict[float, Callable[[Formula], Formula]] = {
    1: lambda x: x,
    2: lambda x: _call("mul", x, x),
    3: lambda x: _call("mul", _call("mul", x, x), x),
    0.5: lambda x: _call("sqrt", x),
    -0.5: lambda x: _call("div", 1, _call("sqrt", x)),
    -1: lambda x: _call("div", 1, x),
}

_pointwise(aten.neg, _kernel("neg"))
_pointwise(aten.abs, _kernel("abs"))
_pointwise(aten.exp, _kernel("exp"))
_pointwise(aten.erf, _kernel("erf"))
_pointwise(aten.log, _kernel("log"))
_pointwise(aten.log1p, _kernel("log1p"))
_pointwise(aten.sqrt, _kernel("sqrt"))
_pointwise(aten.rsqrt, _POWERS[-0.5])
_pointwise(aten.square, _POWERS[2])
_pointwise(aten.reciprocal, _POWERS[-1])
_pointwise(aten.mul, _kernel("mul"))
_pointwise(aten.div, _kernel("div"))
_pointwise(aten.add, lambda x, y, alpha=1: _call("add", x, _scaled(y, alpha)))
_pointwise(aten.sub, lambda x, y, alpha=1: _call("sub", x, _scaled(y, alpha)))
_pointwise(aten.rsub, lambda x, y, alpha=1: _call("sub", y, _scaled(x, alpha)))
_pointwise(aten.addcmul, lambda x, y, z, value=1: _call("muladd", _scaled(y, value), z, x))

_pointwise(aten.relu, _kernel("relu"))
_pointwise(aten.sigmoid, _kernel("sigmoid"))
_pointwise(aten.silu, _kernel("silu"))
_pointwise(aten.tanh, _kernel("tanh"))
_pointwise(aten._prelu_kernel, _kernel("prelu"))
_pointwise(aten.leaky_relu, lambda x, negative_slope=0.01: _call("prelu", x, negative_slope))
_pointwise(aten.hardtanh, lambda x, min_val=-1, max_val=1: _clamped(x, min_val, max_val))
_pointwise(aten.gelu, lambda x, approximate="none": _call("gelu" if approximate == "none" else "gelu_tanh", x))

_pointwise(aten.maximum, _kernel("maximum"), why_not_selection)
_pointwise(aten.minimum, _kernel("minimum"), why_not_selection)
_pointwise(aten.clamp, _clamped, why_not_selection)
_pointwise(aten.clamp_min, _kernel("maximum"), why_not_selection)
_pointwise(aten.clamp_max, _kernel("minimum"), why_not_selection)
_pointwise(aten.where, _kernel("where"), why_not_selection)
_pointwise(
    aten.masked_fill, lambda x, mask, value: _call("where", mask, _cast(value, dtype_of(x)), x), why_not_selection
)

_pointwise(aten.eq, _kernel("eq"), why_not_readable)
_pointwise(aten.ne, _kernel("ne"), why_not_readable)
_pointwise(aten.lt, _kernel("lt"), why_not_readable)
_pointwise(aten.le, _kernel("le"), why_not_readable)
_pointwise(aten.gt, _kernel("gt"), why_not_readable)
_pointwise(aten.ge, _kernel("ge"), why_not_readable)
_pointwise(aten.logical_not, lambda x: _call("eq", x, 0), why_not_readable)

_pointwise(aten.bitwise_not, lambda x: _call("eq", x, 0), why_not_logic)
for _and in (aten.bitwise_and, aten.logical_and, aten.__and__):
    _pointwise(_and, _kernel("mul"), why_not_logic)
for _or in (aten.bitwise_or, aten.logical_or, aten.__or__):
    _pointwise(_or, _kernel("maximum"), why_not_logic)


def _why_not_power(node: fx.Node, rows: Rowwise) -> str | None:
    exponent = argument(node, "exponent")
    return why_not_float(node, rows) if exponent in _POWERS else f"its exponent is {exponent}"


@lowers(aten.pow.Tensor_Scalar, why_not=_why_not_power)
def power(builder: Builder, node: fx.Node) -> View:
    return _evaluate(builder, _POWERS[argument(node, "exponent")](operand(node)), builder.out(node))


@lowers(aten._to_copy.default, aten.clone.default, aten.alias.default, aten.detach.default, why_not=why_not_selection)
def convert(builder: Builder, node: fx.Node) -> View:
    formula = _cast(operand(node), dtype_of(node))
    return _evaluate(builder, formula, builder.out(node) if isinstance(formula, Call) else None)


@lowers(*FILLS, why_not=why_not_selection)
def fill(builder: Builder, node: fx.Node) -> View:
    builder.view(operand(node))  # it may be the only input that has the number of samples
    is_full = node.target is aten.full_like.default
    number = argument(node, "fill_value") if is_full else float(node.target is aten.ones_like.default)
    return _evaluate(builder, _cast(number, dtype_of(node))).expand(builder.shape(node))
