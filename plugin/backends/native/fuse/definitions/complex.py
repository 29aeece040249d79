"""Arithmetic on complex numbers, by their real and imaginary parts. The kernels only move complex values.

The formulas are for finite numbers: C99's special results for infinite parts are not reproduced.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from recexport.backends.native.fuse.definitions.registry import Function, defines
from recexport.ir.nodes import parameters_of

aten = torch.ops.aten


def _is_complex(given: object) -> bool:
    dtype = getattr(given, "dtype", given)
    return isinstance(given, complex) or (isinstance(dtype, torch.dtype) and dtype.is_complex)


def _for_complex(*targets: OpOverload) -> Callable[[Function], Function]:
    return defines(*targets, when=lambda *arguments: any(map(_is_complex, tree_leaves(arguments))))


def _parts(z: Any, dtype: torch.dtype | None = None) -> tuple[Any, Any]:
    """Of a number or a tensor. A real tensor's are in the precision of the complex `dtype`."""
    if not isinstance(z, Tensor):
        return (z.real, z.imag) if isinstance(z, complex) else (z, 0)
    real = (dtype or z.dtype).to_real()
    if not z.is_complex():
        return z.to(real), torch.zeros_like(z, dtype=real)
    pairs = torch.view_as_real(z.resolve_conj()).to(real)
    return pairs[..., 0], pairs[..., 1]


@defines(aten.complex.default)
def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


@defines(aten.polar.default)
def _polar(length: Tensor, angle: Tensor) -> Tensor:
    return _joined(length * angle.cos(), length * angle.sin())


@_for_complex(aten._conj.default, aten._conj_physical.default, aten.conj_physical.default)
def _conjugate(z: Tensor) -> Tensor:
    a, b = _parts(z)
    return _joined(a, -b)


@defines(aten._neg_view.default)
def _negated(x: Tensor) -> Tensor:
    return -x


def _define_by_parts(target: OpOverload, *names: str) -> None:
    """An operator that is linear in the arguments of these names."""

    @_for_complex(target)
    def by_parts(*arguments: Any) -> Tensor:
        given = dict(zip(parameters_of(target), arguments))
        first, last = given[names[0]], given[names[-1]]
        dtype = given.pop("dtype", None) or torch.result_type(first, last)
        if (alpha := given.pop("alpha", 1)) != 1:
            given[names[-1]] = last * alpha
        calls = (given | dict(zip(names, part)) for part in zip(*(_parts(given[name], dtype) for name in names)))
        return _joined(*(target(call.pop("self"), **call) for call in calls))


for _target in (aten.neg.default, aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim):
    _define_by_parts(_target, "self")
for _target in (aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar):
    _define_by_parts(_target, "self", "other")
_define_by_parts(aten.cumsum.default, "self")
_define_by_parts(aten.scatter_add.default, "self", "src")
_define_by_parts(aten.index_add.default, "self", "source")
_define_by_parts(aten.index_put.default, "self", "values")
_define_by_parts(aten.masked_fill.Scalar, "self", "value")


@_for_complex(aten.where.self)
def _where(mask: Tensor, z: Tensor, w: Tensor) -> Tensor:
    dtype = torch.result_type(z, w)
    return _joined(*(torch.where(mask, *pair) for pair in zip(_parts(z, dtype), _parts(w, dtype))))


def _product(times: Callable[[Any, Any], Tensor], z: Any, w: Any) -> Tensor:
    dtype = torch.result_type(z, w)
    (a, b), (c, d) = _parts(z, dtype), _parts(w, dtype)
    if not _is_complex(w):
        return _joined(times(a, c), times(b, c))
    return _joined(times(a, c) - times(b, d), times(a, d) + times(b, c))


_for_complex(aten.mul.Tensor, aten.mul.Scalar)(functools.partial(_product, torch.mul))
_for_complex(aten.matmul.default, aten.bmm.default)(functools.partial(_product, torch.matmul))


@_for_complex(aten.linear.default)
def _linear(z: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    found = _product(torch.nn.functional.linear, z, weight)
    return found if bias is None else found + bias


@_for_complex(aten.div.Tensor, aten.div.Scalar)
def _quotient(z: Any, w: Any) -> Tensor:
    """The divisor is scaled first, so that its square neither overflows nor vanishes."""
    dtype = torch.result_type(z, w)
    (a, b), (c, d) = _parts(z, dtype), _parts(w, dtype)
    if not _is_complex(w):
        return _joined(a / c, b / c)
    c, d = c / (length := abs(w)), d / length
    return _joined((a * c + b * d) / length, (b * c - a * d) / length)


@_for_complex(aten.eq.Tensor, aten.eq.Scalar)
def _equal(z: Tensor, w: Any) -> Tensor:
    dtype = torch.result_type(z, w)
    (a, b), (c, d) = _parts(z, dtype), _parts(w, dtype)
    return (a == c) & (b == d)


def _define_on_truths(target: OpOverload) -> None:
    """An operator that only asks which elements are not 0."""

    @_for_complex(target)
    def on_truths(*arguments: Any) -> Tensor:
        return target(*(each != 0 if _is_complex(each) else each for each in arguments))


for _name in ("any", "all", "logical_and", "logical_or", "logical_xor", "logical_not"):
    for _overload in {"default", "dim", "dims"}.intersection((_packet := getattr(aten, _name)).overloads()):
        _define_on_truths(getattr(_packet, _overload))

_for_complex(aten.ne.Tensor, aten.ne.Scalar)(lambda z, w: ~_equal(z, w))
_for_complex(aten.isnan.default)(lambda z: torch.view_as_real(z.resolve_conj()).isnan().any(-1))
_for_complex(aten.isinf.default)(lambda z: torch.view_as_real(z.resolve_conj()).isinf().any(-1))
_for_complex(aten.abs.default)(lambda z: torch.hypot(*_parts(z)))
_for_complex(aten.angle.default)(lambda z: torch.atan2(*reversed(_parts(z))))
_for_complex(aten.sgn.default)(lambda z: z / z.abs().masked_fill(z == 0, 1))
_for_complex(aten.square.default)(lambda z: z * z)
_for_complex(aten.reciprocal.default)(lambda z: z.new_ones(()) / z)


def _sqrt(z: Tensor) -> Tensor:
    a, b = _parts(z)
    larger = ((z.abs() + a.abs()) / 2).sqrt()
    smaller = b.abs() / (2 * larger).masked_fill(larger == 0, 1)
    return _joined(torch.where(a >= 0, larger, smaller), torch.where(a >= 0, smaller, larger).copysign(b))


def _tanh(z: Tensor) -> Tensor:
    a, b = _parts(z)
    return _joined(a.tanh(), b.tan()) / _joined(torch.ones_like(a), a.tanh() * b.tan())


def _asin(z: Tensor) -> Tensor:
    """Kahan's formula, which keeps to the right side of each branch cut."""
    (a, b), (c, d) = _parts((-z + 1).sqrt()), _parts(_joined(z.real + 1, z.imag).sqrt())
    return _joined(torch.atan2(z.real, a * c - b * d), (a * d - b * c).asinh())


def _acosh(z: Tensor) -> Tensor:
    a, b = _parts(z.acos())
    return _joined(b.abs(), a.copysign(z.imag))


def _turned(z: Tensor, sign: int = 1) -> Tensor:
    """`z * i * sign`, exactly."""
    a, b = _parts(z)
    return _joined(b * -sign, a * sign)


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    "expm1": lambda z: z.exp() - 1,
    "log": lambda z: _joined(z.abs().log(), z.angle()),
    "log1p": lambda z: _joined(z.real + 1, z.imag).log(),
    "log2": lambda z: z.log() / math.log(2),
    "log10": lambda z: z.log() / math.log(10),
    "sqrt": _sqrt,
    "rsqrt": lambda z: z.sqrt().reciprocal(),
    "sigmoid": lambda z: ((z / 2).tanh() + 1) / 2,
    "silu": lambda z: z * z.sigmoid(),
    "sinh": lambda z: _joined(z.real.sinh() * z.imag.cos(), z.real.cosh() * z.imag.sin()),
    "cosh": lambda z: _joined(z.real.cosh() * z.imag.cos(), z.real.sinh() * z.imag.sin()),
    "tanh": _tanh,
    "sin": lambda z: _turned(_turned(z).sinh(), -1),
    "cos": lambda z: _turned(z).cosh(),
    "tan": lambda z: _turned(_turned(z).tanh(), -1),
    "asin": _asin,
    "acos": lambda z: -z.asin() + math.pi / 2,
    "atan": lambda z: _turned(_turned(z).atanh(), -1),
    "asinh": lambda z: _turned(_turned(z).asin(), -1),
    "acosh": _acosh,
    "atanh": lambda z: (z.log1p() - (-z).log1p()) / 2,
}


def _in_double(function: Callable[[Tensor], Tensor], z: Tensor) -> Tensor:
    """The formulas cancel digits."""
    return function(z.to(torch.complex128)).to(z.dtype)


for _name, _function in _FUNCTIONS.items():
    _for_complex(getattr(aten, _name).default)(functools.partial(_in_double, _function))


@_for_complex(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def _power(z: Any, w: Any) -> Tensor:
    dtype = torch.result_type(z, w)
    if not isinstance(w, Tensor) and w in (1, 2):
        return (z if w == 1 else z * z).to(dtype)
    z, w = (
        torch.ones((), dtype=torch.complex128) * x if not isinstance(x, Tensor) else x.to(torch.cdouble) for x in (z, w)
    )
    return torch.where(z == 0, (w == 0).to(torch.cdouble), (z.log() * w).exp()).to(dtype)


def _define_product(target: OpOverload, total: Callable[..., Tensor]) -> None:
    """Lengths multiply, and angles add up."""

    @_for_complex(target)
    def product(z: Tensor, *options: Any) -> Tensor:
        *options, dtype = options  # type: ignore[assignment]
        wide = z.to(torch.cdouble)
        return _polar(target(wide.abs(), *options), total(wide.angle(), *options)).to(dtype or z.dtype)


_define_product(aten.prod.default, torch.sum)
_define_product(aten.prod.dim_int, torch.sum)
_define_product(aten.cumprod.default, torch.cumsum)


@_for_complex(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(z: Tensor, dim: int, index: Tensor, w: Any, how: str) -> Tensor:
    w = w if isinstance(w, Tensor) else torch.full(index.shape, w, dtype=z.dtype)
    if how == "add":
        return z.scatter_add(dim, index, w)
    wide, w = z.to(torch.cdouble), w.to(torch.cdouble)
    lengths = wide.abs().scatter_reduce(dim, index, w.abs(), "prod")
    return _polar(lengths, wide.angle().scatter_add(dim, index, w.angle())).to(z.dtype)
