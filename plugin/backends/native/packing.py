"""A linear layer's weights, in the order in which ops/native/kernels/linear.h reads them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from recexport.ops.native.library import Library


class Packed(NamedTuple):
    kind: str
    weights: Tensor
    bias: Tensor
    scales: Tensor | None = None  # of each output's int8 weights
    sums: Tensor | None = None  # which undo the offset of the unsigned inputs


def pack(weight: Tensor, bias: Tensor | None, library: Library, precision: str) -> Packed:
    """Pack weights into panels a few vectors wide. Each is [inputs, outputs] 32-bit words of 1, 2 or 4 inputs."""
    outputs, inputs = weight.shape
    bias = pad(weight.new_zeros(outputs) if bias is None else bias, (0, -outputs % library.lanes)).clone()
    if outputs <= library.lanes // 4 and inputs >= library.lanes:
        return Packed("dots", weight.clone(memory_format=torch.contiguous_format), bias)
    weight, scales, sums = pad(weight, (0, 0, 0, -outputs % library.lanes)), None, None
    if precision == "bf16":
        weight = weight.bfloat16()
    elif precision == "int8":
        scales = weight.abs().amax(1).clamp(min=1e-30) / 127
        weight = (weight / scales[:, None]).round().to(torch.int8)
        sums = weight.sum(1).float()
    words = (
        pad(weight, (0, -inputs % (4 // weight.element_size()))).flatten().view(torch.int32).view(weight.shape[0], -1)
    )
    return Packed(
        precision, torch.cat([panel.t().flatten() for panel in words.split(library.panel_width)]), bias, scales, sums
    )
