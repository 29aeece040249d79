"""Gradients of a lookup, for float tables and per-id weights. Autograd derives them from its plain kernel."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recexport.ops.tables.layout import parse

_KERNELS: dict[str, Callable[..., Tensor | list[Tensor]]] = {}


@torch.library.custom_op("recexport::lookup_backward", mutates_args=())
def lookup_backward(
    kernel: str, grads: list[Tensor], storage: list[Tensor], layout: str, batch: list[Tensor | None], wanted: list[bool]
) -> list[Tensor]:
    """A gradient for each tensor of `storage` and `batch` that is `wanted`."""
    # An operator's kernel runs below autograd, so this one turns autograd on again.
    autograd = torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.enable_grad():
        leaves: list[Any] = [
            None if tensor is None else tensor.detach().requires_grad_(is_wanted)
            for tensor, is_wanted in zip((*storage, *batch), wanted)
        ]
        results = _KERNELS[kernel](leaves[: len(storage)], layout, *leaves[len(storage) :])
        pairs = zip(results if isinstance(results, list) else [results], grads)
        live, seeds = zip(*((result, grad) for result, grad in pairs if result.requires_grad))
        found = torch.autograd.grad(live, list(itertools.compress(leaves, wanted)), seeds, materialize_grads=True)
    return [grad.detach().contiguous() for grad in found]


@lookup_backward.register_fake
def _(
    kernel: str, grads: list[Tensor], storage: list[Tensor], layout: str, batch: list[Tensor], wanted: list[bool]
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in itertools.compress([*storage, *batch], wanted)]


def register_lookup_gradient(operator: torch.library.CustomOpDef, kernel: Callable[..., Tensor | list[Tensor]]) -> None:
    _KERNELS[kernel.__name__] = kernel

    def remember(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        storage, ctx.layout, *batch = inputs
        ctx.tables = len(storage)
        ctx.save_for_backward(*storage, *batch)
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, grads: Any) -> tuple[object, ...]:
        saved, tables, layout = list(ctx.saved_tensors), ctx.tables, parse(ctx.layout)
        # As in eager, a table whose sequences nothing used has no gradient, so an optimizer leaves it alone.
        grads = grads if isinstance(grads, list) else [grads]
        used = [at for at, grad in enumerate(grads) if grad is not None]
        if len(used) < len(grads):
            layout = layout.only(used)
        read = {shard.storage for table in layout.tables for shard in table.shards}
        needed = [*ctx.needs_input_grad[0], *ctx.needs_input_grad[2:]]
        wanted = [bool(used and need and (at >= tables or at in read)) for at, need in enumerate(needed)]
        arguments = [grads[at] for at in used], saved[:tables], layout.dumps(), saved[tables:], wanted
        found = iter(lookup_backward(kernel.__name__, *arguments) if any(wanted) else ())
        each = [next(found) if is_wanted else None for is_wanted in wanted]
        return each[:tables], None, *each[tables:]

    operator.register_autograd(backward, setup_context=remember)
