"""A jagged tensor as a dense one, and back."""

import math
from typing import Any

import torch
from torch import Tensor

from recexport.ops.checks import check_partition, check_size, first_true
from recexport.ops.errors import InputError
from recexport.ops.segments import positions_in_runs, run_of_each, take


def pad_between(values: Tensor, starts: Tensor, ends: Tensor, width: Any, padding: float) -> Tensor:
    """Each `values[start:end]` as a row of `width` entries: cut short, or filled up with `padding`."""
    steps = starts[:, None] + torch.arange(width, device=values.device)
    index = torch.where(steps < ends[:, None], steps, values.shape[0])
    filler = values.new_full((1, *values.shape[1:]), padding if values.is_floating_point() else int(padding))
    picked = torch.cat([values, filler]).index_select(0, index.flatten().clamp(0, values.shape[0]))
    return picked.view(starts.shape[0], width, *values.shape[1:])


def pad_runs(values: Tensor, lengths: Tensor, width: Any, padding: float) -> Tensor:
    """`pad_between`, for consecutive runs of these lengths."""
    ends = lengths.cumsum(0, dtype=torch.int64)
    return pad_between(values, ends - lengths, ends, width, padding)


@torch.library.custom_op("recexport::to_padded", mutates_args=())
def to_padded(values: Tensor, lengths: Tensor, width: int | None, padding: float) -> Tensor:
    """[runs, width, ...]. Without a `width`, the longest run sets it."""
    check_partition(lengths, values.shape[0], "length", "values")
    if width is None:
        width = int(lengths.max()) if lengths.numel() else 0
    check_size(lengths.shape[0] * width * math.prod(values.shape[1:]), "the padded sequences")
    return pad_runs(values, lengths, width, padding)


@to_padded.register_fake
def _(values: Tensor, lengths: Tensor, width: int | None, padding: float) -> Tensor:
    size = torch.library.get_ctx().new_dynamic_size() if width is None else width
    return values.new_empty(lengths.shape[0], size, *values.shape[1:])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.count = inputs[0].shape[0]


def _unpad(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (lengths,), (runs, width) = ctx.saved_tensors, grad.shape[:2]
    position = positions_in_runs(lengths, ctx.count)
    index = torch.where(position < width, run_of_each(lengths, ctx.count) * width + position, runs * width)
    return take(grad.flatten(0, 1), index), None, None, None


to_padded.register_autograd(_unpad, setup_context=_remember)


def _check_offsets(offsets: Tensor, count: int) -> None:
    if (at := first_true((offsets < 0) | (offsets > count) | (offsets.diff(prepend=offsets[:1]) < 0))) is not None:
        raise InputError(f"offset {int(offsets[at])} at position {at} falls, or is outside [0, {count}]")


@torch.library.custom_op("recexport::pad_by_offsets", mutates_args=())
def pad_by_offsets(values: Tensor, offsets: Tensor, width: int, padding: float) -> Tensor:
    """`to_padded` as FBGEMM has it: the runs lie between `offsets`, and need not cover all of `values`."""
    _check_offsets(offsets, values.shape[0])
    check_size((offsets.shape[0] - 1) * width * math.prod(values.shape[1:]), "the padded sequences")
    return pad_between(values, offsets[:-1], offsets[1:], width, padding)


@pad_by_offsets.register_fake
def _(values: Tensor, offsets: Tensor, width: int, padding: float) -> Tensor:
    return values.new_empty(offsets.shape[0] - 1, width, *values.shape[1:])


@torch.library.custom_op("recexport::unpad_by_offsets", mutates_args=())
def unpad_by_offsets(dense: Tensor, offsets: Tensor, count: int) -> Tensor:
    """The inverse of `pad_by_offsets`, for `count` values. One that is in no run, or past the width, is zero."""
    _check_offsets(offsets, count)
    check_size(count * math.prod(dense.shape[2:]), "the jagged values")
    (runs, width), rows = dense.shape[:2], torch.arange(count, device=dense.device)
    if runs != offsets.shape[0] - 1:
        raise InputError(f"there are {offsets.shape[0]} offsets for {runs} runs")
    run = torch.searchsorted(offsets.long().contiguous(), rows, right=True) - 1
    position = rows - offsets[run]
    is_inside = (run >= 0) & (run < runs) & (position < width)
    return take(dense.flatten(0, 1), torch.where(is_inside, run * width + position, runs * width))


@unpad_by_offsets.register_fake
def _(dense: Tensor, offsets: Tensor, count: int) -> Tensor:
    return dense.new_empty(count, *dense.shape[2:])


def _remember_width(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.width = inputs[0].shape[1]


pad_by_offsets.register_autograd(
    lambda ctx, grad: (unpad_by_offsets(grad, *ctx.saved_tensors, ctx.count), None, None, None), setup_context=_remember
)
unpad_by_offsets.register_autograd(
    lambda ctx, grad: (pad_by_offsets(grad, *ctx.saved_tensors, ctx.width, 0.0), None, None),
    setup_context=_remember_width,
)
