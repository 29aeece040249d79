"""Each pass: the graph before and after it, and the same numbers from both."""

from unittest import mock

import pytest
import torch
from batches import Requests, assert_same, kjt_of
from expecttest import assert_expected_inline
from models import DIM, Apply, bag_collection, randomized, sequence_collection
from natively import Function
from torch import nn

import recexport
from recexport.backends.native.fuse.stage import fuse
from recexport.passes.runner import Runner
from recexport.testing import snapshot

pytestmark = pytest.mark.one_stack
TWO = Requests(keys=("user", "item"))
ONE_USER = (
    torch.zeros(4, 6),
    kjt_of({"user": [[1, 2]], "item": [[3], [4], [], [5]]}, inverse={"user": [0] * 4, "item": [0, 1, 2, 3]}),
)
MANY_USERS = Requests(keys=TWO.keys, vbe=True).draw(9)


def calls(graph):
    return "\n".join(line for line in snapshot(graph).splitlines() if not line.startswith(("input", "return")))


def change_by(name, model, example, other=None):
    """The calls before and after the first change that the pass `name` makes, at its place in the pipeline."""
    program = recexport.export(randomized(model), example)
    graph, batch, changes = program._graph.copy(), other or example, []

    def watched(runner, rewrite, stage, run=Runner.run):
        before, count = calls(graph), run(runner, rewrite, stage)
        if count and getattr(rewrite, "func", rewrite).__name__ == name:
            assert_same(graph.bound()(*program.flatten(*batch))[0], model(*batch).detach())
            changes.append(f"{before}\n=>\n{calls(graph)}")
        return count

    with mock.patch.object(Runner, "run", watched):
        fuse(graph, program._schema.shared_rows)
    assert (f"{name} x" in program.compile().explain()) == bool(changes)
    return changes[0] if changes else "unchanged"


def test_products_and_fuse_epilogues():
    model = Function(lambda self, x: (x + x @ self.weight).relu(), weight=torch.randn(3, 3))
    assert_expected_inline(
        change_by("products", model, (torch.randn(5, 3),)),
        """\
matmul: f32[s0, 3] = matmul(args_0, weight)
add: f32[s0, 3] = add(args_0, matmul)
relu: f32[s0, 3] = relu(add)
=>
permute: f32[3, 3] = permute(weight, [1, 0])
linear: f32[s0, 3] = linear(args_0, permute)
add: f32[s0, 3] = add(args_0, linear)
relu: f32[s0, 3] = relu(add)""",
    )
    assert_expected_inline(
        change_by("fuse_epilogues", model, (torch.randn(5, 3),)),
        """\
permute: f32[3, 3] = permute(weight, [1, 0])
linear: f32[s0, 3] = linear(args_0, permute)
add: f32[s0, 3] = add(args_0, linear)
relu: f32[s0, 3] = relu(add)
=>
permute: f32[3, 3] = permute(weight, [1, 0])
linear: f32[s0, 3] = linear(args_0, permute, addend=args_0, activation='relu')""",
    )


def test_merge_slices_and_simplify_undo_a_split_by_key():
    model = Apply(
        lambda self, dense, kjt: torch.cat(list(self.sparse(kjt).to_dict().values()), 1) * 2,
        sparse=bag_collection(keys=TWO.keys),
    )
    program = recexport.export(model, TWO.example())
    assert_same(program(*TWO.draw(3)), model(*TWO.draw(3)).detach())
    assert_expected_inline(
        calls(program),
        """\
pooled_lookup: f32[s2, 16] = recexport.pooled_lookup([sparse.embedding_bags.user_table.weight, sparse.embedding_bags.item_table.weight], <user item: sum of fp32[30, 8]>, kjt_values, kjt_lengths)
mul: f32[s2, 16] = mul(pooled_lookup, 2)""",
    )


def test_dot_triangle():
    pairs = torch.triu_indices(4, 4, 1)
    model = Function(lambda self, x: torch.bmm(x, x.transpose(1, 2))[:, self.i, self.j], i=pairs[0], j=pairs[1])
    assert_expected_inline(
        change_by("dot_triangle", model, (torch.randn(5, 4, 3),)),
        """\
permute: f32[s0, 3, 4] = permute(args_0, [0, 2, 1])
matmul: f32[s0, 4, 4] = matmul(args_0, permute)
reshape: i64[4, 4] = reshape(i64[16](0, 1, 2, 3, 4, 5, 6, 7, ...), [4, 4])
index: i64[6] = index(reshape, [i, j])
reshape#2: f32[s0, 16] = reshape(matmul, [-1, 16])
index_select: f32[s0, 6] = index_select(reshape#2, 1, index)
=>
reshape: i64[4, 4] = reshape(i64[16](0, 1, 2, 3, 4, 5, 6, 7, ...), [4, 4])
index: i64[6] = index(reshape, [i, j])
div: i64[6] = div(index, 4, rounding_mode='floor')
remainder: i64[6] = remainder(index, 4)
dot_pairs: f32[s0, 6] = dot_pairs(args_0, div, remainder)""",
    )


def test_sum_products():
    model = Function(lambda self, x, y: (x * y).sum(1))
    assert_expected_inline(
        change_by("sum_products", model, (torch.randn(5, 4, 1), torch.randn(5, 4, 3))),
        """\
reshape: f32[s0, 1, 4] = reshape(args_0, [-1, 1, 4])
matmul: f32[s0, 1, 3] = matmul(reshape, args_1)
reshape#2: f32[s0, 3] = reshape(matmul, [-1, 3])
=>
sum_product: f32[s0, 3] = sum_product(args_0, args_1, [1])""",
    )


def test_fuse_padding():
    model = Apply(
        lambda self, dense, kjt: self.sparse(kjt)["item"].to_padded_dense(3), sparse=sequence_collection(keys=TWO.keys)
    )
    assert_expected_inline(
        change_by("fuse_padding", model, TWO.example()),
        """\
checked_lengths: i64[2, s2] = recexport.checked_lengths(kjt_values, kjt_lengths, None, None, '["user", "item"]')
sequence_lookup: (f32[u0, 8], f32[u1, 8]) = recexport.sequence_lookup([sparse.embeddings.user_table.weight, sparse.embeddings.item_table.weight], <user item: fp32[30, 8]>, kjt_values, kjt_lengths)
select: i64[s2] = select(checked_lengths, 0, 1)
to_padded: f32[s2, 3, 8] = recexport.to_padded(sequence_lookup[1], select, 3, 0.0)
=>
checked_lengths: i64[2, s2] = recexport.checked_lengths(kjt_values, kjt_lengths, None, None, '["user", "item"]')
padded_lookup: f32[s2, 3, 8] = recexport.padded_lookup([sparse.embeddings.user_table.weight, sparse.embeddings.item_table.weight], <user item: fp32[30, 8]>, kjt_values, kjt_lengths, feature=1, width=3, padding=0.0)""",
    )


def test_split_linear_over_a_broadcast():
    def score(self, query, keys):
        query = query.expand_as(keys)
        return self.layer(torch.cat([query, keys, query - keys], 2))

    model = Function(score, layer=nn.Linear(6, 5))
    assert_expected_inline(
        change_by("split_linear", model, (torch.randn(5, 1, 2), torch.randn(5, 4, 2))),
        """\
expand: f32[s0, 4, 2] = expand(args_0, [-1, 4, -1])
sub: f32[s0, 4, 2] = sub(args_0, args_1)
cat: f32[s0, 4, 6] = cat([expand, args_1, sub], 2)
linear: f32[s0, 4, 5] = linear(cat, layer.weight, layer.bias)
=>
expand: f32[s0, 4, 2] = expand(args_0, [-1, 4, -1])
slice: f32[5, 2] = slice(layer.weight, 1, 0, 2)
slice#2: f32[5, 2] = slice(layer.weight, 1, 2, 4)
slice#3: f32[5, 2] = slice(layer.weight, 1, 4, 6)
add: f32[5, 2] = add(slice, slice#3)
sub: f32[5, 2] = sub(slice#2, slice#3)
linear: f32[s0, 4, 5] = linear(expand, add, layer.bias)
linear#2: f32[s0, 4, 5] = linear(args_1, sub)
add#2: f32[s0, 4, 5] = add(linear#2, linear)""",
    )


def masked(finish):
    def forward(self, x, lengths):
        scores = self.layer(x)
        return finish(scores, scores.masked_fill((torch.arange(4) >= lengths[:, None])[..., None], 0))

    return Function(forward, layer=nn.Linear(2, 1)), (torch.randn(3, 4, 2), torch.tensor([0, 2, 9]))


def test_skip_padding():
    assert_expected_inline(
        change_by("skip_padding", *masked(lambda scores, kept: kept)),
        """\
linear: f32[s0, 4, 1] = linear(args_0, layer.weight, layer.bias)
reshape: i64[s0, 1] = reshape(args_1, [-1, 1])
lt: bool[s0, 4] = lt(i64[4](0, 1, 2, 3), reshape)
reshape#2: bool[s0, 4, 1] = reshape(lt, [-1, 4, 1])
where: f32[s0, 4, 1] = where(reshape#2, linear, f32[](0))
=>
reshape: i64[s0, 1] = reshape(args_1, [-1, 1])
lt: bool[s0, 4] = lt(i64[4](0, 1, 2, 3), reshape)
linear: f32[s0, 4, 1] = linear(args_0, layer.weight, layer.bias, live=lt)
reshape#2: bool[s0, 4, 1] = reshape(lt, [-1, 4, 1])
where: f32[s0, 4, 1] = where(reshape#2, linear, f32[](0))""",
    )


def test_padding_that_is_read_elsewhere_is_computed():
    assert change_by("skip_padding", *masked(lambda scores, kept: kept + scores.mean(1, True))) == "unchanged"


def ranker(user_tower):
    def forward(self, dense, kjt):
        pooled = self.sparse(kjt)
        return self.head(torch.cat([user_tower(self, pooled["user"]), pooled["item"]], 1))

    return Apply(forward, sparse=bag_collection(keys=TWO.keys), tower=nn.Linear(DIM, DIM), head=nn.Linear(2 * DIM, 1))


def test_a_users_features_are_computed_once():
    model = ranker(lambda self, user: self.tower(user).tanh())
    assert_expected_inline(
        change_by("share_lookups", model, ONE_USER, MANY_USERS),
        """\
pooled_lookup: f32[s3, 16] = recexport.pooled_lookup([sparse.embedding_bags.user_table.weight, sparse.embedding_bags.item_table.weight], <user item: sum of fp32[30, 8]>, kjt_values, kjt_lengths, strides=kjt_strides, inverse=kjt_inverse)
slice: f32[s3, 8] = slice(pooled_lookup, 1, 0, 8)
linear: f32[s3, 8] = linear(slice, tower.weight, tower.bias)
tanh: f32[s3, 8] = tanh(linear)
slice#2: f32[s3, 8] = slice(pooled_lookup, 1, 8, 16)
cat: f32[s3, 16] = cat([tanh, slice#2], 1)
linear#2: f32[s3, 1] = linear(cat, head.weight, head.bias)
=>
distinct_samples: (i64[2, u0], i64[s3]) = recexport.distinct_samples(kjt_inverse, [0])
pooled_lookup: f32[u0, 8] = recexport.pooled_lookup([sparse.embedding_bags.user_table.weight, sparse.embedding_bags.item_table.weight], <user: sum of fp32[30, 8]>, kjt_values, kjt_lengths, strides=kjt_strides, inverse=distinct_samples[0])
index_select: f32[s3, 8] = index_select(pooled_lookup, 0, distinct_samples[1])
pooled_lookup#2: f32[s3, 8] = recexport.pooled_lookup([sparse.embedding_bags.user_table.weight, sparse.embedding_bags.item_table.weight], <item: sum of fp32[30, 8]>, kjt_values, kjt_lengths, strides=kjt_strides, inverse=kjt_inverse)
cat: f32[s3, 16] = cat([index_select, pooled_lookup#2], 1)
slice: f32[s3, 8] = slice(cat, 1, 0, 8)
linear: f32[s3, 8] = linear(slice, tower.weight, tower.bias)
tanh: f32[s3, 8] = tanh(linear)
slice#2: f32[s3, 8] = slice(cat, 1, 8, 16)
cat#2: f32[s3, 16] = cat([tanh, slice#2], 1)
linear#2: f32[s3, 1] = linear(cat#2, head.weight, head.bias)""",
    )
    assert_expected_inline(
        change_by("expand_late", model, ONE_USER, MANY_USERS),
        """\
distinct_samples: (i64[2, u0], i64[s3]) = recexport.distinct_samples(kjt_inverse, [0])
pooled_lookup: f32[u0, 8] = recexport.pooled_lookup([sparse.embedding_bags.user_table.weight, sparse.embedding_bags.item_table.weight], <user: sum of fp32[30, 8]>, kjt_values, kjt_lengths, strides=kjt_strides, inverse=distinct_samples[0])
index_select: f32[s3, 8] = index_select(pooled_lookup, 0, distinct_samples[1])
pooled_lookup#2: f32[s3, 8] = recexport.pooled_lookup([sparse.embedding_bags.user_table.weight, sparse.embedding_bags.item_table.weight], <item: sum of fp32[30, 8]>, kjt_values, kjt_lengths, strides=kjt_strides, inverse=kjt_inverse)
linear: f32[s3, 8] = linear(index_select, tower.weight, tower.bias)
tanh: f32[s3, 8] = tanh(linear)
slice: f32[1, 8] = slice(head.weight, 1, 0, 8)
slice#2: f32[1, 8] = slice(head.weight, 1, 8, 16)
linear#2: f32[s3, 1] = linear(tanh, slice, head.bias)
linear#3: f32[s3, 1] = linear(pooled_lookup#2, slice#2)
add: f32[s3, 1] = add(linear#3, linear#2)
=>
distinct_samples: (i64[2, u0], i64[s3]) = recexport.distinct_samples(kjt_inverse, [0])
pooled_lookup: f32[u0, 8] = recexport.pooled_lookup([sparse.embedding_bags.user_table.weight, sparse.embedding_bags.item_table.weight], <user: sum of fp32[30, 8]>, kjt_values, kjt_lengths, strides=kjt_strides, inverse=distinct_samples[0])
pooled_lookup#2: f32[s3, 8] = recexport.pooled_lookup([sparse.embedding_bags.user_table.weight, sparse.embedding_bags.item_table.weight], <item: sum of fp32[30, 8]>, kjt_values, kjt_lengths, strides=kjt_strides, inverse=kjt_inverse)
linear: f32[u0, 8] = linear(pooled_lookup, tower.weight, tower.bias)
tanh: f32[u0, 8] = tanh(linear)
slice: f32[1, 8] = slice(head.weight, 1, 0, 8)
slice#2: f32[1, 8] = slice(head.weight, 1, 8, 16)
linear#2: f32[u0, 1] = linear(tanh, slice, head.bias)
index_select: f32[s3, 1] = index_select(linear#2, 0, distinct_samples[1])
linear#3: f32[s3, 1] = linear(pooled_lookup#2, slice#2)
add: f32[s3, 1] = add(linear#3, index_select)""",
    )
    assert "open_cats" in recexport.export(model, ONE_USER).compile().explain()


@pytest.mark.parametrize(
    "mix", [lambda x: x.softmax(0), lambda x: x.flip(0), lambda x: x.cumsum(0), lambda x: x @ x.t() @ x]
)
def test_an_expansion_never_passes_an_operator_that_mixes_rows(mix):
    model = ranker(lambda self, user: self.tower(mix(user)))
    assert change_by("expand_late", model, ONE_USER, MANY_USERS) == "unchanged"
    assert_same(recexport.export(model, ONE_USER).compile()(*MANY_USERS), model(*MANY_USERS).detach())
