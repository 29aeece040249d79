"""torch's operators that pool quantized rows, and the format that each reads."""

import torch

from recexport.ops.tables.formats import TorchRowwise

POOL_BY_BITS = {
    8: torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default,
    4: torch.ops.quantized.embedding_bag_4bit_rowwise_offsets.default,
    2: torch.ops.quantized.embedding_bag_2bit_rowwise_offsets.default,
}
ROW_FORMATS = {target: TorchRowwise(name=f"int{bits}", bits=bits) for bits, target in POOL_BY_BITS.items()}
