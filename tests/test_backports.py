"""What torch 2.11 traces wrongly or not at all without plugin/backports.py."""

import pytest
import torch
from routes import Forward, check_routes
from torch.export import Dim

import recexport

pytestmark = pytest.mark.exhaustive


def asserts_twice(x, ids):
    assert x.max() < 99 and ids.min() >= 0
    assert float(x.min()) > -99.5
    return x + 1


def weighs_by_count(x, ids):
    _, inverse, counts = x[:, 0].round().unique(return_inverse=True, return_counts=True)
    return x / counts.float()[inverse][:, None], counts


def spreads_over_a_short_slice(x, ids):
    steps = x[:, :5, None].expand(-1, -1, 4).transpose(1, 2).contiguous()
    return steps.sum(2, keepdim=True).expand_as(steps).sum(2), steps.flatten(1)


FUNCTIONS = {
    "a short slice, copied": spreads_over_a_short_slice,
    "short slices": lambda x, ids: (x[:, -1:].squeeze(1), x[:, :3], x[:, -4::2], x[:, 2:-1], x[:, 5:2]),
    "checks on data": asserts_twice,
    "unique": weighs_by_count,
    "bincount": lambda x, ids: (ids.int().bincount().int(), ids.bincount(x[:, 0] * 9).long()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_route_agrees_with_eager(name, tmp_path):
    example, *requests = [
        (torch.randn(rows, size), torch.randint(4, (rows,))) for rows, size in ((4, 7), (1, 1), (6, 3))
    ]
    sizes = (({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}),)
    model = Forward(lambda self, x, ids: FUNCTIONS[name](x, ids))
    check_routes(model, example, requests, tmp_path, dynamic_shapes=sizes)


@pytest.mark.slow
def test_inductor_slices_rows_that_a_mask_has_picked():
    def function(self, x):
        picked = x[x[:, 0] > 0]
        return torch.stack([part.sum(0) for part in (picked[:2], picked[:-1], picked[-2:], picked[1::2])])

    model = Forward(function)
    compiled = recexport.export(model, (torch.randn(6, 3),)).portable().compile(device="cpu")
    assert "AOTInductor" in compiled.explain()
    for x in (torch.rand(1, 3), -torch.rand(4, 3), torch.randn(20, 3)):
        torch.testing.assert_close(compiled(x), model(x))
