"""An operator that a library calls through torch may raise."""

import pytest
import torch
from routes import Forward
from torch import nn

import recexport


@torch.library.custom_op("failing_operators::root", mutates_args=())
def root(x: torch.Tensor) -> torch.Tensor:
    if (x < 0).any():
        raise RuntimeError("no root of a negative number")
    return x.sqrt()


root.register_fake(torch.empty_like)


@pytest.mark.slow
def test_the_call_raises_and_the_next_one_works():
    model = Forward(lambda self, x: self.top(root(x @ self.top.weight.abs())), top=nn.Linear(4, 4))
    fast, good = recexport.export(model, (torch.rand(3, 4),)).compile(dense="inductor"), torch.rand(5, 4)
    with pytest.raises(RuntimeError) as raised:
        fast(-good)
    assert str(raised.value.__cause__) == "no root of a negative number"
    torch.testing.assert_close(fast(good), model(good))
