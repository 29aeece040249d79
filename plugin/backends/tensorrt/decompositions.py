"""Decompositions that replace those of Torch-TensorRT's that would change a result."""

import math

import torch
from torch import Tensor

from recexport.decomps.registry import Decompositions

aten = torch.ops.aten
# Its decompositions of these unroll a dimension that may vary, and truncate a mean. They run in torch.
_LEFT_WHOLE = (aten.scatter_add.default, aten.scatter_reduce.two)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention with its mask in plain arithmetic. As in torch, a fully masked row gives zeros, and not NaN."""
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query @ key.transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    if attn_mask is None:
        return scores.softmax(-1) @ value
    scores = torch.where(attn_mask, scores, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    unseen = scores.amax(-1, keepdim=True) == -math.inf
    return scores.masked_fill(unseen, 0.0).softmax(-1).masked_fill(unseen, 0.0) @ value


def log_softmax(logits: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """A stable log-softmax. Torch-TensorRT's log(softmax(x)) is -inf for an unlikely class."""
    logits = logits.float() if half_to_float else logits
    shifted = logits - logits.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def prelu(x: Tensor, slopes: Tensor) -> Tensor:
    """The converter fails for some shapes of slopes."""
    return torch.where(x > 0, x, x * slopes)


def corrected(table: Decompositions) -> Decompositions:
    ours: Decompositions = {
        aten.scaled_dot_product_attention.default: attention,
        aten._log_softmax.default: log_softmax,
        aten._prelu_kernel.default: prelu,
    }
    return {target: function for target, function in table.items() if target not in _LEFT_WHOLE} | ours
