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
    *("Tensor_Scalar", "Tensor_Tensor", "Scalar_Tensor", "self_scalar", "other_scalar", "decimals"),
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# Regions and attention have these for int64, and any function but the bitwise ones for float32.
_BITWISE = ("and", "or", "xor", "shift_left", "shift_right")
_OF_INTEGERS = (
    *(*COMPARISONS, *_BITWISE, "add", "sub", "mul", "abs", "minimum", "maximum", "where"),
    *("floor_div", "trunc_div", "remainder", "fmod"),
)
_OF_BOOLEANS = {"and": "mul", "or": "maximum", "xor": "ne", "add": "maximum"}
_OF_BOOLEANS |= {name: name for name in (*COMPARISONS, "mul", "minimum", "maximum", "where")}


class Formula(NamedTuple):
    """One of the kernels' functions, applied to operands."""

    function: str
    operands: tuple[Any, ...]  # formulas, nodes and numbers


class Definition(NamedTuple):
    formula: Callable[..., Any]  # of the operator's own arguments
    kind: str  # "arithmetic", "selection" of an operand, "comparison" or "logic"


DEFINITIONS: dict[Target | str, Definition] = {}


def call(function: str, *operands: object) -> Formula:
    return Formula(function, operands)


def _define(name: str, formula: Callable[..., Any] | str | None = None, kind: str = "arithmetic") -> None:
    """An operator's ordinary overloads. By default, it is the function of its own name."""
    packet = getattr(aten, name)
    formula = formula if callable(formula) else functools.partial(call, formula or name)
    overloads = [getattr(packet, each) for each in packet.overloads() if each in _OVERLOADS]
    DEFINITIONS.update(dict.fromkeys(overloads, Definition(formula, kind)))


def formula_of(node: fx.Node) -> Any:
    return DEFINITIONS[node.target].formula(*node.args, **node.kwargs)


def common_type(a: object, b: object) -> torch.dtype:
    """The type to which torch promotes two operands, each a node or a number."""

    def like(each: object) -> Any:
        if is_tensor(each):
            return torch.empty([1] * min(rank_of(each), 1), dtype=dtype_of(each), device="meta")
        return 0 if isinstance(value(each), torch.SymInt) else 0.0 if isinstance(each, fx.Node) else each

    return torch.result_type(like(a), like(b))


def domain_of(node: fx.Node) -> torch.dtype:
    """The type in which torch computes the node."""
    is_comparison = DEFINITIONS[node.target].kind == "comparison"
    return common_type(node.args[0], node.args[:2][-1]) if is_comparison else dtype_of(node)


def function_in(domain: torch.dtype, function: str) -> str | None:
    """The name of a function of this type in regions and attention, if they have it. They hold booleans as floats."""
    if domain == torch.bool:
        return _OF_BOOLEANS.get(function)
    if domain == torch.float32:
        return None if function in _BITWISE else function
    return function if domain in INDEX_TYPES and function in _OF_INTEGERS else None


def _scaled(x: object, factor: object) -> object:
    return x if factor == 1 else call("mul", x, factor)


def _multiply_add(x: object, y: object, z: object, value: object = 1) -> object:
    if any(is_tensor(each) and dtype_of(each).is_floating_point for each in (x, y, z)):
        return call("muladd", _scaled(y, value), z, x)
    return call("add", x, call("mul", _scaled(y, value), z))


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


def _rounded(x: fx.Node, decimals: int = 0) -> object:
    if not dtype_of(x).is_floating_point:
        return x
    scale, (there, back) = 10.0 ** abs(decimals), ("mul", "div") if decimals > 0 else ("div", "mul")
    return call(back, call("round", call(there, x, scale)), scale) if decimals else call("round", x)


def _ignoring_nan(name: str) -> Callable[..., object]:
    return lambda x, y: call("where", call("ne", x, x), y, call("where", call("ne", y, y), x, call(name, x, y)))


def _decay(x: object) -> object:
    return call("exp", call("mul", x, -1))


def _sin_over_x(x: object) -> object:
    is_infinite = call("eq", call("abs", x), math.inf)
    return call("where", is_infinite, 0, call("where", x, call("div", call("sin", x), x), 1))


def _or_one(x: object) -> object:
    return call("where", x, x, 1)


def _next_after(x: fx.Node, y: fx.Node) -> object:
    if (limits := torch.finfo(common_type(x, y))).bits >= 32:
        return call("nextafter", x, y)
    # A step of 0.6 to 1.2 units in the last place rounds to the neighbour, also below a power of 2.
    step = call("mul", call("minimum", call("abs", x), limits.max), 0.6 * limits.eps)
    step = call("maximum", step, limits.tiny * limits.eps)
    up, down = call("maximum", call("add", x, step), limits.min), call("minimum", call("sub", x, step), limits.max)
    return call("where", call("lt", x, y), up, call("where", call("gt", x, y), down, call("maximum", x, y)))


def _filler(x: fx.Node, number: Any) -> object:
    if isinstance(number, fx.Node):
        return call("ne", number, 0) if dtype_of(x) == torch.bool else number
    if dtype_of(x).is_floating_point:
        return number
    return bool(number) if dtype_of(x) == torch.bool else int(number)


for _name in (
    "abs", "exp", "erf", "log", "log1p", "sqrt", "mul", "sigmoid", "silu", "tanh", "expm1", "log2", "log10", "sin",
    "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "atan2", "fmod", "remainder",
    "exp2", "erfc", "erfinv", "lgamma", "polygamma", "hypot", "copysign", "gcd",
):  # fmt: skip
    _define(_name)
for _name in ("floor", "ceil", "trunc"):
    _define(_name, _whole(_name))
_define("round", _rounded)
_define("nextafter", _next_after)
_define("fmax", _ignoring_nan("maximum"))
_define("fmin", _ignoring_nan("minimum"))
_define("lcm", lambda x, y: call("abs", call("mul", call("trunc_div", x, call("gcd", x, _or_one(y))), y)))
_define("angle", lambda x: call("where", call("ne", x, x), x, call("mul", call("lt", x, 0), math.pi)))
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
_define("addcmul", _multiply_add)
_define("_prelu_kernel", "prelu")
_define("leaky_relu", lambda x, negative_slope=0.01: call("prelu", x, negative_slope))
_define("hardtanh", lambda x, min_val=-1, max_val=1: _clamped(x, min_val, max_val))
_define("gelu", lambda x, approximate="none": call("gelu" if approximate == "none" else "gelu_tanh", x))
for _name, _function in (("bitwise_left_shift", "shift_left"), ("bitwise_right_shift", "shift_right")):
    _define(_name, _function)
_define("__lshift__", "shift_left")
_define("__rshift__", "shift_right")

for _name in (
    "erfcx", "ndtri", "log_ndtr", "zeta", "i0e", "i1e", "bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1",
    "scaled_modified_bessel_k0", "scaled_modified_bessel_k1",
):  # fmt: skip
    _define(f"special_{_name}", _name)
for _name, _function in (
    ("i0", "i0e"), ("special_i1", "i1e"), ("special_modified_bessel_i0", "i0e"), ("special_modified_bessel_i1", "i1e"),
):  # fmt: skip
    _define(_name, lambda x, scaled=_function: call("mul", call(scaled, x), call("exp", call("abs", x))))
for _name in ("modified_bessel_k0", "modified_bessel_k1"):
    _define(f"special_{_name}", lambda x, name=_name: call("mul", call(f"scaled_{name}", x), _decay(x)))
_define("special_spherical_bessel_j0", _sin_over_x)
_define("digamma", lambda x: call("polygamma", 0, x))
_define("igamma", "gammainc")
_define("igammac", "gammaincc")

for _name in ("maximum", "minimum", "where"):
    _define(_name, kind="selection")
del DEFINITIONS[aten.where.default]  # with one argument, it gives indices
_define("clamp", _clamped, "selection")
_define("clamp_min", "maximum", "selection")
_define("clamp_max", "minimum", "selection")
_define("masked_fill", lambda x, mask, value: call("where", mask, _filler(x, value), x), "selection")

for _name in COMPARISONS:
    _define(_name, kind="comparison")
_define("logical_not", lambda x: call("eq", x, 0), "comparison")
_define(
    "signbit", lambda x: call("lt", call("copysign", 1, x) if dtype_of(x).is_floating_point else x, 0), "comparison"
)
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
