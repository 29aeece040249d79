"""Running a program on the native kernels, without the way out that a refused batch has."""

import os
import shlex

import torch
from torch import nn
from wire import replayed

import recexport
from recexport.backends.base import WholeRun
from recexport.backends.native.planner import PROOF_FAILED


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
    """Compiled, and failing where the kernels refuse a batch, so that torch cannot answer in their place.

    With RECEXPORT_TEST_REPLAY, that command runs each program that is wholly native, from its file.
    """
    fast = program.compile(**options)
    assert PROOF_FAILED not in (why := fast._executable._plan.fields.get("alone", "")), why

    def refused(*inputs):
        raise ValueError("the kernels refused the batch")

    fast._executable._plain.bound = lambda weights: refused
    fast._run = fast._bind(fast._graph.weights)
    if (command := os.environ.get("RECEXPORT_TEST_REPLAY")) and isinstance(fast._run, WholeRun):
        fast._run = replayed(shlex.split(command), fast)
    return fast


def assert_all_native(model, make_inputs, batches=(1, 3, 50), rtol=1e-4, atol=1e-5):
    fast = natively(recexport.export(model.eval(), make_inputs(4)))
    assert "In torch" not in fast.explain(), fast.explain()
    with torch.no_grad():
        for inputs in map(make_inputs, batches):
            torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=rtol, atol=atol, equal_nan=True)
