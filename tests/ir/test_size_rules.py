"""The rules on sizes accept exactly the shapes that some values of the named sizes give, on every route."""

import itertools

import pytest
import sympy
import torch
from torch import nn
from torch.export import Dim
from torch.utils._sympy.value_ranges import ValueRanges

import recexport
from recexport.ir.size_rules import traced_size_rules

a, b = sympy.symbols("a b")


@pytest.mark.parametrize(
    "sizes",
    [(a, a, 3), (2 * a + 1, a, 3 * a), (a + 1, a, b), (a * b, 2 * a, b), (a + b, a, b + 2), (a**2, a, 2 * a - 1)],
    ids=str,
)
def test_the_rules_accept_just_the_shapes_that_fit(sizes):
    rules = traced_size_rules({"x": sizes[:2], "y": sizes[2:]}, {a: ValueRanges(1, 3)})
    holds = compile(" and ".join(rule.code(lambda size: f"{size.input}[{size.dim}]") for rule in rules), "", "eval")
    accepted = {each for each in itertools.product(range(10), repeat=3) if eval(holds, {"x": each, "y": each[2:]})}
    given = sympy.lambdify((a, b), sizes)
    assert accepted == {given(*each) for each in itertools.product((1, 2, 3), range(10)) if max(given(*each)) < 10}


class Doubled(nn.Module):
    def forward(self, x):
        return x * 2


@pytest.mark.parametrize("route", ["python", "torchscript", "onnx"])
def test_a_size_must_be_the_multiple_that_was_declared(route, tmp_path):
    run = program = recexport.export(Doubled(), (torch.ones(2, 6),), dynamic_shapes=({0: Dim.AUTO, 1: 3 * Dim("n")},))
    if route == "torchscript":
        program.save_torchscript(tmp_path / "model.pt")
        run = torch.jit.load(tmp_path / "model.pt")
    elif route == "onnx":
        program.save_onnx(path := tmp_path / "model.onnx")
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        run = lambda x: session.run(None, {"x": x.numpy()})  # noqa: E731
    assert run(torch.ones(1, 9))[0].sum() == 18
    with pytest.raises(Exception, match="must be a multiple of 3"):
        run(torch.ones(1, 8))
