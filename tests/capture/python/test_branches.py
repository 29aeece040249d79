"""A model that branches on a size is right on both sides, on each route."""

import pytest
import torch
from batches import Requests, assert_same
from models import Apply, dlrm
from routes import Forward, check_routes, package
from torch import nn, randn
from torch.export import Dim

import recexport

pytestmark = pytest.mark.exhaustive


def centres_unless_alone(self, x):
    x = self.first(x)
    if x.size(0) > 1:
        x = x - x.mean(0)
    return self.last(x)


def takes_the_one_row(self, x):
    return self.first(x.view(4))[None] * 2 if len(x) == 1 else self.last(x)


def halves_a_large_batch(self, x):
    if x.size(0) >= 6:
        return torch.cat([self.first(x[:3]), self.last(x[3:])])
    return self.first(x)


def has_three_cases(self, x):
    if x.size(0) == 1:
        return -x
    return self.first(x) if x.size(0) < 5 else self.last(x)


def singles_out_one_size(self, x):
    return x.view(7, 4).flip(0) if x.size(0) == 7 else x + 1


def pads_to_even(self, x):
    return (torch.cat([x, x[-1:]]) if x.size(0) % 2 else x).view(-1, 8).sum(0)


def keeps_the_last_five(self, x):
    return (x[-5:] + torch.arange(5.0)[:, None] if x.size(0) > 5 else x).cumsum(0)


BRANCHES = [
    centres_unless_alone,
    takes_the_one_row,
    halves_a_large_batch,
    has_three_cases,
    singles_out_one_size,
    pads_to_even,
    keeps_the_last_five,
]


def with_layers(function):
    return Forward(function, first=nn.Linear(4, 4), last=nn.Linear(4, 4))


@pytest.mark.parametrize("function", BRANCHES)
@pytest.mark.parametrize("example", [1, 7])
def test_each_side_is_right(function, example, tmp_path):
    check_routes(with_layers(function), (randn(example, 4),), [(randn(size, 4),) for size in range(1, 10)], tmp_path)


def test_what_both_sides_compute_stays_outside_the_branch():
    graph = recexport.export(with_layers(centres_unless_alone), (randn(3, 4),))._graph
    assert len(list(graph.calls(torch.ops.aten.linear.default))) == 2


def shares_the_items(self, users, items):
    users = self.first(users)
    return users @ items[0].T if items.size(0) == 1 else (items @ users[..., None])[..., 0]


def repeats_the_users(self, users, items):
    if users.size(0) != items.size(0):
        users = users.repeat_interleave(items.size(0) // users.size(0), 0)
    return (items @ self.first(users)[..., None])[..., 0]


@pytest.mark.parametrize(("function", "sizes"), [(shares_the_items, (6, 1)), (repeats_the_users, (2, 6))])
def test_each_side_has_its_own_relations(function, sizes, tmp_path):
    def request(users, items):
        return randn(users, 4), randn(items, 5, 4)

    requests = [request(1, 1), request(5, 5), request(*sizes)]
    check_routes(with_layers(function), request(3, 3), requests, tmp_path, [request(2, 3)])


def test_a_shortcut_for_a_batch_with_no_ids_keeps_the_lookup_in_view(tmp_path):
    def function(self, dense, kjt):
        return dense.new_full((dense.size(0), 1), 0.5) if kjt.values().numel() == 0 else self.model(dense, kjt)

    model, requests = Apply(function, model=dlrm()).eval(), Requests()
    program = check_routes(model, requests.example(), list(requests.edges()), tmp_path)
    assert program._schema.inputs[1].id_limits
    program.update(tables={"item_table": torch.zeros(30, 8)})


def test_a_table_on_each_side(tmp_path):
    def function(self, ids):
        return self.few(ids % 5) if ids.size(0) == 1 else self.many(ids)

    model = Forward(function, few=nn.EmbeddingBag(5, 4), many=nn.EmbeddingBag(30, 4))
    check_routes(model, (torch.randint(30, (3, 2)),), [(torch.randint(30, (size, 2)),) for size in (1, 6)], tmp_path)


SQUEEZES = {
    "sum": lambda self, x: x.squeeze().sum(0).sum(),
    "size": lambda self, x: x.squeeze().reshape(x.squeeze().size(0), -1).softmax(1).view(-1, 4),
    "last": lambda self, x: (x[:, 0].T.squeeze() * torch.arange(4.0)[:, None]).sum(),
    "restored": lambda self, x: (y[None] if (y := self.first(x).squeeze()).dim() == 1 else y).softmax(1),
}


@pytest.mark.parametrize("name", SQUEEZES)
def test_a_squeeze_follows_eager_at_a_batch_of_one(name, tmp_path):
    check_routes(with_layers(SQUEEZES[name]), (randn(3, 1, 4),), [(randn(1, 1, 4),)], tmp_path)


@pytest.mark.parametrize("example", [1, 3])
def test_a_final_squeeze_has_the_schemas_rank_and_costs_no_branch(example):
    model = Forward(lambda self, x: self.head(x).squeeze().sigmoid(), head=nn.Linear(4, 1))
    program, x = recexport.export(model, (randn(example, 4),)), randn(1, 4)
    assert [str(size) for size in program._schema.outputs[0].shape] == ["batch"]
    assert "cond" not in program.explain()
    for run in (program, program.portable(), program.compile()):
        assert_same(run(x), model(x)[None])
    assert recexport.verify(program, model, (randn(3, 4),))


def drops_the_batch(self, x):
    return x[0] if x.size(0) == 1 else x


def halves_until_one(self, x):
    size = x.size(0)
    while size > 1:
        x, size = x * 0.5, size // 2
    return x


@pytest.mark.parametrize(
    ("function", "message", "dim"),
    [
        (drops_the_batch, "another structure, type or rank", Dim("n", min=2)),
        (halves_until_one, "more than 8", Dim("n", max=7)),
    ],
)
def test_a_branch_that_is_refused_exports_once_a_dim_bounds_it(function, message, dim):
    with pytest.raises(recexport.ExportError, match=f"(?s){message}.*{__file__}.*a Dim's bounds"):
        recexport.export(Forward(function), (randn(3, 4),))
    program, x = recexport.export(Forward(function), (randn(3, 4),), dynamic_shapes=({0: dim},)), randn(7, 4)
    assert_same(program(x), function(None, x))


@pytest.mark.slow
def test_a_package_takes_each_side(tmp_path):
    requests = [(randn(size, 4),) for size in (1, 2, 5, 9)]
    check_routes(with_layers(has_three_cases), (randn(3, 4),), requests, tmp_path, files=package)
