"""Views that torch defines by strides."""

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines, fixed
from recexport.backends.native.fuse.definitions.windows import Window, can_slice, slices

aten = torch.ops.aten


@defines(aten.diagonal.default)
def _diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    rows, columns = fixed(x.shape[first]), fixed(x.shape[second])
    count = max(min(rows, columns - offset) if offset >= 0 else min(rows + offset, columns), 0)
    start = offset if offset >= 0 else -offset * columns
    flat = x.movedim((first, second), (-2, -1)).flatten(-2)
    return aten.slice.Tensor(flat, -1, start, start + count * (columns + 1), columns + 1)


@defines(aten.unfold.default)
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.dim():
        return x.reshape(1)[:size]
    dim, window = dim % x.dim(), Window((x.shape[dim] - size) // step + 1, size, step)
    if can_slice(x, dim, [window]) and step < size <= 4 * step:
        return torch.stack(slices(x, dim, [window]), dim).movedim(dim, -1)
    return window.unfold(x, dim).movedim(dim + 1, -1)
