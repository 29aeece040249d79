"""A jagged tensor as a dense one."""

import math
from typing import Any

import torch
from torch import Tensor

from recexport.ops.checks import check_partition, check_size
from recexport.ops.segments import offsets_of, positions_in_runs, run_of_each, take


def pad_runs(values: Tensor, lengths: Tensor, width: Any, padding: float) -> Tensor:
    """Each run of `values` as a row of `width` entries: cut short, or filled up with `padding`."""
    steps = torch.arange(width, device=values.device)
    index = torch.where(steps < lengths[:, None], offsets_of(lengths)[:-1, None] + steps, values.shape[0])
    filler = values.new_full((1, *values.shape[1:]), padding if values.is_floating_point() else int(padding))
    picked = torch.cat([values, filler]).index_select(0, index.flatten().clamp(0, values.shape[0]))
    return picked.view(lengths.shape[0], width, *values.shape[1:])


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
