"""How a table's rows are stored: one record for each format, at the end of this file.

Saved layouts hold a format's name, so a name never changes.
"""

import abc
import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from recexport.ops.segments import constant


@dataclass(frozen=True, kw_only=True)
class Format(abc.ABC):
    """An encoding of rows of floats. A matrix of stored rows may be wider than `row_bytes`: the rest is padding."""

    name: str
    bits: int  # of one value
    fbgemm_code: int | None = None  # its number in FBGEMM's SparseType
    quantize_dtypes: tuple[torch.dtype, ...] = ()  # what asks for it in `quantize=`, as in TorchRec
    has_native_decoder: bool = False  # in ops/native/kernels/rows.h; runtime/table.cpp knows it by name
    decoded_dtype: torch.dtype = torch.float32
    bound: float = math.inf  # a row can hold the values whose magnitude is below this

    scale_bias_bytes: ClassVar[int] = 0  # in each row

    def row_bytes(self, dim: int) -> int:
        return self.scale_bias_bytes + dim * self.bits // 8

    def with_exponent(self, bits: int, bias: int) -> "Format":
        """This format with a table's own exponent width and bias, which most formats ignore."""
        return self

    def with_scales_last(self) -> "Format":
        """This format with each row's scale and bias after its codes, if it has those."""
        return self

    def codebook(self) -> list[float] | None:
        """The value of each code, for a format that is decoded by looking its codes up."""
        return None

    @abc.abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """Store [rows, dim] floats as [rows, row_bytes] bytes."""

    @abc.abstractmethod
    def decode(self, rows: Tensor, dim: int, scale_bias: Tensor | None = None) -> Tensor:
        """The [rows, dim] floats of stored rows, or of their `parts`. Every back end traces this."""

    def parts(self, rows: Tensor, dim: int) -> list[Tensor]:
        """Stored rows without padding, in types that need no reinterpreting: the values, then any scale and bias."""
        return [rows[:, : self.row_bytes(dim)]]


def _bytes_of(matrix: Tensor) -> Tensor:
    # An empty or one-column matrix counts as contiguous whatever its strides, which `view` does not accept.
    return (matrix if matrix.stride(1) == 1 else matrix.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def _reinterpret(rows: Tensor, dtype: torch.dtype, columns: int) -> Tensor:
    """Copy the first `columns` values of type `dtype` out of each row of bytes."""
    return rows[:, : columns * dtype.itemsize].clone(memory_format=torch.contiguous_format).view(dtype)


def _view_as(rows: Tensor, dtype: torch.dtype, columns: int) -> Tensor:
    """As `_reinterpret`, but without a copy where the rows are aligned."""
    if rows.stride(0) % dtype.itemsize or rows.storage_offset() % dtype.itemsize:
        return _reinterpret(rows, dtype, columns)
    return rows[:, : columns * dtype.itemsize].view(dtype)


@dataclass(frozen=True, kw_only=True)
class Float(Format):
    """One of torch's floating types. The storage has that type, or holds its bytes."""

    dtype: torch.dtype

    def encode(self, values: Tensor) -> Tensor:
        return _bytes_of(values.to(self.dtype))

    def decode(self, rows: Tensor, dim: int, scale_bias: Tensor | None = None) -> Tensor:
        return (_reinterpret(rows, self.dtype, dim) if rows.dtype == torch.uint8 else rows).to(self.decoded_dtype)

    def parts(self, rows: Tensor, dim: int) -> list[Tensor]:
        return [rows if rows.dtype == self.dtype else _view_as(rows, self.dtype, dim)]


@dataclass(frozen=True, kw_only=True)
class Float8(Format):
    """FBGEMM's FP8, which has subnormals and neither infinity nor NaN. It is none of torch's float8 types."""

    exponent_bits: int = 4
    exponent_bias: int = 7

    def with_exponent(self, bits: int, bias: int) -> "Float8":
        return dataclasses.replace(self, exponent_bits=bits, exponent_bias=bias)

    def codebook(self) -> list[float]:
        steps = 2 ** (7 - self.exponent_bits)
        magnitudes = [
            (mantissa / steps + (exponent > 0)) * 2.0 ** (max(exponent, 1) - self.exponent_bias)
            for exponent in range(2**self.exponent_bits)
            for mantissa in range(steps)
        ]
        return magnitudes + [-magnitude for magnitude in magnitudes]

    def encode(self, values: Tensor) -> Tensor:
        values = values.float()
        magnitudes = values.new_tensor(self.codebook()[:128])
        nearest = torch.bucketize(values.abs().contiguous(), (magnitudes[1:] + magnitudes[:-1]) / 2)
        return (nearest + 128 * (values < 0)).to(torch.uint8)

    def decode(self, rows: Tensor, dim: int, scale_bias: Tensor | None = None) -> Tensor:
        return constant(self.codebook(), rows, torch.float32)[rows[:, :dim].long()]


@dataclass(frozen=True, kw_only=True)
class RowwiseInteger(Format):
    """FBGEMM's quantized rows: an fp16 scale, an fp16 bias, and then unsigned codes, low bits first."""

    bound: float = 32000.0  # so that the range of a row fits fp16

    scale_bias_bytes = 4

    def encode(self, values: Tensor) -> Tensor:
        """Gives the same bytes as TorchRec's own quantization."""
        values, top = values.float(), 2**self.bits - 1
        bias = values.amin(1, keepdim=True).half()
        scale = ((values.amax(1, keepdim=True) - bias) / top).half()
        scale = torch.where(scale == 0, 1, scale)
        codes = (values - bias).mul_(scale.float().reciprocal()).round_().clamp_(0, top).to(torch.uint8)
        packed, *higher = codes.unflatten(1, (-1, 8 // self.bits)).unbind(2)
        for place, code in enumerate(higher, 1):
            packed = packed | code << place * self.bits
        return torch.cat([_bytes_of(torch.cat([scale, bias], 1)), packed], 1)

    def decode(self, rows: Tensor, dim: int, scale_bias: Tensor | None = None) -> Tensor:
        if scale_bias is None:
            scale_bias, rows = _reinterpret(rows, torch.float16, 2), rows[:, self.scale_bias_bytes :]
        bits = self.bits
        codes = rows[:, : dim * bits // 8].float()
        if bits < 8:
            # In floats, where every back end has the arithmetic, and it is exact.
            shifts = constant([2.0**-at for at in range(0, 8, bits)], rows, torch.float32)
            shifted = (codes[:, :, None] * shifts).floor()
            codes = (shifted - (shifted * 2.0**-bits).floor() * 2.0**bits).flatten(1)
        scale_bias = scale_bias.float()
        return codes * scale_bias[:, :1] + scale_bias[:, 1:]

    def parts(self, rows: Tensor, dim: int) -> list[Tensor]:
        return [rows[:, self.scale_bias_bytes : self.row_bytes(dim)], _view_as(rows, torch.float16, 2)]

    def with_scales_last(self) -> "TorchRowwise":
        return TorchRowwise(name=self.name, bits=self.bits, has_native_decoder=True)


@dataclass(frozen=True, kw_only=True)
class TorchRowwise(Format):
    """The rows of torch's `embedding_bag_*_prepack`: codes, then a scale and a bias, in fp32 for 8 bits, else fp16."""

    @property
    def _scale_dtype(self) -> torch.dtype:
        return torch.float32 if self.bits == 8 else torch.float16

    def row_bytes(self, dim: int) -> int:
        return dim * self.bits // 8 + 2 * self._scale_dtype.itemsize

    def dim_of(self, row_bytes: int) -> int:
        return (row_bytes - self.row_bytes(0)) * (8 // self.bits)

    def encode(self, values: Tensor) -> Tensor:
        width = "byte" if self.bits == 8 else f"{self.bits}bit"
        prepack = getattr(torch.ops.quantized, f"embedding_bag_{width}_prepack")
        return prepack(values.float().cpu().contiguous()).to(values.device)

    def decode(self, rows: Tensor, dim: int, scale_bias: Tensor | None = None) -> Tensor:
        scale_bias = _reinterpret(rows[:, dim * self.bits // 8 :], self._scale_dtype, 2)
        return FORMATS[self.name].decode(rows, dim, scale_bias)


@dataclass(frozen=True, kw_only=True)
class TorchInt8(Format):
    """What torch's quantized pooling kernel reads: a byte for each value, and then an fp32 scale and bias."""

    scale_bias_bytes = 8

    @staticmethod
    def columns(dim: int) -> int:
        """How many codes a row has. The CUDA kernel takes only a multiple of 4, so the last may stand for nothing."""
        return dim + -dim % 4

    def row_bytes(self, dim: int) -> int:
        return super().row_bytes(self.columns(dim))

    def join(self, codes: Tensor, scale_bias: Tensor) -> Tensor:
        """Rows in this format, from the `parts` of int8 rows."""
        spare = codes.new_zeros(len(codes), self.columns(codes.shape[1]) - codes.shape[1])
        return torch.cat([codes, spare, _bytes_of(scale_bias.float())], 1)

    def encode(self, values: Tensor) -> Tensor:
        rows = torch.ops.quantized.embedding_bag_byte_prepack(values.float().cpu().contiguous()).to(values.device)
        codes, scale_bias = rows.tensor_split([values.shape[1]], 1)
        return self.join(codes, _reinterpret(scale_bias, torch.float32, 2))

    def decode(self, rows: Tensor, dim: int, scale_bias: Tensor | None = None) -> Tensor:
        return INT8.decode(rows, dim, _reinterpret(rows[:, self.columns(dim) :], torch.float32, 2))


INT8 = RowwiseInteger(
    name="int8", bits=8, fbgemm_code=2, quantize_dtypes=(torch.int8, torch.qint8, torch.quint8), has_native_decoder=True
)
TORCH_INT8 = TorchInt8(name="torch_int8", bits=8)

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        Float(name="fp32", bits=32, dtype=torch.float32, fbgemm_code=0, has_native_decoder=True),
        Float(name="fp16", bits=16, dtype=torch.float16, bound=65520.0, fbgemm_code=1, has_native_decoder=True),
        Float(name="bf16", bits=16, dtype=torch.bfloat16, bound=511 * 2.0**119, fbgemm_code=5, has_native_decoder=True),
        Float(name="fp64", bits=64, dtype=torch.float64, decoded_dtype=torch.float64),
        Float8(name="fp8", bits=8, fbgemm_code=6, has_native_decoder=True),
        INT8,
        RowwiseInteger(name="int4", bits=4, fbgemm_code=3, quantize_dtypes=(torch.quint4x2,), has_native_decoder=True),
        RowwiseInteger(name="int2", bits=2, fbgemm_code=4, quantize_dtypes=(torch.quint2x4,), has_native_decoder=True),
        TORCH_INT8,
    )
}
BY_DTYPE = {format.dtype: format for format in FORMATS.values() if isinstance(format, Float)}
BY_FBGEMM_CODE = {format.fbgemm_code: format for format in FORMATS.values() if format.fbgemm_code is not None}
BY_QUANTIZE_DTYPE = {dtype: format for format in FORMATS.values() for dtype in format.quantize_dtypes}
