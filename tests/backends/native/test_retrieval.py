"""Top-k fused into its product. The first scores are rough, and the result must still be the exact one."""

import math

import pytest
import torch
from natively import Function, natively

import recexport
from recexport.ops import fused

pytestmark = pytest.mark.one_stack
COUNT, DEPTH = 5003, 21


def compiled(items, bias=None, k=40):
    def forward(self, users):
        return (users @ self.items.T + self.bias).topk(k) if bias is not None else (users @ self.items.T).topk(k)

    model = Function(forward, items=items, **({} if bias is None else {"bias": bias}))
    fast = natively(recexport.export(model, (torch.randn(3, DEPTH),)))
    assert "retrieval" in fast.explain() and "In torch" not in fast.explain()
    return fast, model


ITEMS = {
    "plain": lambda items: items,
    "far_from_the_origin": lambda items: items / 100 + 5,
    "of_many_lengths": lambda items: items * torch.randn(COUNT, 1).mul(3).exp(),
    "with_one_large_column": lambda items: items * torch.tensor([1e3] + [1.0] * (DEPTH - 1)),
    "nearly_equal": lambda items: items[:7].repeat(COUNT, 1)[:COUNT] + items * 1e-3,
    "rising": lambda items: items.abs() * torch.linspace(1, 9, COUNT)[:, None],
    "tiny": lambda items: items * 1e-33,
}


@pytest.mark.parametrize("kind", ITEMS)
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_scores_are_the_best(kind, has_bias):
    torch.set_num_threads(2)
    items = ITEMS[kind](torch.randn(COUNT, DEPTH))
    fast, model = compiled(items, torch.randn(COUNT) * items.std() if has_bias else None)
    for batch in (1, 5, 130):
        users = torch.randn(batch, DEPTH) * torch.randn(batch, DEPTH).exp()
        (scores, ids), every = fast(users), users.double() @ items.double().T + (model.bias if has_bias else 0)
        # Each is measured against the largest term of any sum, which is what float32 rounds.
        scale = (users.abs() @ items.abs().T).amax(1, keepdim=True) + every.abs().amax(1, keepdim=True)
        for want in (every.topk(40).values, every.gather(1, ids)):
            assert ((scores - want) / scale).abs().max() < 1e-6
        assert all(len(set(row)) == 40 for row in ids.tolist())


AFTER_THE_PRODUCT = {
    "a_temperature": lambda self, scores: scores / 0.05,
    "a_learned_one": lambda self, scores: (scores + self.bias) * self.scale.exp(),
    "a_distance": lambda self, scores: -2 * scores,
    "a_slice": lambda self, scores: (scores + self.bias)[:, 1:],
    "a_probability": lambda self, scores: (scores / 9).sigmoid(),
}


@pytest.mark.parametrize("name", AFTER_THE_PRODUCT)
def test_what_may_come_between(name):
    model = Function(
        lambda self, users: AFTER_THE_PRODUCT[name](self, users @ self.items.T).topk(9),
        items=torch.randn(COUNT, DEPTH),
        bias=torch.randn(COUNT),
        scale=torch.tensor(0.3),
    )
    fast, users = natively(recexport.export(model, (torch.randn(3, DEPTH),))), torch.randn(2, DEPTH)
    assert "retrieval" in fast.explain()
    torch.testing.assert_close(tuple(fast(users)), tuple(model(users)))


INTERESTS = {
    "einsum": lambda self, users: torch.einsum("bkd,nd->bkn", users, self.items).amax(1) + self.prior,
    "items_first": lambda self, users: (self.items @ users.mT).max(2).values / 0.1 - self.prior,
    "stacked": lambda self, users: torch.stack([each @ self.items.T for each in users.unbind(1)]).amax(0),
    "maximum": lambda self, users: torch.maximum(users[:, 0] @ self.items.T, users[:, 1] @ self.items.T),
    "weighted": lambda self, users: torch.add(self.prior, (users @ self.items.T).amax(1), alpha=3),
    "negated": lambda self, users: (users @ self.items.T).amax(1) * -2,
}


@pytest.mark.parametrize("name", INTERESTS)
def test_the_best_over_several_interests(name):
    weights = {"items": torch.randn(COUNT, DEPTH), "prior": torch.randn(COUNT)}
    model = Function(lambda self, users: INTERESTS[name](self, users).topk(9), **weights)
    fast, users = natively(recexport.export(model, (torch.randn(4, 3, DEPTH),))), torch.randn(5, 3, DEPTH)
    users[0], users[1, 1] = users[0, 0], users[1, 0] * 1.01  # these interests find the same items
    assert ("retrieval" in fast.explain()) == (name not in ("negated", "weighted"))
    torch.testing.assert_close(tuple(fast(users)), tuple(model(users)))


@pytest.mark.parametrize("best", [lambda x: [each[:, :9] for each in x.sort(1, True)], lambda x: (-x).argsort()[:, :9]])
def test_the_first_of_a_sort(best):
    model = Function(lambda self, users: best(users @ self.items.T), items=torch.randn(COUNT, DEPTH))
    fast, users = natively(recexport.export(model, (torch.randn(3, DEPTH),))), torch.randn(2, DEPTH)
    assert "top_k" in fast.explain() and "In torch" not in fast.explain()
    torch.testing.assert_close(fast(users), model(users))


def test_items_that_are_left_out():
    model = Function(
        lambda self, users, seen: (users @ self.items.T).scatter_(1, seen, -math.inf).topk(9),
        items=torch.randn(COUNT, DEPTH),
    )
    users = torch.randn(4, DEPTH)
    seen = (users @ model.items.T).topk(12).indices[:, [0, 0, 1, 2, 5, 8, 11]]
    fast = natively(recexport.export(model, (users[:3], seen[:3])))
    assert "retrieval" in fast.explain() and "In torch" not in fast.explain()
    torch.testing.assert_close(tuple(fast(users, seen)), tuple(model(users, seen)))
    seen[1, 3] = COUNT
    with pytest.raises(ValueError, match="the kernels refused"):
        fast(users, seen)


def written(scores, seen):
    scores[:, 0] = -math.inf
    scores[torch.arange(scores.shape[0])[:, None], seen - COUNT] = -1.0
    scores[:, [3, -1]] = 50.0
    return scores


@pytest.mark.parametrize(
    "edit", [lambda self, x, seen: written(x, seen), lambda self, x, _: x.masked_fill(self.banned, -1e9) / 2]
)
def test_scores_that_are_overwritten_or_banned(edit):
    model = Function(
        lambda self, users, seen: edit(self, (users @ self.items.T).amax(1), seen).topk(9).values,
        items=torch.randn(COUNT, DEPTH),
        banned=torch.rand(COUNT) < 0.5,
    )
    users = torch.randn(4, 2, DEPTH)
    seen = (users @ model.items.T).amax(1).topk(12).indices[:, [0, 0, 1, 2, 5, 8, 11]]
    shapes = [{0: torch.export.Dim("batch")}] * 2
    fast = natively(recexport.export(model, (users[:3], seen[:3]), dynamic_shapes=shapes))
    assert "retrieval" in fast.explain() and "In torch" not in fast.explain()
    torch.testing.assert_close(fast(users, seen), model(users, seen))


def test_a_banned_item_gets_the_masks_number_whatever_its_vector():
    model = Function(
        lambda self, users: (users @ self.items.T * 20).masked_fill(self.banned, -1e9).topk(5).values,
        items=torch.randn(COUNT, DEPTH).index_fill(0, torch.tensor(7), math.nan),
        banned=torch.arange(COUNT) > 2,
    )
    fast, users = natively(recexport.export(model, (torch.randn(3, DEPTH),))), torch.randn(4, DEPTH)
    assert "retrieval" in fast.explain() and (fast(users)[:, 3:] == -1e9).all()
    torch.testing.assert_close(fast(users), model(users), rtol=1e-4, atol=1e-3)


def test_ties_and_values_that_are_not_finite():
    items, users = torch.randint(-2, 3, (COUNT, DEPTH)).float(), torch.randint(-2, 3, (5, DEPTH)).float()
    users[1], users[2, 0], users[3, 0] = 0, math.nan, math.inf
    for spoiled in (False, True):
        if spoiled:
            items[17, 3], items[4000, 5] = math.nan, -math.inf
        got, want = compiled(items)[0](users), fused.retrieval(users, items, None, 40)
        torch.testing.assert_close(tuple(got), want, equal_nan=True)


def test_new_items_take_effect(tmp_path):
    fast, model = compiled(torch.randn(COUNT, DEPTH))
    fast.save(tmp_path / "model.pt2")
    served, users = recexport.Predictor(tmp_path / "model.pt2"), torch.randn(2, DEPTH)
    model.items.data = torch.randn(COUNT, DEPTH)
    for each in (fast, served):
        each.update(weights={"items": model.items.numpy()})
        scores, _ = each.predict({each.schema["inputs"][0]["name"]: users.numpy()}).values()
        torch.testing.assert_close(torch.from_numpy(scores), model(users).values)


@pytest.mark.parametrize("low", [-math.inf, -1e9, -3e4])
def test_items_with_a_very_low_prior_fill_a_short_list(low):
    prior = torch.full((COUNT,), low).index_fill(0, torch.tensor([5, 900, 4000]), -1.0)
    model = Function(
        lambda self, users: (users @ self.items.T + self.prior).topk(9).values,
        prior=prior,
        items=torch.randn(COUNT, DEPTH),
    )
    fast, users = natively(recexport.export(model, (torch.randn(3, DEPTH),))), torch.randn(7, DEPTH)
    assert "retrieval" in fast.explain()
    torch.testing.assert_close(fast(users), model(users), rtol=2e-7, atol=1e-5)
