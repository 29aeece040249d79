"""Reductions and scans."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import fx

from recexport.backends.onnx.builder import OnnxOps, Scalar, Value
from recexport.backends.onnx.operators.indexing import at_least_1d, like_result
from recexport.backends.onnx.operators.registry import translates
from recexport.backends.onnx.operators.shapes import product

aten, prims = torch.ops.aten, torch.ops.prims
Dims = int | Sequence[int] | None
_PRODUCTS = (aten.matmul, aten.bmm, aten.mm, aten.linear, aten.addmm)
LONGEST = 2**31  # of a dynamic dimension, where the number of steps depends on it


def _axes(x: Value, dims: Dims) -> list[int]:
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(map(x.axis, dims or range(x.rank))) if x.rank else []


def _reduce(op: OnnxOps, name: str, x: Value, axes: list[int], keepdim: bool) -> Value:
    return op.call(name, x, axes, keepdims=int(keepdim)) if axes else x


def _count(op: OnnxOps, x: Value, axes: list[int], dtype: torch.dtype) -> Value:
    count = product([op.size(x, axis) for axis in axes])
    return op.Squeeze(count).to(dtype) if isinstance(count, Value) else op.constant(count, dtype)


def _last_of_scan(
    op: OnnxOps, x: Value, axes: list[int], keepdim: bool, start: int, scan: Callable[[Value, int], Value]
) -> Value:
    for axis in reversed(axes):
        shape = list(x.shape)
        if not isinstance(shape[axis], int) or not shape[axis]:
            x = op.Pad(x, [1, 0], start, [axis]).shaped([*shape[:axis], shape[axis] + 1, *shape[axis + 1 :]])
        shape[axis : axis + 1] = [1] * keepdim
        x = op.Gather(scan(x, axis), op.constant([-1] if keepdim else -1), axis=axis).shaped(shape)
    return x


@translates(aten.sum.default, aten.sum.dim_IntList, prims.sum)
def total(op: OnnxOps, x: Value, dims: Dims = None, keepdim: bool = False, *, output_dtype: object = None) -> Value:
    terms, axes = x.to(op.dtype).wide(), _axes(x, dims)
    if terms.dtype.is_floating_point or x.narrowest().dtype.itemsize < 4:
        return _reduce(op, "ReduceSum", terms, axes, keepdim)
    # ONNX Runtime adds integers as doubles, but for a running sum.
    return _last_of_scan(op, terms, axes, keepdim, 0, lambda x, axis: op.CumSum(x, op.constant(axis)))


def _mean(op: OnnxOps, x: Value, axes: list[int], keepdim: bool) -> Value:
    if all(isinstance(x.shape[axis], int) and x.shape[axis] for axis in axes):
        return _reduce(op, "ReduceMean", x, axes, keepdim)
    return _reduce(op, "ReduceSum", x, axes, keepdim) / _count(op, x, axes, x.dtype)  # NaN for no elements


@translates(aten.mean.default, aten.mean.dim)
def _(op: OnnxOps, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _mean(op, x.to(op.dtype).wide(), _axes(x, dims), keepdim)


def _variance(op: OnnxOps, x: Value, dims: Dims, correction: float | None, keepdim: bool) -> tuple[Value, Value]:
    """The variance and the mean, in float64 as torch computes them."""
    x, axes = x.to(torch.float64), _axes(x, dims)
    deviations = x - _mean(op, x, axes, True)
    freedom = op.Max(_count(op, x, axes, x.dtype) - (1 if correction is None else correction), 0)
    return _reduce(op, "ReduceSum", deviations * deviations, axes, keepdim) / freedom, _mean(op, x, axes, keepdim)


def _spread(
    root: bool, with_mean: bool, op: OnnxOps, x: Value, dims: Dims, *, correction: float | None, keepdim: bool
) -> Value | list[Value]:
    variance, mean = _variance(op, x, dims, correction, keepdim)
    spread = op.Sqrt(variance) if root else variance
    return [spread, mean] if with_mean else spread


for _name in ("var", "std", "var_mean", "std_mean"):
    translates(getattr(aten, _name).correction)(functools.partial(_spread, "std" in _name, "mean" in _name))


def extreme(
    kind: str, op: OnnxOps, x: Value, dims: Dims = None, keepdim: bool = False, *, output_dtype: None = None
) -> Value:
    """A max or min that keeps NaN. ReduceMax skips one, so the sum of magnitudes, which does not, brings it back."""
    x, axes = x.wide(), _axes(x, dims)
    found = _reduce(op, f"Reduce{kind}", x, axes, keepdim)
    if not x.dtype.is_floating_point or not axes:
        return found
    bound = _reduce(op, "ReduceL1", x, axes, keepdim)
    return op.Min(found, bound) if kind == "Max" else op.Max(found, -bound)


def _position(kind: str, op: OnnxOps, x: Value, dim: int | None, keepdim: bool) -> Value:
    """argmax or argmin: the first among equals, or the first NaN."""
    if dim is None or not x.rank:
        flat = op.reshape(x, [-1]).shaped([math.prod(x.shape)])
        return op.reshape(_position(kind, op, flat, 0, False), [1] * x.rank * keepdim)
    x = x.wide()
    if x.dtype.is_floating_point:
        x, kind = (op.Equal(x, extreme(kind, op, x, dim, True)) | op.IsNaN(x)).to(torch.uint8).shaped(x.shape), "Max"
    return op.call(f"Arg{kind}", x, axis=x.axis(dim), keepdims=int(keepdim))


def _extreme_and_position(kind: str, op: OnnxOps, x: Value, dim: int, keepdim: bool) -> list[Value]:
    return [extreme(kind, op, x, dim, keepdim), _position(kind, op, x, dim, keepdim)]


for _kind in ("Max", "Min"):
    _name = _kind.lower()
    translates(getattr(aten, f"a{_name}"), getattr(aten, _name).default, getattr(prims, f"a{_name}"))(
        functools.partial(extreme, _kind)
    )
    translates(getattr(aten, _name).dim)(functools.partial(_extreme_and_position, _kind))
    translates(getattr(aten, f"arg{_name}"))(functools.partial(_position, _kind))


def _logical(name: str, op: OnnxOps, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    """`any` or `all`, reduced as bytes, which also gives the right result for no elements."""
    flags = x.to(torch.bool)
    axes = [] if dims == [] else _axes(x, dims)
    return _reduce(op, name, flags.to(torch.uint8), axes, keepdim).to(torch.bool) if axes else flags


translates(aten.all)(functools.partial(_logical, "ReduceMin"))
translates(aten.any)(functools.partial(_logical, "ReduceMax"))


@translates(aten.cumsum.default)
def _(op: OnnxOps, x: Value, dim: int) -> Value:
    """torch keeps a running sum of floats in float64."""
    terms = x.to(op.dtype).to(torch.float64) if op.dtype.is_floating_point else x.to(op.dtype).wide()
    return op.CumSum(terms, op.constant(x.axis(dim))) if x.rank else terms


def _scan(op: OnnxOps, x: Value, axis: int, combine: Callable[[Value, Value], Value]) -> Value:
    """A Hillis-Steele scan: each step doubles the span that an element has combined."""
    size, shape = op.size(x, axis), x.shape
    for step in range(((size if isinstance(size, int) else LONGEST) - 1).bit_length() if size != 0 else 0):
        head, earlier, later = (
            op.Slice(x, [a], [b], [axis]) for a, b in ((0, 2**step), (0, -(2**step)), (2**step, 2**62))
        )
        x = op.Concat(head, combine(earlier, later), axis=axis)
    return x.shaped(shape)


@translates(aten.cumprod.default)
def _(op: OnnxOps, x: Value, dim: int) -> Value:
    factors = x.to(op.dtype).to(torch.float64 if op.dtype.is_floating_point else torch.int64)
    return _scan(op, factors, x.axis(dim), op.Mul) if x.rank else factors


@translates(aten.prod.default, aten.prod.dim_int)
def _(op: OnnxOps, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    factors, axes = x.to(op.dtype).wide(), _axes(x, dim)
    if factors.dtype.is_floating_point:
        return _reduce(op, "ReduceProd", factors, axes, keepdim)
    return _last_of_scan(op, factors, axes, keepdim, 1, lambda x, axis: _scan(op, x, axis, op.Mul))


@translates(aten.logcumsumexp.default)
def _(op: OnnxOps, x: Value, dim: int) -> Value:
    def combine(x: Value, y: Value) -> Value:
        gap = op.Where(op.Equal(x, y), 0, -op.Abs(x - y))  # also for two infinities
        return op.Max(x, y) + op.Log(op.Exp(gap) + 1)

    return _scan(op, x.to(torch.float64), x.axis(dim), combine) if x.rank else x


def _running_extreme(kind: str, op: OnnxOps, x: Value, dim: int) -> list[Value]:
    """cummax or cummin. The position is the last among equals."""
    x, axis = at_least_1d(x).wide(), x.axis(dim)
    best = _scan(op, x, axis, functools.partial(op.call, kind))
    positions = op.reshape(op.arange(op.size(x, axis)), [op.size(x, axis), *[1] * (x.rank - axis - 1)])
    reached = (op.Equal(x, best) | ~op.Equal(x, x)).to(torch.int64) * positions
    return [like_result(op, each, op.result[0]) for each in (best, _scan(op, reached.shaped(x.shape), axis, op.Max))]


translates(aten.cummax.default)(functools.partial(_running_extreme, "Max"))
translates(aten.cummin.default)(functools.partial(_running_extreme, "Min"))


@translates(aten.logsumexp.default)
def _(op: OnnxOps, x: Value, dims: Dims, keepdim: bool) -> Value:
    x, axes = x.to(op.dtype).wide(), _axes(x, dims)
    top = _reduce(op, "ReduceMax", x, axes, True)
    top = op.Where(op.IsInf(top), 0, top)
    found = op.Log(_reduce(op, "ReduceSum", op.Exp(x - top), axes, True)) + top
    return found if keepdim or not axes else op.Squeeze(found, axes)


@translates(aten.linalg_vector_norm)
def _(op: OnnxOps, x: Value, order: Scalar, dims: Dims, keepdim: bool) -> Value:
    x, axes = x.to(op.dtype).wide(), _axes(x, dims)
    if order == 2 and axes:
        return op.Sqrt(_reduce(op, "ReduceSum", x * x, axes, keepdim))
    sizes = op.Abs(x).shaped(x.shape)
    if math.isinf(order):
        return extreme("Max" if order > 0 else "Min", op, sizes, dims, keepdim)
    if order == 0:
        return _reduce(op, "ReduceSum", sizes.to(torch.bool).to(x.dtype), axes, keepdim)
    if order == 1 or not axes:
        return _reduce(op, "ReduceSum", sizes, axes, keepdim)
    return op.Pow(_reduce(op, "ReduceSum", op.Pow(sizes, order), axes, keepdim), 1 / order)


def _reaches_logarithm(node: fx.Node, depth: int = 4) -> bool:
    kinds = {user: getattr(user.target, "overloadpacket", None) for user in node.users}
    if any(kind in (aten.log, aten.log2, aten.log10, aten.xlogy, aten.logit) for kind in kinds.values()):
        return True
    return depth > 0 and any(_reaches_logarithm(user, depth - 1) for user in kinds if kinds[user] not in _PRODUCTS)


def _softmax(name: str, op: OnnxOps, x: Value, dim: int, half_to_float: bool = False) -> Value:
    x, axis = at_least_1d(x).to(op.dtype).wide(), x.axis(dim)
    if x.dtype == torch.float32 and not _reaches_logarithm(op.source):
        return like_result(op, op.call(name, x, axis=axis))
    # ONNX Runtime's kernels give 0 for a probability below 1e-38, and those for float64 lose NaN.
    shifted = x - op.ReduceMax(x, [axis])
    sums = op.ReduceSum(op.Exp(shifted), [axis])
    return like_result(op, op.Exp(shifted) / sums if name == "Softmax" else shifted - op.Log(sums))


translates(aten.softmax.int, aten._softmax)(functools.partial(_softmax, "Softmax"))
translates(aten.log_softmax.int, aten._log_softmax)(functools.partial(_softmax, "LogSoftmax"))
