"""A fixed few of torch's own samples of each Core ATen operator. `python -m operators.core` runs them all."""

import pytest
import torch
from operators import core

pytestmark = [pytest.mark.exhaustive, pytest.mark.one_stack]
SAMPLES = {torch.float32: 4, torch.float64: 1, torch.bfloat16: 1, torch.int64: 2, torch.uint8: 1, torch.bool: 1}
SAMPLES[torch.complex64] = 1


@pytest.mark.parametrize("name", core.names())
def test_operator(name):
    count, failed = core.checked(name, SAMPLES)
    assert count
    for case, error in failed:
        raise AssertionError(case.about) from error


def test_the_page_counts_every_operator():
    assert core.PAGE.read_text().endswith(core.section(core.recorded()))
