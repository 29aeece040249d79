"""Where each node runs, the one line on a program that needs torch, and what survives an internal error."""

import re

import pytest
import torch
import torch.nn.functional as F
from natively import Function, natively
from paths import ROOT
from torch import nn

import recexport
from recexport.backends.native import planner
from recexport.backends.native.fuse import stage
from recexport.backends.native.lower.tensors.writer import OPERATORS
from recexport.backends.native.lower.tiles.registry import LOWERINGS
from recexport.backends.native.plan import calls
from recexport.ir.patterns import Call, Rules
from recexport.ops import fused
from recexport.ops.errors import SelfCheckWarning
from recexport.passes import pipeline
from recexport.passes.runner import PassStage

pytestmark = pytest.mark.one_stack
aten = torch.ops.aten
X = torch.randn(5, 4)


@torch.library.custom_op("schedule_test::own", mutates_args=())
def own(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


@torch.library.custom_op("schedule_test::spectrum", mutates_args=())
def spectrum(x: torch.Tensor) -> torch.Tensor:
    return torch.complex(x, x.flip(0))


@torch.library.custom_op("schedule_test::count", mutates_args=())
def count(x: torch.Tensor) -> int:
    return 2


count.register_fake(lambda x: torch.library.get_ctx().new_dynamic_size(min=1, max=3))
own.register_fake(torch.empty_like)
spectrum.register_fake(lambda x: torch.empty_like(x, dtype=torch.complex64))


def assert_right(fast, model):
    for x in (X, X[:1], torch.randn(33, 4)):
        torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)


def compiled(model):
    fast = natively(recexport.export(model.eval(), (X,)))
    assert_right(fast, model)
    return fast


def lines_on_torch(fast):
    return [line.strip() for line in fast.explain().splitlines() if "torch" in line.lower()]


class Mixer(nn.Module):
    def forward(self, x):
        return own(x)


def test_one_line_names_the_cause_and_none_of_its_consequences(tmp_path):
    def forward(self, x):
        return self.mixer(self.layer(x).cumsum(0)).sort(0).values.argmax(1)

    fast = compiled(Function(forward, layer=nn.Linear(4, 3), mixer=Mixer()))
    (line,) = lines_on_torch(fast)
    cause = line.partition("Not wholly native because of ")[2]
    assert line.startswith("In torch") and re.fullmatch(
        r"schedule_test.own, since it has no kernel \(f32\[n, 3\] -> f32\[n, 3\]\), "
        r"at Mixer \(mixer\), \S+test_schedule.py:\d+: return own\(x\)",
        cause,
    )
    fast.save(tmp_path / "model.pt2")
    with pytest.raises(recexport.ExportError, match=re.escape(cause) + "$"):
        recexport.Predictor(tmp_path / "model.pt2")
    assert lines_on_torch(recexport.load(tmp_path / "model.pt2")) == [line]


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda _, x: torch.view_as_real(spectrum(x)[:, 1:].flip(0)).sum(0), r"schedule_test.spectrum, [^;]*$"),
        (lambda _, x: (own(x), spectrum(x)), r"schedule_test.own, .*; and also of schedule_test.spectrum$"),
        (lambda _, x: torch.cond(x.sum() > 0, lambda x: own(x), torch.sin, [x]), "a branch has schedule_test.own"),
        (lambda _, x: x[(None,) * 7].cumsum(-2), r"cumsum, since .* of more than 8 dimensions[^;]*$"),
        (lambda _, x: x[:, : count(x)].cumsum(0).sum(1), r"schedule_test.count, [^;]*$"),
    ],
    ids=["type", "two", "branch", "rank", "number"],
)
def test_the_line_has_each_root_cause(forward, cause):
    (line,) = (line for line in compiled(Function(forward)).explain().splitlines() if "In torch" in line)
    assert re.search(cause, line), line


def test_what_no_region_takes_runs_on_whole_tensors():
    def forward(self, x):
        columns = F.layer_norm(x.t().flip(1).t().cumsum(0), [4], x[0], x[-1])
        return F.linear(columns, x) + F.scaled_dot_product_attention(x[None], x[None], x[None])[0].sum(1)

    assert not lines_on_torch(compiled(Function(forward)))


@pytest.mark.parametrize("cell", ["tanh", "relu"])
def test_a_plain_rnn_has_the_recurrent_kernel_and_its_reference(cell):
    layer = nn.RNN(2, 19, 2, nonlinearity=cell, batch_first=True, bidirectional=True)
    assert not lines_on_torch(compiled(Function(lambda self, x: self.layer(x.view(-1, 2, 2)), layer=layer)))
    layer, steps = nn.RNN(2, 3, nonlinearity=cell, batch_first=True), X.view(-1, 2, 2)
    gates = F.linear(steps, layer.weight_ih_l0, layer.bias_ih_l0).flatten(0, 1)
    states = fused.recurrent(gates, None, None, 2, torch.zeros(5, 3), layer.weight_hh_l0, layer.bias_hh_l0, cell, False)
    torch.testing.assert_close(states, layer(steps)[0].flatten(0, 1))


def test_a_fused_operator_needs_only_its_record_and_a_rewrite(monkeypatch):
    monkeypatch.setattr(fused, "RECORDS", dict(fused.RECORDS))

    @fused.fused_operator()
    def gated(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        return x * gate.sigmoid()

    rules = Rules("fuse_gates")
    rules.rule(Call(aten.mul.Tensor, "x", Call(aten.sigmoid.default, "gate")))(
        lambda build, node, x, gate: build.call(gated, x, gate)
    )
    monkeypatch.setattr(stage, "_KERNELS", (rules, *stage._KERNELS))
    fast = compiled(Function(lambda self, x: x * self.gate(x).sigmoid(), gate=nn.Linear(4, 4)))
    assert "fuse_gates x1" in fast.explain() and not lines_on_torch(fast)


def broken(*args):
    raise KeyError("planted")


def survived(said):
    """A model, compiled with a warning that `explain()` repeats."""
    head = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    model = Function(lambda self, x: self.head(x).tanh().cumsum(0), head=head)
    with pytest.warns(SelfCheckWarning, match=f"Internal error in {said}"):
        fast = compiled(model)
    assert re.search(f"Internal error in {said}", fast.explain())
    return fast


def test_a_pass_that_raises_is_left_out_with_its_half_done_work(monkeypatch):
    def half_done(graph):
        next(graph.calls(aten.tanh.default)).target = aten.sin.default
        broken()

    monkeypatch.setattr(stage, "_KERNELS", (half_done, *stage._KERNELS))
    fast = survived("the pass half_done, which was left out: KeyError: 'planted'")
    assert "fuse_epilogues" in fast.explain() and "In torch" not in fast.explain()


@pytest.mark.parametrize("part", ["lower", "why_not"])
@pytest.mark.parametrize("target", [aten.tanh.default, fused.linear], ids=["tanh", "linear"])
def test_a_region_that_raises_gives_way_to_whole_tensors(target, part, monkeypatch):
    monkeypatch.setitem(LOWERINGS, target, LOWERINGS[target]._replace(**{part: broken}))
    report = survived(".*KeyError: 'planted'").explain()  # a pass may ask `why_not` too
    assert "which was kept out of regions" in report and "In torch" not in report


def test_a_call_that_raises_gives_way_to_torch(monkeypatch):
    monkeypatch.setitem(OPERATORS, aten.cumsum.default, broken)
    monkeypatch.setattr("recexport.backends.native.fuse.fallback.by_definition", lambda *_: None)
    report = survived("lowering cumsum").explain()
    assert "because of cumsum, since it met an internal error" in report and "One native call: linear" in report


def test_a_derivation_that_raises_gives_way_to_a_stored_constant(monkeypatch):
    monkeypatch.setattr("recexport.backends.native.lower.derive._lower_once", broken)
    assert "In torch" not in survived("lowering the constant").explain()


def test_any_other_error_leaves_the_program_to_torch(monkeypatch, tmp_path):
    monkeypatch.setattr(planner, "schedule_with_fallback", broken)
    (fast := survived("planning")).save(tmp_path / "model.pt2")
    assert "In torch" in fast.explain()
    assert_right(recexport.load(tmp_path / "model.pt2"), fast)


def test_a_plan_that_the_library_refuses_leaves_the_program_to_torch(monkeypatch):
    monkeypatch.setattr(calls, "fields_of", lambda call: {"call": "unheard_of"})
    assert "In torch" in survived("opening the plan").explain()


def test_the_other_routes_leave_out_a_pass_that_raises(monkeypatch):
    monkeypatch.setattr(pipeline, "OPTIMIZE", PassStage("optimize", (broken, *pipeline.OPTIMIZE.passes)))
    with pytest.warns(SelfCheckWarning, match="the pass broken, which was left out"):
        portable = recexport.export(model := nn.Linear(4, 2), (X,)).portable()
    assert "the pass broken" in portable.explain()
    assert_right(portable, model)


def test_a_stage_imports_only_from_later_ones():
    stages = ["fuse", "schedule", "lower", "plan"]
    for at, name in enumerate(stages):
        for path in (ROOT / "plugin/backends/native" / name).rglob("*.py"):
            imported = set(re.findall(r"recexport\.backends\.native(?:\.| import )(\w+)", path.read_text()))
            assert imported <= set(stages[at:]), path


def test_an_internal_error_fails_the_tests(monkeypatch):
    monkeypatch.setattr(stage, "_KERNELS", (broken,))
    with pytest.raises(SelfCheckWarning) as raised:
        compiled(nn.Linear(4, 2))
    assert isinstance(raised.value.__cause__, KeyError)
