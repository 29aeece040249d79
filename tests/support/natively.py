"""Running a program on the native kernels, without the way out that a refused batch has."""

import torch
from torch import nn

import recexport


class Function(nn.Module):
    """`function(weights, *inputs)` as a model."""

    def __init__(self, function, **weights):
        super().__init__()
        self.function = function
        for name, weight in weights.items():
            setattr(self, name, weight if isinstance(weight, nn.Module) else nn.Parameter(weight, requires_grad=False))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def natively(program, **options):
    """Compiled, and failing where the kernels refuse a batch, so that torch cannot answer in their place."""
    fast = program.compile(**options)

    def refused(*inputs):
        raise ValueError("the kernels refused the batch")

    fast._executable._plain.bound = lambda weights: refused
    fast._run = fast._bind(fast.weights())
    return fast


def assert_all_native(model, make_inputs, batches=(1, 3, 50), rtol=1e-4, atol=1e-5):
    fast = natively(recexport.export(model.eval(), make_inputs(4)))
    assert "In torch" not in fast.explain(), fast.explain()
    with torch.no_grad():
        for inputs in map(make_inputs, batches):
            torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=rtol, atol=atol, equal_nan=True)
