"""torch's CPU kernel for attention takes a mask together with `is_causal`, and applies both."""

import pytest
import torch
import torch.nn.functional as F
from natively import Function, natively

import recexport


@pytest.mark.parametrize("is_additive", [False, True])
def test_causal_attention_keeps_its_mask(is_additive):
    def attend(_, x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask[:, None, None], is_causal=True)

    def inputs(batch):
        keep = torch.rand(batch, 16) < 0.5
        keep[:, 0] = True
        return torch.randn(batch, 2, 16, 8), torch.where(keep, 0.0, -torch.inf) if is_additive else keep

    model = Function(attend).eval()
    fast = natively(recexport.export(model, inputs(4)))
    assert "fuse_attention x1" in fast.explain()
    for given in map(inputs, (1, 3, 50)):
        torch.testing.assert_close(fast(*given), model(*given), rtol=1e-4, atol=1e-5)
