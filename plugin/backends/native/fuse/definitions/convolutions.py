"""Convolutions, as a linear layer over what the window reads, and `im2col` and `col2im`."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from recexport.backends.native.fuse.definitions.registry import defines, in_float32, is_fixed
from recexport.backends.native.fuse.definitions.windows import (
    Window,
    can_slice,
    for_each,
    overlap_added,
    slices,
    sliding,
    unfolded,
)

aten = torch.ops.aten
_MOST_LAYERS = 16  # more groups than this are one batched product
_VECTOR = 8  # fewer channels than this are not worth copying as vectors


def _patches(x: Tensor, windows: list[Window]) -> Tensor:
    """From [samples, channels, *lengths] to [samples, *counts, taps * channels]."""
    if not can_slice(x, 2, windows):
        return unfolded(x.movedim(1, -1), 1, windows).flatten(1 + len(windows))
    if is_fixed(x.shape[1]) and x.shape[1] < _VECTOR:
        return torch.cat(slices(x, 2, windows), 1).movedim(1, -1)
    return torch.cat(slices(x.movedim(1, -1), 1, windows), -1)


def _by_group(rows: Tensor, matrices: Tensor) -> Tensor:
    """From [..., groups, inputs] and [groups, outputs, inputs] to [..., groups * outputs]."""
    if not is_fixed(groups := matrices.shape[0]) or groups > _MOST_LAYERS:
        return (rows.unsqueeze(-2) @ matrices.mT).flatten(-3)
    return torch.cat([linear(rows.select(-2, group), matrices[group]) for group in range(groups)], -1)


def _correlation(x: Tensor, weight: Tensor, windows: list[Window], groups: int) -> Tensor:
    """Its result has the channels last."""
    (outputs, inputs), matrix = weight.shape[:2], weight.movedim(1, -1).flatten(1)
    if is_fixed(outputs, inputs, groups) and (outputs, inputs) == (groups, 1) and can_slice(x, 2, windows):
        taps = slices(x.movedim(1, -1), 1, windows)  # depthwise
        return functools.reduce(torch.add, (tap * matrix[:, at] for at, tap in enumerate(taps)))
    if is_fixed(groups) and groups <= _MOST_LAYERS:
        parts = zip(x.chunk(groups, 1), matrix.chunk(groups)) if groups > 1 else [(x, matrix)]
        return torch.cat([linear(_patches(own, windows), filters) for own, filters in parts], -1)
    patches = _patches(x, windows).unflatten(-1, (math.prod(weight.shape[2:]), groups, inputs))
    return _by_group(patches.transpose(-3, -2).flatten(-2), matrix.unflatten(0, (groups, outputs // groups)))


def _transposed(x: Tensor, weight: Tensor, groups: int, extra: list[int], *options: list[int]) -> Tensor:
    """Each input adds its products with the filter to a window of the result, which has the channels last."""
    (inputs, outputs, *sizes), rank = weight.shape, x.dim() - 2
    windows = [Window(*each) for each in zip(x.shape[2:], sizes, *(for_each(option, rank) for option in options))]
    lengths = [window.span - 2 * window.padding + more for window, more in zip(windows, for_each(extra, rank))]
    by_group = groups, inputs // groups
    taps = _by_group(x.movedim(1, -1).unflatten(-1, by_group), weight.flatten(1).unflatten(0, by_group).mT)
    return overlap_added(taps.unflatten(-1, (groups * outputs, *sizes)).movedim(-1 - rank, -1), 1, windows, lengths)


@defines(aten.convolution.default)
@in_float32
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    *steps, transposed, output_padding, groups = options
    if transposed:
        found = _transposed(x, weight, groups, output_padding, *steps)
    else:
        found = _correlation(x, weight, sliding(x.shape[2:], weight.shape[2:], *steps), groups)
    return (found if bias is None else found + bias).movedim(-1, 1)


@defines(aten.im2col.default)
def _im2col(x: Tensor, sizes: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> Tensor:
    taps = unfolded(x, x.dim() - 2, sliding(x.shape[-2:], sizes, stride, padding, dilation))
    return taps.flatten(-4, -3).movedim(-3, -1).flatten(-4, -2)


@defines(aten.col2im.default)
def _col2im(
    x: Tensor, lengths: list[int], sizes: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> Tensor:
    down, across = windows = sliding(lengths := for_each(lengths, 2), sizes, stride, padding, dilation)
    channels = x.shape[-2] // (down.size * across.size)
    taps = x.mT.reshape(*x.shape[:-2], down.count, across.count, channels, down.size, across.size).movedim(-3, -5)
    return overlap_added(taps, x.dim() - 1, windows, lengths)
