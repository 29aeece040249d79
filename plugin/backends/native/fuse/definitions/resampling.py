"""Bilinear resizing of bytes. Eager does it in fixed point, from which torch's decomposition is often off by one."""

from typing import Any

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import along, defines, is_fixed

aten = torch.ops.aten


def _is_of_bytes(x: Tensor, *_: object) -> bool:
    return x.dtype == torch.uint8


def _resized(x: Tensor, dim: int, count: Any, align_corners: bool, scale: float | None) -> Tensor:
    if is_fixed(length := x.shape[dim], count) and length == count:
        return x
    places = torch.arange(count).double()
    if align_corners:
        places = places * (places.new_full((), length - 1) / places.new_full((), count - 1).clamp_min(1))
    else:
        places = ((places + 0.5) * (1 / scale if scale else places.new_full((), length) / count) - 0.5).clamp_min(0)
    first = places.long().clamp_max(length - 1)
    share = (places - first).masked_fill(first == length - 1, 0)
    # The weights get as many bits as the largest has room for in an int16.
    bits = (torch.maximum(share, 1 - share).max() * 2.0 ** torch.arange(1, 23) + 0.5 < 2**15).sum()
    total = 1 << (bits - 1)
    for index, weight in ((first, 1 - share), ((first + 1).clamp_max(length - 1), share)):
        total = total + x.index_select(dim, index) * along((weight * 2.0**bits + 0.5).long(), dim, x.dim())
    return (total >> bits).clamp_max(255).to(torch.uint8)


@defines(aten.upsample_bilinear2d.default, when=_is_of_bytes)
def _bilinear(x: Tensor, counts: list[Any], align_corners: bool, *scales: float | None) -> Tensor:
    return _resized(_resized(x, 3, counts[1], align_corners, scales[1]), 2, counts[0], align_corners, scales[0])


@defines(aten.upsample_bilinear2d.vec, when=_is_of_bytes)
def _bilinear_by_either(x: Tensor, counts: list[Any] | None, align_corners: bool, scales: list[float] | None) -> Tensor:
    counts = counts or [torch.sym_int(length * scale) for length, scale in zip(x.shape[2:], scales or ())]
    return _bilinear(x, counts, align_corners, *(scales or [0.0, 0.0]))
