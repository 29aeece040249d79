"""Quantization-aware training, by torch.ao or torchao. With its observers off, a model keeps no state."""

from typing import Any

import torch
from torch import Tensor

from recexport.capture.errors.diagnosis import module_place, paths_of
from recexport.capture.tracing.substitution import substitutes_in_export
from recexport.decomps.quantization import quantization_decompositions
from recexport.internals import is_fake
from recexport.ops.errors import ExportError

_observe_and_quantize = torch.fused_moving_avg_obs_fake_quant
_LEAST_SCALE = 6.1e-5  # FBGEMM's


def _traced_as_arithmetic(name: str) -> None:
    """torch has no fakes for these functions where the scale is a tensor, so a trace could not hold them."""
    formula = quantization_decompositions()[getattr(torch.ops.aten, name).default]
    parameters = [each.name for each in getattr(torch.ops.aten, name).default._schema.arguments]

    @substitutes_in_export(torch, name)
    def traced(*args: Any, **kwargs: Any) -> Tensor:
        return formula(*args, *(kwargs["input" if each == "self" else each] for each in parameters[len(args) :]))


_traced_as_arithmetic("fake_quantize_per_tensor_affine")
_traced_as_arithmetic("fake_quantize_per_channel_affine")


def quantization_parameters(low: Tensor, high: Tensor, least: int, most: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scale and zero point that map [low, high] to the codes [least, most]: FBGEMM's ChooseQuantizationParams."""
    is_centred = (low < 0) & (high > 0) & symmetric
    if symmetric:
        half = (most - least) // 2
        step = torch.maximum(low / -(half + 1), high / half)
        low, high = torch.where(is_centred, step * -(half + 1), low), torch.where(is_centred, step * half, high)
    low, high = low.clamp(max=0), high.clamp(min=0)
    exact = ((high.double() - low) / (most - least)).float()
    exact = torch.where(exact.reciprocal().isinf(), 0.1, exact)
    scale = exact.clamp(min=_LEAST_SCALE)
    low, high = ((bound * (scale / exact)).double() / scale for bound in (low, high))
    zero_point = torch.where(abs(least) - low < abs(most) + high, least - low, most - high)
    zero_point = torch.where(is_centred, (least + most) / 2, zero_point)
    return scale, zero_point.clamp(least, most).round().int()


@substitutes_in_export(torch, "fused_moving_avg_obs_fake_quant")
def fused_fake_quantize(
    input: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> Tensor:
    """The kernel computes `scale` and `zero_point` from the running range in each call, and only stores them."""
    if observer_on:
        state = observer_on, fake_quant_on, running_min, running_max, scale, zero_point
        settings = averaging_const, quant_min, quant_max, ch_axis, per_row_fake_quant, symmetric_quant
        return _observe_and_quantize(input, *state, *settings)
    if not fake_quant_on:
        return input.clone()
    scale, zero_point = quantization_parameters(running_min, running_max, quant_min, quant_max, symmetric_quant)
    if per_row_fake_quant:
        return torch.fake_quantize_per_channel_affine(input, scale, zero_point, ch_axis, quant_min, quant_max)
    return torch.fake_quantize_per_tensor_affine(input, scale, zero_point, quant_min, quant_max)


def refuse_observers(model: object) -> None:
    """Raise if an observer is on, which `eval()` does not change."""
    for module, path in paths_of(model).items():
        flag = dict(module.named_buffers(recurse=False)).get("observer_enabled")
        if flag is not None and not is_fake(flag) and not flag.is_meta and flag.any():
            raise ExportError(
                "this quantizer's observer is on, even in eval mode, so each call would change its scale",
                where=module_place(module, path),
                hint="call model.apply(disable_observer) first, with torch.ao.quantization's or torchao's",
            ) from None
