"""Equal values come out in eager's order, whichever kernel takes the start of a sort."""

import math

import pytest
import torch
from natively import Function, natively
from routes import check_routes

import recexport

ITEMS, DEPTH = 4100, 6


def ends(x, stable):
    return (
        x.argsort(dim=1, stable=stable)[:, :5],
        (x == 0).int().argsort(dim=-1, descending=True, stable=stable).narrow(1, 0, 40),
        [each[:, :3] for each in (x + 1).sort(stable=stable, dim=1, descending=True)],
        (x + 2).argsort(dim=1, stable=stable).flip(1)[:, :4],
        (x + 3).view(-1, 20, 20).sort(dim=1, stable=stable).indices[:, :1],
        (x + 4).sort(1, True).values[:, :2],
        (x.argmax(1), x.min(1).indices),
    )


def test_a_stable_sort_on_each_route(tmp_path):
    requests = [(torch.randint(0, 3, (batch, 400)).float(),) for batch in (3, 1)]
    check_routes(Function(lambda self, x: ends(x, True)), requests[0], requests[1:], tmp_path)


def test_a_sort_that_need_not_be_stable():
    model = Function(lambda self, x: (ends(x, False), x.argsort()[:, :3], x.topk(5), x.long().flatten().argsort()))
    fast = natively(recexport.export(model, (torch.randn(3, 400),)))
    assert "In torch" not in fast.explain()
    for batch, distinct in ((2, 3), (81, 300), (82, 3000)):
        x = torch.randint(0, distinct, (batch, 400)).float()
        torch.testing.assert_close(fast(x), model(x))


def best(scores):
    return [each[:, :9] for each in scores.sort(dim=1, descending=True, stable=True)]


def retrieved(forward, bias=None):
    """The model, compiled, and some requests. Its scores are whole numbers, which no order of sums rounds."""
    items = torch.randint(-2, 3, (ITEMS, DEPTH)).float()
    model = Function(
        lambda self, users, seen: forward(users @ self.items.T + self.bias, seen),
        items=items,
        bias=torch.zeros(ITEMS) if bias is None else bias,
    )
    users = torch.randint(-3, 4, (5, DEPTH)).float()
    users[0] = 0
    seen = torch.cat([(users @ items.T).topk(3).indices, torch.tensor([1, 1, 4, 4099]).expand(5, 4)], 1)
    fast = natively(recexport.export(model, (users, seen)))
    assert "In torch" not in fast.explain()
    return fast, model, (users, seen)


@pytest.mark.parametrize("after", [lambda x: x * -2, lambda x: (x * 9).sigmoid()], ids=["scaled", "saturated"])
def test_sorted_scores_of_a_layer(after):
    fast, model, request = retrieved(lambda scores, seen: best(after(scores)))
    assert ("retrieval" in fast.explain()) == ("sigmoid" not in fast.explain())
    torch.testing.assert_close(fast(*request), model(*request))


def test_an_unstable_sort_of_a_layers_scores():
    fast, model, request = retrieved(lambda scores, seen: scores.argsort(descending=True)[:, :9])
    torch.testing.assert_close(fast(*request), model(*request))


@pytest.mark.parametrize("filler", [-math.inf, -1e9, 0.0])
def test_items_that_are_left_out_when_few_others_remain(filler):
    bias = torch.full((ITEMS,), -math.inf).index_fill(0, torch.tensor([4, 70, 800, 900]), 0)
    fast, model, request = retrieved(lambda scores, seen: best(scores.scatter(1, seen, filler)), bias)
    assert "retrieval" in fast.explain()
    torch.testing.assert_close(fast(*request), model(*request))
