"""Elementary functions and activations, with small results as precise as large ones."""

import math
from collections.abc import Callable

import torch

from recexport.backends.onnx.builder import OnnxOps, Operand, Value
from recexport.backends.onnx.operators.arithmetic import promoted, scaled
from recexport.backends.onnx.operators.registry import translates

aten, prims = torch.ops.aten, torch.ops.prims


def _log1p(op: OnnxOps, x: Value) -> Value:
    """Adds back what rounding 1 + x lost, which matters only near 0."""
    small = op.Clip(x, -0.5, 1.0)
    return op.Log(x + 1) + (small - ((small + 1) - 1))


def _expm1(op: OnnxOps, x: Value) -> Value:
    return op.Tanh(x * 0.5) * (op.Exp(x) + 1)


def _sigmoid(op: OnnxOps, x: Value) -> Value:
    """ONNX Runtime's Sigmoid is off by up to 1e-7, which is all of a small probability."""
    return op.Reciprocal(op.Exp(-x) + 1)


def _cosh(op: OnnxOps, x: Value) -> Value:
    root = op.Exp(op.Abs(x) * 0.5)  # so as not to overflow before the result does
    return root * 0.5 * root + 0.5 / root / root


def _asinh(op: OnnxOps, x: Value) -> Value:
    size = op.Abs(x)
    near = _log1p(op, size + size * size / (op.Sqrt(size * size + 1) + 1))
    return op.Sign(x) * op.Where(size > 1e9, op.Log(size) + math.log(2), near)


def _acosh(op: OnnxOps, x: Value) -> Value:
    return op.Where(x > 1e9, op.Log(x) + math.log(2), _log1p(op, (x - 1) + op.Sqrt(x - 1) * op.Sqrt(x + 1)))


def _erfc(op: OnnxOps, x: Value) -> Value:
    """In the tail, where 1 - erf(x) cancels, by Laplace's continued fraction."""
    fraction = x
    for depth in range(20, 0, -1):
        fraction = x + depth / 2 / fraction
    return op.Where(x > 1.5, op.Exp(-(x * x)) / (fraction * math.sqrt(math.pi)), 1 - op.Erf(x))


def _log_sigmoid(op: OnnxOps, x: Value) -> Value:
    return op.Min(x, 0) - _log1p(op, op.Exp(-op.Abs(x)))


FUNCTIONS: dict[str, Callable[[OnnxOps, Value], Value]] = {
    "exp": lambda op, x: op.Exp(x),
    "exp2": lambda op, x: op.Pow(2, x),
    "expm1": _expm1,
    "log": lambda op, x: op.Log(x),
    "log2": lambda op, x: op.Log(x.to(torch.float64)) / math.log(2),  # floor(log2(8)) must be 3
    "log10": lambda op, x: op.Log(x.to(torch.float64)) / math.log(10),
    "log1p": _log1p,
    "sqrt": lambda op, x: op.Sqrt(x),
    "rsqrt": lambda op, x: op.Reciprocal(op.Sqrt(x)),
    "reciprocal": lambda op, x: op.Reciprocal(x),
    "sin": lambda op, x: op.Sin(x),
    "cos": lambda op, x: op.Cos(x),
    "tan": lambda op, x: op.Sin(x.to(torch.float64)) / op.Cos(x.to(torch.float64)),
    "asin": lambda op, x: op.Asin(x),
    "acos": lambda op, x: op.Acos(x),
    "atan": lambda op, x: op.Atan(x),
    "sinh": lambda op, x: op.Tanh(x) * _cosh(op, x),
    "cosh": _cosh,
    "tanh": lambda op, x: op.Tanh(x),
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda op, x: (_log1p(op, x) - _log1p(op, -x)) * 0.5,
    "erf": lambda op, x: op.Erf(x),
    "erfc": _erfc,
    "sigmoid": _sigmoid,
    "log_sigmoid": _log_sigmoid,
    "silu": lambda op, x: x / (op.Exp(-x) + 1),
    "relu": lambda op, x: op.Relu(x) if x.dtype == torch.float32 else op.Max(x, 0),  # its fusions take only float32
}


def _exact_at_powers(base: int, logarithm: Callable[[OnnxOps, Value], Value]) -> Callable[[OnnxOps, Value], Value]:
    def exact(op: OnnxOps, x: Value) -> Value:
        near = logarithm(op, x)
        if x.dtype != torch.float64:
            return near
        whole = op.Round(near)
        return op.Where(op.Equal(op.Pow(base, whole), x), whole, near)

    return exact


FUNCTIONS["log2"] = _exact_at_powers(2, FUNCTIONS["log2"])
FUNCTIONS["log10"] = _exact_at_powers(10, FUNCTIONS["log10"])

for _name, _function in FUNCTIONS.items():
    _packets = [getattr(space, _name) for space in (aten, prims) if hasattr(space, _name)]
    translates(*_packets)(lambda op, x, *, _function=_function: _function(op, *promoted(op, x)))


@translates(aten.log_sigmoid_forward)
def _(op: OnnxOps, x: Value) -> list[Value]:
    return [_log_sigmoid(op, x.wide())]


@translates(aten.softplus)
def _(op: OnnxOps, x: Value, beta: float, threshold: float) -> Value:
    x = x.wide()
    steep = scaled(x, beta)
    return op.Where(steep > threshold, x, scaled(_log1p(op, op.Exp(steep)), 1 / beta))


@translates(aten.elu)
def _(op: OnnxOps, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    x = x.wide()
    below = scaled(_expm1(op, scaled(op.Min(x, 0), input_scale)), alpha)
    return scaled(op.Relu(x) + below, scale)


@translates(aten.leaky_relu)
def _(op: OnnxOps, x: Value, slope: Operand) -> Value:
    x = x.wide()
    if x.dtype == torch.float32 and not isinstance(slope, Value):
        return op.LeakyRelu(x, alpha=float(slope))
    return op.Where(x > 0, x, scaled(x, slope))


@translates(aten.prelu)
def _(op: OnnxOps, x: Value, slopes: Value) -> Value:
    slopes, wide = op.reshape(slopes.wide(), [-1, *[1] * (x.rank - 2)] if x.rank else []), x.wide()
    return op.PRelu(wide, slopes) if wide.dtype == torch.float32 else op.Where(wide > 0, wide, wide * slopes)


@translates(aten.gelu)
def _(op: OnnxOps, x: Value, *, approximate: str) -> Value:
    """In the form that ONNX Runtime fuses."""
    x = x.wide()
    if approximate == "tanh":
        return x * 0.5 * (op.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * (op.Erf(x / math.sqrt(2)) + 1) * 0.5


@translates(aten.atan2, prims.atan2)
def _(op: OnnxOps, y: Value, x: Value) -> Value:
    y, x = promoted(op, y, x)
    height, width = op.Abs(y), op.Abs(x)
    slope = op.Where(op.Equal(height, width), op.Sign(height), height / width)  # also for two zeros or infinities
    angle = op.Where((x < 0) | (op.Reciprocal(x) < 0), math.pi - op.Atan(slope), op.Atan(slope))
    return op.Where((y < 0) | (op.Reciprocal(y) < 0), -angle, angle)


@translates(aten.hypot, prims.hypot)
def _(op: OnnxOps, x: Value, y: Value) -> Value:
    x, y = (op.Abs(each) for each in promoted(op, x, y))
    large = op.Max(x, y)
    ratio = op.Where(large > 0, op.Min(x, y) / large, 0)
    return op.Where(op.IsInf(x) | op.IsInf(y), math.inf, large * op.Sqrt(ratio * ratio + 1))


@translates(aten.fmax, prims.fmax)
def _(op: OnnxOps, x: Value, y: Value) -> Value:
    x, y = promoted(op, x, y)
    return op.Where((x >= y) | ~op.Equal(y, y), x, y)


@translates(aten.fmin, prims.fmin)
def _(op: OnnxOps, x: Value, y: Value) -> Value:
    x, y = promoted(op, x, y)
    return op.Where((x <= y) | ~op.Equal(y, y), x, y)
