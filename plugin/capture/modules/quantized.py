"""torch.ao's quantized embeddings. Their packed weights are opaque, so they are traced on the same rows as bytes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn.quantized import Embedding, EmbeddingBag

from recexport.capture.tracing.substitution import substitutes_in_export
from recexport.ops.checks import require
from recexport.ops.quantized_bags import POOL_BY_BITS

POOLS = {*POOL_BY_BITS.values(), *(each.overloadpacket for each in POOL_BY_BITS.values())}


def pool_safely(
    pool: Callable[..., Tensor],
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Call one of `POOLS`, and refuse bad offsets or too few weights. torch's kernels would read past the end."""
    if (weights := args[3] if len(args) > 3 else kwargs.get("per_sample_weights")) is not None:
        torch._check(weights.numel() == indices.numel(), lambda: "there is not one weight for each id")
    if offsets is not None:
        bounds = torch.cat([offsets.new_zeros(1), offsets, offsets.new_full([1], indices.numel())])
        require(in_order := (bounds.diff() >= 0).all(), "offsets fall, or lie outside the ids")
        offsets = torch.where(in_order, offsets, 0)
    return pool(weight, indices, offsets, *args, **kwargs)


def _bits(module: Embedding) -> int:
    return 4 if module.dtype == torch.quint4x2 else 8


def unpack_rows(module: nn.Module) -> None:
    """If this is a quantized embedding, replace its packed weight with the buffer `rows`. The caller undoes that."""
    if not isinstance(module, Embedding) or "_packed_params" not in module._modules:
        return
    weight = module.weight()
    scales = weight.q_per_channel_scales().float()
    tails = torch.stack([scales, -weight.q_per_channel_zero_points().float() * scales], 1)
    tails = tails.half() if _bits(module) == 4 else tails
    del module._packed_params
    module.register_buffer("rows", torch.cat([weight.int_repr().view(len(scales), -1), tails.view(torch.uint8)], 1))


@substitutes_in_export(Embedding, "forward")
def look_up(module: Embedding, indices: Tensor) -> Tensor:
    """Each id is a bag of its own."""
    offsets = torch.arange(indices.numel(), dtype=indices.dtype)
    found = POOL_BY_BITS[_bits(module)](module.rows, indices.flatten(), offsets)
    return found.view(*indices.shape, module.embedding_dim)


@substitutes_in_export(EmbeddingBag, "forward")
def pool(
    module: EmbeddingBag,
    indices: Tensor,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
    compressed_indices_mapping: Tensor | None = None,
) -> Tensor:
    options = module.pruned_weights, per_sample_weights, compressed_indices_mapping, module.include_last_offset
    return POOL_BY_BITS[_bits(module)](module.rows, indices, offsets, False, 0, *options)
