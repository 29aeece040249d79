"""Pointwise arithmetic, comparisons, logic and bits. ONNX promotes no types, so each of these does."""

import functools
import math
from collections.abc import Callable

import torch

from recexport.backends.onnx.builder import Number, OnnxOps, Operand, Value, widened
from recexport.backends.onnx.operators.registry import translates

aten, prims = torch.ops.aten, torch.ops.prims


def promoted(op: OnnxOps, *operands: Operand, dtype: torch.dtype | None = None) -> list[Value]:
    """The operands in the result's type, widened. As in torch, a number is not first rounded to a narrow float."""
    dtype = dtype or op.dtype
    direct = widened(dtype) if dtype.is_floating_point else dtype
    return [op.tensor(x, dtype if is_tensor(x) else direct).wide() for x in operands]


def is_tensor(x: object) -> bool:
    return isinstance(x, Value) and not isinstance(x, Number)


def common_type(x: Operand, y: Operand) -> torch.dtype:
    def example(operand: Operand) -> object:
        if not isinstance(operand, Value):
            return operand
        tensor = torch.zeros([1] * min(operand.rank, 1), dtype=operand.dtype)
        return tensor if is_tensor(operand) else tensor.item()

    return torch.result_type(example(x), example(y))  # type: ignore[call-overload]


def scaled(x: Value, factor: Operand) -> Value:
    return x if factor == 1 else x * x.op.tensor(factor, x.dtype)


@translates(aten.add, prims.add)
def add(op: OnnxOps, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    x, y = promoted(op, x, y)
    return x + scaled(y, alpha)


@translates(aten.sub, prims.sub)
def sub(op: OnnxOps, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    x, y = promoted(op, x, y)
    return x - scaled(y, alpha)


@translates(aten.rsub)
def _rsub(op: OnnxOps, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return sub(op, y, x, alpha)


@translates(aten.mul, prims.mul)
def mul(op: OnnxOps, x: Operand, y: Operand) -> Value:
    if op.dtype == torch.bool:
        return op.tensor(x, torch.bool) & op.tensor(y, torch.bool)
    return op.Mul(*promoted(op, x, y))


def _truncated(op: OnnxOps, x: Value) -> Value:
    return op.Sign(x) * op.Floor(op.Abs(x))


def _fmod(op: OnnxOps, x: Value, y: Value) -> Value:
    # With fmod=1, ONNX Runtime may take integers through doubles.
    return op.Mod(x, y, fmod=1) if x.dtype.is_floating_point else x - x / y * y


def _has_other_sign(op: OnnxOps, rest: Value, divisor: Value) -> Value:
    return rest * op.Sign(divisor) < 0


@translates(aten.div, aten.true_divide, prims.div)
def div(op: OnnxOps, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Value:
    x, y = promoted(op, x, y)
    quotient = x / y
    if rounding_mode != "floor":
        return _truncated(op, quotient.to(op.dtype).wide()) if rounding_mode and x.dtype.is_floating_point else quotient
    rest = _fmod(op, x, y)
    too_high = _has_other_sign(op, rest, y).to(x.dtype)
    if not x.dtype.is_floating_point:
        return quotient - too_high
    # As in Python, 1 // 0.1 is 9, although 1 / 0.1 rounds to 10.
    near = (x - rest) / y - too_high
    floor = op.Floor(near)
    return op.Where(op.Equal(y, 0), quotient, floor + (near - floor > 0.5).to(x.dtype))


@translates(aten.floor_divide)
def floor_divide(op: OnnxOps, x: Operand, y: Operand) -> Value:
    return div(op, x, y, rounding_mode="floor")


@translates(aten.fmod, prims.fmod)
def _(op: OnnxOps, x: Operand, y: Operand) -> Value:
    return _fmod(op, *(op.tensor(each, op.dtype).wide() for each in (x, y)))


@translates(aten.remainder, prims.remainder)
def remainder(op: OnnxOps, x: Operand, y: Operand) -> Value:
    x, y = (op.tensor(each, op.dtype).wide() for each in (x, y))
    if not x.dtype.is_floating_point:
        return op.Mod(x, y)
    rest = _fmod(op, x, y)
    return op.Where(_has_other_sign(op, rest, y), rest + y, rest)


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


@translates(aten.pow, prims.pow)
def power(op: OnnxOps, base: Operand, exponent: Operand) -> Value:
    x, y = promoted(op, base, exponent)
    real = x.dtype.is_floating_point
    if isinstance(exponent, int | float):
        if exponent in (1, 2, 3) or (not real and exponent > 0):
            return _whole_power(x, int(exponent))
        if abs(exponent) == 0.5:
            return op.Sqrt(x) if exponent > 0 else op.Reciprocal(op.Sqrt(x))
        y = op.tensor(exponent, op.dtype).wide()
    if real:
        return op.Pow(x, y)
    # By squaring, since ONNX Runtime's Pow takes integers through doubles.
    result, rest = ((y >= 0) | op.Equal(op.Abs(x), 1)).to(x.dtype), y
    for _ in range(8 * op.dtype.itemsize - 1):
        result, x, rest = op.Where(op.Equal(op.Mod(rest, 2), 1), result * x, result), x * x, rest / 2
    return result


def in_result_type(name: str) -> Callable[..., Value]:
    """A translation that calls this ONNX operator on the promoted operands."""
    return lambda op, *operands: op.call(name, *promoted(op, *operands))


def _rounding(rounded: Callable[[OnnxOps, Value], Value]) -> Callable[[OnnxOps, Value], Value]:
    return lambda op, x: rounded(op, x.wide()) if x.dtype.is_floating_point else x


translates(aten.neg, prims.neg)(in_result_type("Neg"))
translates(aten.abs, prims.abs)(in_result_type("Abs"))
translates(aten.maximum, aten.max.other, aten.clamp_min, prims.maximum)(in_result_type("Max"))
translates(aten.minimum, aten.min.other, aten.clamp_max, prims.minimum)(in_result_type("Min"))
translates(aten.floor, prims.floor)(_rounding(lambda op, x: op.Floor(x)))
translates(aten.ceil, prims.ceil)(_rounding(lambda op, x: op.Ceil(x)))
translates(aten.round, prims.round)(_rounding(lambda op, x: op.Round(x)))
translates(aten.trunc, prims.trunc)(_rounding(_truncated))


@translates(aten.round.decimals)
def _(op: OnnxOps, x: Value, *, decimals: int) -> Value:
    x, ten = x.wide(), 10.0 ** abs(decimals)
    return op.Round(x * ten) / ten if decimals >= 0 else op.Round(x / ten) * ten


@translates(aten.sign, aten.sgn, prims.sign)
def _(op: OnnxOps, x: Value) -> Value:
    """The sign of NaN is 0."""
    x = x.wide()
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@translates(aten.signbit, prims.signbit)
def _(op: OnnxOps, x: Value) -> Value:
    x = x.wide()
    return (x < 0) | (op.Reciprocal(x) < 0) if x.dtype.is_floating_point else x < 0


@translates(aten.clamp, aten.clip, aten.hardtanh)
def _(op: OnnxOps, x: Value, low: Operand | None, high: Operand | None) -> Value:
    # Clip ignores a bound of NaN, and takes the largest finite number for a missing one.
    if all(isinstance(bound, int | float) and math.isfinite(bound) for bound in (low, high)):
        return op.Clip(*promoted(op, x, low, high))  # type: ignore[arg-type]
    (x,) = promoted(op, x)
    x = x if low is None else op.Max(x, *promoted(op, low))
    return x if high is None else op.Min(x, *promoted(op, high))


def compare(name: str, op: OnnxOps, x: Operand, y: Operand) -> Value:
    dtype = common_type(x, y)
    x, y = op.tensor(x, dtype).wide(), op.tensor(y, dtype).wide()
    return ~op.Equal(x, y) if name == "Unequal" else op.call(name, x, y)


COMPARISONS = dict(eq="Equal", ne="Unequal", lt="Less", le="LessOrEqual", gt="Greater", ge="GreaterOrEqual")  # noqa: C408
for _ours, _theirs in COMPARISONS.items():
    translates(getattr(aten, _ours), getattr(prims, _ours))(functools.partial(compare, _theirs))


@translates(aten.isnan)
def _(op: OnnxOps, x: Value) -> Value:
    return op.IsNaN(x.wide() if x.dtype.is_floating_point else x.to(torch.float32))


@translates(aten.isinf)
def _(op: OnnxOps, x: Value) -> Value:
    return op.IsInf(x.wide() if x.dtype.is_floating_point else x.to(torch.float32))


@translates(aten.isfinite, prims.isfinite)
def _(op: OnnxOps, x: Value) -> Value:
    return op.Abs(x.wide() if x.dtype.is_floating_point else x.to(torch.float32)) < math.inf


@translates(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar, prims.where)
def where(op: OnnxOps, condition: Value, then: Operand, otherwise: Operand) -> Value:
    return op.Where(condition.to(torch.bool), *promoted(op, then, otherwise))


@translates(aten.masked_fill)
def _(op: OnnxOps, x: Value, mask: Value, filling: Operand) -> Value:
    return where(op, mask, filling, x)


def bitwise(name: str, op: OnnxOps, *operands: Operand) -> Value:
    return op.call(name if op.dtype == torch.bool else f"Bitwise{name}", *(op.tensor(x, op.dtype) for x in operands))


for _name in ("and", "or", "xor", "not"):
    _packets = [
        getattr(aten, f"bitwise_{_name}"),
        getattr(aten, f"logical_{_name}"),
        getattr(prims, f"bitwise_{_name}"),
    ]
    _packets += [] if _name == "not" else [getattr(aten, f"__{_name}__")]
    translates(*_packets)(functools.partial(bitwise, _name.title()))


def _shift(op: OnnxOps, bits: Value, by: Value, direction: str) -> Value:
    return op.BitShift(bits.to(torch.uint64), by.to(torch.uint64), direction=direction).to(torch.int64)


@translates(aten.bitwise_left_shift, aten.__lshift__, prims.shift_left)
def left_shift(op: OnnxOps, bits: Operand, by: Operand) -> Value:
    x, count = (op.tensor(each, op.dtype).to(torch.int64) for each in (bits, by))
    return _shift(op, x, op.Clip(count, 0, 63), "LEFT") * ((count >= 0) & (count < 64)).to(torch.int64)


@translates(aten.bitwise_right_shift, aten.__rshift__, prims.shift_right_arithmetic)
def right_shift(op: OnnxOps, bits: Operand, by: Operand) -> Value:
    """ONNX shifts only unsigned integers, so a negative one is inverted before and after."""
    x, count = (op.tensor(each, op.dtype).to(torch.int64) for each in (bits, by))
    count = op.Where((count >= 0) & (count < 64), count, 63)
    if op.dtype == torch.uint8:
        return _shift(op, x, count, "RIGHT")
    sign = -(x < 0).to(torch.int64)
    return op.BitwiseXor(_shift(op, op.BitwiseXor(x, sign), count, "RIGHT"), sign)
