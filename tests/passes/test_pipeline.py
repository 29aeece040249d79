"""What holds across passes: near misses, the switches, and what a rewrite must leave as it was."""

import math

import pytest
import torch
import torch.nn.functional as F
from batches import Requests, assert_same
from models import DIM, Apply, randomized, sequence_collection
from natively import Function, natively
from random_programs import RandomProgram, inputs
from routes import Forward, check_routes
from torch import nn

import recexport
from recexport.backends.native.fuse.stage import FUSE
from recexport.passes.pipeline import CANONICALIZE, OPTIMIZE, OPTIMIZE_FOR_TORCH, optimized
from recexport.testing import snapshot

pytestmark = [pytest.mark.exhaustive, pytest.mark.one_stack]
LONG = 5


def attention(finish=lambda self, joined: self.wide(joined), mask=lambda live: (1 - live.float()) * -1e9):
    def forward(self, query, history, lengths):
        query = query[:, None].repeat(1, LONG, 1)
        scores = finish(self, torch.cat([query, history], -1)).squeeze(-1)
        return torch.einsum("bl,bld->bd", (scores + mask(torch.arange(LONG) < lengths[:, None])).softmax(1), history)

    norm = nn.BatchNorm1d(2 * DIM)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return randomized(Function(forward, wide=nn.Linear(2 * DIM, 1), norm=norm)).eval()


def request(batch):
    return torch.randn(batch, DIM), torch.randn(batch, LONG, DIM), torch.arange(batch) % (LONG + 2)


def explained(model, make=request):
    fast = natively(recexport.export(model, make(4)))
    with torch.no_grad():
        for batch in map(make, (1, 9)):
            torch.testing.assert_close(fast(*batch), model(*batch), rtol=1e-4, atol=1e-5, equal_nan=True)
    return fast.explain()


def sequences(function):
    return randomized(Apply(lambda self, dense, kjt: function(self.sparse(kjt)), sparse=sequence_collection()))


@pytest.mark.parametrize(
    ("model", "make", "miss"),
    [
        (attention(lambda self, x: self.wide(F.layer_norm(x, [2 * DIM]))), request, "layer_norm comes between"),
        (attention(mask=lambda live: ~live * -1e4), request, "a score could outweigh a mask of -10000"),
        (sequences(lambda found: found["user"].to_padded_dense().sum(1)), Requests().draw, "the padded length varies"),
    ],
)
def test_a_near_miss_has_a_place_and_a_reason(model, make, miss):
    (line,) = [line for line in explained(model, make).splitlines() if "Near miss" in line]
    assert miss in line and ".py:" in line


@pytest.mark.parametrize(
    "finish",
    [
        lambda self, x: self.wide(x.tanh()),
        lambda self, x: self.wide(self.norm(x.transpose(1, 2)).transpose(1, 2)),
        lambda self, x: self.wide(x.reshape(-1, 2 * DIM)).view(-1, LONG, 1),
    ],
)
def test_a_layer_is_split_through_what_treats_each_part_alone(finish):
    assert "split_linear x1" in explained(attention(finish))


@pytest.mark.parametrize(
    "mask",
    [
        lambda live: torch.where(live, 0.0, -math.inf),
        lambda live: live.float().log(),
        lambda live: ~live.flip(1) * -1e9,
        lambda live: (live & (torch.arange(LONG) != 1)).logical_not() * torch.finfo().min,
    ],
)
def test_skipped_positions_never_show(mask):
    assert "skip_padding x1" in explained(attention(mask=mask))


def test_the_portable_routes_are_optimized_and_take_new_weights():
    model, batch = attention(), request(9)
    portable = recexport.export(model, request(4)).portable()
    assert "split_linear x1" in portable.explain()
    assert f"{LONG}, {2 * DIM}]" not in snapshot(portable)
    model.wide.weight.data.neg_()
    portable.update(weights={"wide.weight": model.wide.weight})
    assert_same(portable(*batch), model(*batch).detach())


def test_a_batch_norm_becomes_part_of_its_layer():
    model = nn.Sequential(nn.Linear(DIM, 3), nn.BatchNorm1d(3), nn.ReLU()).eval()
    model[1].running_mean.normal_(), model[1].running_var.uniform_(0.5, 2)
    assert "One native call: linear\n" in explained(randomized(model), lambda batch: (torch.randn(batch, DIM),))


def test_any_pass_or_stage_can_be_switched_off(monkeypatch):
    model, batch = attention(), request(9)
    program = recexport.export(model, request(4))
    for stage in (CANONICALIZE, OPTIMIZE, FUSE):
        for name in {stage.name, *(each.__name__ for each in stage.passes)}:
            monkeypatch.setenv("RECEXPORT_SKIP_PASSES", f" {name}, ")
            fast = natively(program)
            assert f" {name} x" not in fast.explain() and f"RECEXPORT_SKIP_PASSES: {name}" in fast.explain()
            assert_same(fast(*batch), model(*batch).detach())


@pytest.mark.parametrize("name", [each.__name__ for each in OPTIMIZE_FOR_TORCH.passes])
def test_a_pass_of_the_portable_routes_can_be_switched_off(name, monkeypatch):
    model, batch = attention(), request(9)
    monkeypatch.setenv("RECEXPORT_SKIP_PASSES", name)
    portable = recexport.export(model, request(4)).portable()
    assert f"RECEXPORT_SKIP_PASSES: {name}" in portable.explain()
    assert_same(portable(*batch), model(*batch).detach())


def test_an_unknown_pass_is_an_error(monkeypatch):
    program = recexport.export(attention(), request(4))
    monkeypatch.setenv("RECEXPORT_SKIP_PASSES", "skip_padding,split_liner")
    with pytest.raises(ValueError, match=r"names split_liner, but .* split_linear"):
        program.portable()


def test_each_change_is_dumped(monkeypatch, tmp_path):
    monkeypatch.setenv("RECEXPORT_DUMP_PASSES", str(tmp_path / "new folder"))
    program = recexport.export(attention(), request(4))
    program.compile()
    first, *others = sorted((tmp_path / "new folder").iterdir())
    assert first.read_text() == snapshot(program) + "\n"
    assert any(path.name.endswith("optimize-split_linear.txt") for path in others)
    assert "einsum" not in others[-1].read_text()


@pytest.mark.parametrize("route", ["portable", "compile"])
def test_results_that_were_copies_stay_apart_and_contiguous(route):
    def forward(self, x):
        y = self.layer(x)
        return y + 1, y + 1, y.clone(), y, x * 1, x[:, None].repeat(1, 3, 1), y.view(-1, 2, 2).mT.contiguous()

    model, x = Function(forward, layer=nn.Linear(4, 4)), torch.randn(5, 4)
    results = getattr(recexport.export(model, (x,)), route)()(x)
    assert_same(results, tuple(each.detach() for each in model(x)))
    assert all(each.is_contiguous() for each in results)
    assert len({each.untyped_storage().data_ptr() for each in (x, *results)}) == len(results) + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x.mT.contiguous().exp().as_strided((2, 2), (1, 3)),
        lambda self, x: x.mT.contiguous().view(torch.int16).clone(),
        lambda self, x: x.sum(2).squeeze().reshape(-1, 3).softmax(-1) + x[:, 0, :1],
        lambda self, x: x.sum(2).squeeze().unsqueeze(0).tanh().sum(0),
    ],
)
def test_strides_and_ranks_that_show_are_kept(function):
    model = Function(function)
    program = recexport.export(model, (torch.randn(5, 3, 4),))
    for run in (program, program.compile(), program.portable()):
        for x in (torch.randn(1, 3, 4), torch.randn(6, 3, 4)):
            assert_same(run(x).flatten(), model(x).flatten())


@pytest.mark.parametrize("seed", range(16))
def test_a_random_program_keeps_its_results(seed):
    model, varying = RandomProgram(seed), {0: torch.export.Dim.DYNAMIC}
    shapes = (varying, varying, varying, {0: torch.export.Dim.STATIC}, varying)
    program = recexport.export(model, inputs(7), dynamic_shapes=shapes)
    graph, _ = optimized(program._graph, {})
    with torch.no_grad():
        for run in (graph.bound(), natively(program)):
            for batch in map(inputs, (1, 7)):
                for found, want in zip(run(*batch), model(*batch), strict=True):
                    assert_same(found, want, rtol=1e-3, atol=1e-4 * max(1, float(want.abs().max())))


def test_a_triangle_may_be_picked_by_a_mask():
    model = Function(
        lambda self, x: self.top((x @ x.mT)[:, self.keep]), top=nn.Linear(6, 2), keep=torch.ones(4, 4).tril(-1).bool()
    )
    said = explained(model, lambda batch: (torch.randn(batch, 4, 3),))
    assert "dot_triangle x1" in said and said.count("One native call") == 1
    with pytest.raises((RuntimeError, IndexError)):
        recexport.export(model, (torch.randn(5, 4, 3),)).compile().update(weights={"keep": torch.ones(4, 4).bool()})


@pytest.mark.parametrize(
    "read",
    [
        lambda x, lengths: x[:, : int(lengths.max().clamp(0, LONG))].sum(1),
        lambda x, lengths: x[(lengths > 1).nonzero()[:, 0]].sum((0, 1)),
        lambda x, lengths: x[lengths > 1].sum((0, 1)),
    ],
)
def test_a_size_may_be_read_three_times(read, tmp_path):
    model = Forward(lambda self, _, x, lengths: read(x, lengths) * read(x.cos(), lengths) + read(x.sin(), lengths))
    check_routes(model, request(4), [request(1), request(9)], tmp_path)
