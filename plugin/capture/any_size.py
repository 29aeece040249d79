"""torch's functions whose own code would fix or bound a size that varies, written for any size."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from recexport.internals import expression_of

_IF_LARGE = "use_mm_for_euclid_dist_if_necessary"


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return input.reshape(-1).gather(0, indices.reshape(-1))
    sizes = [b if expression_of(a) == 1 else a for a, b in zip(input.shape, indices.shape, strict=True)]
    picked = list(sizes)
    sizes[dim], picked[dim] = input.shape[dim], indices.shape[dim]
    return input.expand(sizes).gather(dim, (indices % sizes[dim]).expand(picked))


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _IF_LARGE) -> Tensor:
    """torch chooses a formula by the numbers of rows. Here only the fixed ones count, so that any batch fits."""
    is_large = any(statically_known_true(x.shape[-2] > 25) for x in (x1, x2))
    if p == 2 and (compute_mode == "use_mm_for_euclid_dist" or (compute_mode == _IF_LARGE and is_large)):
        squares = (x1 * x1).sum(-1, True) + (x2 * x2).sum(-1).unsqueeze(-2)
        return (squares - 2 * (x1 @ x2.mT)).clamp_min(0).sqrt()
    return torch.cdist(x1, x2, p, "donot_use_mm_for_euclid_dist")


def _fill_diagonal(input: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    if wrap or input.dim() != 2:
        return input.fill_diagonal_(fill_value, wrap)
    rows, columns = (torch.arange(size, device=input.device) for size in input.shape)
    return input.masked_fill_(rows[:, None] == columns, fill_value)


def _kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.dim(), other.dim())
    a, b = ([1] * (rank - x.dim()) + list(x.shape) for x in (input, other))
    outer = input.reshape([n for size in a for n in (size, 1)]) * other.reshape([n for size in b for n in (1, size)])
    return outer.reshape([m * n for m, n in zip(a, b)])


def _multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """From the left, where torch would choose the cheapest order for the example."""
    return functools.reduce(torch.matmul, tensors)


FOR_ANY_SIZE: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((torch.take_along_dim, Tensor.take_along_dim, torch.ops.aten.take_along_dim), _take_along_dim),
    **dict.fromkeys((torch.kron, Tensor.kron), _kron),
    torch.cdist: _cdist,
    Tensor.fill_diagonal_: _fill_diagonal,
    torch.linalg.multi_dot: _multi_dot,
}
