"""Snapshots of the cut: what each stage holds, for the host (sparse) and for the device (dense)."""
# ruff: noqa: E501

import torch
from batches import Requests
from expecttest import assert_expected_inline
from models import DIM, Apply, bag_collection, sequence_collection
from routes import Forward
from torch import nn

import recexport
from recexport.backends.base import Job, Settings
from recexport.backends.staged.executable import cut_for
from recexport.testing import snapshot

KEYS = ("item",)


def stages(model, *example):
    """Each stage's inputs, calls and results. Weights appear only where they are used."""
    program = recexport.export(model, example or Requests(KEYS).example())
    lines = []
    for stage in cut_for(Job(program._graph, program._schema, Settings())).stages():
        lines.append("dense" if stage.is_delegated else "sparse")
        lines += [f"  {line}" for line in snapshot(stage.graph).splitlines() if not line.startswith("weight")]
    return "\n".join(lines)


def test_pooled_lookups_are_sparse_and_all_that_follows_is_dense():
    def forward(self, dense, kjt):
        return self.head(self.sparse(kjt).values()).sigmoid()

    model = Apply(forward, sparse=bag_collection(keys=KEYS), head=nn.Linear(DIM, 1))
    assert_expected_inline(
        stages(model),
        """\
sparse
  input kjt_values: i64[s0]
  input kjt_lengths: i64[1, s1]
  pooled_lookup: f32[s1, 8] = recexport.pooled_lookup([sparse.embedding_bags.item_table.weight], <item: sum of fp32[30, 8]>, kjt_values, kjt_lengths)
  return pooled_lookup
dense
  input pooled_lookup: f32[s0, 8]
  linear: f32[s0, 1] = linear(pooled_lookup, head.weight, head.bias)
  sigmoid: f32[s0, 1] = sigmoid(linear)
  return sigmoid""",
    )


def test_a_sequence_is_padded_before_it_crosses():
    def forward(self, dense, kjt):
        return self.head(self.sparse(kjt)["item"].to_padded_dense(4)).amax(1)

    model = Apply(forward, sparse=sequence_collection(keys=KEYS), head=nn.Linear(DIM, 1))
    assert_expected_inline(
        stages(model),
        """\
sparse
  input kjt_values: i64[s0]
  input kjt_lengths: i64[1, s1]
  padded_lookup: f32[s1, 4, 8] = recexport.padded_lookup([sparse.embeddings.item_table.weight], <item: fp32[30, 8]>, kjt_values, kjt_lengths, feature=0, width=4, padding=0.0)
  return padded_lookup
dense
  input padded_lookup_default: f32[s0, 4, 8]
  linear: f32[s0, 4, 1] = linear(padded_lookup_default, head.weight, head.bias)
  amax: f32[s0, 1] = amax(linear, [1])
  return amax""",
    )


def test_a_product_of_ragged_rows_stays_sparse():
    def forward(self, dense, kjt):
        return self.head(self.project(self.sparse(kjt)["item"].values()).relu().sum(0) * dense[:, :2])

    model = Apply(forward, sparse=sequence_collection(keys=KEYS), project=nn.Linear(DIM, 2), head=nn.Linear(2, 1))
    assert_expected_inline(
        stages(model),
        """\
sparse
  input kjt_values: i64[s0]
  input kjt_lengths: i64[1, s1]
  sequence_lookup: (f32[u0, 8]) = recexport.sequence_lookup([sparse.embeddings.item_table.weight], <item: fp32[30, 8]>, kjt_values, kjt_lengths)
  linear: f32[u0, 2] = linear(sequence_lookup[0], project.weight, project.bias)
  relu: f32[u0, 2] = relu(linear)
  sum: f32[2] = sum(relu, [0])
  return sum
dense
  input dense: f32[s0, 6]
  input sum_1: f32[2]
  slice: f32[s0, 2] = slice(dense, 1, 0, 2)
  mul: f32[s0, 2] = mul(sum_1, slice)
  linear: f32[s0, 1] = linear(mul, head.weight, head.bias)
  return linear""",
    )


def test_a_lookup_of_ids_that_the_dense_side_chooses_is_another_stage():
    def forward(self, x):
        return self.head(self.experts(self.router(x).argmax(1)))

    model = Forward(forward, router=nn.Linear(4, 5), experts=nn.Embedding(5, 3), head=nn.Linear(3, 1))
    assert_expected_inline(
        stages(model, torch.randn(2, 4)),
        """\
dense
  input args_0: f32[s0, 4]
  linear: f32[s0, 5] = linear(args_0, router.weight, router.bias)
  argmax: i64[s0] = argmax(linear, 1)
  return argmax
sparse
  input argmax: i64[s0]
  row_lookup: f32[s0, 3] = recexport.row_lookup([experts.weight], <experts: fp32[5, 3]>, argmax)
  return row_lookup
dense
  input row_lookup: f32[s0, 3]
  linear: f32[s0, 1] = linear(row_lookup, head.weight, head.bias)
  return linear""",
    )


def test_an_index_from_the_batch_is_checked_before_the_dense_side_uses_it():
    model = Forward(lambda self, x, index: self.head(x).gather(1, index), head=nn.Linear(4, 5))
    assert_expected_inline(
        stages(model, torch.randn(2, 4), torch.tensor([[0], [4]])),
        """\
sparse
  input args_1: i64[s0, 1]
  ge: bool[s0, 1] = ge(args_1, 0)
  lt: bool[s0, 1] = lt(args_1, 5)
  logical_and: bool[s0, 1] = logical_and(ge, lt)
  all: bool[] = all(logical_and)
  _assert_async(all, 'bad batch: an index is out of range')
  return logical_and
dense
  input args_0: f32[s0, 4]
  input args_1: i64[s0, 1]
  input logical_and_default: bool[s0, 1]
  linear: f32[s0, 5] = linear(args_0, head.weight, head.bias)
  logical_not: bool[s0, 1] = logical_not(logical_and_default)
  masked_fill: i64[s0, 1] = masked_fill(args_1, logical_not, 0)
  gather: f32[s0, 1] = gather(linear, 1, masked_fill)
  return gather""",
    )


def test_a_small_table_of_biases_with_a_clamped_index_is_dense():
    def forward(self, x, age):
        return self.head(x) + self.biases[age.clamp(0, 6)]

    model = Forward(forward, head=nn.Linear(4, 1), biases=nn.Parameter(torch.randn(7)))
    assert_expected_inline(
        stages(model, torch.randn(2, 4), torch.tensor([[0], [9]])),
        """\
dense
  input args_0: f32[s0, 4]
  input args_1: i64[s0, 1]
  linear: f32[s0, 1] = linear(args_0, head.weight, head.bias)
  clamp: i64[s0, 1] = clamp(args_1, 0, 6)
  index: f32[s0, 1] = index(biases, [clamp])
  add: f32[s0, 1] = add(linear, index)
  return add""",
    )
