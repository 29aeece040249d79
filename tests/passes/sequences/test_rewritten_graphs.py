"""What attention fusion and skipping padding write, as graphs to review. Each also gives eager's numbers."""

import math

import torch
from expecttest import assert_expected_inline
from natively import Function
from torch import nn
from torch.nn import functional as F

import recexport
from recexport.backends.native.fuse.stage import fuse
from recexport.testing import snapshot

WIDTH, DIM = 8, 4
LENGTHS = torch.tensor([3, 8, 1, 5, 2])
KEEP = torch.arange(WIDTH) < LENGTHS[:, None]
X, Y, Z = torch.randn(3, 5, WIDTH, DIM, generator=torch.Generator().manual_seed(0)).clone().unbind()
IDS = torch.arange(5 * WIDTH).view(5, WIDTH) % 9
OFFSETS = F.pad(LENGTHS.cumsum(0), (1, 0))


def fused_graph(forward, *inputs, sizes=None, **weights):
    model = Function(forward, **weights).eval()
    inputs = tuple(each.clone() for each in inputs)
    program = recexport.export(model, inputs, dynamic_shapes=sizes and {"inputs": sizes})
    fuse(graph := program._graph.copy(), {})
    torch.testing.assert_close(graph.bound()(*inputs)[0], model(*inputs), rtol=1e-4, atol=1e-5)
    return snapshot(graph)


def test_attention_spelled_out():
    graph = fused_graph(lambda m, q, k, v: (q @ k.mT / 2).softmax(-1) @ v, X, Y, Z)
    assert_expected_inline(
        graph,
        """\
input args_0: f32[s0, 8, 4]
input args_1: f32[s0, 8, 4]
input args_2: f32[s0, 8, 4]
reshape: f32[8*s0, 1, 4] = reshape(args_0, [-1, 1, 4])
reshape#2: f32[8*s0, 1, 4] = reshape(args_1, [-1, 1, 4])
reshape#3: f32[8*s0, 1, 4] = reshape(args_2, [-1, 1, 4])
attention: f32[8*s0, 1, 4] = attention(reshape, key=reshape#2, values=reshape#3, grid=[s0, 8, 8], tensors=[f32[1, 1, 1, 1](0.5)], <softmax: plain; logits: mul(score, t0)>)
reshape#4: f32[s0, 8, 4] = reshape(attention, [-1, 8, 4])
return reshape#4""",
    )


def test_causal_attention_with_heads():
    """A sample with a huge or NaN vector skips no pair, since eager lets such a key through its mask."""

    def forward(m, x):
        heads = x.unflatten(2, (2, 2)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)

    graph = fused_graph(forward, X)
    assert_expected_inline(
        graph,
        """\
input args_0: f32[s0, 8, 4]
reshape: i64[8, 1] = reshape(i64[8](0, 1, 2, 3, 4, 5, 6, 7), [8, 1])
lt: bool[8, 8] = lt(reshape, i64[8](0, 1, 2, 3, 4, 5, 6, 7))
logical_not: bool[8, 8] = logical_not(lt)
sum_product: f32[s0, 8] = sum_product(args_0, args_0, [2])
le: bool[s0, 8] = le(sum_product, 10000000.0)
where: f32[s0, 8] = where(le, f32[](0), f32[](1))
amax: f32[s0] = amax(where, [1])
gt: bool[s0] = gt(amax, 0)
permute: bool[8, 8] = permute(logical_not, [1, 0])
reshape#2: bool[1, 1, 8, 8] = reshape(permute, [1, 1, 8, 8])
reshape#3: bool[s0, 1, 1, 1] = reshape(gt, [-1, 1, 1, 1])
reshape#4: f32[8*s0, 2, 2] = reshape(args_0, [-1, 2, 2])
attention: f32[8*s0, 2, 2] = attention(reshape#4, key=reshape#4, values=reshape#4, grid=[s0, 8, 8], tensors=[f32[1, 1, 1, 1](0.707107), f32[1, 1, 1, 1](0), f32[1, 1, 1, 1](-inf), reshape#2, reshape#3], <softmax: safe; logits: add(mul(score, t0), where(t3, t1, t2)); keeps: maximum(t3, t4)>)
reshape#5: f32[s0, 8, 4] = reshape(attention, [-1, 8, 4])
return reshape#5""",
    )


def self_attention(masked):
    def forward(m, ids, keep):
        x = m.table(ids)
        return masked(x @ x.mT, keep[:, None]) @ x

    return fused_graph(forward, IDS, KEEP, table=nn.Embedding(9, DIM))


def test_keys_under_minus_infinity_are_left_out():
    graph = self_attention(lambda s, keep: s.masked_fill(~keep, -math.inf).softmax(-1))
    assert_expected_inline(
        graph,
        """\
input args_0: i64[s0, 8]
input args_1: bool[s0, 8]
row_lookup: f32[s0, 8, 4] = recexport.row_lookup([table.weight], <args_0: fp32[9, 4]>, args_0)
compact: (i64[u0], i64[8*s0]) = compact(args_1)
reshape: bool[s0, 1, 8, 1] = reshape(args_1, [-1, 1, 8, 1])
reshape#2: f32[8*s0, 1, 4] = reshape(row_lookup, [-1, 1, 4])
attention: f32[8*s0, 1, 4] = attention(reshape#2, key=reshape#2, key_index=compact[0], values=reshape#2, values_index=compact[0], key_places=compact[0], grid=[s0, 8, 8], tensors=[f32[1, 1, 1, 1](0), f32[1, 1, 1, 1](-inf), reshape], <softmax: plain; sees: gt(where(t2, t0, t1), t1)>)
reshape#3: f32[s0, 8, 4] = reshape(attention, [-1, 8, 4])
return reshape#3""",
    )


def test_keys_under_a_finite_mask_count_where_no_other_is_left():
    graph = self_attention(lambda s, keep: s.masked_fill(~keep, -1e9).softmax(-1))
    assert_expected_inline(
        graph,
        """\
input args_0: i64[s0, 8]
input args_1: bool[s0, 8]
row_lookup: f32[s0, 8, 4] = recexport.row_lookup([table.weight], <args_0: fp32[9, 4]>, args_0)
any: bool[s0, 1] = any(args_1, 1, True)
logical_not: bool[s0, 1] = logical_not(any)
logical_or: bool[s0, 8] = logical_or(args_1, logical_not)
compact: (i64[u0], i64[8*s0]) = compact(logical_or)
reshape: bool[s0, 1, 8, 1] = reshape(args_1, [-1, 1, 8, 1])
reshape#2: f32[8*s0, 1, 4] = reshape(row_lookup, [-1, 1, 4])
attention: f32[8*s0, 1, 4] = attention(reshape#2, key=reshape#2, key_index=compact[0], values=reshape#2, values_index=compact[0], key_places=compact[0], grid=[s0, 8, 8], tensors=[reshape, f32[1, 1, 1, 1](-1e+09)], <softmax: plain; keeps: t0; unmasked: where(t0, score, t1)>)
reshape#3: f32[s0, 8, 4] = reshape(attention, [-1, 8, 4])
return reshape#3""",
    )


def test_a_weak_mask_leaves_out_no_key():
    graph = self_attention(lambda s, keep: (s + ~keep * -5.0).softmax(-1))
    assert_expected_inline(
        graph,
        """\
input args_0: i64[s0, 8]
input args_1: bool[s0, 8]
row_lookup: f32[s0, 8, 4] = recexport.row_lookup([table.weight], <args_0: fp32[9, 4]>, args_0)
reshape: bool[s0, 1, 8, 1] = reshape(args_1, [-1, 1, 8, 1])
reshape#2: f32[8*s0, 1, 4] = reshape(row_lookup, [-1, 1, 4])
attention: f32[8*s0, 1, 4] = attention(reshape#2, key=reshape#2, values=reshape#2, grid=[s0, 8, 8], tensors=[f32[1, 1, 1, 1](0), f32[1, 1, 1, 1](-5), reshape], <softmax: plain; logits: add(score, where(t2, t0, t1))>)
reshape#3: f32[s0, 8, 4] = reshape(attention, [-1, 8, 4])
return reshape#3""",
    )


def test_attention_without_a_softmax():
    graph = self_attention(lambda s, keep: F.silu(s) * keep)
    assert_expected_inline(
        graph,
        """\
input args_0: i64[s0, 8]
input args_1: bool[s0, 8]
row_lookup: f32[s0, 8, 4] = recexport.row_lookup([table.weight], <args_0: fp32[9, 4]>, args_0)
compact: (i64[u0], i64[8*s0]) = compact(args_1)
reshape: f32[8*s0, 1, 4] = reshape(row_lookup, [-1, 1, 4])
attention: f32[8*s0, 1, 4] = attention(reshape, key=reshape, key_index=compact[0], values=reshape, values_index=compact[0], key_places=compact[0], grid=[s0, 8, 8], tensors=[], <softmax: none; logits: silu(score)>)
reshape#2: f32[s0, 8, 4] = reshape(attention, [-1, 8, 4])
return reshape#2""",
    )


def with_a_layer(forward, *inputs, sizes=None):
    return fused_graph(forward, *inputs, sizes=sizes, layer=nn.Linear(DIM, DIM))


def test_a_layer_computes_only_the_positions_that_are_chosen():
    graph = with_a_layer(lambda m, x, keep: torch.where(keep[..., None], m.layer(x), 0), X, KEEP)
    assert_expected_inline(
        graph,
        """\
input args_0: f32[s0, 8, 4]
input args_1: bool[s0, 8]
reshape: bool[s0, 8, 1] = reshape(args_1, [-1, 8, 1])
linear: f32[s0, 8, 4] = linear(args_0, layer.weight, layer.bias, live=args_1)
where: f32[s0, 8, 4] = where(reshape, linear, f32[](0))
return where""",
    )


def test_a_product_with_the_mask_reads_zeros_where_the_layer_left_rows_out():
    def forward(m, ids, keep):
        return m.layer(m.table(ids)).softmax(-1) * keep[..., None]

    graph = fused_graph(forward, IDS, KEEP, table=nn.Embedding(9, DIM), layer=nn.Linear(DIM, DIM))
    assert_expected_inline(
        graph,
        """\
input args_0: i64[s0, 8]
input args_1: bool[s0, 8]
row_lookup: f32[s0, 8, 4] = recexport.row_lookup([table.weight], <args_0: fp32[9, 4]>, args_0)
linear: f32[s0, 8, 4] = linear(row_lookup, layer.weight, layer.bias, live=args_1)
softmax: f32[s0, 8, 4] = softmax(linear, 2)
to_copy: f32[s0, 8] = _to_copy(args_1, dtype=float32)
reshape: f32[s0, 8, 1] = reshape(to_copy, [-1, 8, 1])
reshape#2: bool[s0, 8, 1] = reshape(args_1, [-1, 8, 1])
where: f32[s0, 8, 4] = where(reshape#2, softmax, f32[](0))
mul: f32[s0, 8, 4] = mul(where, reshape)
return mul""",
    )


def test_padding_that_is_taken_off_again_is_never_made():
    def forward(m, rows, offsets):
        padded = m.layer(torch.ops.fbgemm.jagged_to_padded_dense(rows, [offsets], [WIDTH]))
        return torch.ops.fbgemm.dense_to_jagged(padded, [offsets], rows.shape[0])[0]

    graph = with_a_layer(forward, X[KEEP], OFFSETS)
    assert_expected_inline(
        graph,
        """\
input args_0: f32[s0, 4]
input args_1: i64[s1]
run_mask: bool[s1 - 1, 8] = run_mask(args_1, 8)
compact: (i64[u0], i64[8*s1 - 8]) = compact(run_mask)
arange: i64[s0] = arange(s0)
pad_by_offsets: i64[s1 - 1, 8] = recexport.pad_by_offsets(arange, args_1, 8, -1.0)
reshape: i64[8*s1 - 8] = reshape(pad_by_offsets, [-1])
take_rows: i64[u0] = take_rows(reshape, compact[0], -1)
reshape#2: f32[s0, 1, 1, 4] = reshape(args_0, [-1, 1, 1, 4])
take_rows#2: f32[u0, 1, 1, 4] = take_rows(reshape#2, take_rows, 0.0)
linear: f32[u0, 1, 1, 4] = linear(take_rows#2, layer.weight, layer.bias)
arange#2: i64[8*s1 - 8] = arange(8*s1 - 8)
reshape#3: i64[s1 - 1, 8] = reshape(arange#2, [-1, 8])
add: i64[s1 - 1, 8] = add(reshape#3, 1)
unpad_by_offsets: i64[s0] = recexport.unpad_by_offsets(add, args_1, s0)
sub: i64[s0] = sub(unpad_by_offsets, 1)
take_rows#3: i64[s0] = take_rows(compact[1], sub, -1)
reshape#4: f32[u0, 1, 4] = reshape(linear, [-1, 1, 4])
take_rows#4: f32[s0, 1, 4] = take_rows(reshape#4, take_rows#3, 0.0)
reshape#5: f32[s0, 4] = reshape(take_rows#4, [-1, 4])
return reshape#5""",
    )


VARYING = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)


def test_a_layer_on_a_varying_width_runs_at_the_tokens():
    def forward(m, x, keep):
        return torch.where(keep[..., None], m.layer(x).cumsum(-1), 0)

    graph = with_a_layer(forward, X, KEEP, sizes=(VARYING, VARYING))
    assert_expected_inline(
        graph,
        """\
input args_0: f32[s0, s1, 4]
input args_1: bool[s0, s1]
reshape: f32[s0*s1, 1, 1, 4] = reshape(args_0, [-1, 1, 1, 4])
compact: (i64[u0], i64[s0*s1]) = compact(args_1)
take_rows: f32[u0, 1, 1, 4] = take_rows(reshape, compact[0], 0.0)
linear: f32[u0, 1, 1, 4] = linear(take_rows, layer.weight, layer.bias)
cumsum: f32[u0, 1, 1, 4] = cumsum(linear, 3)
reshape#2: i64[s0, s1] = reshape(compact[1], [s0, s1])
take_rows#2: f32[s0, s1, 1, 1, 4] = take_rows(cumsum, reshape#2, 0.0)
reshape#3: bool[s0, s1, 1, 1, 1] = reshape(args_1, [s0, s1, 1, 1, 1])
where: f32[s0, s1, 1, 1, 4] = where(reshape#3, take_rows#2, f32[](0))
reshape#4: f32[s0, s1, 4] = reshape(where, [s0, s1, 4])
return reshape#4""",
    )


def test_only_the_query_that_is_read_is_computed():
    graph = with_a_layer(lambda m, x: F.scaled_dot_product_attention(m.layer(x), x, x)[:, -1], X)
    assert_expected_inline(
        graph,
        """\
input args_0: f32[s0, 8, 4]
reshape: f32[8*s0, 1, 4] = reshape(args_0, [-1, 1, 4])
arange: i64[8*s0] = arange(8*s0)
reshape#2: i64[s0, 8] = reshape(arange, [-1, 8])
select: i64[s0] = select(reshape#2, 1, 7)
mark: bool[8*s0] = mark(select, 8*s0)
compact: (i64[u0], i64[8*s0]) = compact(mark)
reshape#3: f32[8*s0, 1, 1, 4] = reshape(args_0, [-1, 1, 1, 4])
take_rows: f32[u0, 1, 1, 4] = take_rows(reshape#3, compact[0], 0.0)
linear: f32[u0, 1, 1, 4] = linear(take_rows, layer.weight, layer.bias)
reshape#4: f32[u0, 1, 4] = reshape(linear, [-1, 1, 4])
attention: f32[u0, 1, 4] = attention(reshape#4, key=reshape, values=reshape, query_places=compact[0], grid=[s0, 8, 8], tensors=[f32[1, 1, 1, 1](0.5)], <softmax: safe; logits: mul(score, t0)>)
take_rows#2: i64[s0] = take_rows(compact[1], select, -1)
take_rows#3: f32[s0, 1, 4] = take_rows(attention, take_rows#2, 0.0)
reshape#5: f32[s0, 4] = reshape(take_rows#3, [-1, 4])
return reshape#5""",
    )


def test_a_slice_of_nearly_all_positions_is_left_alone():
    graph = with_a_layer(lambda m, x: m.layer(x)[:, :-1], X, sizes=(VARYING,))
    assert_expected_inline(
        graph,
        """\
input args_0: f32[s0, s1, 4]
reshape: f32[s0*s1, 1, 1, 4] = reshape(args_0, [-1, 1, 1, 4])
linear: f32[s0*s1, 1, 1, 4] = linear(reshape, layer.weight, layer.bias)
reshape#2: f32[s0, s1, 4] = reshape(linear, [s0, s1, 4])
slice: f32[s0, Max(0, s1 - 1), 4] = slice(reshape#2, 1, 0, -1)
return slice""",
    )
