"""Operators that quantize, or that pretend to as in quantization-aware training, written as arithmetic."""

import functools

import torch
from torch import Tensor

from recexport.decomps.registry import Decompositions

aten = torch.ops.aten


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


def quantization_decompositions() -> Decompositions:
    """`quantized_decomposed` exists only once something has imported it. Its kernels are torch code already."""
    table: Decompositions = {
        aten.fake_quantize_per_tensor_affine.default: _per_tensor,
        aten.fake_quantize_per_tensor_affine.tensor_qparams: _per_tensor,
        aten.fake_quantize_per_channel_affine.default: _per_channel,
        aten._fake_quantize_learnable_per_tensor_affine.default: _learnable_per_tensor,
        aten._fake_quantize_learnable_per_channel_affine.default: _learnable_per_channel,
    }
    kernel = torch.DispatchKey.CompositeExplicitAutograd
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("quantized_decomposed::"):
            packet, _, overload = name.partition("::")[2].partition(".")
            target = getattr(getattr(torch.ops.quantized_decomposed, packet), overload or "default")
            if packet == "fake_quant_per_channel":  # its only kernel is for autograd
                table[target] = _per_channel
            elif target.has_kernel_for_dispatch_key(kernel):
                table[target] = functools.partial(target._op_dk, kernel)
    # torchao defines its operators by torch's. It has looked each of them up, so its namespace lists them all.
    packets = (getattr(torch.ops.torchao, name) for name in list(torch.ops.torchao))
    return table | {op: op.decompose for packet in packets for op in packet.op_overloads() if op._can_decompose()}
