"""Each route compares its work with the captured graph. Faults are planted in passes, to see that it finds them."""

import gc
import importlib
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from batches import Requests
from models import MODELS
from natively import Function
from torch import nn

import recexport
from recexport.backends.native.executable import NativeExecutable
from recexport.backends.native.fuse import stage
from recexport.ir.nodes import argument
from recexport.ops.errors import SelfCheckWarning
from recexport.passes import pipeline
from recexport.passes.runner import PassStage
from recexport.verification import trials

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("whole_self_check")


def relu_as_abs(graph):
    """Wrong for any negative number."""
    nodes = list(graph.calls(aten.relu.default))
    for node in nodes:
        node.target = aten.abs.default
    return len(nodes)


def padding_is_never_there(graph):
    """Wrong only for a batch that holds padding."""
    nodes = [node for node in graph.calls(aten.eq.Scalar) if argument(node, "other") == 0]
    for node in nodes:
        node.update_arg(1, -1)
    return len(nodes)


@pytest.fixture
def plant(monkeypatch):
    def planted(*faults):
        monkeypatch.setattr(pipeline, "OPTIMIZE", PassStage("optimize", (*faults, *pipeline.OPTIMIZE.passes)))

    return planted


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(500, 8), nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, ids):
        return self.head(self.table(ids).masked_fill((ids == 0)[..., None], 0).sum(1))


IDS, PADDED = torch.arange(1, 25).view(4, 6), torch.tensor([[3, 4, 0, 0, 0, 0], [0] * 6])


@pytest.mark.parametrize("fault", [relu_as_abs, padding_is_never_there])
@pytest.mark.parametrize("route", ["compile", "portable"])
def test_a_faulty_pass_is_left_out_with_no_time_to_spare(fault, route, plant, monkeypatch):
    monkeypatch.setattr(trials, "TIME_SHARE", 0)
    plant(fault)
    program = recexport.export(model := Pooled().eval(), (IDS,))
    with pytest.warns(SelfCheckWarning, match=f"left out the pass {fault.__name__},") as said:
        made = getattr(program, route)()
    assert [warning.filename for warning in said if warning.category is SelfCheckWarning] == [__file__]
    assert f"left out the pass {fault.__name__}," in made.explain()
    torch.testing.assert_close(made(PADDED), model(PADDED))


def test_two_faults_are_found_and_the_other_passes_stay(plant):
    program = recexport.export(model := Pooled().eval(), (IDS,))
    applied = [line for line in program.compile().explain().splitlines() if "choose_kernels" in line]
    plant(relu_as_abs, padding_is_never_there)
    with pytest.warns(SelfCheckWarning):
        fast = program.compile()
    assert fast._settings.left_out == ["padding_is_never_there", "relu_as_abs"]
    assert applied and applied[0] in fast.explain()
    torch.testing.assert_close(fast(PADDED), model(PADDED))


def test_a_fault_in_the_last_stage_is_found_on_a_jagged_batch(monkeypatch):
    monkeypatch.setattr(stage, "_KERNELS", (relu_as_abs, *stage._KERNELS))
    case = MODELS["vbe_dlrm"]
    with pytest.warns(SelfCheckWarning, match="relu_as_abs"):
        fast = case.export(model := case.build()).compile()
    case.check(fast, model)


@pytest.mark.parametrize(
    "after",
    [lambda self, x: F.scaled_dot_product_attention(x, x, x), lambda self, x: self.gru(x)[0]],
    ids=["attention", "gru"],
)
def test_a_fault_is_found_under_an_operator_that_could_drop_out(after, plant):
    plant(relu_as_abs)
    model = Function(lambda self, x: after(self, x.relu()), gru=nn.GRU(8, 8, batch_first=True)).eval()
    with pytest.warns(SelfCheckWarning, match="relu_as_abs"):
        recexport.export(model, (torch.randn(3, 5, 8),)).compile()


def test_a_loaded_program_is_checked_without_its_example(plant, tmp_path):
    recexport.export(model := Pooled().eval(), (IDS,)).save(tmp_path / "model.pt2")
    plant(padding_is_never_there)
    with pytest.warns(SelfCheckWarning, match="made-up batch"):
        fast = recexport.load(tmp_path / "model.pt2").compile()
    torch.testing.assert_close(fast(PADDED), model(PADDED))


def test_the_pass_stays_out_of_a_file_that_is_planned_again(plant, tmp_path):
    plant(relu_as_abs)
    with pytest.warns(SelfCheckWarning):
        recexport.export(model := Pooled().eval(), (IDS,)).compile().save(tmp_path / "model.pt2")
    loaded = recexport.load(tmp_path / "model.pt2")
    assert "left out the pass relu_as_abs" in loaded.explain()
    planned_again = type(loaded)(loaded._graph, loaded._schema, loaded._settings)
    torch.testing.assert_close(planned_again(IDS), model(IDS))


def test_a_narrow_precision_is_not_blamed_and_hides_no_fault(plant):
    # In int8 the large column leaves nothing of the others, and it has no weight.
    layer, x = nn.Linear(64, 32), torch.randn(4, 64).index_fill(1, torch.tensor(0), 1e6)
    layer.weight.data[:, 0] = 0
    program = recexport.export(model := nn.Sequential(layer, nn.ReLU()), (x,))
    assert not torch.allclose(program.compile(precision="int8")(x), model(x), atol=0.2)
    plant(relu_as_abs)
    with pytest.warns(SelfCheckWarning, match="relu_as_abs"):
        assert program.compile(precision="int8")._settings.left_out == ["relu_as_abs"]


def test_a_wrong_result_that_no_pass_explains_is_an_error(monkeypatch):
    program = recexport.export(Function(lambda _, x: x.cumsum(0)), (torch.rand(4, 3),))
    monkeypatch.setattr(NativeExecutable, "bind", lambda *_: lambda x: [x.cumprod(0)])
    with pytest.raises(recexport.ExportError, match=r"compile\(\) changes the model's result: on the example"):
        program.compile()


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: (x.sum(1, keepdim=True) * 0 @ self.w[:1].repeat(1, 80)).topk(5).indices,  # all are ties
        lambda self, x: (x @ self.w > x @ (self.w * 3) / 3).float(),  # rounding decides
        lambda self, x: (x @ self.w * 1e6).sin(),
        lambda self, x: ((x @ self.w).tanh() - 100).exp(),  # too small for a normal float
        lambda self, x: F.linear((x * 1e9).round(), self.w, self.w[0] * 100).cos(),  # as of timestamps
        lambda self, x: (x @ self.w).relu().argsort(1)[:, :40],
        lambda self, x: (x @ self.w + 1e4) - (x @ self.w * 3 + 3e4) / 3,
        lambda self, x: (x @ self.w + torch.rand(x.shape[0], 64), x @ self.w),
    ],
)
def test_rounding_ties_and_draws_are_no_faults(function):
    program = recexport.export(Function(function, w=torch.randn(64, 64)), (torch.randn(6, 64),))
    assert "self-check" not in program.compile().explain() + program.portable().explain()


def test_no_random_number_is_used_up():
    model, x = Function(lambda _, x: x + torch.rand_like(x)), torch.ones(3, 2)
    before = torch.get_rng_state()
    recexport.export(model, (x,)).compile()
    assert torch.equal(torch.get_rng_state(), before)


def test_no_file_holds_the_example_and_no_program_the_callers_tensors(tmp_path):
    x = torch.randn(4, 16)
    secret, alive = x[0].numpy().tobytes(), weakref.ref(x)
    program = recexport.export(nn.Linear(16, 2), (x,))
    del x
    gc.collect()
    assert alive() is None
    program.save(tmp_path / "program")
    program.compile().save(tmp_path / "compiled")
    program.portable().save(tmp_path / "portable")
    program.save_torchscript(tmp_path / "script")
    program.save_onnx(tmp_path / "onnx")
    assert not any(secret in held for held in (pickle.dumps(program), *(f.read_bytes() for f in tmp_path.iterdir())))


def test_a_large_example_is_cut_to_its_first_samples():
    case, (dense, kjt) = MODELS["dlrm"], Requests().draw(100)
    program = recexport.export(model := case.build(), (dense, kjt))
    batches = trials.example_batches(program._schema, program._example, lambda _, flat: flat, trials.Allowance(0))
    (few,) = batches
    torch.testing.assert_close(program._run(*few)[0], model(dense, kjt)[:8])


def test_an_optimization_that_would_leave_the_engine_is_left_out(monkeypatch):
    def skip_padding(graph):
        """Right, but with an operator that the library lacks."""
        nodes = list(graph.calls(aten.cumsum.default))
        for node in nodes:
            ones = graph.call(node, aten.special_hermite_polynomial_h.n_scalar, node.args[0], 0)
            node.update_arg(0, graph.call(node, aten.mul.Tensor, node.args[0], ones))
        return len(nodes)

    monkeypatch.setattr(stage, "_KERNELS", (skip_padding, *stage._KERNELS))
    x = torch.rand(4, 3) + 1
    fast = recexport.export(Function(lambda _, x: x.cumsum(0)), (x,)).compile()
    assert "Planned without skip_padding" in fast.explain() and "In torch" not in fast.explain()
    torch.testing.assert_close(fast(x), x.cumsum(0))


@pytest.mark.parametrize("route", ["onnx", "torchscript"])
def test_a_file_that_would_be_wrong_is_not_written(route, monkeypatch, tmp_path):
    module = importlib.import_module(f"recexport.backends.{route}{'.save' * (route == 'onnx')}")
    monkeypatch.setattr(module, "fold_constants", relu_as_abs)
    with pytest.raises(recexport.ExportError, match=rf"save_{route}\(\) changes the model's result"):
        getattr(recexport.export(Pooled().eval(), (IDS,)), f"save_{route}")(tmp_path / "model")
    assert not list(tmp_path.iterdir())
