"""Sequence models on their tokens: right however they pad and mask, with no work on padding and no stored scores."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from natively import Function, natively
from random_programs import examples
from sequences import ATTENTIONS, DIM, LAYERS, PADDINGS, READOUTS, Sequences
from torch import nn
from work import layer_calls

import recexport
from recexport.backends.native.fuse.stage import fuse
from recexport.passes.runner import Runner

pytestmark = [pytest.mark.exhaustive, pytest.mark.one_stack]
# An empty history, one sample, more than a block of queries, and a history that is longer than the padding.
BATCHES = [[3, 0, 20, 1, 17], [5], [0, 1], [9, 23, 2]]


def exported(*parts, **options):
    torch.manual_seed(0)
    model = Sequences(*parts, **options)
    return model, recexport.export(model, model.batch([4, 2, 7]))


def assert_like_eager(run, model, lengths):
    batch = model.batch(lengths)
    with torch.enable_grad():  # torch's fused encoder has other results for an empty history than its own modules
        want = model(*batch).detach()
    torch.testing.assert_close(run(*batch), want, rtol=1e-3, atol=2e-4, equal_nan=True, msg=f"{lengths}: ".__add__)


def check(*parts):
    model, program = exported(*parts)
    fast = natively(program)
    assert not [line for line in fast.explain().splitlines() if "In torch" in line or "unpad_sequences left" in line]
    for lengths in BATCHES:
        assert_like_eager(fast, model, lengths)
    return fast


def turns(names, step=1):
    """Each layer, with the names in turn."""
    return [list(names)[at * step % len(names)] for at in range(len(LAYERS))]


@pytest.mark.parametrize(("layer", "padding", "readout"), list(zip(LAYERS, turns(PADDINGS), turns(READOUTS, 3))))
def test_each_layer(layer, padding, readout):
    report = check(padding, [layer, layer], readout).explain()
    assert ("attention x2" in report) == (layer in ATTENTIONS), report


@pytest.mark.slow
@examples(20)
@given(
    st.sampled_from(list(PADDINGS)),
    st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=3),
    st.sampled_from(list(READOUTS)),
)
def test_each_pass_leaves_a_random_sequence_models_results_unchanged(padding, layers, readout):
    model, program = exported(padding, layers, readout)
    graph = program._graph.copy()

    def checked(runner, rewrite, stage, run=Runner.run):
        if (count := run(runner, rewrite, stage)) and stage.name == "fuse":
            graph.module.graph.lint()
            assert_like_eager(lambda *batch: graph.bound()(*program.flatten(*batch))[0], model, BATCHES[0])
        return count

    with mock.patch.object(Runner, "run", checked), torch.no_grad():
        fuse(graph, {})
    fast = natively(program)
    for lengths in BATCHES:
        assert_like_eager(fast, model, lengths)


def rows_of_each_layer(program, batch):
    return [call.rows for call in layer_calls(program, batch)[0]]


@pytest.mark.parametrize(
    ("padding", "layer", "readout"),
    [
        ("constant", "encoder", "mean"),
        ("longest", "filled", "max"),
        ("fbgemm", "gated", "unpadded"),
        ("fbgemm_longest", "sdpa_window", "selected"),
        ("right", "multihead_causal", "flat"),
        ("right", "gru", "last"),
        ("left", "filled_causal", "gathered"),
        ("left", "multihead", "weighted"),
    ],
)
def test_no_layer_runs_on_padding(padding, layer, readout):
    model, program = exported(padding, [layer, layer], readout)
    assert max(rows_of_each_layer(program, model.batch([3, 11, 1]))) == 15


@pytest.mark.parametrize("filler", [-1e9, -(2**32) + 1, torch.finfo().min])
def test_a_padding_mask_and_then_a_causal_one_leave_no_layer_on_padding(filler):
    def forward(self, ids):
        x, future = self.table(ids), torch.ones(20, 20, dtype=torch.bool).triu(1)
        for _ in range(2):
            query, key, values = self.qkv(x).chunk(3, 2)
            scores = (query @ key.mT / 4).masked_fill((ids == 0)[:, None], filler).masked_fill(future, filler)
            x = (x + scores.softmax(2) @ values) * (ids != 0)[..., None]
        return x[:, -1]

    model = Function(forward, table=nn.Embedding(9, DIM), qkv=nn.Linear(DIM, 3 * DIM))
    ids = torch.randint(1, 9, (3, 20)) * (torch.arange(20) >= torch.tensor([[17], [9], [19]]))
    program = recexport.export(model, (ids,))
    assert max(rows_of_each_layer(program, (ids,))) == 15
    torch.testing.assert_close(natively(program)(ids), model(ids).detach(), rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_mask_that_the_request_holds_as_numbers(dtype):
    inner = Sequences("right", ["filled"], "whole")
    model = Function(lambda self, mask, *batch: (self.inner(*batch) * mask[..., None].float()).sum(1), inner=inner)
    example, batch = ((3 * (ids > 0).to(dtype), ids, kjt) for ids, kjt in map(inner.batch, ([4, 2, 7], [3, 11])))
    program = recexport.export(model, example)
    assert max(rows_of_each_layer(program, batch)) == 14
    torch.testing.assert_close(natively(program)(*batch), model(*batch).detach(), rtol=1e-3, atol=2e-4)


def test_the_last_layer_computes_only_the_query_that_is_read():
    model, program = exported("right", ["gated"], "last")
    assert sorted(rows_of_each_layer(program, model.batch([3, 11]))) == [2, 2, 2, 14, 14]


@pytest.mark.parametrize("layer", ["filled_causal", "mended", "time_buckets", "sdpa_window", "both_ways"])
def test_long_sequences_on_two_threads(layer):
    torch.set_num_threads(2)
    model, program = exported("left", [layer], "max", width=300)
    assert_like_eager(natively(program), model, [300, 0, 97, 33, 1, 256, 129] * 2)


def test_a_bad_id_is_refused_though_no_token_reads_it():
    model, program = exported("right", ["gru"], "gathered")
    ids, kjt = model.batch([3, 2])
    ids[1, 19] = -4
    with pytest.raises(recexport.InputError, match="-4"):
        program.compile()(ids, kjt)
    with pytest.raises(ValueError, match="the kernels refused"):
        natively(program)(ids, kjt)


def test_attention_is_native_in_a_program_that_needs_torch():
    model = Sequences("fbgemm_longest", ["filled_causal", "gru"], "last")
    outer = Function(lambda self, *batch: torch.special.airy_ai(self.model(*batch)), model=model)
    fast = natively(recexport.export(outer, model.batch([4, 2, 7])))
    assert {"One native call: attention", "One native call: recurrent"} <= set(
        map(str.strip, fast.explain().splitlines())
    )
    batch = model.batch(BATCHES[0])
    torch.testing.assert_close(fast(*batch), outer(*batch).detach(), rtol=1e-3, atol=2e-4)


def test_scores_that_are_returned_stay_stored():
    model = Function(lambda self, x: self.layer(x, x, x), layer=nn.MultiheadAttention(DIM, 2, batch_first=True)).eval()
    fast = natively(recexport.export(model, (x := torch.randn(3, 9, DIM),)))
    assert "its scores or weights are used elsewhere too" in fast.explain()
    torch.testing.assert_close(fast(x), model(x))


MEASURE = """
import resource, sys, numpy, recexport
predictor, length = recexport.Predictor(sys.argv[1]), int(sys.argv[2])
def ask(length):
    predictor.predict({"x": numpy.ones((length * 2, 12), "float32"), "offsets": numpy.array([0, length, 2 * length])})
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(-ask(1) + ask(length))
"""


def test_memory_grows_with_the_tokens(tmp_path):
    def attend(self, x, offsets):
        width = offsets.diff().max().item()
        padded = torch.ops.fbgemm.jagged_to_padded_dense(self.layer(x), [offsets], [width])
        mixed = ((padded @ padded.transpose(1, 2)).sigmoid() * torch.ones(width, width).tril()) @ padded
        return torch.ops.fbgemm.dense_to_jagged(mixed, [offsets], x.shape[0])[0]

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(DIM, 64)

        forward = attend

    recexport.export(Model(), (torch.randn(9, DIM), torch.tensor([0, 2, 5, 9]))).compile().save(tmp_path / "m.pt2")
    short, long = (
        int(subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path / "m.pt2", str(length)]))
        for length in (1000, 10000)
    )
    # In kilobytes. The scores alone would be 800,000.
    assert long < 15 * max(short, 2000)


def test_take_along_dim_leaves_the_batch_free():
    model = Function(lambda self, x, last: x.take_along_dim(last.view(-1, 1, 1), dim=1))
    fast = natively(recexport.export(model, (torch.randn(3, 5, DIM), torch.tensor([4, 0, 2]))))
    batch = torch.randn(2, 5, DIM), torch.tensor([1, -1])
    torch.testing.assert_close(fast(*batch), model(*batch))


def test_a_lookup_of_any_width_is_native_though_every_position_is_read():
    def forward(self, ids):
        x = self.table(ids)
        return (nn.functional.scaled_dot_product_attention(x, x, x) * (ids > 0)[..., None]).sum(1)

    model, varying = Function(forward, table=nn.Embedding(9, DIM)), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    fast = natively(recexport.export(model, (torch.randint(9, (3, 5)),), dynamic_shapes={"inputs": (varying,)}))
    assert "In torch" not in fast.explain()
    torch.testing.assert_close(fast(ids := torch.randint(9, (2, 11))), model(ids).detach())
