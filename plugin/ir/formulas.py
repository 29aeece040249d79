"""Each pointwise operator as a formula over the kernels' functions. Regions, whole tensors and attention all use it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from recexport.ir.nodes import INDEX_TYPES, Target, dtype_of, is_tensor, rank_of, value

aten = torch.ops.aten
_OVERLOADS = (
    *("default", "Tensor", "Scalar", "self", "ScalarSelf", "ScalarOther", "Tensor_mode", "Scalar_mode"),
    *("Tensor_Scalar", "Tensor_Tensor"),
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# kernels/operation.h has these for int64, and kernels/functions.h has all but the bitwise ones for float32.
_BITWISE = ("and", "or", "xor", "shift_left", "shift_right")
_OF_INTEGERS = (
    *(*COMPARISONS, *_BITWISE, "add", "sub", "mul", "abs", "minimum", "maximum", "where"),
    *("floor_div", "trunc_div", "remainder", "fmod"),
)
_OF_BOOLEANS = {"and": "mul", "or": "maximum", "xor": "ne", "add": "maximum"}
_OF_BOOLEANS |= {name: name for name in (*COMPARISONS, "mul", "minimum", "maximum", "where")}


class Call(NamedTuple):
    function: str
    operands: tuple[Any, ...]  # calls, nodes and numbers


class Definition(NamedTuple):
    formula: Callable[..., Any]  # of the operator's own arguments
    kind: str  # "arithmetic", "selection" of an operand, "comparison" or "logic"


DEFINITIONS: dict[Target | str, Definition] = {}


def call(function: str, *operands: object) -> Call:
    return Call(function, operands)


def _define(name: str, formula: Callable[..., Any] | str | None = None, kind: str = "arithmetic") -> None:
    """An operator's ordinary overloads. By default, it is the function of its own name."""
    packet = getattr(aten, name)
    formula = formula if callable(formula) else functools.partial(call, formula or name)
    overloads = [getattr(packet, each) for each in packet.overloads() if each in _OVERLOADS]
    DEFINITIONS.update(dict.fromkeys(overloads, Definition(formula, kind)))


def formula_of(node: fx.Node) -> Any:
    return DEFINITIONS[node.target].formula(*node.args, **node.kwargs)


def domain_of(node: fx.Node) -> torch.dtype:
    """The type in which torch computes the node."""
    if DEFINITIONS[node.target].kind != "comparison":
        return dtype_of(node)

    def like(each: object) -> Any:
        if is_tensor(each):
            return torch.empty([1] * min(rank_of(each), 1), dtype=dtype_of(each), device="meta")
        return 0 if isinstance(value(each), torch.SymInt) else 0.0 if isinstance(each, fx.Node) else each

    return torch.result_type(like(node.args[0]), like(node.args[:2][-1]))


def function_in(domain: torch.dtype, function: str) -> str | None:
    """The kernels' name for a function of this type, if they have it. They hold booleans as floats."""
    if domain == torch.bool:
        return _OF_BOOLEANS.get(function)
    if domain == torch.float32:
        return None if function in _BITWISE else function
    return function if domain in INDEX_TYPES and function in _OF_INTEGERS else None


def _scaled(x: object, factor: object) -> object:
    return x if factor == 1 else call("mul", x, factor)


def _clamped(x: object, min: object = None, max: object = None) -> object:
    x = x if min is None else call("maximum", x, min)
    return x if max is None else call("minimum", x, max)


def _power(x: object, exponent: object) -> object:
    square = call("mul", x, x)
    plain = {1: x, 2: square, 3: call("mul", square, x), 0.5: call("sqrt", x), -0.5: call("div", 1, call("sqrt", x))}
    plain |= {-1: call("div", 1, x), -2: call("div", 1, square)}
    return plain.get(exponent, call("pow", x, exponent))  # type: ignore[call-overload]


def _whole(name: str) -> Callable[..., object]:
    return lambda x: call(name, x) if dtype_of(x).is_floating_point else x


def _filler(x: fx.Node, number: Any) -> object:
    if isinstance(number, fx.Node):
        return call("ne", number, 0) if dtype_of(x) == torch.bool else number
    if dtype_of(x).is_floating_point:
        return number
    return bool(number) if dtype_of(x) == torch.bool else int(number)


for _name in (
    "abs", "exp", "erf", "log", "log1p", "sqrt", "mul", "sigmoid", "silu", "tanh", "expm1", "log2", "log10", "sin",
    "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "atan2", "fmod", "remainder",
):  # fmt: skip
    _define(_name)
for _name in ("floor", "ceil", "trunc", "round"):
    _define(_name, _whole(_name))
_define("neg", lambda x: call("mul", x, -1))
_define("relu", lambda x: call("relu", x) if dtype_of(x).is_floating_point else call("maximum", x, 0))
_define("sign", lambda x: call("sub", call("gt", x, 0), call("lt", x, 0)))
_define("pow", _power)
_define("rsqrt", lambda x: _power(x, -0.5))
_define("square", lambda x: _power(x, 2))
_define("reciprocal", lambda x: _power(x, -1))
_define("div", lambda x, y, rounding_mode=None: call(f"{rounding_mode}_div" if rounding_mode else "div", x, y))
_define("floor_divide", "floor_div")
_define("add", lambda x, y, alpha=1: call("add", x, _scaled(y, alpha)))
_define("sub", lambda x, y, alpha=1: call("sub", x, _scaled(y, alpha)))
_define("rsub", lambda x, y, alpha=1: call("sub", y, _scaled(x, alpha)))
_define("addcmul", lambda x, y, z, value=1: call("muladd", _scaled(y, value), z, x))
_define("_prelu_kernel", "prelu")
_define("leaky_relu", lambda x, negative_slope=0.01: call("prelu", x, negative_slope))
_define("hardtanh", lambda x, min_val=-1, max_val=1: _clamped(x, min_val, max_val))
_define("gelu", lambda x, approximate="none": call("gelu" if approximate == "none" else "gelu_tanh", x))
for _name, _function in (("bitwise_left_shift", "shift_left"), ("bitwise_right_shift", "shift_right")):
    _define(_name, _function)
_define("__lshift__", "shift_left")
_define("__rshift__", "shift_right")

for _name in ("maximum", "minimum", "where"):
    _define(_name, kind="selection")
_define("clamp", _clamped, "selection")
_define("clamp_min", "maximum", "selection")
_define("clamp_max", "minimum", "selection")
_define("masked_fill", lambda x, mask, value: call("where", mask, _filler(x, value), x), "selection")

for _name in COMPARISONS:
    _define(_name, kind="comparison")
_define("logical_not", lambda x: call("eq", x, 0), "comparison")
_define("isnan", lambda x: call("ne", x, x), "comparison")
_define(
    "isinf",
    lambda x: call("eq", call("abs", x), math.inf) if dtype_of(x).is_floating_point else call("ne", x, x),
    "comparison",
)

_define("bitwise_not", lambda x: call("xor", x, True if dtype_of(x) == torch.bool else -1), "logic")
for _name in ("and", "or", "xor"):
    for _spelling in (f"bitwise_{_name}", f"__{_name}__", f"logical_{_name}"):
        _define(_spelling, _name, "logic")
