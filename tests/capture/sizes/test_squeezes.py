"""Counts from the data: a `squeeze` that keeps one changes no value, and an index may hold several."""

import pytest
import torch
from batches import assert_same
from routes import Forward
from torch import nn

import recexport


def rows(count):
    """Five rows, of which the mask keeps `count`."""
    x = torch.rand(5, 3) + 0.1
    x[count:, 0] *= -1
    return x


def kept(x):
    return x[x[:, 0] > 0].squeeze()


def places(x):
    return (x[:, 0] > 0).nonzero().squeeze()


def scores_the_kept(self, x):
    mask, scores = x[:, 0] > 0, x.new_zeros(x.size(0))
    scores[mask] = self.head(x[mask]).squeeze().sigmoid()
    return scores


def writes_by_place(self, x):
    at, result = places(x), x.clone()
    result[at] = x[at] * 2 + self.table(at)
    return result


def cases(first, *others):
    return [first, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in others)]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "function",
    cases(
        writes_by_place,
        scores_the_kept,
        lambda self, x: self.head(kept(x)).flatten(),
        lambda self, x: kept(x).softmax(-1).double().sum(-1).sum(),
        lambda self, x: x.index_select(0, places(x)).sum(0),
        lambda self, x: x[x[:, 0] > 0, (x[:, 1] > 0.5).long()[x[:, 0] > 0]],
    ),
)
def test_a_count_of_1_is_taken_where_its_dimension_does_not_matter(function):
    model = Forward(function, head=nn.Linear(3, 1), table=nn.Embedding(5, 3))
    program = recexport.export(model, (rows(3),))
    for run in (program, program.compile()):
        for x in map(rows, (0, 1, 4)):
            assert_same(run(x), model(x))


@pytest.mark.parametrize(
    "function",
    cases(
        lambda self, x: kept(x).sum(0),
        lambda self, x: x[places(x)].softmax(0),
        lambda self, x: torch.stack([kept(x), -kept(x)], 1),
        lambda self, x: torch.cat([kept(x), -kept(x)], 0),
        lambda self, x: x * len(kept(x)),
        lambda self, x: x * kept(x).shape[0],
        lambda self, x: x if places(x).dim() else -x,
        lambda self, x: x.T[:, x[:, 0] > 0].squeeze() * torch.arange(3.0)[:, None],
    ),
)
def test_a_count_of_1_is_refused_where_eager_may_give_other_values(function):
    model = Forward(function)
    with pytest.warns(UserWarning, match=rf"may not be 1.*squeeze\(-1\).*{__file__}"):
        program = recexport.export(model, (rows(3),))
    for run in (program, program.compile()):
        assert_same(run(x := rows(2)), model(x))
        with pytest.raises(recexport.InputError, match="may not be 1"):
            run(rows(1))


def in_a_branch(function):
    return Forward(lambda self, x: torch.cond(x.sum() < 1e9, function, lambda x: x.sum(0), (x,)))


@pytest.mark.exhaustive
def test_a_batch_of_1_is_squeezed_in_a_branch_of_cond():
    program = recexport.export(model := in_a_branch(lambda x: x.squeeze().sum(0).expand(3).clone()), (rows(3),))
    for run in (program, program.compile()):
        assert_same(run(x := rows(2)), model(x))
        assert_same(run(x[:1]), x[0].sum().expand(3))


@pytest.mark.exhaustive
def test_a_count_of_1_is_refused_in_a_branch_of_cond():
    program = recexport.export(in_a_branch(lambda x: kept(x).sum(0).expand(3).clone()), (rows(3),))
    for run in (program, program.compile()):
        assert_same(run(x := rows(2)), x[:2].sum(0))
        with pytest.raises(recexport.InputError, match="may not be 1"):
            run(rows(1))
