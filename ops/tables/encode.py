"""From floats to a table's stored rows: the inverse of `rows.decode`, rounding as TorchRec's quantization does."""

import torch
from torch import Tensor

from recexport.ops.tables.layout import FLOAT_FORMATS, INTEGER_BITS, Table
from recexport.ops.tables.rows import fp8_values


def integer_rows(values: Tensor, bits: int) -> Tensor:
    """Each row's fp16 scale and bias, and then its codes, as bytes."""
    values, top = values.float(), 2**bits - 1
    bias = values.amin(1, keepdim=True).half()
    scale = ((values.amax(1, keepdim=True) - bias) / top).half()
    scale = torch.where(scale == 0, 1, scale)
    codes = ((values - bias) * scale.float().reciprocal()).round().clamp(0, top).to(torch.uint8)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device)
    packed = (codes.unflatten(1, (-1, 8 // bits)) << shifts).sum(2, dtype=torch.uint8)
    return torch.cat([scale.view(torch.uint8), bias.view(torch.uint8), packed], 1)


def _fp8_rows(values: Tensor, table: Table) -> Tensor:
    magnitudes = values.new_tensor(fp8_values(table.exponent_bits, table.exponent_bias)[:128])
    nearest = torch.bucketize(values.abs().contiguous(), (magnitudes[1:] + magnitudes[:-1]) / 2)
    return (nearest + 128 * (values < 0)).to(torch.uint8)


def encode(table: Table, values: Tensor, storage_type: torch.dtype) -> Tensor:
    """The leading elements of the stored rows, for a storage of this type."""
    if table.format in INTEGER_BITS:
        return integer_rows(values, INTEGER_BITS[table.format])
    if table.format == "fp8":
        return _fp8_rows(values.float(), table)
    return values.to(FLOAT_FORMATS[table.format]).contiguous().view(storage_type)
