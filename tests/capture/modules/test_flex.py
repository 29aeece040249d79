"""`flex_attention` exports as plain attention, which the engine fuses."""

import pytest
import torch
from natively import Function, natively
from torch.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention

import recexport

WIDTH = 12
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")


def causal(b, h, q, k):
    return k <= q


WINDOW = create_block_mask(and_masks(causal, lambda b, h, q, k: q - k < 4), None, None, WIDTH, WIDTH, device="cpu")


def fixed_mask(m, q, k, v, groups):
    return flex_attention(q, k, v, block_mask=WINDOW)


def learned_bias(m, q, k, v, groups):
    def biased(score, b, h, i, j):
        return 5 * torch.tanh(score / 5) + m.bias[h, (i - j).abs().clamp(max=3)]

    return flex_attention(q, k, v, score_mod=biased, scale=0.3)


def mask_from_the_batch(m, q, k, v, groups):
    """Group 0 is padding, whose queries see no key."""

    def same_group(b, h, i, j):
        return (groups[b][i] == groups[b, j]) & (groups[b, j] > 0)

    mask = create_block_mask(same_group, q.shape[0], None, q.shape[2], k.shape[2], device="cpu")
    return flex_attention(q, k, v, block_mask=mask)


def grouped_queries(m, q, k, v, groups):
    return flex_attention(q, k[:, :2], v[:, :2], block_mask=WINDOW, enable_gqa=True, return_lse=True)


def inputs(size, width=WIDTH):
    return *torch.randn(3, size, 4, width, 8).unbind(), torch.randint(3, (size, width))


@pytest.mark.parametrize(
    "attend",
    [
        fixed_mask,
        *(pytest.param(f, marks=pytest.mark.exhaustive) for f in (learned_bias, mask_from_the_batch, grouped_queries)),
    ],
)
def test_it_is_wholly_native_and_agrees_with_eager(attend):
    model = Function(attend, bias=torch.randn(4, 4))
    fast = natively(recexport.export(model, inputs(3)))
    assert "In torch" not in fast.explain(), fast.explain()
    assert attend is grouped_queries or "fuse_attention x1" in fast.explain(), fast.explain()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for given in map(inputs, (1, 5)):
            torch.testing.assert_close(fast(*given), model(*given), rtol=1e-4, atol=1e-5)
