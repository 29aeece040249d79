"""Operators that quantize, or that pretend to as in quantization-aware training, written as arithmetic."""

import functools

import torch
from torch import Tensor

from recexport.decomps.registry import Decompositions

aten = torch.ops.aten
# The libraries whose kernels are torch code already, and the key under which each registers them.
_WRITTEN_IN_TORCH = {
    "quantized_decomposed": torch.DispatchKey.CompositeExplicitAutograd,
    "torchao": torch.DispatchKey.CompositeImplicitAutograd,
}


def _on_the_grid(codes: Tensor, scale: Tensor, zero_point: Tensor | int, least: int, most: int) -> Tensor:
    """The values that codes stand for, once they are in range. As in torch's kernels, a NaN becomes the least."""
    return (torch.where(codes > least, codes, least).clamp_max(most) - zero_point) * scale


def _per_tensor(x: Tensor, scale: Tensor | float, zero_point: Tensor | int, least: int, most: int) -> Tensor:
    scale = scale.float().reshape(()) if isinstance(scale, Tensor) else x.new_full((), scale, dtype=torch.float32)
    zero_point = zero_point.reshape(()) if isinstance(zero_point, Tensor) else zero_point
    codes = (x.to(torch.promote_types(x.dtype, torch.float32)) * scale.reciprocal()).round() + zero_point
    return _on_the_grid(codes, scale, zero_point, least, most).to(x.dtype)


def _per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, least: int, most: int) -> Tensor:
    shape = [-1] + [1] * (x.dim() - 1 - axis % x.dim())
    scale, zero_point = scale.float().reshape(shape), zero_point.reshape(shape)
    steps = x * scale.reciprocal()
    codes = (steps + zero_point).round() if zero_point.is_floating_point() else steps.round() + zero_point
    return _on_the_grid(codes, scale, zero_point, least, most).to(x.dtype)


def _learnable_per_tensor(x: Tensor, scale: Tensor, zero_point: Tensor, least: int, most: int, _: float = 1) -> Tensor:
    return _per_tensor(x, scale, zero_point.round().clamp(least, most), least, most)


def _learnable_per_channel(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, least: int, most: int, _: float = 1
) -> Tensor:
    return _per_channel(x, scale, zero_point.round().clamp(least, most).int(), axis, least, most)


def _operators_of(namespace: str) -> list[torch._ops.OpOverload]:
    """The dispatcher also lists names that have a kernel and no schema."""
    names = {name.split(".")[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith(f"{namespace}::")}
    packets = (getattr(getattr(torch.ops, namespace), name.partition("::")[2], None) for name in sorted(names))
    return [getattr(packet, name) for packet in packets if packet is not None for name in packet.overloads()]


def quantization_decompositions() -> Decompositions:
    """It is made anew for each trace, since a library's operators exist only once something has imported it."""
    table: Decompositions = {
        aten.fake_quantize_per_tensor_affine.default: _per_tensor,
        aten.fake_quantize_per_tensor_affine.tensor_qparams: _per_tensor,
        aten.fake_quantize_per_channel_affine.default: _per_channel,
        aten._fake_quantize_learnable_per_tensor_affine.default: _learnable_per_tensor,
        aten._fake_quantize_learnable_per_channel_affine.default: _learnable_per_channel,
    }
    for namespace, key in _WRITTEN_IN_TORCH.items():
        for target in _operators_of(namespace):
            if target.__name__ == "fake_quant_per_channel.default":  # its only kernel is for autograd
                table[target] = _per_channel
            elif target.has_kernel_for_dispatch_key(key):
                table[target] = functools.partial(target._op_dk, key)
    return table
