"""torch's functions whose own code would fix or bound a size that varies, written for any size."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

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
    if compute_mode == _IF_LARGE:
        is_large = any(statically_known_true(x.shape[-2] > 25) for x in (x1, x2))
        # The other formula has no 16-bit kernel.
        compute_mode = "use_mm_for_euclid_dist" if is_large or x1.itemsize == 2 else "donot_use_mm_for_euclid_dist"
    return torch.cdist(x1, x2, p, compute_mode)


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
    """Each time, the two neighbours with the smallest product. A size that varies counts as large."""

    def elements(at: int) -> int:
        sizes = map(expression_of, (*chain[at].shape[:-1], *chain[at + 1].shape[1:]))
        return math.prod(size if isinstance(size, int) else 1024 for size in sizes)

    chain = list(tensors)
    while len(chain) > 1:
        at = min(range(len(chain) - 1), key=elements)
        chain[at : at + 2] = [chain[at] @ chain[at + 1]]
    return chain[0]


_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((torch.take_along_dim, Tensor.take_along_dim, torch.ops.aten.take_along_dim), _take_along_dim),
    **dict.fromkeys((torch.kron, Tensor.kron), _kron),
    torch.cdist: _cdist,
    Tensor.fill_diagonal_: _fill_diagonal,
    torch.linalg.multi_dot: _multi_dot,
}


def for_any_size(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The result of a call of one of these functions on a size that varies. None for any other call."""
    if func not in _FUNCTIONS or kwargs.get("out") is not None:
        return None
    sizes = (size for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) for size in x.shape)
    if all(isinstance(size, int) for size in sizes):
        return None
    return _FUNCTIONS[func](*args, **{name: given for name, given in kwargs.items() if name != "out"})
