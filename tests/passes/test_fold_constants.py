"""What is computed once from the weights, and what is left in the graph."""

import pytest
import torch
from torch import nn

from recexport.ir.graph import Graph
from recexport.ir.nodes import weight_name
from recexport.passes.fold_constants import fold_constants, split_constants

ROWS, WIDTH = 4096, 8


class Weights(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.square, self.row = nn.Parameter(torch.randn(WIDTH, WIDTH)), nn.Parameter(torch.randn(WIDTH))
        self.table = nn.Parameter(torch.randn(ROWS, WIDTH))

    def forward(self, x, ids):
        return self.function(self, x, ids)


def traced(function):
    inputs = torch.randn(3, WIDTH), torch.tensor([5, 0, 9])
    return Graph.from_exported(torch.export.export(Weights(function), inputs).run_decompositions({})), inputs


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda m, x, ids: x[:, :4] @ (m.square[:4] - m.square[4:]), [(4, WIDTH)]),
        (lambda m, x, ids: x @ m.square.t(), []),
        (lambda m, x, ids: x.flatten()[:1] * (m.square.t() * 2).t().view(-1), [(WIDTH, WIDTH)]),
        (lambda m, x, ids: x[:, None] * m.row.exp().expand(ROWS, -1), [(WIDTH,)]),
        (lambda m, x, ids: x[:, None] * (m.row.expand(ROWS, -1) + 1), []),
        (lambda m, x, ids: m.table[ids] @ (m.table * 2).t(), []),
        (lambda m, x, ids: (m.table * 2)[ids], [(ROWS, WIDTH)]),
        (lambda m, x, ids: m.table[ids] + m.table[torch.arange(3)], [(3, WIDTH)]),
        (lambda m, x, ids: x * m.square.max(0)[0], [(WIDTH,)]),
        (lambda m, x, ids: (x + 1, (m.row * 2)[:2]), []),
    ],
    ids=[
        *("algebra", "a view", "odd strides", "an expand", "a broadcast", "a tied table", "a scaled table"),
        *("positions", "two results", "a result"),
    ],
)
def test_what_is_folded(function, shapes):
    graph, inputs = traced(function)
    rest = graph.copy()
    derive = split_constants(rest)
    assert [rest.weights[name].shape for name in derive.names] == shapes
    assert set(rest.weights) == set(map(weight_name, rest.placeholders)) - {None}
    torch.testing.assert_close(rest.bound()(*inputs), graph.bound()(*inputs))
    others = {name: weight + 1 for name, weight in graph.weights.items()}
    torch.testing.assert_close(rest.bound(others | derive(others))(*inputs), graph.bound(others)(*inputs))


def test_a_weight_that_only_feeds_folded_work_is_dropped():
    graph, _ = traced(lambda m, x, ids: x @ (m.square * m.row))
    assert fold_constants(graph) == 1
    assert list(graph.weights) == ["folded_0"]
    assert fold_constants(graph) == 0
