"""New tensors, copies and casts."""

import math
from collections.abc import Callable, Sequence

import torch

from recexport.backends.onnx.builder import OnnxOps, Operand, Size, Unsupported, Value, number, widened
from recexport.backends.onnx.operators.registry import translates

aten, prims = torch.ops.aten, torch.ops.prims


@translates(
    aten.clone,
    aten.alias,
    aten.detach,
    aten.detach_,
    aten.contiguous,
    aten.lift_fresh,
    aten.lift_fresh_copy,
    aten.positive,
)
@translates(
    aten.alias_copy, aten.detach_copy, aten.resolve_conj, aten.resolve_neg, aten._to_copy, aten.to, aten.type_as
)
@translates(prims.clone, prims.view_of, prims.convert_element_type, prims.device_put)
def _(op: OnnxOps, x: Value, *how: object) -> Value:
    return x


@translates(aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
def _(op: OnnxOps, x: Value, probability: float, train: bool) -> Value:
    return NotImplemented if train and probability else x


@translates(aten.copy)
def _(op: OnnxOps, x: Value, source: Operand) -> Value:
    source = op.tensor(source, op.dtype)
    return source if source.shape == x.shape else op.reshape(op.expand(source, op.sizes(x)), op.sizes(x))


@translates(aten.full, prims.full)
def _(op: OnnxOps, sizes: Sequence[Size], filling: Operand, *, requires_grad: bool = False) -> Value:
    return op.full(sizes, filling, op.dtype)


@translates(aten.new_full)
def _(op: OnnxOps, x: Value, sizes: Sequence[Size], filling: Operand) -> Value:
    return op.full(sizes, filling, op.dtype)


@translates(aten.full_like, aten.fill, prims.fill)
def _(op: OnnxOps, x: Value, filling: Operand) -> Value:
    return op.full(op.sizes(x), filling, op.dtype)


@translates(aten.scalar_tensor)
def _(op: OnnxOps, filling: Operand) -> Value:
    return op.tensor(filling, op.dtype)


def _factories(name: str, make: Callable[[OnnxOps, Sequence[Size]], Value]) -> None:
    translates(getattr(aten, name))(make)
    translates(getattr(aten, f"{name}_like"))(lambda op, x: make(op, op.sizes(x)))
    if hasattr(aten, f"new_{name}"):
        translates(getattr(aten, f"new_{name}"))(lambda op, x, sizes: make(op, sizes))


def _random(name: str) -> Callable[[OnnxOps, Sequence[Size]], Value]:
    return lambda op, sizes: op.call(name, op.full(sizes, 0, widened(op.dtype)))


_factories("zeros", lambda op, sizes: op.full(sizes, 0, op.dtype))
_factories("empty", lambda op, sizes: op.full(sizes, 0, op.dtype))
_factories("ones", lambda op, sizes: op.full(sizes, 1, op.dtype))
_factories("rand", _random("RandomUniformLike"))
_factories("randn", _random("RandomNormalLike"))
translates(aten.empty_strided, aten.empty_permuted)(lambda op, sizes, layout: op.full(sizes, 0, op.dtype))
translates(aten.new_empty_strided)(lambda op, x, sizes, strides: op.full(sizes, 0, op.dtype))


@translates(aten.arange.start, aten.arange.start_step)
def _arange(op: OnnxOps, start: Operand, end: Operand, step: Operand = 1) -> Value:
    """Each element is computed by itself: Range adds up its steps, and their errors."""
    bounds = (start, end, step)
    if not any(x.dtype.is_floating_point if isinstance(x, Value) else isinstance(x, float) for x in bounds):
        first, last = (op.tensor(x, torch.int64) for x in (start, end))
        if step == 1 and start == 0:
            return op.Range(first, last, 1)
        stride = op.tensor(step, torch.int64)
        return (
            op.Range(0, op.Ceil((last - first).to(torch.float64) / stride.to(torch.float64)).to(torch.int64), 1)
            * stride
            + first
        )
    first, last, stride = (op.tensor(x, torch.float64) for x in bounds)
    count = op.result.shape[0]
    count = op.constant(count) if isinstance(count, int) else op.Ceil((last - first) / stride).to(torch.int64)
    if not op.dtype.is_floating_point:
        first, stride = first.to(torch.int64), stride.to(torch.int64)
    return op.Range(0, count, 1).to(first.dtype) * stride + first


@translates(aten.arange.default)
def _(op: OnnxOps, end: Operand) -> Value:
    return _arange(op, 0, end)


@translates(prims.iota)
def _(op: OnnxOps, count: Size, *, start: Operand, step: Operand, requires_grad: bool) -> Value:
    return op.arange(count) * op.tensor(step, torch.int64) + op.tensor(start, torch.int64)


def _computed_now(function: Callable[..., torch.Tensor]) -> Callable[..., Value]:
    def constant(op: OnnxOps, *args: object) -> Value:
        if any(isinstance(x, Value) for x in args):
            return NotImplemented
        return op.weight([function(*args, dtype=op.dtype)])

    return constant


for _name in ("tril_indices", "triu_indices", "eye", "linspace", "logspace"):
    translates(getattr(aten, _name))(_computed_now(getattr(torch, _name)))


def _float_of_bits(op: OnnxOps, bits: Value, dtype: torch.dtype) -> Value:
    """`bits` is int64."""
    info = torch.finfo(dtype)
    fraction_bits, bias = round(-math.log2(info.eps)), 1 - round(math.log2(info.smallest_normal))
    size = op.BitwiseAnd(bits, 2 ** (info.bits - 1) - 1)
    exponent, fraction = size / 2**fraction_bits, op.BitwiseAnd(size, 2**fraction_bits - 1)
    scales = [2.0 ** (max(each, 1) - bias - fraction_bits) for each in range(2 * bias + 1)]
    digits = (fraction + op.Min(exponent, 1) * 2**fraction_bits).to(torch.float64)
    finite = digits * op.Gather(op.constant([*scales, math.inf], torch.float64), exponent)
    found = op.Where((exponent > 2 * bias) & (fraction > 0), math.nan, finite)
    return found * (1 - 2 * (~op.Equal(op.BitwiseAnd(bits, 2 ** (info.bits - 1)), 0)).to(torch.float64))


@translates(aten.view.dtype, aten.view_copy.dtype)
def _(op: OnnxOps, x: Value) -> Value:
    """ONNX cannot reinterpret bytes, so this computes what they mean."""
    if x.dtype == op.dtype:
        return x
    if x.dtype.is_floating_point or (op.dtype.is_floating_point and op.dtype.itemsize < 2):
        raise Unsupported(f"ONNX cannot read the bytes of {x.dtype} as {op.dtype}")
    bits, old, new = x.to(torch.int64), 8 * x.dtype.itemsize, 8 * op.dtype.itemsize
    if new > old:
        count = new // old
        parts = op.BitwiseAnd(op.reshape(bits, [*op.sizes(x)[:-1], _over(op.size(x, -1), count), count]), 2**old - 1)
        bits = op.Squeeze(
            op.MatMul(parts, op.Unsqueeze(op.constant([2 ** (old * at) for at in range(count)]), [1])), [-1]
        )
    elif new < old:
        shifts = op.constant(list(range(0, old, new)), torch.uint64)
        parts = op.BitShift(op.Unsqueeze(bits, [-1]).to(torch.uint64), shifts, direction="RIGHT").to(torch.int64)
        bits = op.reshape(parts, [*op.sizes(x)[:-1], op.size(x, -1) * (old // new)])
    return _float_of_bits(op, bits, op.dtype) if op.dtype.is_floating_point else bits


def _over(size: Size, divisor: int) -> Size:
    return size // divisor if isinstance(size, int) else number(size / divisor)
