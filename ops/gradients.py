"""Gradients of a lookup, for float tables and per-id weights: those of its plain kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_KERNELS: dict[str, Callable[..., Any]] = {}


def _differentiable(tensors: list[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None and tensor.is_floating_point()]


@torch.library.custom_op("recexport::lookup_backward", mutates_args=())
def lookup_backward(
    kernel: str, grads: list[Tensor], storage: list[Tensor], layout: str, batch: list[Tensor | None]
) -> list[Tensor]:
    """A gradient for each float tensor of `storage` and `batch`."""
    # An operator's kernel runs below autograd, and this one needs it back.
    autograd = torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.enable_grad():
        leaves: list[Any] = [
            None if tensor is None else tensor.detach().requires_grad_(tensor.is_floating_point())
            for tensor in (*storage, *batch)
        ]
        results = tree_leaves(_KERNELS[kernel](leaves[: len(storage)], layout, *leaves[len(storage) :]))
        live, seeds = zip(*((result, grad) for result, grad in zip(results, grads) if result.requires_grad))
        found = torch.autograd.grad(live, _differentiable(leaves), seeds, materialize_grads=True)
    return [grad.detach().contiguous() for grad in found]


@lookup_backward.register_fake
def _(kernel: str, grads: list[Tensor], storage: list[Tensor], layout: str, batch: list[Tensor | None]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in _differentiable([*storage, *batch])]


def register_lookup_gradient(operator: Any, kernel: Callable[..., Any]) -> None:
    _KERNELS[kernel.__name__] = kernel

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        storage, ctx.layout, *batch = inputs
        ctx.tables = len(storage)
        ctx.save_for_backward(*storage, *batch)

    def backward(ctx: Any, grads: Any) -> tuple[Any, ...]:
        saved, tables = list(ctx.saved_tensors), ctx.tables
        found = iter(lookup_backward(kernel.__name__, tree_leaves(grads), saved[:tables], ctx.layout, saved[tables:]))
        each = [next(found) if _differentiable([tensor]) else None for tensor in saved]
        return each[:tables], None, *each[tables:]

    operator.register_autograd(backward, setup_context=remember)
