"""Solving with small matrices, by elimination that is unrolled over their columns.

The `_ex` forms are left to torch: where they fail, they return whatever LAPACK had computed by then.
"""

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines, fixed
from recexport.ops.checks import require

aten = torch.ops.aten
_MOST_COLUMNS = 64


def _is_real(a: Tensor, *_: object) -> bool:
    return a.is_floating_point()


def _substituted(triangle: Tensor, b: Tensor, upper: bool, has_unit_diagonal: bool = False) -> Tensor:
    """The x of `triangle @ x = b`. The other half of `triangle` is not read."""
    rows = torch.arange(count := fixed(triangle.shape[-1], _MOST_COLUMNS))[:, None]
    for at in reversed(range(count)) if upper else range(count):
        column, row = triangle.narrow(-1, at, 1), b.narrow(-2, at, 1)
        row = row if has_unit_diagonal else row / column.narrow(-2, at, 1)
        b = torch.where(rows == at, row, torch.where(rows < at if upper else rows > at, b - column * row, b))
    return b


def _eliminated(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gaussian elimination with partial pivoting: the upper triangle, what becomes of `b`, and the swaps' sign."""
    rows, sign = torch.arange(count := fixed(a.shape[-1], _MOST_COLUMNS))[:, None], a.new_ones(a.shape[:-2])
    both = torch.cat([a, b], -1)
    for at in range(count - 1):
        best = both[..., at:, at : at + 1].abs().argmax(-2, keepdim=True) + at
        row, sign = (
            both.gather(-2, best.expand(*both.shape[:-2], 1, both.shape[-1])),
            torch.where(best[..., 0, 0] == at, sign, -sign),
        )
        both, pivot = torch.where(rows == best, both.narrow(-2, at, 1), both), row.narrow(-1, at, 1)
        factors = both.narrow(-1, at, 1) / pivot.masked_fill(pivot == 0, 1)
        both = torch.where(rows == at, row, torch.where(rows > at, both - factors * row, both))
    return both[..., :count], both[..., count:], sign


def _solved(a: Tensor, b: Tensor) -> Tensor:
    stack = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    upper, b, _ = _eliminated(a.expand(*stack, -1, -1), b.expand(*stack, -1, -1))
    require(upper.diagonal(0, -2, -1) != 0, "a matrix is singular")
    return _substituted(upper, b, upper=True)


@defines(aten.linalg_inv.default, when=_is_real)
def _inverse(a: Tensor) -> Tensor:
    return _solved(a, torch.eye(a.shape[-1], dtype=a.dtype))


@defines(aten.linalg_solve.default, when=_is_real)
def _solve(a: Tensor, b: Tensor, left: bool) -> Tensor:
    is_vector = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    found = _solved(a, b.unsqueeze(-1) if is_vector else b) if left else _solved(a.mT, b.mT)
    return found.squeeze(-1) if is_vector else found if left else found.mT


@defines(aten.linalg_solve_triangular.default, when=_is_real)
def _solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool, has_unit_diagonal: bool) -> Tensor:
    if left:
        return _substituted(a, b, upper, has_unit_diagonal)
    return _substituted(a.mT, b.mT, not upper, has_unit_diagonal).mT


@defines(aten.triangular_solve.default, when=_is_real)
def _triangular_solve(b: Tensor, a: Tensor, upper: bool, transposed: bool, unit: bool) -> tuple[Tensor, Tensor]:
    x = _substituted(a.mT if transposed else a, b, upper != transposed, unit)
    return x, a.expand(*x.shape[:-2], -1, -1)


def _pivots(a: Tensor) -> tuple[Tensor, Tensor]:
    upper, _, sign = _eliminated(a, a[..., :1])
    return upper.diagonal(0, -2, -1), sign


@defines(aten.linalg_det.default, when=_is_real)
def _det(a: Tensor) -> Tensor:
    pivots, sign = _pivots(a)
    return pivots.prod(-1) * sign


@defines(aten.linalg_slogdet.default, when=_is_real)
def _slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    pivots, sign = _pivots(a)
    return pivots.sign().prod(-1) * sign, pivots.abs().log().sum(-1)


@defines(aten.logdet.default, when=_is_real)
def _logdet(a: Tensor) -> Tensor:
    sign, log = _slogdet(a)
    return log.masked_fill(sign < 0, torch.nan)


@defines(aten.linalg_cholesky.default, when=_is_real)
def _cholesky(a: Tensor, upper: bool) -> Tensor:
    a, columns, rows = a.mT if upper else a, [], torch.arange(count := fixed(a.shape[-1], _MOST_COLUMNS))[:, None]
    for at in range(count):
        column = a.narrow(-1, at, 1)
        columns.append(column := torch.where(rows >= at, column / column.narrow(-2, at, 1).sqrt(), 0))
        a = a - column * column.mT
    lower = torch.cat(columns, -1)
    require(lower.diagonal(0, -2, -1) > 0, "a matrix is not positive definite")
    return lower.mT if upper else lower


@defines(aten.cholesky_solve.default, when=_is_real)
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mT if upper else factor
    return _substituted(lower.mT, _substituted(lower, b, upper=False), upper=True)


@defines(aten.cholesky_inverse.default, when=_is_real)
def _cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    return _cholesky_solve(torch.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)
