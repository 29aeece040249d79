"""Padding for made-up batches. No schema says which plain tensors hold sequences, so any that could are padded."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recexport.batch.schema import Port


@dataclass(frozen=True)
class Padding:
    """Samples are padded in turn on the right, on the left, in holes, and not at all."""

    has_empty: bool = False  # the last sample is all padding
    by_last_id: bool = False  # and not by 0


def _is_mask(example: Tensor) -> bool:
    return example.dtype == torch.bool or (example.dim() == 2 and bool(((example == 0) | (example == 1)).all()))


def may_hold_sequences(port: Port, example: Tensor) -> bool:
    """Whether it could be ids or a mask, of shape [batch, length, ...]."""
    if port.role != "tensor" or example.dim() < 2 or example.shape[1] < 2 or example.is_complex():
        return False
    return not example.is_floating_point() or _is_mask(example)


def _is_padding(batch: int, length: int, padding: Padding) -> Tensor:
    rows, places = torch.arange(batch)[:, None], torch.arange(length)
    kept = 1 + (rows * 3 + length // 2) % (length - 1)
    ways = torch.broadcast_tensors(places >= kept, places < length - kept, (places + rows) % 3 == 0, places < 0)
    return torch.stack(ways)[rows[:, 0] % len(ways), rows[:, 0]] | (rows == batch - 1) & padding.has_empty


def _other_lengths(lengths: Tensor, padding: Padding) -> Tensor:
    """Shorter ones, down to 1, or to 0 for an empty sample."""
    shorter = (lengths // torch.arange(1, len(lengths) + 1)).clamp(min=1).minimum(lengths)
    if padding.has_empty:
        shorter[-1] = 0
    return shorter


def padded(port: Port, drawn: Tensor, example: Tensor, padding: Padding) -> Tensor:
    """`drawn` with padding in it. Tensors of one batch size and length get it at the same places."""
    if port.role != "tensor" or not drawn.numel() or not example.numel():
        return drawn
    if drawn.dim() == 1 and drawn.dtype in (torch.int32, torch.int64) and not port.id_limits:
        return _other_lengths(drawn, padding)
    if not may_hold_sequences(port, example) or drawn.shape[1] < 2:
        return drawn
    is_padding = _is_padding(drawn.shape[0], drawn.shape[1], padding).view(*drawn.shape[:2], *[1] * (drawn.dim() - 2))
    if port.id_limits:
        last = min(*port.id_limits.values(), torch.iinfo(drawn.dtype).max + 1) - 1
        return drawn.long().masked_fill(is_padding, last if padding.by_last_id else 0)
    if _is_mask(example):  # what most of the example holds is taken to stand for a token
        return (is_padding != (example.double().mean() > 0.5)).expand_as(drawn).contiguous()
    ids = example.long()  # torch has few kernels for the unsigned types
    return drawn.long().masked_fill(is_padding, ids.max() if padding.by_last_id else ids.min().clamp(max=0))
