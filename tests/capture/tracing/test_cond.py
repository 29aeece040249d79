"""A model's own torch.cond, with results whose inner sizes vary."""

import pytest
import torch
import torch.nn.functional as F
from artifacts import open_onnx, open_torchscript
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import recexport

LOOKUPS = {
    "rows": lambda table, ids: table.index_select(0, ids.flatten()),
    "histories": lambda table, ids: F.embedding(ids, table),
    "scores": lambda table, ids: F.embedding(ids, table).sum(-1),
    "channels first": lambda table, ids: F.embedding(ids, table).transpose(1, 2),
}


class Gated(nn.Module):
    def __init__(self, lookup):
        super().__init__()
        self.lookup, self.table = lookup, nn.Parameter(torch.randn(10, 8))

    def forward(self, gate, ids):
        lookup = self.lookup
        return torch.cond(gate.sum() > 0, lambda *x: lookup(*x) + 1, lambda *x: lookup(*x) * 2, (self.table, ids))


def assert_both_sides_right(run, program, lookup, table):
    for samples, length in [(1, 1), (3, 6), (7, 2)]:
        ids = torch.randint(10, (samples, length))
        for sign, want in [(1, lookup(table, ids) + 1), (-1, lookup(table, ids) * 2)]:
            found = run(*program.flatten(sign * torch.ones(samples), ids))
            torch.testing.assert_close(tree_leaves(found), [want])


def export(lookup):
    model = Gated(lookup).eval()
    example, batch = (torch.ones(4), torch.randint(10, (4, 5))), Dim("batch")
    shapes = ({0: batch}, {0: batch, 1: Dim("length")})
    return recexport.export(model, example, dynamic_shapes=shapes), model.table.detach()


@pytest.mark.parametrize("name", LOOKUPS)
def test_each_route_takes_both_sides(name, tmp_path):
    pytest.importorskip("onnxruntime")
    program, table = export(LOOKUPS[name])
    program.save(tmp_path / "model.pt2")
    program.save_onnx(tmp_path / "model.onnx")
    program.save_torchscript(tmp_path / "model.pt")
    files = [open_onnx(tmp_path / "model.onnx")[0], open_torchscript(tmp_path / "model.pt")[0]]
    for run in [program, program.compile(), recexport.load(tmp_path / "model.pt2").compile(), *files]:
        assert_both_sides_right(run, program, LOOKUPS[name], table)


@pytest.mark.slow
def test_so_does_the_aotinductor_package():
    program, table = export(LOOKUPS["histories"])
    assert_both_sides_right(program.portable().compile(), program, LOOKUPS["histories"], table)
