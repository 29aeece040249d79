"""A model's check on a float from the data runs on each call."""

import math

import pytest
import torch
from routes import Forward, artifacts, check_routes

import recexport


def bounds_above(x):
    assert x.max().item() <= 9.5


def bounds_strictly(x):
    assert float(x.max()) < 9.5


def raises_if_above(x):
    if x.max().item() > 9.5:
        raise ValueError("too large")


def truncates(x):
    assert int(x.max()) < 10


def with_a_size(x):
    if float(x.sum()) >= 30 * x.size(0):
        raise ValueError("too large")


def bounds_a_count(x):
    assert (x > 9).sum().item() < 0.5


def checks_with_torch(x):
    torch._check(x.max().item() <= 9.5)


CHECKS = bounds_above, bounds_strictly, raises_if_above, truncates, with_a_size, bounds_a_count, checks_with_torch


def checking(check):
    return Forward(lambda self, x: (check(x), x + 1)[1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("check", CHECKS)
def test_a_batch_that_fails_it_is_refused(check, tmp_path):
    good, bad = (torch.randn(4, 3),), (torch.randn(4, 3) + 20,)
    program = check_routes(checking(check), (torch.randn(2, 3),), [good], tmp_path)
    for run in (program, recexport.load(tmp_path / "compiled.pt2")):
        with pytest.raises(recexport.InputError, match=__file__):
            run(*bad)
    for run in artifacts(program, tmp_path).values():
        with pytest.raises(Exception, match=f"{__file__}|ONNXRuntimeError"):
            run(*bad)


def test_nan_fails_a_comparison_as_in_eager():
    example, x = (torch.randn(2, 3),), torch.full((2, 3), math.nan)
    assert recexport.export(checking(raises_if_above), example)(x).isnan().all()
    with pytest.raises(recexport.InputError):
        recexport.export(checking(bounds_above), example)(x)
