"""Operators that the engine defines itself, since it cannot take torch's definitions."""

import pytest
import torch
from natively import Function, assert_all_native, natively
from torch import nn
from torch.nn import functional as F

import recexport


def inputs(batch):
    return torch.randn(batch, 5, 8) * (torch.rand(batch, 5, 1) > 0.2), torch.randint(7, (batch, 3))


USES = {
    "cosine_similarity": lambda self, x, ids: (
        F.cosine_similarity(x[:, 0], x[:, 1]),
        F.cosine_similarity(x[:, :1], x, -1),
        F.cosine_similarity(x, self.codes[0], 2, eps=3.0),
        F.cosine_similarity(x, x[:, :1], 1),
        F.cosine_similarity(x[:, :1, :], x[None, :, 1], -1),
    ),
    "pairwise_distance": lambda self, x, ids: (
        F.pairwise_distance(x[:, 0], x[:, 1]),
        F.pairwise_distance(x, self.codes[0], p=1, eps=0.5, keepdim=True),
    ),
    "cdist": lambda self, x, ids: (
        torch.cdist(x[:, 0], self.codes),
        torch.cdist(x[:, 0], self.codes[:6]),
        torch.cdist(x, x),
        torch.cdist(x, self.codes, p=1),
        torch.cdist(x.flatten(1)[:, 1:], self.codes.view(8, 40)[:3, 1:]),
        torch.cdist(x.mT, x.mT[:, :3], p=3),
        torch.cdist(self.codes, x[:, 0]),
        torch.cdist(self.codes, x),
        torch.cdist(x.flip(0), x[0]),
    ),
    "one_hot": lambda self, x, ids: (F.one_hot(ids, 7), F.one_hot(ids[:, 0], 8) * x[:, 0]),
    "isin": lambda self, x, ids: (
        torch.isin(ids, self.wanted),
        torch.isin(ids + 2**40, self.wanted, invert=True),
        torch.isin(ids.int() * 3 - 4, torch.arange(9).flip(0) * 2 - 2),
        torch.isin(x.round(), self.codes[0].round()),
    ),
    "an empty constant": lambda self, x, ids: x[:, :1] * self.codes[:0],
    "diagonal": lambda self, x, ids: [x.diagonal(at, *dims) for at in (0, 3, -2) for dims in ((1, 2), (-1, 1))],
    "unfold": lambda self, x, ids: (x.unfold(1, 3, 1), x.unfold(-1, 3, 2), ids.unfold(1, 3, 5)),
    "kthvalue": lambda self, x, ids: (x.kthvalue(2).values, x.kthvalue(5, 1, True).values, x.kthvalue(1, 0).values),
    "logaddexp": lambda self, x, ids: (x.log().logaddexp(x[:, :1].log()), (1 / x).logaddexp(1 / x[:, :1])),
    "nan_to_num": lambda self, x, ids: (x.log().nan_to_num(), (1 / x).half().nan_to_num(), x.log().nan_to_num(2, 3, 4)),
    "rrelu": lambda self, x, ids: F.rrelu(x),
    "stft": lambda self, x, ids: x.flatten(1).stft(8, window=self.codes[0], return_complex=True).abs(),
    "quantile": lambda self, x, ids: (x.quantile(0.3, 2), x.nanquantile(self.codes[0].sigmoid(), 1, keepdim=True)),
    "quantile of the batch": lambda self, x, ids: x[:, 0].quantile(1.0, 0),
    "polynomials": lambda self, x, ids: [
        polynomial(x.tanh() * 1.2, degree)
        for polynomial in (torch.special.chebyshev_polynomial_t, torch.special.legendre_polynomial_p)
        for degree in (-1, 0, 1, 4)
    ],
    "rms_norm": lambda self, x, ids: (F.rms_norm(x, [8], self.codes[0]), F.rms_norm(x, [5, 8], eps=0.5)),
    "bilinear": lambda self, x, ids: F.bilinear(x[:, 0], x[:, 1], self.codes.view(5, 8, 8), self.codes[0, :5]),
    "grouped queries": lambda self, x, ids: F.scaled_dot_product_attention(
        x.view(-1, 4, 5, 2), *x.view(-1, 4, 5, 2).chunk(2, 1), is_causal=True, scale=0.3, enable_gqa=True
    ),
    "cells": lambda self, x, ids: (
        self.gru(x[:, 1], self.gru(x[:, 0])),
        self.lstm(x[:, 1], self.lstm(x[:, 0])),
        self.tanh(x[:, 0], self.relu(x[:, 1])),
    ),
}


def model_of(function):
    cells = {"gru": nn.GRUCell(8, 6), "lstm": nn.LSTMCell(8, 6, bias=False), "tanh": nn.RNNCell(8, 6)}
    cells["relu"] = nn.RNNCell(8, 6, nonlinearity="relu")
    return Function(function, codes=torch.randn(40, 8), wanted=torch.tensor([[1, 5], [2**40 + 2, 5]]), **cells)


@pytest.mark.parametrize("name", USES)
def test_it_is_native_and_agrees_with_torch(name):
    assert_all_native(model_of(USES[name]), inputs)


@pytest.mark.parametrize("number", [-1, 7])
def test_one_hot_refuses_a_class_out_of_range(number):
    x, ids = inputs(4)
    fast = recexport.export(model_of(USES["one_hot"]), (x, ids)).compile()
    ids[2, 1] = number
    with pytest.raises((recexport.InputError, RuntimeError)):
        fast(x, ids)


def test_what_torch_refuses_is_refused():
    def forward(self, x, offsets):
        return torch.histc(x, 4), torch.segment_reduce(x, "sum", offsets=offsets)

    x, offsets = torch.arange(5.0), torch.tensor([0, 2, 5])
    fast = natively(recexport.export(model := Function(forward), (x, offsets)))
    torch.testing.assert_close(fast(x, offsets), model(x, offsets))
    for wrong in ((x / x, offsets), (x, torch.tensor([0, 4, 2, 5])), (x, offsets + 1), (x, offsets - 1)):
        with pytest.raises(ValueError, match=r"refused|segment|histogram"):
            fast(*wrong)


@pytest.mark.parametrize("padding", [None, 0])
def test_a_nan_is_the_maximum_of_a_bag_only_if_it_comes_first(padding):
    def forward(self, table, ids):
        offsets = torch.arange(ids.shape[0]) * ids.shape[1]
        return torch.embedding_bag(table[0], ids.flatten(), offsets, False, 2, False, None, False, padding)[0]

    table, ids = torch.randn(2, 4, 3), torch.tensor([[0, 1, 2], [1, 2, 3], [2, 1, 0], [0, 0, 0], [3, 0, 1]])
    fast = natively(recexport.export(model := Function(forward), (table, ids)))
    table[0, 1, 1] = torch.nan
    torch.testing.assert_close(fast(table, ids), model(table, ids), equal_nan=True)


def test_equal_values_have_their_own_mean_and_no_variance():
    def forward(self, x):
        return x.std(1), *torch.var_mean(x, 1), *torch.std_mean(x[:, 0].expand(7, -1), 0), x[x[:, 0] > 0.5].T.var(0)

    model, x = Function(forward), torch.rand(17, 1).repeat(1, 60)
    fast = natively(recexport.export(model, (torch.rand(8, 60),)))
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=0)


def test_a_narrow_precision_leaves_small_distances_alone():
    model = Function(lambda self, x: torch.cdist(x, self.codes), codes=torch.randn(40, 64) + 3)
    near = model.codes[:4] + 0.01 * torch.randn(4, 64)
    fast = recexport.export(model, (near,)).compile(precision="int8")
    torch.testing.assert_close(fast(near), (near[:, None] - model.codes).norm(dim=-1))


def test_log_softmax_of_no_unsigned_integers():
    model, x = Function(lambda self, x: x.log_softmax(-1)), torch.empty(5, 0, dtype=torch.uint16)
    fast = natively(recexport.export(model, (x,)))
    assert "In torch" not in fast.explain(), fast.explain()
    torch.testing.assert_close(fast(x), model(x))
