"""FBGEMM's conversions between jagged and dense tensors. Each level of offsets is one more jagged dimension."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from recexport.decomps.fbgemm.checks import checked_offsets, checked_sizes, locate, starts_and_ends
from recexport.decomps.jagged import limited_size
from recexport.decomps.registry import decomposes
from recexport.ops.padding import pad_runs
from recexport.ops.segments import offsets_of, take


def _children(offsets: Sequence[Tensor], total: Any) -> list[Any]:
    """For each level of offsets, the size of what it indexes: the next level's runs, or the values."""
    return [*(level.shape[0] - 1 for level in offsets[1:]), total]


@decomposes("fbgemm.jagged_to_padded_dense", "fbgemm.jagged_to_padded_dense_forward")
def padded(values: Tensor, offsets: Sequence[Tensor], widths: Sequence[Any], padding: float = 0.0) -> Tensor:
    index = None
    for level, width, count in zip(offsets, widths, _children(offsets, values.shape[0])):
        starts, ends = starts_and_ends(checked_offsets(level, count))
        if index is not None:
            starts, ends = take(starts, index), take(ends, index)
        steps = starts[..., None] + torch.arange(width, device=values.device)
        # One past the last child stands for padding. At the next level it reads as an empty run.
        index = torch.where(steps < ends[..., None], steps, count)
    assert index is not None
    filler = values.new_full((1, *values.shape[1:]), padding if values.is_floating_point() else int(padding))
    return torch.cat([values, filler]).index_select(0, index.flatten()).view(*index.shape, *values.shape[1:])


@decomposes("fbgemm.jagged_1d_to_dense", "fbgemm.jagged_2d_to_dense")
def padded_once(values: Tensor, offsets: Tensor, width: Any, padding: float = 0) -> Tensor:
    return padded(values, [offsets], [width], padding)


@decomposes("fbgemm.pack_segments")
def pack_segments(values: Tensor, lengths: Tensor, width: Any) -> Tensor:
    return pad_runs(values, checked_sizes(lengths, values.shape[0]), width, 0)


@decomposes("fbgemm.dense_to_jagged_forward")
def unpadded(dense: Tensor, offsets: Sequence[Tensor], total: Any = None) -> Tensor:
    """The rows of `dense` that the runs cover. Where a run is longer than `dense` is wide, zeros."""
    if total is None:
        total = limited_size(offsets[-1][-1], dense.shape[-1])
    torch._check(dense.shape[0] == offsets[0].shape[0] - 1)
    rows = math.prod(dense.shape[:-1])
    # From the outermost level inwards: the row of `dense` for each child, or -1.
    index = torch.arange(dense.shape[0], device=dense.device)
    for level, width, count in zip(offsets, dense.shape[1:], _children(offsets, total)):
        run, position = locate(level, count)
        parent = torch.nn.functional.pad(index, (0, 1), value=-1).index_select(0, run)
        index = torch.where((parent >= 0) & (position < width), parent * width + position, -1)
    return take(dense.reshape(rows, dense.shape[-1]), torch.where(index < 0, rows, index))


@decomposes("fbgemm.dense_to_jagged")
def dense_to_jagged(dense: Tensor, offsets: Sequence[Tensor], total: Any = None) -> tuple[Tensor, list[Tensor]]:
    return unpadded(dense, offsets, total), [level.clone() for level in offsets]


def _padded_whole(values: Tensor, offsets: Sequence[Tensor], widths: Sequence[Any], padding: float = 0.0) -> Tensor:
    if len(offsets) > 1 or float(padding) != padding:
        return padded(values, offsets, widths, padding)
    return torch.ops.recexport.pad_by_offsets(values, offsets[0], widths[0], float(padding))


def _unpadded_whole(dense: Tensor, offsets: Sequence[Tensor], total: Any = None) -> Tensor:
    if len(offsets) > 1 or dense.dim() != 3:
        return unpadded(dense, offsets, total)
    torch._check(dense.shape[0] == offsets[0].shape[0] - 1)
    count = limited_size(offsets[0][-1], dense.shape[-1]) if total is None else total
    return torch.ops.recexport.unpad_by_offsets(dense, offsets[0], count)


# For capture, which keeps each conversion of one jagged dimension as one operator, so that a pass can fuse it.
AS_ONE_OPERATOR: dict[object, Callable[..., object]] = {
    padded: _padded_whole,
    unpadded: _unpadded_whole,
    dense_to_jagged: lambda dense, offsets, total=None: (
        _unpadded_whole(dense, offsets, total),
        [level.clone() for level in offsets],
    ),
    padded_once: lambda values, offsets, width, padding=0: _padded_whole(values, [offsets], [width], padding),
    pack_segments: lambda values, lengths, width: _padded_whole(values, [offsets_of(lengths)], [width]),
}
