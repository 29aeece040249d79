"""Masks that meet, and values that get past them: what is skipped never changes eager's result."""

import math

import pytest
import torch
from natively import Function, natively
from torch import nn

import recexport
from recexport.passes.sequences.masks.bounds import ANY, ONE, ZERO, Range, bounds
from recexport.passes.sequences.masks.terms import SCORE, PairTerm, apply, number

pytestmark = pytest.mark.one_stack
WIDTH, DIM, ROWS = 12, 8, 50
CAUSAL = torch.ones(WIDTH, WIDTH, dtype=torch.bool).tril()
MASK = PairTerm("load", torch.bool)


def left_padded(*lengths):
    return torch.randint(1, ROWS, (len(lengths), WIDTH)) * (
        torch.arange(WIDTH) >= WIDTH - torch.tensor(lengths)[:, None]
    )


def model_of(forward):
    layers = {"qkv": nn.Linear(DIM, 3 * DIM), "out": nn.Linear(DIM, DIM), "score": nn.Linear(DIM, 1)}
    return Function(forward, table=nn.Embedding(ROWS, DIM), positions=torch.randn(WIDTH, DIM), **layers).eval()


def attend(m, x, masked):
    query, key, values = m.qkv(x).chunk(3, -1)
    return masked(query @ key.mT).softmax(-1) @ values


def pool(m, x, masked):
    return (masked(m.score(m.out(x).tanh())[..., 0]).softmax(1)[..., None] * x).sum(1)


@torch.no_grad()
def check(model, batch, *passes, example=None):
    fast = natively(recexport.export(model, example or batch))
    torch.testing.assert_close(got := fast(*batch), model(*batch), rtol=1e-3, atol=1e-4, equal_nan=True)
    assert [name for name in passes if f"{name} x" not in fast.explain()] == []
    return got


@pytest.mark.parametrize(
    ("term", "masked"),
    [
        (apply("add", apply("mul", SCORE, number(20)), apply("where", MASK, number(-1e9), number(0))), (-1.1e9, -9e8)),
        (apply("mul", apply("where", MASK, number(-1e9), SCORE), number(0.5)), (-5e8, -5e8)),
        (apply("add", SCORE, apply("where", MASK, number(-1e4), number(0))), (-1e8, 1e8 - 1e4)),
        (apply("mul", apply("where", MASK, number(-math.inf), SCORE), number(0)), ANY),
        (apply("add", number(-3e38), apply("where", MASK, number(-3e38), SCORE)), (-math.inf, -math.inf)),
        (apply("silu", apply("add", SCORE, apply("where", MASK, number(-1e9), number(0)))), ZERO),
    ],
)
def test_the_range_of_a_masked_score(term, masked):
    assert bounds(term, {MASK: ONE}) == Range(*masked)


@pytest.mark.parametrize(
    "masked",
    [
        lambda s, pad: s.masked_fill(pad, -1e9).masked_fill(~CAUSAL, -1e9),
        lambda s, pad: (s + pad * -1e9).masked_fill(~CAUSAL, -1e9) / 4,
        lambda s, pad: s.masked_fill(pad, -1e30) + ~CAUSAL * -1e9,
    ],
)
def test_padding_and_a_causal_mask(masked):
    model = model_of(lambda m, ids: attend(m, m.table(ids) + m.positions, lambda s: masked(s, (ids == 0)[:, None])))
    check(model, (left_padded(0, 3, 8, 12),), "fuse_attention")


def test_two_added_masks_over_a_targets_scores():
    def forward(m, ids, wanted):
        return pool(m, m.table(ids), lambda s: s + (ids % 7 != wanted[:, None]) * -1e9 + (ids == 0) * -1e9)

    check(model_of(forward), (left_padded(0, 3, 3, 12).flip(1), torch.tensor([1, 9, 2, 3])), "skip_padding")


def test_a_second_mask_that_the_request_holds_as_numbers():
    model = model_of(lambda m, ids, bias: pool(m, m.table(ids), lambda s: s + (ids == 0) * -1e9 + bias))
    bias = torch.tensor([0, -5e8, -1e9, -3e9])[:, None] * (left_padded(4, 4, 4, 4).flip(1) > 0)
    check(model, (left_padded(4, 4, 4, 4).flip(1), bias), "skip_padding")


def test_a_weak_mask_is_outweighed_by_scores_that_are_lower_still():
    def forward(m, ids, shift):
        return attend(m, m.table(ids), lambda s: (s + shift[:, None, None]).masked_fill(~CAUSAL, -1e4))[:, 3]

    check(model_of(forward), (left_padded(12, 12, 12), torch.tensor([0, -2e4, -3e9])), "fuse_attention")


@torch.no_grad()
def test_scores_as_low_as_the_mask_are_refused_where_padding_was_left_out():
    def forward(m, ids, scale):
        masked = lambda s: (s.abs() * scale[:, None, None]).masked_fill((ids == 0)[:, None], -1e9)  # noqa: E731
        return attend(m, m.table(ids), masked)

    model, batch = model_of(forward), (left_padded(3, 5), torch.tensor([1, -1e20]))
    program = recexport.export(model, (batch[0], torch.ones(2)))
    with pytest.raises(ValueError, match="the kernels refused"):
        natively(program)(*batch)
    torch.testing.assert_close(program.compile()(*batch), model(*batch))


def test_the_nan_of_a_query_with_no_key_reaches_the_next_layer():
    def forward(m, ids):
        x, masked = m.table(ids), lambda s: s.masked_fill((ids == 0)[:, None] | ~CAUSAL, -math.inf)
        return attend(m, attend(m, x, masked), masked)[:, -1]

    got = check(model_of(forward), (left_padded(12, 3, 0),), "fuse_attention", "unpad_sequences")
    assert got.isnan().all(1).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (lambda m, x, pad: attend(m, x, lambda s: s + pad[:, None] * -1e9)[:, 0], "fuse_attention"),
        (lambda m, x, pad: pool(m, m.out(x), lambda s: s + pad * -1e9), "skip_padding"),
        (lambda m, x, pad: (m.out(x) * ~pad[..., None]).sum(1), "skip_padding"),
    ],
)
def test_padding_that_is_huge_or_not_finite_leaks_as_in_eager(forward, name):
    x, pad = torch.randn(5, WIDTH, DIM), (torch.arange(WIDTH) >= 4).repeat(5, 1)
    spoiled = x.clone()
    spoiled[1:, -1, 0] = torch.tensor([math.nan, math.inf, 1e15, -1e15])
    check(model_of(forward), (spoiled, pad), name, example=(x, pad))


def test_the_nan_of_a_softmax_written_by_hand_gets_past_a_product_with_zero():
    def forward(m, ids):
        x, keep = m.table(ids), ids > 0
        weights = (x @ x.mT / DIM).exp() * keep[:, None] * CAUSAL
        return (m.out(weights / weights.sum(2, True) @ x) * keep[..., None]).sum(1)

    assert check(model_of(forward), (left_padded(12, 5, 0),), "skip_padding").isnan().all(1).tolist() == [
        False,
        True,
        True,
    ]
