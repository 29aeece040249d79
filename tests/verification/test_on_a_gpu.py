"""The self-check of a program whose graph or whose results are on a GPU, which the CPU plays here."""

import pytest
import torch
from natively import Function
from torch import nn

import recexport
from recexport.verification import reference, selfcheck
from recexport.verification.comparison import precision_on_a_gpu

CUDA = torch.device("cuda", 0)


class OnGpu(torch.Tensor):
    is_cuda = True


@pytest.fixture
def tf32_products():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def check_of(program, run):
    return program._check("compile()", program._graph, lambda settings: run, lambda built: built)


def test_made_up_batches_reach_a_gpu_only_once_the_cpu_has_taken_them(monkeypatch, whole_self_check):
    def forward(self, x):
        torch._assert_async(x[:, 0].sum() < 3.5, "too much")
        return self.layer(x)

    program = recexport.export(Function(forward, layer=nn.Linear(2, 1)), (torch.full((3, 2), 0.9),))
    sizes, call = [], reference.Reference.__call__

    def on_the_gpu(self, inputs):
        sizes.append(len(inputs[0]) if inputs[0][:, 0].sum() < 3.5 else "lost")
        return call(self, inputs)

    monkeypatch.setattr(selfcheck, "devices_of", lambda graph: [CUDA])
    monkeypatch.setattr(reference.Reference, "__call__", on_the_gpu)
    check_of(program, program._run).result()
    assert 1 in sizes and "lost" not in sizes


def test_tf32_that_the_user_has_allowed_is_no_fault(request):
    program = recexport.export(nn.Linear(8, 8), (torch.randn(3, 8),))
    check = check_of(program, lambda x: [(program(x) * 1.001).as_subclass(OnGpu)])
    with pytest.raises(recexport.ExportError, match="changes the model's result"):
        check.result()
    request.getfixturevalue("tf32_products")
    check.result()


def test_a_graph_that_calls_cudnn_is_itself_no_more_exact_than_tf32(monkeypatch):
    assert (precision_on_a_gpu(), precision_on_a_gpu(with_cudnn=True)) == ("fp32", "tf32")
    graphs = [recexport.export(each, (torch.randn(3, 4, 4),))._graph for each in (nn.Linear(4, 4), nn.Conv1d(4, 4, 2))]
    assert list(map(reference._narrowest, graphs)) == ["fp32", "fp32"]
    monkeypatch.setattr(reference, "devices_of", lambda graph: [CUDA])
    assert list(map(reference._narrowest, graphs)) == ["fp32", "tf32"]
