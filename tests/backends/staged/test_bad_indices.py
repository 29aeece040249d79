"""No index from a batch reaches a kernel unchecked. On CUDA that is a device assertion, which ends the context.

The stages are a GPU's, run in torch on the CPU, where such a kernel raises instead.
"""

import pytest
import torch
import torch.nn.functional as F
from batches import kjt_of
from kernels import Uncompiled
from models import DIM, sequence_collection
from natively import Function
from torch import nn
from torch.export import Dim
from torch.utils._python_dispatch import TorchDispatchMode

import recexport
from recexport.backends.aoti import stage

PICKS = {
    "x[rows, at]": lambda x, at: x[torch.arange(x.shape[0]), at],
    "gather": lambda x, at: x[:, 0].gather(1, at[:, None]),
    "index_select": lambda x, at: x.index_select(1, at[:1] + at[-1:]),
    "take": lambda x, at: x[0].take(at),
    "scatter": lambda x, at: x[:, 0].scatter(1, at[:, None], 1.0),
    "scatter_add": lambda x, at: x[:, 0].scatter_add(1, at[:, None], x[:, 1]),
    "scatter_reduce": lambda x, at: x[:, 0].scatter_reduce(1, at[:, None], x[:, 1], "amax"),
    "x[rows, at] = 0": lambda x, at: x.index_put([torch.arange(x.shape[0]), at], x.new_zeros(())),
    "index_add": lambda x, at: x[0].index_add(0, at, x[:, 1]),
    "index_copy": lambda x, at: x[0].index_copy(0, at, x[:, 1]),
    "index_fill": lambda x, at: x.index_fill(1, at, 0),
    "one_hot": lambda x, at: x[:, 0] * F.one_hot(at, DIM),
    "after a product": lambda x, at: x[:, 0].gather(1, (x[:, 1, :1] > 1e9).long() + at[:, None]),
}


class FailedKernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.failed = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_kernel = operator.namespace == "aten" and not operator.__name__.startswith("_assert")
        self.failed += [operator] * is_kernel
        result = operator(*args, **kwargs or {})
        del self.failed[len(self.failed) - is_kernel :]
        return result


def staged(pick, monkeypatch):
    def forward(self, kjt, at):
        return pick(self.mix(self.sparse(kjt)["item"].to_padded_dense(4)), at)

    monkeypatch.setattr(stage, "AotiExecutable", Uncompiled)
    model = Function(forward, sparse=sequence_collection(), mix=nn.Linear(DIM, DIM))
    batch = kjt_of({"user": [[1], [2]], "item": [[1, 2], [3, 4, 5]], "tags": [[], []]}), torch.tensor([1, 2])
    compiled = recexport.export(model, batch).compile(dense="inductor")
    torch.testing.assert_close(compiled(*batch), model(*batch))
    return compiled, batch[0]


@pytest.mark.parametrize("name", PICKS)
def test_a_bad_index_is_refused_before_any_kernel_meets_it(name, monkeypatch):
    compiled, kjt = staged(PICKS[name], monkeypatch)
    for bad in (99, -99):
        with FailedKernels() as kernels, pytest.raises(recexport.InputError, match="is out of bounds"):
            compiled(kjt, torch.tensor([1, bad]))
        assert kernels.failed == []


def test_a_place_that_the_dense_side_finds_needs_no_stage_to_check_it(monkeypatch):
    compiled, _ = staged(lambda x, at: x[:, 0].gather(1, x[:, 1].topk(2).indices), monkeypatch)
    assert "Stage 3" not in compiled.explain()


def test_an_index_that_follows_from_a_size_is_checked_too(monkeypatch):
    def forward(self, x):
        return self.mix(x) + self.mix.weight[torch.arange(x.shape[1]) * 2]

    monkeypatch.setattr(stage, "AotiExecutable", Uncompiled)
    model, sizes = Function(forward, mix=nn.Linear(DIM, DIM)), (({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),)
    compiled = recexport.export(model, (torch.randn(2, 3, DIM),), dynamic_shapes=sizes).compile(dense="inductor")
    torch.testing.assert_close(compiled(x := torch.randn(5, 4, DIM)), model(x))
    with FailedKernels() as kernels, pytest.raises(recexport.InputError, match="is out of bounds"):
        compiled(torch.randn(2, 5, DIM))
    assert kernels.failed == []
