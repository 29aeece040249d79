"""`recexport.testing`."""
# ruff: noqa: E501

import pytest
import torch
from batches import Requests
from expecttest import assert_expected_inline
from models import MODELS, Apply, bag_collection, pooled, quantized, randomized, sequence_collection

import recexport
from recexport.testing import assert_matches, snapshot

EXAMPLE = Requests().example()


def test_a_lookup_is_summarised_and_nothing_depends_on_the_run_or_the_example():
    model = quantized(pooled(bag_collection()), {"item_table": torch.quint4x2})
    program = recexport.export(model, EXAMPLE)
    assert_expected_inline(
        snapshot(program),
        """\
input dense: f32[s0, 6]
input kjt_values: i64[s1]
input kjt_lengths: i64[3, s2]
pooled_lookup: f32[s2, 24] = recexport.pooled_lookup([sparse.tbes.0.weights_host], <user tags: sum of int8[30, 8]; item: sum of int4[30, 8]>, kjt_values, kjt_lengths)
return pooled_lookup""",
    )
    assert_matches(program, model, EXAMPLE)
    again = recexport.export(model, Requests().draw(1))
    assert snapshot(again) == snapshot(program.exported_program) == snapshot(program._graph) == snapshot(program)


def test_sizes_that_depend_on_the_data_have_names_and_no_assertions():
    def forward(self, dense, kjt):
        rows = self.sparse(kjt)["item"].values()
        return rows[rows[:, 0] > 0].sum(0) * torch.tensor([2.0]) + torch.arange(8) * dense.shape[0]

    model = randomized(Apply(forward, sparse=sequence_collection()))
    program = recexport.export(model, EXAMPLE)
    assert_expected_inline(
        snapshot(program),
        """\
input dense: f32[s0, 6]
input kjt_values: i64[s1]
input kjt_lengths: i64[3, s2]
sequence_lookup: (f32[u0, 8], f32[u1, 8], f32[u2, 8]) = recexport.sequence_lookup([sparse.embeddings.user_table.weight, sparse.embeddings.item_table.weight, sparse.embeddings.tags_table.weight], <user item tags: fp32[30, 8]>, kjt_values, kjt_lengths)
select: f32[u1] = select(sequence_lookup[1], 1, 0)
gt: bool[u1] = gt(select, 0)
index: f32[u3, 8] = index(sequence_lookup[1], [gt])
sum: f32[8] = sum(index, [0])
mul: f32[8] = mul(sum, f32[1](2))
mul#2: i64[8] = mul(i64[8](0, 1, 2, 3, 4, 5, 6, 7), s0)
add: f32[8] = add(mul, mul#2)
return add""",
    )
    assert_matches(program, model, EXAMPLE)


def test_a_file_has_its_programs_snapshot(tmp_path):
    program = MODELS["target_attention"].export(MODELS["target_attention"].build())
    program.save(tmp_path / "model.pt2")
    assert snapshot(recexport.load(tmp_path / "model.pt2")) == snapshot(program)


def test_any_exported_program_has_one_with_its_branches():
    class Branches(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    assert_expected_inline(
        snapshot(torch.export.export(Branches(), (torch.ones(2),))),
        """\
input x: f32[2]
sum: f32[] = sum(x)
gt: bool[] = gt(sum, 0)
def body:
  input x#2: f32[2]
  sin: f32[2] = sin(x#2)
  return sin
def body#2:
  input x#3: f32[2]
  cos: f32[2] = cos(x#3)
  return cos
cond: (f32[2]) = higher_order.cond(gt, body, body#2, [x])
return cond[0]""",
    )
    with pytest.raises(TypeError, match="not a Branches"):
        snapshot(Branches())


def test_a_failed_assertion_shows_the_report():
    with pytest.raises(AssertionError, match=r"(?s)first on 'the example'.*output\[\d, \d\] is"):
        assert_matches(torch.sin, lambda dense: dense.cos(), EXAMPLE[:1])
