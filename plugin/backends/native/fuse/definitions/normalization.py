"""Variances and normalization layers."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import layer_norm

from recexport.backends.native.fuse.definitions.registry import along, defines, in_float32, is_fixed, last_resort
from recexport.backends.native.fuse.definitions.windows import padded
from recexport.internals import expression_of, is_from_data

aten = torch.ops.aten


def _first_along(x: Tensor, dim: int) -> Tensor:
    has_one = statically_known_true(x.shape[dim] > 0)
    return (x if has_one else padded(x, dim % x.dim(), 0, 1, 0)).narrow(dim, 0, 1)


def _sum_of_squares(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return (x * x.conj_physical()).real.sum(dims, keepdim)


def _moments(x: Tensor, dims: list[int], correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The variance and the mean, measured from the first element, so that equal values give exactly 0, as in torch."""
    correction = 1 if correction is None else correction
    first = functools.reduce(_first_along, dims if x.dim() else (), x)
    count, shifted = math.prod(x.shape[dim] for dim in dims if x.dim()), x - first
    centred = shifted - (mean := shifted.mean(dims, keepdim=True))
    squares = _sum_of_squares(centred, dims, keepdim)
    freedom = max(count - correction, 0) if is_fixed(count) else (x.new_full((), count) - correction).clamp_min(0)
    return squares / freedom, (first + mean).reshape(squares.shape)


def _scaled_moments(x: Tensor, dims: list[int] | None, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The moments of `x * scale`, and `scale`: a power of two that keeps the squares within float32's range.

    Eager sums them in float64, which here would cost more.
    """
    dims = list(dims or range(x.dim()))
    squares = _sum_of_squares(x, dims, True)
    scale = torch.ones_like(squares).masked_fill(squares > 2.0**120, 2.0**-80).masked_fill(squares < 2.0**-40, 2.0**80)
    variance, mean = _moments(x * scale, dims, *options)
    return variance, mean, scale.reshape(variance.shape)


@defines(aten.var_mean.correction)
@in_float32
def _var_mean(*arguments: Any) -> tuple[Tensor, Tensor]:
    variance, mean, scale = _scaled_moments(*arguments)
    return variance / scale / scale, mean / scale


@defines(aten.std_mean.correction)
@in_float32
def _std_mean(*arguments: Any) -> tuple[Tensor, Tensor]:
    variance, mean, scale = _scaled_moments(*arguments)
    return variance.sqrt() / scale, mean / scale


@defines(aten.var.correction)
def _var(*arguments: Any) -> Tensor:
    return _var_mean(*arguments)[0]


@defines(aten.std.correction)
def _std(*arguments: Any) -> Tensor:
    return _std_mean(*arguments)[0]


def _may_be_empty(x: Tensor, dim: int, half_to_float: bool) -> bool:
    return bool(x.dim()) and not half_to_float and ((size := expression_of(x.shape[dim])) == 0 or is_from_data(size))


@defines(aten._log_softmax.default, when=_may_be_empty)
@in_float32
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """torch's decomposition subtracts the maximum, which a selection of nothing lacks."""
    if any(isinstance(size, int) and size == 0 for size in x.shape):
        return x.clone()  # eager then takes integers too, which have no infinity
    shifted = x - padded(x, dim % x.dim(), 0, 1, -math.inf).amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * along(weight, 1, x.dim())
    return x if bias is None else x + along(bias, 1, x.dim())


@defines(aten._native_batch_norm_legit_no_training.default)
@in_float32
def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, *options: float
) -> Any:
    found = (x - along(mean, 1, x.dim())) * along((variance + options[-1]).rsqrt(), 1, x.dim())
    return _affine(found, weight, bias), mean.new_zeros(0), mean.new_zeros(0)


@defines(aten.group_norm.default)
@in_float32
def _group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, *_: object) -> Tensor:
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:]))
    return _affine(layer_norm(grouped, grouped.shape[2:], eps=eps).reshape(x.shape), weight, bias)


@defines(aten.instance_norm.default, when=lambda x, weight, bias, mean, variance, own_statistics, *_: own_statistics)
@in_float32
def _instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Tensor:
    return _group_norm(x, x.shape[1], weight, bias, options[-2])


@last_resort(aten.layer_norm.default)
@in_float32
def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *_: object
) -> Tensor:
    variance, mean = _moments(x, list(range(-len(shape), 0)), 0, True)
    found = (x - mean) * (variance + eps).rsqrt()
    found = found if weight is None else found * weight
    return found if bias is None else found + bias


@defines(aten.rms_norm.default)
@in_float32
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
    squares = (x * x).mean(list(range(x.dim() - len(shape), x.dim())), keepdim=True)
    found = x * (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return found if weight is None else found * weight
