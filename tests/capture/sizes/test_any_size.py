"""Calls at which torch's own trace would fix a size, or fail, leave it free."""

import pytest
import torch
from natively import Function
from routes import check_routes
from torch.export import Dim

import recexport


def without_diagonal(self, x):
    square, wide = x @ x.T, x * 2
    square.fill_diagonal_(-1.0)
    return square, wide.fill_diagonal_(fill_value=0)


USES = {
    "cdist": lambda self, x: (
        torch.cdist(x, self.codes),
        torch.cdist(x, self.codes[:6]),
        torch.cdist(x, x + 1),
        torch.cdist(x[None], self.codes, p=1),
        torch.cdist(x, self.codes[:6], compute_mode="use_mm_for_euclid_dist"),
    ),
    "fill_diagonal_": without_diagonal,
    "kron": lambda self, x: (torch.kron(x, self.codes[:2], out=None), self.codes[0].kron(x)),
    "multi_dot": lambda self, x: torch.linalg.multi_dot([x, self.codes.T, self.codes, self.codes[0]]) / 100,
}


@pytest.mark.parametrize("name", USES)
@torch.no_grad()
def test_any_batch_fits(name, tmp_path):
    model = Function(USES[name], codes=torch.randn(40, 8))
    check_routes(model, (torch.randn(4, 8),), [(torch.randn(batch, 8),) for batch in (1, 25, 26)], tmp_path)


@pytest.mark.parametrize("count", [6, 40])
def test_distances_in_16_bits_do_not_overflow(count):
    model = Function(lambda self, x: torch.cdist(x, self.codes), codes=(torch.randn(count, 64) * 3 + 23).half())
    x = (torch.randn(32, 64) + 23).half()
    torch.testing.assert_close(recexport.export(model, (x,))(x), model(x))


def test_a_chain_of_products_stores_no_square_of_the_batch():
    model = Function(lambda self, x: torch.linalg.multi_dot([x, x.T, x]))
    graph = recexport.export(model, (torch.randn(4, 8),)).exported_program.graph
    shapes = [node.meta["val"].shape for node in graph.nodes if node.target is torch.ops.aten.matmul.default]
    assert shapes[0] == (8, 8)


WITH_ONE_POSITION = {
    "broadcast": lambda self, x: x * x[:, -1:] + x[:, :1],
    "squeezed": lambda self, x: (x @ x[:, -1:].mT).squeeze(-1).softmax(1),
    "reshaped": lambda self, x: x[:, -1:].reshape(-1, 8) + x.sum(1),
    "expanded": lambda self, x: torch.cosine_similarity(x, x[:, 0:1].expand_as(x), -1),
}
ANY_LENGTH = (({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),)


@pytest.mark.parametrize("name", WITH_ONE_POSITION)
def test_a_length_is_at_least_1_where_the_model_relies_on_a_slice_of_one(name, tmp_path):
    example, *requests, empty = [(torch.randn(*shape, 8),) for shape in ((4, 7), (1, 1), (3, 9), (2, 0))]
    model = Function(WITH_ONE_POSITION[name])
    program = check_routes(model, example, requests, tmp_path, [empty], dynamic_shapes=ANY_LENGTH)
    assert "In torch" not in program.compile().explain()


def test_a_length_may_be_0_where_the_model_only_passes_such_a_slice_on():
    program = recexport.export(Function(lambda self, x: x[:, :1] * 2), (torch.randn(4, 7),), dynamic_shapes=ANY_LENGTH)
    assert program(torch.randn(3, 0)).shape == (3, 0)
