"""A number in the model keeps its type and its value on each route, and in each file."""

import math

import pytest
import torch
from artifacts import open_torchscript
from routes import Forward, check_routes

import recexport


def torchscript(program, folder):
    program.save_torchscript(folder / "model.pt")
    return {"torchscript": open_torchscript(folder / "model.pt")[0]}


def test_integers_at_and_beyond_the_ends_of_int64(tmp_path):
    def forward(self, ids):
        return [
            (ids * n % 100, n - ids, ids ^ n, ids // n, ids < n, ids.int() * n, ids / n, ids.float() < n)
            for n in (0x9E3779B97F4A7C15, 2**63, -(2**63))
        ]

    ids = torch.tensor([1000, -5, 2**62, 2**53 + 1, 0])
    check_routes(Forward(forward), (ids,), [(ids[:1],)], tmp_path)


def test_floats_and_booleans(tmp_path):
    def forward(self, x):
        numbers = (1e10, -3e15, 1e22, math.inf, -math.inf, True)
        return [(x.long() + n, x.masked_fill(x > 0, n)) for n in numbers], x.double() * 5e-324 * 1e300 * 1e30

    check_routes(Forward(forward), (torch.tensor([1.0, -2.0, 3.0]),), [], tmp_path)


def test_negative_zero_and_complex_numbers(tmp_path):
    def forward(self, x):
        products = [1 / torch.view_as_real(x * z) for z in (complex(math.inf, 1), complex(1e10, -0.0))]
        return (
            x.copysign(0.0),
            x.copysign(-0.0),
            1 / (x * -0.0),
            1 / torch.full_like(x, -0.0),
            products[1],
            products[0].isnan(),
        )

    x = torch.tensor([1.0, -2.0, 3.0])
    check_routes(Forward(forward), (x,), [(x,)] * 3, tmp_path, files=torchscript)  # it optimizes after some calls


def test_torchscript_refuses_arithmetic_on_sizes_beyond_int64(tmp_path):
    program = recexport.export(Forward(lambda self, x: x + x.shape[0] * (2**63 + 1) % 7), (torch.ones(3),))
    with pytest.raises(recexport.ExportError, match="integers cannot hold"):
        program.save_torchscript(tmp_path / "model.pt")


def test_a_constant_result_of_torchscript_is_the_callers_own(tmp_path):
    program = recexport.export(Forward(lambda self, x: (x + 1, torch.zeros(2, 2)[0])), (torch.ones(3),))
    run = torchscript(program, tmp_path)["torchscript"]
    for _ in range(3):
        assert run(torch.ones(3))[1].add_(1).tolist() == [1, 1]
