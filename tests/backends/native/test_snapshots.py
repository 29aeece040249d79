"""Snapshots of compiled programs: what is fused, and what runs where."""
# ruff: noqa: E501

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from batches import Requests
from expecttest import assert_expected_inline
from models import MODELS, Apply, bag_collection, randomized, sequence_collection
from natively import Function
from torch import nn

import recexport
from recexport.testing import snapshot

X, IDS = torch.randn(3, 4), torch.tensor([[1, 2, 0], [3, 0, 0]])


@torch.library.custom_op("snapshot_test::own", mutates_args=())
def own(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


own.register_fake(torch.empty_like)


def plan_of(model, *args, **options):
    return snapshot(recexport.export(model.eval(), args).compile(**options))


def test_layers_take_their_relu_their_norm_and_their_skip_connection():
    block = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))
    assert_expected_inline(
        plan_of(Function(lambda self, x: x + self.block(x), block=block), X, precision="int8"),
        """\
native, int8
input args_0: f32[s0, 4]
constants:
  add: f32[8] = add(block.1.running_var, 1e-05)
  rsqrt: f32[8] = rsqrt(add)
  mul: f32[8] = mul(rsqrt, block.1.weight)
  mul#2: f32[8] = mul(block.1.running_mean, mul)
  sub: f32[8] = sub(block.1.bias, mul#2)
  reshape: f32[8, 1] = reshape(mul, [8, 1])
  mul#3: f32[8, 4] = mul(block.0.weight, reshape)
  addcmul: f32[8] = addcmul(sub, block.0.bias, mul)
region:
  linear: f32[s0, 8] = linear(args_0, mul#3, addcmul, activation='relu')
  linear#2: f32[s0, 4] = linear(linear, block.3.weight, block.3.bias, args_0)
return linear#2""",
    )


def test_a_dot_interaction_is_one_region_from_the_lookup_to_the_score():
    def forward(self, dense, kjt):
        vectors = self.bags(kjt).values().view(-1, 3, 8)
        return self.head((vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]])

    model = Apply(forward, bags=bag_collection(), head=nn.Linear(3, 1))
    model.register_buffer("pairs", torch.triu_indices(3, 3, 1))
    assert_expected_inline(
        plan_of(randomized(model), *Requests().example()),
        """\
native, fp32
input dense: f32[s0, 6]
input kjt_values: i64[s1]
input kjt_lengths: i64[3, s2]
constants:
  select: i64[3] = select(pairs, 0, 0)
  select#2: i64[3] = select(pairs, 0, 1)
  reshape: i64[3, 3] = reshape(i64[9](0, 1, 2, 3, 4, 5, 6, 7, ...), [3, 3])
  index: i64[3] = index(reshape, [select, select#2])
  div: i64[3] = div(index, 3, rounding_mode='floor')
  remainder: i64[3] = remainder(index, 3)
region:
  pooled_lookup: f32[s2, 24] = recexport.pooled_lookup([bags.embedding_bags.user_table.weight, bags.embedding_bags.item_table.weight, bags.embedding_bags.tags_table.weight], <user item tags: sum of fp32[30, 8]>, kjt_values, kjt_lengths)
  reshape#2: f32[s2, 3, 8] = reshape(pooled_lookup, [-1, 3, 8])
  dot_pairs: f32[s2, 3] = dot_pairs(reshape#2, div, remainder)
  linear: f32[s2, 1] = linear(dot_pairs, head.weight, head.bias)
return linear""",
    )


def test_a_users_bag_is_pooled_once_for_all_of_its_candidates():
    model = randomized(
        Apply(lambda self, dense, kjt: self.head(self.bags(kjt).values()), bags=bag_collection(), head=nn.Linear(24, 1))
    )
    assert_expected_inline(
        plan_of(model, *MODELS["vbe_dlrm"].requests.example()),
        """\
native, fp32
input dense: f32[s0, 6]
input kjt_values: i64[s1]
input kjt_lengths: i64[s2]
input kjt_strides: i32[3]
input kjt_inverse: i64[3, s3]
constants:
  slice: f32[1, 16] = slice(head.weight, 1, 0, 16)
  slice#2: f32[1, 8] = slice(head.weight, 1, 16, 24)
whole tensors:
  distinct_samples: (i64[3, u0], i64[s3]) = recexport.distinct_samples(kjt_inverse, [2])
region:
  pooled_lookup: f32[u0, 8] = recexport.pooled_lookup([bags.embedding_bags.user_table.weight, bags.embedding_bags.item_table.weight, bags.embedding_bags.tags_table.weight], <tags: sum of fp32[30, 8]>, kjt_values, kjt_lengths, strides=kjt_strides, inverse=distinct_samples[0])
  linear: f32[u0, 1] = linear(pooled_lookup, slice#2, head.bias)
region:
  pooled_lookup#2: f32[s3, 16] = recexport.pooled_lookup([bags.embedding_bags.user_table.weight, bags.embedding_bags.item_table.weight, bags.embedding_bags.tags_table.weight], <user item: sum of fp32[30, 8]>, kjt_values, kjt_lengths, strides=kjt_strides, inverse=kjt_inverse)
  take_rows: f32[s3, 1] = take_rows(linear, distinct_samples[1])
  linear#2: f32[s3, 1] = linear(pooled_lookup#2, slice, addend=take_rows)
return linear#2""",
    )


def test_ids_are_read_from_the_columns_of_a_matrix():
    model = Function(lambda self, x: (self.table(x[:, 1:3].long()) * x[:, :1, None]).sum(1), table=nn.Embedding(9, 2))
    assert_expected_inline(
        plan_of(model, X.abs()),
        """\
native, fp32
input args_0: f32[s0, 4]
region:
  column_lookup: f32[s0, 2, 2] = column_lookup([table.weight], <table: fp32[9, 2]>, args_0, 1, 2)
  slice: f32[s0, 1] = slice(args_0, 1, 0, 1)
  reshape: f32[s0, 1, 1] = reshape(slice, [-1, 1, 1])
  sum_product: f32[s0, 2] = sum_product(column_lookup, reshape, [1])
return sum_product""",
    )


def test_what_mixes_samples_runs_on_whole_tensors_between_regions():
    model = Function(
        lambda self, x: self.second(self.first(x).cumsum(0)), first=nn.Linear(4, 3), second=nn.Linear(3, 1)
    )
    assert_expected_inline(
        plan_of(model, X),
        """\
native, fp32
input args_0: f32[s0, 4]
region:
  linear: f32[s0, 3] = linear(args_0, first.weight, first.bias)
whole tensors:
  cumsum: f32[s0, 3] = cumsum(linear, 0)
region:
  linear#2: f32[s0, 1] = linear(cumsum, second.weight, second.bias)
return linear#2""",
    )


def test_a_jagged_sequence_has_regions_of_its_own_rows():
    model = Apply(
        lambda self, dense, kjt: self.head(self.rows(kjt)["item"].values()),
        rows=sequence_collection(),
        head=nn.Linear(8, 1),
    )
    assert_expected_inline(
        plan_of(randomized(model), *Requests().example()),
        """\
native, fp32
input dense: f32[s0, 6]
input kjt_values: i64[s1]
input kjt_lengths: i64[3, s2]
whole tensors:
  sequence_lookup: (f32[u0, 8], f32[u1, 8], f32[u2, 8]) = recexport.sequence_lookup([rows.embeddings.user_table.weight, rows.embeddings.item_table.weight, rows.embeddings.tags_table.weight], <user item tags: fp32[30, 8]>, kjt_values, kjt_lengths)
region:
  linear: f32[u1, 1] = linear(sequence_lookup[1], head.weight, head.bias)
return linear""",
    )


def test_a_top_k_is_fused_into_the_layer_that_scores_the_items():
    model = Function(lambda self, x: tuple(self.items(F.relu(x)).topk(5)), items=nn.Linear(4, 4096))
    assert_expected_inline(
        plan_of(model, X),
        """\
native, fp32
input args_0: f32[s0, 4]
region:
  relu: f32[s0, 4] = relu(args_0)
whole tensors:
  retrieval: (f32[s0, 5], i64[s0, 5]) = retrieval(relu, items.weight, items.bias, 5)
return retrieval[0], retrieval[1]""",
    )


def test_a_gru_is_one_product_and_one_scan():
    model = Function(
        lambda self, ids: self.gru(self.table(ids))[0], table=nn.Embedding(9, 2), gru=nn.GRU(2, 3, batch_first=True)
    )
    assert_expected_inline(
        plan_of(model, IDS),
        """\
native, fp32
input args_0: i64[s0, 3]
constants:
  reshape: f32[1, 1, 1] = reshape(f32[](0), [1, 1, 1])
whole tensors:
  expand: f32[1, s0, 3] = expand(reshape, [-1, s0, 3])
  select: f32[s0, 3] = select(expand, 0, 0)
region:
  row_lookup: f32[s0, 3, 2] = recexport.row_lookup([table.weight], <args_0: fp32[9, 2]>, args_0)
  linear: f32[s0, 3, 9] = linear(row_lookup, gru.weight_ih_l0, gru.bias_ih_l0)
  reshape#2: f32[3*s0, 9] = reshape(linear, [-1, 9])
whole tensors:
  recurrent: f32[3*s0, 3] = recurrent(reshape#2, width=3, state=select, weight=gru.weight_hh_l0, bias=gru.bias_hh_l0, cell='gru')
  reshape#3: f32[s0, 3, 3] = reshape(recurrent, [-1, 3, 3])
return reshape#3""",
    )


def test_what_the_weights_decide_is_a_constant():
    model = Function(
        lambda self, x: x[:, self.kept] @ self.w.matrix_exp(),
        kept=torch.tensor([True, False, True, False]),
        w=torch.eye(2),
    )
    assert_expected_inline(
        plan_of(model, X),
        """\
native, fp32
input args_0: f32[s0, 4]
constants:
  nonzero_static: i64[2, 1] = nonzero_static(kept, size=2)
  sum: i64[] = sum(kept)
  ne: bool[] = ne(sum, 2)
  masked_fill: i64[2, 1] = masked_fill(nonzero_static, ne, 4)
  reshape: i64[2] = reshape(masked_fill, [2])
  matrix_exp: f32[2, 2] = matrix_exp(w)
  permute: f32[2, 2] = permute(matrix_exp, [1, 0])
region:
  index_select: f32[s0, 2] = index_select(args_0, 1, reshape)
  linear: f32[s0, 2] = linear(index_select, permute)
  clone: f32[s0, 2] = clone(linear, memory_format=contiguous_format)
return clone""",
    )


def test_a_users_operator_is_marked_as_the_cause_of_what_runs_in_torch():
    model = Function(lambda self, x: own(self.layer(x)).cumsum(0), layer=nn.Linear(4, 2))
    assert_expected_inline(
        plan_of(model, X),
        """\
native, fp32
input args_0: f32[s0, 4]
region:
  linear: f32[s0, 2] = linear(args_0, layer.weight, layer.bias)
torch:
  own: f32[s0, 2] = snapshot_test.own(linear)  # it has no kernel
  cumsum: f32[s0, 2] = cumsum(own, 0)
return cumsum""",
    )


@pytest.mark.slow
def test_a_file_has_the_same_one_with_other_instructions_and_threads(tmp_path):
    case = MODELS["target_attention"]
    (fast := case.export(case.build()).compile()).save(path := tmp_path / "model.pt2")
    script = "import sys, torch, recexport.testing; torch.set_num_threads(3); print(recexport.testing.snapshot(recexport.load(sys.argv[1])))"
    text = subprocess.check_output(
        [sys.executable, "-c", script, path], env=os.environ | {"RECEXPORT_ISA": "plain"}, text=True
    )
    assert text == snapshot(fast) + "\n"
