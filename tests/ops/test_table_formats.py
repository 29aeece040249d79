"""Each table format's record. A new format is covered as soon as it is listed."""

import re

import fbgemm_gpu  # noqa: F401
import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from paths import ROOT

from recexport.ops.tables.formats import BY_FBGEMM_CODE, FORMATS

each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
DIM = 8


@each_format
def test_decoding_inverts_encoding_to_within_a_step(format):
    values = torch.rand(50, DIM) * 2 - 1
    rows = format.encode(values)
    assert (rows.dtype, rows.shape) == (torch.uint8, (50, format.row_bytes(DIM)))
    decoded = format.decode(rows, DIM)
    assert decoded.dtype == format.decoded_dtype
    assert (decoded - values).abs().max() <= 1.5 * 2 ** -(format.bits / 2)
    assert format.encode(values[:0]).shape == (0, format.row_bytes(DIM))


@each_format
@pytest.mark.parametrize("padding", [0, 3, 8])
def test_padded_rows_and_their_parts_decode_alike(format, padding):
    rows = format.encode(torch.randn(5, DIM))
    padded = torch.nn.functional.pad(rows, (0, padding), value=255)
    values, *scale_bias = format.parts(padded, DIM)
    assert torch.equal(format.decode(padded, DIM), format.decode(rows, DIM))
    assert torch.equal(format.decode(values, DIM, *scale_bias), format.decode(rows, DIM))


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_integer_rows_are_fbgemms(bits):
    values = torch.cat([torch.randn(500, 16), torch.randn(50, 16) * 1e-6, torch.zeros(1, 16), torch.full((1, 16), 0.3)])
    theirs = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(values, bits)
    assert torch.equal(FORMATS[f"int{bits}"].encode(values), theirs.roll(4, 1))


def test_fp8_rows_round_to_the_nearest_value():
    stored = FORMATS["fp8"].encode(torch.tensor([[1.06, -1.07, 1000.0, 0.0]]))
    assert FORMATS["fp8"].decode(stored, 4).tolist() == [[1.0, -1.125, 480.0, 0.0]]


def test_the_codes_and_widths_are_fbgemms():
    for code, format in BY_FBGEMM_CODE.items():
        kind = SparseType.from_int(code)
        assert (format.name, format.bits) == (kind.value, kind.bit_rate())


def test_the_native_decoders_are_those_that_the_kernels_name():
    names = re.search(r'"format"\].choice\(\{(.*?)\}', (ROOT / "ops/native/runtime/table.cpp").read_text())[1]
    assert set(re.findall(r"\w+", names)) == {name for name, format in FORMATS.items() if format.has_native_decoder}
