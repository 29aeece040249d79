"""Operators that only move values, and that torch defines by strides.

Whole-tensor calls take any `diagonal`. One of fixed sizes is defined here so that regions take it too.
"""

from typing import Any

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines, is_fixed

aten = torch.ops.aten


@defines(aten.repeat.default)
def _repeat(x: Tensor, repeats: list[int]) -> Tensor:
    sizes = [1] * (len(repeats) - x.dim()) + list(x.shape)
    spread = x.reshape([each for size in sizes for each in (1, size)])
    wide = spread.expand([each for pair in zip(repeats, sizes) for each in pair])
    return wide.reshape([times * size for times, size in zip(repeats, sizes)])


@defines(aten.roll.default)
def _roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims):
        length: Any = torch.sym_max(x.shape[dim], 1)
        x = x.index_select(dim, (torch.arange(x.shape[dim]) - shift) % length)
    return x


@defines(aten.diagonal.default, when=lambda x, offset, *dims: is_fixed(*(x.shape[dim] for dim in dims)))
def _diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    rows, columns = x.shape[first], x.shape[second]
    count = max(min(rows, columns - offset) if offset >= 0 else min(rows + offset, columns), 0)
    start = offset if offset >= 0 else -offset * columns
    flat = x.movedim((first, second), (-2, -1)).flatten(-2)
    return aten.slice.Tensor(flat, -1, start, start + count * (columns + 1), columns + 1)
