"""Models at the edge of what a rewrite may assume, against eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from natively import Function, natively
from routes import check_routes

import recexport


def no_files(program, folder):
    return {}


def test_adding_zero_stays_where_its_sign_shows(tmp_path):
    def forward(self, x):
        return 1 / (x + 0), torch.atan2(torch.zeros_like(x) + x, -x.abs() - 1), x.abs().add(1) / (x - -0.0)[:, :1]

    check_routes(Function(forward), (torch.tensor([[-0.0, 0.0], [1.0, -2.0]]),), [], tmp_path)


def test_a_bias_with_several_dimensions_stays_with_its_rows(tmp_path):
    def forward(self, x):
        return F.linear(x.transpose(1, 2), self.w, self.b), F.linear(x[:, 0, :1].expand(-1, 3, 4), self.w, self.b)

    model = Function(forward, w=torch.randn(5, 4), b=torch.randn(3, 5))
    check_routes(model, (torch.randn(2, 3, 3, 4),), [(torch.randn(3, 3, 3, 4),)], tmp_path)


def test_a_layer_over_parts_whose_widths_vary(tmp_path):
    def forward(self, x):
        return F.linear(torch.cat([x[:, : x.shape[0]] * 2, x[:, x.shape[0] :]], 1), self.w)

    check_routes(
        Function(forward, w=torch.randn(5, 4)), (torch.randn(3, 4),), [(torch.randn(1, 4),)], tmp_path, files=no_files
    )


def test_a_pad_by_a_number_from_the_data_may_be_negative(tmp_path):
    model = Function(lambda self, x, n: F.pad(x, (0, n[0].item())) * 2)
    requests = [(torch.randn(1, 8), torch.tensor([n])) for n in (2, -2, 0)]
    check_routes(model, requests[0], requests[1:], tmp_path, files=no_files)


def test_a_product_with_an_alpha_of_0():
    model = Function(lambda self, x: torch.addmm(self.b, x, self.w, alpha=0), w=torch.randn(3, 3), b=torch.randn(3))
    x = torch.full((2, 3), math.inf)
    torch.testing.assert_close(recexport.export(model, (x,)).compile()(x), model(x), equal_nan=True)


def test_a_complex_fill_keeps_its_fraction(tmp_path):
    model = Function(lambda self, x: torch.view_as_real(torch.complex(x, -x) * torch.full((), 1.5, dtype=torch.cfloat)))
    check_routes(model, (torch.randn(3),), [], tmp_path, files=no_files)


def test_a_copy_stays_where_its_offset_shows(tmp_path):
    model = Function(lambda self, x: x + self.w[1].clone().as_strided((2,), (1,), 0), w=torch.randn(3, 4))
    check_routes(model, (torch.randn(3, 2),), [], tmp_path, files=no_files)


@torch.library.custom_op("assumptions::noisy", mutates_args=())
def noisy(weight: torch.Tensor) -> torch.Tensor:
    return weight + torch.rand_like(weight)


noisy.register_fake(torch.empty_like)


def test_draws_are_neither_merged_nor_folded():
    def forward(self, x):
        draws = (noisy, torch.rand_like, lambda w: torch.normal(w, 1.0), lambda w: torch.empty(4).exponential_())
        return [x + draw(self.w) for draw in draws for _ in range(2)]

    x = torch.zeros(2, 4)
    fast = recexport.export(Function(forward, w=torch.ones(4)), (x,)).compile()
    assert len({tuple(each[0].tolist()) for _ in range(2) for each in fast(x)}) == 16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_compares_and_truncates_in_its_own_type(dtype):
    def forward(self, x, y):
        steps = x == 0.1, x > 0.1, x <= 0.3, x == -10001, x.masked_fill(x < 0, 0.3) == 0.3, (x * 10).long()
        return F.linear(x * 0, self.w), y.nan_to_num(), *steps

    model = Function(forward, w=torch.randn(5, 4).to(dtype))
    x, y = torch.tensor([[[0.1, -10001, 0.3, 0.7]] * 2, [[math.inf, -math.inf, math.nan, 1]] * 2], dtype=dtype)
    fast = natively(recexport.export(model, (x.clone(), y.clone())))
    assert "widen" in fast.explain() and "In torch" not in fast.explain()
    torch.testing.assert_close(fast(x, y), model(x, y))
