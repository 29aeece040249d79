"""Norms, distances and similarities."""

import math

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines, fixed, in_float32, is_fixed, last_resort

aten = torch.ops.aten
_MOST_POINTS = 256  # up to this many, distances come from differences, which do not cancel


def _norm(x: Tensor, p: float, dims: int | list[int], keepdim: bool = False) -> Tensor:
    if p == 2:
        return (x * x).sum(dims, keepdim).sqrt()
    if p == 0:
        return (x != 0).to(x.dtype).sum(dims, keepdim)
    if math.isinf(p):
        return x.abs().amax(dims, keepdim) if p > 0 else x.abs().amin(dims, keepdim)
    return x.abs().pow(p).sum(dims, keepdim).pow(1 / p)


@defines(aten.linalg_vector_norm.default)
def _vector_norm(x: Tensor, p: float, dims: list[int] | None, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    x = x.to(dtype or x.dtype)
    return in_float32(_norm)(x.abs() if x.is_complex() else x, p, list(dims or range(x.dim())), keepdim)


@defines(aten.cosine_similarity.default, when=lambda a, b, *_: a.dim() and b.dim() and a.dtype == b.dtype)
@in_float32
def _cosine_similarity(a: Tensor, b: Tensor, dim: int, eps: float) -> Tensor:
    """Each side is normalized before it is broadcast, except along `dim`, where that changes its norm."""
    rank = max(a.dim(), b.dim())
    a, b = (x[(None,) * (rank - x.dim())] for x in (a, b))
    if not is_fixed(a.shape[dim], b.shape[dim]) or a.shape[dim] != b.shape[dim]:
        a, b = torch.broadcast_tensors(a, b)
    a, b = (x / _norm(x, 2, dim, True).clamp_min(eps) for x in (a, b))
    return (a * b).sum(dim)


@defines(aten.pairwise_distance.default)
@in_float32
def _pairwise_distance(a: Tensor, b: Tensor, p: float, eps: float, keepdim: bool) -> Tensor:
    return _norm(a - b + eps, p, -1, keepdim)


def _is_by_a_product(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> bool:
    return p == 2 and compute_mode != 2 and is_fixed(b.shape[-2]) and b.shape[-2] > _MOST_POINTS  # as eager does there


@defines(aten.cdist.default, aten._cdist_forward.default, when=_is_by_a_product)
def _cdist_by_a_product(a: Tensor, b: Tensor, *_: object) -> Tensor:
    squares = (a * a).sum(-1, keepdim=True) + (b * b).sum(-1).unsqueeze(-2)
    return (squares - 2 * (a @ b.mT)).clamp_min(0).sqrt()


def _has_no_kernel(a: Tensor, b: Tensor, p: float, *_: object) -> bool:
    return p not in (1, 2) or a.dtype != torch.float32 or not is_fixed(*b.shape[-2:])


@defines(aten.cdist.default, aten._cdist_forward.default, when=_has_no_kernel)
@last_resort(aten._cdist_forward.default)
def _cdist_by_differences(a: Tensor, b: Tensor, p: float, *_: object) -> Tensor:
    return _norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@defines(aten.cdist.default)
def _cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return aten._cdist_forward.default(a, b, p, compute_mode)


@defines(aten.pdist.default, aten._pdist_forward.default)
def _pdist(x: Tensor, p: float) -> Tensor:
    first, second = torch.triu_indices(fixed(x.shape[0]), x.shape[0], 1)
    return _norm(x.index_select(0, first) - x.index_select(0, second), p, -1)
