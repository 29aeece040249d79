"""Eager sums a variance in float64, so it is right for values whose squares leave float32's range."""

import pytest
import torch
from natively import natively
from routes import Forward, artifacts

import recexport


def moments(self, x):
    return (
        x.std(1),
        x.var(1, correction=0),
        *torch.std_mean(x, -1, keepdim=True),
        *torch.var_mean(x.T, 0),
        x[:, :9].std(),
    )


def through_onnx(program, folder):
    return artifacts(program, folder)["onnx"]


@pytest.mark.parametrize(
    "route",
    [
        pytest.param(lambda program, folder: natively(program), id="native"),
        pytest.param(through_onnx, id="onnx"),
        pytest.param(lambda program, folder: program.portable().compile(), id="aoti", marks=pytest.mark.slow),
    ],
)
def test_very_large_and_very_small_values(route, tmp_path):
    model = Forward(moments)
    run = route(recexport.export(model, (torch.rand(3, 200),)), tmp_path)
    nanoseconds = (1.8e18 + 1e16 * torch.rand(200)) * (torch.arange(200) % 2)  # with zeros as padding
    sizes = torch.tensor([1e-36, 1e-25, 1e-18, 1e-7, 1, 1e16, 3e18, 1e25, 1e37])
    x = torch.cat([(torch.rand(9, 200) * 1.5 - 0.5) * sizes[:, None], nanoseconds[None], torch.zeros(1, 200)])
    for batch in (x, x[:2], x[6:7]):
        torch.testing.assert_close(tuple(run(batch)), model(batch), rtol=1e-5, atol=1e-42)
