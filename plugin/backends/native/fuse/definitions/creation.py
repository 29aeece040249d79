"""Tensors whose values torch leaves undefined. Here they are zeros."""

import math

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines
from recexport.ir.builder import CannotBuild

aten, prims = torch.ops.aten, torch.ops.prims


@defines(aten.empty.memory_format)
def _empty(shape: list[int], dtype: torch.dtype | None, *_: object) -> Tensor:
    return torch.zeros(shape, dtype=dtype)


@defines(aten.empty_strided.default, aten.empty_permuted.default)
@defines(prims.empty_strided.default, prims.empty_permuted.default)
def _empty_strided(shape: list[int], layout: list[int], dtype: torch.dtype | None, *_: object) -> Tensor:
    return torch.zeros(shape, dtype=dtype)


@defines(aten.empty_like.default)
def _empty_like(x: Tensor, dtype: torch.dtype | None, *_: object) -> Tensor:
    return torch.zeros_like(x, dtype=dtype)


@defines(aten.resize.default)
def _resize(x: Tensor, shape: list[int], memory_format: torch.memory_format | None) -> Tensor:
    """The elements keep their order in memory."""
    if not x.is_contiguous() or memory_format not in (None, torch.contiguous_format):
        raise CannotBuild
    count, flat = math.prod(shape), x.flatten()
    flat = torch.cat([flat, x.new_zeros(1)])
    return flat[torch.arange(count).clamp_max(x.numel())].reshape(shape)


@defines(aten.resize_as.default)
def _resize_as(x: Tensor, other: Tensor, memory_format: torch.memory_format | None) -> Tensor:
    return _resize(x, list(other.shape), memory_format)
