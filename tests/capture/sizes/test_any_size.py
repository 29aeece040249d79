"""torch's functions that would fix or bound the batch size leave it free."""

import pytest
import torch
from natively import Function
from routes import check_routes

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
