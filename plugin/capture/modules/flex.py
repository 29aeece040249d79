"""`flex_attention`, traced as the plain attention that it stands for, so that the passes and every route understand it.

As in eager, the mask is the block mask's `mask_mod`. Its lists of blocks only tell a kernel what it may skip.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention import flex_attention as flex

from recexport.capture.tracing.substitution import substitutes_in_export


def _at_each_pair(function: Callable[..., Tensor], scores: Tensor, takes_score: bool) -> Tensor:
    """A function of (sample, head, query, key), with the score in front if it takes one, at each of the scores."""
    places = [torch.arange(size, device=scores.device) for size in scores.shape]
    with TransformGetItemToIndex():
        return flex._vmap_for_bhqkv(function, prefix=(0,) * takes_score)(*[scores] * takes_score, *places)


@substitutes_in_export(flex, "flex_attention")
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: flex.BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    dtype = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(dtype) @ key.to(dtype).transpose(2, 3) * (query.shape[3] ** -0.5 if scale is None else scale)
    if score_mod is not None:
        scores = _at_each_pair(score_mod, scores, takes_score=True).to(dtype)
    if block_mask is not None:
        if block_mask.BLOCK_SIZE[0] != flex._LARGE_SPARSE_BLOCK_SIZE:
            for size, expected in zip(scores.shape[2:], block_mask.seq_lengths):
                torch._check(size == expected, lambda: "the block mask was made for other lengths")
        scores = torch.where(_at_each_pair(block_mask.mask_mod, scores, takes_score=False), scores, -math.inf)
    result = torch.ops.aten._safe_softmax(scores, -1).to(query.dtype) @ value.to(query.dtype)
    if return_aux is not None:
        lse = scores.logsumexp(-1) if return_aux.lse else None
        return result, flex.AuxOutput(lse=lse, max_scores=scores.amax(-1) if return_aux.max_scores else None)
    return (result, scores.logsumexp(-1)) if return_lse else result


@substitutes_in_export(flex, "create_block_mask")
def create_block_mask(
    mask_mod: Callable[..., Tensor],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    *tuning: Any,
    **more_tuning: Any,
) -> flex.BlockMask:
    """One block of everything. Finding the real ones would fix the lengths at the example's."""
    counts = torch.ones(1, 1, 1, dtype=torch.int32, device=device)
    blocks = torch.zeros_like(counts)[..., None]
    size, lengths = flex._LARGE_SPARSE_BLOCK_SIZE - 1, (Q_LEN, KV_LEN)
    return flex.BlockMask.from_kv_blocks(counts, blocks, BLOCK_SIZE=size, mask_mod=mask_mod, seq_lengths=lengths)
