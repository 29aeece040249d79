"""Which of cuBLAS's and cuDNN's functions a GPU's stage calls."""

import pytest
from test_cuda_build import described


@pytest.mark.slow
def test_cudnn_is_not_called_and_16_bit_products_ask_for_fp32_results():
    calls = described("library_calls.py")
    assert {*calls["fp32"]} <= {"mm_out", "addmm_out", "bmm_out"}
    assert {*calls["fp16"]} <= {"mm_dtype_out", "mm_out", "addmm_out", "bmm_out"}
    assert calls["fp16"].count("mm_dtype_out") == 2  # the recurrent layer stays in fp32
