"""A library that is tuned for large sizes is right on small ones, whatever Inductor has assumed from its hints."""

import json
from types import SimpleNamespace

import pytest
import sympy
import torch
import torch.nn.functional as F
from artifacts import open_package
from batches import assert_same
from routes import Forward
from torch import nn
from torch._inductor import config
from torch.export import Dim
from torch.utils._sympy.functions import FloorDiv, Max, Mod

import recexport
from recexport.backends.aoti import executable, guards
from recexport.ir.graph import Graph


def forward(self, x):
    """Inductor, or torch 2.11's, chooses by a size for each of these."""
    y = self.head(x)
    convolved = F.conv1d(y.transpose(1, 2), self.filters, padding=1)
    return y[:, ::2] * 2, y[:, :5].sum(1), y.sum((0, 1)), convolved, y.flatten(1).diagonal() + 1


def assume_an_odd_batch_or_a_large_one(graph):
    """As a pass of Inductor's might, which we do not know."""
    batch = graph.find_nodes(op="placeholder")[-1].meta["val"].shape[0]
    assert (batch % 2 == 1) | (batch > 64)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    model = Forward(forward, head=nn.Linear(4, 4), filters=nn.Parameter(torch.randn(4, 4, 3)))
    shapes = ((Dim("batch", min=1), Dim("length", min=1), None),)
    portable = recexport.export(model, (torch.randn(3, 7, 4),), dynamic_shapes=shapes).portable()
    with config.patch(post_grad_custom_pre_pass=assume_an_odd_batch_or_a_large_one):
        compiled = portable.compile(max_batch=2048, max_length=200)
    compiled.save(path := tmp_path_factory.mktemp("guards") / "model.pt2")
    return SimpleNamespace(model=model, compiled=compiled, path=path)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (3, 40), (41, 3), (66, 5), (2049, 1)])
def test_the_library_alone_takes_batches_unlike_its_hints(built, shape):
    x = torch.randn(*shape, 4)
    assert_same(tuple(open_package(built.path)[0](x)), built.model(x), atol=1e-3)


@pytest.mark.slow
def test_a_batch_that_breaks_an_unknown_guard_never_runs_the_code(built, monkeypatch):
    x = torch.randn(4, 3, 4)
    with pytest.raises(RuntimeError):
        open_package(built.path)[0](x)
    monkeypatch.delattr(executable, "compile_library")
    for program in (built.compiled, recexport.load(built.path)):
        assert_same(program(x), built.model(x))
        assert "A batch runs in torch, uncompiled, unless" in program.explain()


@pytest.mark.slow
def test_a_bound_that_the_trace_needs_becomes_a_guard():
    def by_the_last(self, x):
        return x[x[:, 0].isfinite()][:2].sum(0), x[:, -1:] * x, x[:, 2:-1].sum(1), x[:, -4::2].sum(1)

    model, shapes = Forward(by_the_last), ((Dim.DYNAMIC, Dim.DYNAMIC),)
    compiled = recexport.export(model, (torch.randn(3, 7),), dynamic_shapes=shapes).portable().compile()
    assert "A batch runs in torch, uncompiled, unless" in compiled.explain()
    for x in (torch.randn(2, 1), torch.randn(5, 9)):
        assert_same(compiled(x), model(x))


def test_guards_are_read_from_the_inputs_dimensions():
    batch, length = sympy.symbols("batch length", integer=True, positive=True)
    assumed = [sympy.Ne(Mod(batch, 8), 0), sympy.Or(FloorDiv(length, 3) <= Max(batch, 2), length > 100)]
    found = guards.on_dimensions(assumed, [(3, 2 * batch + 1), (length,)])
    in_torch = SimpleNamespace(placeholders=[], bound=lambda weights: lambda *inputs: "torch")
    run = guards.guarded(lambda *inputs: "library", json.loads(json.dumps([*map(guards.encoded, found)])), in_torch, {})
    for b, n in [(1, 8), (1, 9), (8, 3), (9, 29), (9, 30), (9, 101)]:
        holds = b % 8 != 0 and (n // 3 <= max(b, 2) or n > 100)
        assert run(torch.empty(3, 2 * b + 1), torch.empty(n)) == ("library" if holds else "torch")


def test_a_guard_that_no_input_shows_is_refused():
    batch, length = sympy.symbols("batch length", integer=True, positive=True)
    with pytest.raises(recexport.ExportError, match="holds only while batch > 64"):
        guards.on_dimensions([batch > 64], [(batch * length,)])


def test_a_saved_guard_calls_only_functions_of_sizes():
    with pytest.raises(ValueError, match="no function of sizes"):
        guards.guarded(print, [["sympify", "1"]], Graph(None, {}), {})
