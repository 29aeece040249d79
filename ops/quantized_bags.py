"""torch's operators that pool quantized rows. It has a fake only for the 8-bit one, so the others get theirs here."""

import functools
from typing import Any

import torch
from torch import Tensor

from recexport.ops.tables.formats import TorchRowwise

BITS_OF = {
    torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default: 8,
    torch.ops.quantized.embedding_bag_4bit_rowwise_offsets.default: 4,
    torch.ops.quantized.embedding_bag_2bit_rowwise_offsets.default: 2,
}


def row_format_of(bits: int) -> TorchRowwise:
    return TorchRowwise(name=f"int{bits}", bits=bits)


def _pooled(bits: int, rows: Tensor, ids: Tensor, offsets: Tensor | None = None, *options: Any) -> Tensor:
    has_last_offset = len(options) == 6 and options[-1]
    bags = ids.shape[0] if offsets is None else offsets.shape[0] - int(has_last_offset)
    return rows.new_empty(bags, row_format_of(bits).dim_of(rows.shape[1]), dtype=torch.float32)


for _target, _bits in BITS_OF.items():
    if not _target.has_kernel_for_dispatch_key(torch.DispatchKey.Meta):
        torch.library.register_fake(_target, functools.partial(_pooled, _bits))
