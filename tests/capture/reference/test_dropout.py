"""torch's draws are drawn on each call, but dropout that is left on is refused."""

import pytest
import torch
from batches import assert_same
from routes import Forward
from torch import nn, randn
from torch.nn import functional as F

import recexport


def in_a_cond(x, p):
    return torch.cond(x.sum() > 0, lambda x: F.dropout(x, p) + 1, lambda x: x + 1, (x,))


def under_autocast(x, p):
    with torch.autocast("cpu", enabled=False):
        return F.dropout(x, p)


def training(make, call=lambda layer, x: layer(x)):
    def model(p):
        return Forward(lambda self, x: call(self.layer, x), layer=make(p)).train()

    return model


def calling(function):
    return lambda p: Forward(lambda self, x: function(x, p))


MODELS = {
    "function": calling(F.dropout),
    "in place": calling(lambda x, p: F.dropout(x + 1, p, inplace=True)),
    "channels": calling(F.dropout1d),
    "alpha": calling(lambda x, p: F.alpha_dropout(x, p, True)),
    "attention": calling(lambda x, p: F.scaled_dot_product_attention(x, x, x, dropout_p=p)),
    "cond": calling(in_a_cond),
    "autocast": calling(under_autocast),
    "heads": training(lambda p: nn.MultiheadAttention(4, 2, p), lambda layer, x: layer(x, x, x, need_weights=False)[0]),
    "recurrent": training(lambda p: nn.GRU(4, 4, 2, dropout=p, batch_first=True), lambda layer, x: layer(x)[0]),
    "rrelu": training(lambda p: nn.RReLU(0.1, 0.1 + p)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name == "cond")) for name in MODELS]
)
def test_dropout_that_is_left_on_is_refused(name):
    with pytest.raises(recexport.ExportError, match=r"(?s)dropout is in training mode.*routes.py:.*model.eval"):
        recexport.export(MODELS[name](0.5), (randn(2, 3, 4),))


@pytest.mark.parametrize("name", ["function", "attention", "recurrent"])
def test_dropout_of_nothing_exports(name):
    model, x = MODELS[name](0.0), randn(5, 3, 4)
    assert_same(recexport.export(model, (randn(2, 3, 4),))(x), model(x))


def test_torchs_draws_are_drawn_on_each_call():
    program, x = recexport.export(Forward(lambda self, x: x + torch.rand_like(x)), (randn(2, 3),)), randn(5, 3)
    assert not torch.equal(program(x), program(x))


def test_draws_that_the_model_seeds_are_refused():
    def function(self, x):
        torch.manual_seed(0)
        return x + torch.rand(3)

    with pytest.raises(recexport.ExportError, match=r"(?s)seeds torch's random numbers.*manual_seed\(0\)"):
        recexport.export(Forward(function), (randn(2, 3),))
