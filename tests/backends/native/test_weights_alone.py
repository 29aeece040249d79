"""What depends on the weights alone is done at compile time, and no update leaves it stale."""

import copy

import pytest
import torch
from natively import Function, natively
from torch import nn
from torch.nn.utils import parametrizations

import recexport

X = torch.randn(5, 4)


def of_a_matrix(forward):
    return lambda: Function(forward, w=torch.randn(4, 4) + 3 * torch.eye(4))


def of_counts(forward):
    return lambda: Function(forward, k=torch.randint(1, 4, [4]), layer=nn.Linear(4, 4))


MODELS = {
    "inv": of_a_matrix(lambda self, x: x @ torch.linalg.inv(self.w)),
    "matrix_exp": of_a_matrix(lambda self, x: x @ torch.matrix_exp(self.w - self.w.t())),
    "svd": of_a_matrix(lambda self, x: x * torch.linalg.svd(self.w).S),
    "complex": of_a_matrix(lambda self, x: x * torch.linalg.eigvals(self.w).abs().sort().values[:2].sum()),
    "item": of_a_matrix(lambda self, x: x @ torch.linalg.pinv(self.w * self.w[0, 0].item())),
    "mask": of_a_matrix(lambda self, x: x[:, self.w[0] > self.w[1]].tanh().sum(1)),
    "masked_weight": of_a_matrix(lambda self, x: x * torch.special.airy_ai(self.w[self.w > 0]).sum()),
    "unique": of_counts(lambda self, x: self.layer(x)[:, self.k.unique()].sum(1)),
    "repeats": of_counts(lambda self, x: x.repeat_interleave(self.k, dim=1).softmax(1).amax(1)),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(4, 3)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 3)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_is_wholly_native_and_an_update_is_right_or_refused(name, tmp_path):
    old, new = MODELS[name]().eval(), MODELS[name]().eval()
    fast = natively(recexport.export(old, (X,)))
    fast.save(tmp_path / "model.pt2")
    served, loaded = recexport.Predictor(tmp_path / "model.pt2"), recexport.load(tmp_path / "model.pt2")
    for program in (fast, loaded):
        torch.testing.assert_close(program(X), old(X), atol=1e-4, rtol=1e-4)
        program.update(weights=new.state_dict())
        torch.testing.assert_close(program(X), new(X), atol=1e-4, rtol=1e-4)
        assert "In torch" not in program.explain()
    try:
        served.update(weights=new.state_dict())
    except recexport.InputError as error:
        assert "the plan was written for the values of weight" in str(error)
        new = old
    (got,) = served.predict({served.schema["inputs"][0]["name"]: X.numpy()}).values()
    torch.testing.assert_close(torch.from_numpy(got), new(X), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("forward", "good", "bad", "why"),
    [
        (lambda self, x: x @ self.w.inverse(), torch.eye(4), torch.zeros(4, 4), "singular"),
        (lambda self, x: x[:, self.w].tanh(), torch.tensor([0, 3]), torch.tensor([0, 4]), "out of"),
        (lambda self, x: x @ self.w[self.w > 0], torch.arange(5.0), torch.ones(5), "size 5"),
        (lambda self, x: x @ self.w.unique(), torch.arange(5.0).clamp(min=1), torch.ones(5), r"\[1\], not \[4\]"),
    ],
    ids=["inverse", "index", "mask", "count"],
)
def test_weights_on_which_the_model_fails_are_refused(forward, good, bad, why):
    fast = recexport.export(model := Function(forward, w=good), (X,)).compile()
    with pytest.raises(recexport.InputError, match=f"the model fails on its weights: .*{why}"):
        fast.update(weights={"w": bad})
    torch.testing.assert_close(fast(X), model(X))


def test_new_rows_reach_a_lookup_whose_ids_the_weights_decide():
    def forward(self, x):
        return x + self.table(self.chosen.nonzero()[:, 0]).sum(0)

    model = Function(forward, table=nn.Embedding(6, 4), chosen=torch.tensor([0, 1, 1, 0, 0, 1]))
    fast, model = recexport.export(model, (X,)).compile(), copy.deepcopy(model)
    for number in (1.0, 2.0):
        fast.update(rows={"table": (torch.tensor([1]), torch.full((1, 4), number))})
        model.table.weight.data[1] = number
        torch.testing.assert_close(fast(X), model(X))


def test_a_predictor_says_why_it_cannot_write_the_rows_of_a_table(tmp_path):
    model, ids = Function(lambda self, ids: self.table(ids), table=nn.Embedding(6, 4).double()), torch.arange(3)
    recexport.export(model, (ids,)).compile().save(tmp_path / "model.pt2")
    served, new = recexport.Predictor(tmp_path / "model.pt2"), torch.randn(6, 4, dtype=torch.float64)
    with pytest.raises(recexport.InputError, match=r"rows of table 'table', since .*float64: replace its weights"):
        served.update(rows={"table": ([1], new[:1])})
    served.update(weights={"table.weight": new})
    (got,) = served.predict({served.schema["inputs"][0]["name"]: ids.numpy()}).values()
    assert torch.equal(torch.from_numpy(got), new[ids])


def test_a_count_of_the_weights_is_still_compared_with_one_of_the_request():
    def forward(self, x):
        ours, theirs = self.w[self.w > 0], x[x > 0]
        torch._check(ours.shape[0] == theirs.shape[0])
        return ours * theirs

    model, x = Function(forward, w=torch.tensor([1.0, -1.0, 2.0])), torch.tensor([3.0, 4.0, -1.0, -2.0])
    fast = recexport.export(model, (x,)).compile()
    torch.testing.assert_close(fast(x), model(x))
    with pytest.raises(recexport.InputError):
        fast(x.abs())


def test_a_number_that_only_meets_the_request_stays_free_to_change(tmp_path):
    model = Function(lambda self, x: x * self.steps.item(), steps=torch.tensor(3))
    recexport.export(model, (X,)).compile().save(tmp_path / "model.pt2")
    (served := recexport.Predictor(tmp_path / "model.pt2")).update(weights={"steps": torch.tensor(5)})
    (got,) = served.predict({served.schema["inputs"][0]["name"]: X.numpy()}).values()
    torch.testing.assert_close(torch.from_numpy(got), X * 5)
