"""Comparing weights that `memcmp` cannot read, as those on a GPU. Strided ones on the CPU take the same way."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from recexport.dynamo import weights as tracking
from recexport.ir.graph import Graph

aten = torch.ops.aten


class Waits(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function in (aten.equal.default, aten._local_scalar_dense.default)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("joined_bytes", [100, 1 << 25])
def test_one_wait_finds_a_change_in_any_weight(joined_bytes, monkeypatch):
    monkeypatch.setattr(tracking, "_JOINED_BYTES", joined_bytes)
    types = (torch.float32, torch.float16, torch.int64, torch.bool, torch.uint8) * 3
    weights = {f"w{at}": torch.zeros(3, at + 2, dtype=dtype).t() for at, dtype in enumerate(types)}
    weights["w0"][0, 0] = torch.nan
    module = torch.fx.symbolic_trace(lambda: ())
    binding = tracking.Binding(Graph(module, {}), None, weights, set())
    with Waits() as waits:
        assert binding.is_current()
    assert waits.count == 1
    for weight in weights.values():
        weight.data[-1, -1] = 1
        assert not binding.is_current()
        weight.data[-1, -1] = 0
    assert binding.is_current()


def test_weights_of_any_shape_are_followed_through_their_bytes():
    weights = [torch.zeros(()), torch.zeros(0, 3), torch.zeros(4, 5)[2:3, 1], torch.zeros(7)[3:]]
    comparison = tracking._Comparison([(weight, weight.clone()) for weight in weights])
    for weight in filter(torch.numel, weights):
        assert comparison.holds()
        weight.neg_()  # which changes only the sign of a zero
        assert not comparison.holds()
        weight.neg_()
