"""Orthogonal polynomials of a fixed degree, which Kolmogorov-Arnold layers use, by their recurrences."""

from collections.abc import Callable

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines, fixed

aten = torch.ops.aten
_MOST_DEGREES = 64  # the recurrence is unrolled


def _by_recurrence(x: Tensor, degree: int, following: Callable[[int, Tensor, Tensor], Tensor]) -> Tensor:
    """p[0] = 1, p[1] = x, and p[k + 1] = following(k, p[k], p[k - 1]). As in torch, a negative degree gives 0."""
    terms = [torch.ones_like(x), x]
    for k in range(1, fixed(degree, _MOST_DEGREES)):
        terms.append(following(k, terms[k], terms[k - 1]))
    return terms[degree] if degree >= 0 else torch.zeros_like(x)


@defines(aten.special_chebyshev_polynomial_t.n_scalar, when=lambda x, _: x.is_floating_point())
def _chebyshev(x: Tensor, degree: int) -> Tensor:
    return _by_recurrence(x, degree, lambda k, last, before: 2 * x * last - before)


@defines(aten.special_legendre_polynomial_p.n_scalar, when=lambda x, _: x.is_floating_point())
def _legendre(x: Tensor, degree: int) -> Tensor:
    return _by_recurrence(x, degree, lambda k, last, before: ((2 * k + 1) * x * last - k * before) / (k + 1))
