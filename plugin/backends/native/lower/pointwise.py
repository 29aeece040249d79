"""Pointwise operators, as the functions of kernels/pointwise.h. Booleans and small integers are floats there."""

from collections.abc import Callable
from typing import Any

import torch

from recexport.backends.native.emitter import View
from recexport.backends.native.region import LOWERINGS, Builder, lowers
from recexport.ir.nodes import argument, value
from recexport.ir.rows import FILLS

aten = torch.ops.aten
# A formula is an operand, a number, or a tuple of a function's name and its formulas.
Formula = Any
POWERS: dict[float, Callable[[Any], Formula]] = {
    2: lambda x: ("mul", x, x),
    3: lambda x: ("mul", ("mul", x, x), x),
    0.5: lambda x: ("sqrt", x),
    -0.5: lambda x: ("div", 1, ("sqrt", x)),
    -1: lambda x: ("div", 1, x),
}


def _scaled(x: Any, factor: float) -> Formula:
    return x if factor == 1 else ("mul", x, factor)


def _clamped(x: Any, min: Any = None, max: Any = None) -> Formula:
    x = x if min is None else ("maximum", x, min)
    return x if max is None else ("minimum", x, max)


def _named(function: str) -> Callable[..., Formula]:
    return lambda *operands: (function, *operands)


_SAME_NAME = "neg abs relu exp sigmoid silu tanh erf sqrt log log1p mul div maximum minimum eq ne lt le gt ge where"
_FORMULAS: dict[str, Callable[..., Formula]] = {
    **{name: _named(name) for name in _SAME_NAME.split()},
    "add": lambda x, y, alpha=1: ("add", x, _scaled(y, alpha)),
    "sub": lambda x, y, alpha=1: ("sub", x, _scaled(y, alpha)),
    "rsub": lambda x, y, alpha=1: ("sub", y, _scaled(x, alpha)),
    "addcmul": lambda x, y, z, value=1: ("muladd", _scaled(y, value), z, x),
    "square": POWERS[2],
    "rsqrt": POWERS[-0.5],
    "reciprocal": POWERS[-1],
    "pow": lambda x, exponent: POWERS[exponent](x),
    "clamp": _clamped,
    "clamp_min": _named("maximum"),
    "clamp_max": _named("minimum"),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamped(x, min_val, max_val),
    "leaky_relu": lambda x, negative_slope=0.01: ("prelu", x, negative_slope),
    "_prelu_kernel": _named("prelu"),
    "gelu": lambda x, approximate="none": ("gelu" if approximate == "none" else "gelu_tanh", x),
    "masked_fill": lambda x, mask, filler: ("where", mask, filler, x),
    "logical_not": lambda x: ("eq", x, 0),
}
# These have this meaning only for booleans.
LOGIC: dict[str, Callable[..., Formula]] = {
    "bitwise_not": _FORMULAS["logical_not"],
    **dict.fromkeys(("bitwise_and", "logical_and", "__and__"), _named("mul")),
    **dict.fromkeys(("bitwise_or", "logical_or", "__or__"), _named("maximum")),
}
_OVERLOADS = ("default", "Tensor", "Scalar", "self", "ScalarSelf", "ScalarOther", "Tensor_Scalar")


def _evaluate(builder: Builder, formula: Formula, out: View | None = None) -> View:
    if not isinstance(formula, tuple):
        return builder.view(formula)
    function, *operands = formula
    return builder.emit.map(function, *(_evaluate(builder, operand) for operand in operands), out=out)


def pointwise(builder: Builder, node: Any) -> View:
    formula = (_FORMULAS | LOGIC)[node.target.overloadpacket.__name__]
    return _evaluate(builder, formula(*node.args, **node.kwargs), builder.out(node))


for _name in (*_FORMULAS, *LOGIC):
    _packet = getattr(aten, _name)
    _known = [
        name for name in _packet.overloads() if name in _OVERLOADS and (_name != "pow" or name == "Tensor_Scalar")
    ]
    LOWERINGS.update({getattr(_packet, name): pointwise for name in _known})


@lowers(aten._to_copy.default, aten.clone.default, aten.alias.default, aten.detach.default)
def convert(builder: Builder, node: Any) -> View:
    if value(node).dtype == torch.bool and value(node.args[0]).dtype != torch.bool:
        return _evaluate(builder, ("ne", node.args[0], 0), builder.out(node))
    return builder.view(node.args[0])


@lowers(*FILLS)
def fill(builder: Builder, node: Any) -> View:
    builder.view(node.args[0])  # it may be the only input that has the number of samples
    number = 1.0 if node.target is aten.ones_like.default else argument(node, "fill_value") or 0.0
    return builder.emit.constant(torch.tensor(number, dtype=value(node).dtype, device="cpu")).expand(
        builder.shape(node)
    )
