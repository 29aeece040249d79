"""Rotary embeddings reach the routes that have no complex numbers."""

import pytest
import torch
from routes import Forward, check_routes
from torch import nn, randn, view_as_complex, view_as_real

import recexport

SPELLINGS = {
    "polar": lambda self, x, at: view_as_real(torch.polar(x.abs(), at[..., None].float())).flatten(-2),
    "parts": lambda self, x, at: (torch.complex(x, x[:1]) * torch.complex(x.cos(), x.sin())).imag,
    "a slice of a buffer": lambda self, x, at: view_as_real(
        view_as_complex(x.reshape(*x.shape[:-1], -1, 2)) * self.table.turns[: x.size(1)].view(1, -1, 2)
    ).flatten(2),
    "rows of a buffer": lambda self, x, at: view_as_real(
        view_as_complex(x.unflatten(-1, (2, 2))).transpose(0, 1) * self.table.turns[at.t()]
    ),
}


def request(batch):
    return randn(batch, 3, 4), torch.randint(9, (batch, 3))


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_right_on_each_route(name, tmp_path):
    table = nn.Module()
    table.register_buffer("turns", torch.polar(torch.ones(9, 2), randn(9, 2)))
    check_routes(Forward(SPELLINGS[name], table=table), request(2), [request(1), request(5)], tmp_path)


def test_onnx_refuses_a_complex_input_by_name(tmp_path):
    program = recexport.export(Forward(lambda self, z: z.abs()), (randn(2, 3, dtype=torch.complex64),))
    with pytest.raises(recexport.ExportError, match="no complex numbers"):
        program.save_onnx(tmp_path / "model.onnx")
