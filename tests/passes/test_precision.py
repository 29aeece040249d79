"""What `precision` leaves for cuBLAS and cuDNN, whose own defaults round partial sums and use TF32."""

import pytest
import torch
from natively import Function
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import recexport
from recexport.backends import devices
from recexport.backends.base import Job, Settings
from recexport.backends.staged.executable import cut_for
from recexport.ir.matmuls import is_matmul
from recexport.ir.nodes import dtype_of
from recexport.passes.convolutions import convolutions_as_products, is_convolution
from recexport.passes.precision import set_precision

aten = torch.ops.aten
needs_cuda_build = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="for fake CUDA tensors")


class Cublas(TorchDispatchMode):
    """Products of 16-bit factors, as cuBLAS may compute them: in parts, which it adds in the type of the result."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function not in (aten.mm.default, aten.mm.dtype, aten.bmm.default):
            return function(*args, **kwargs or {})
        (a, b), dtype = args[:2], args[2] if function is aten.mm.dtype else args[0].dtype
        parts = (left.float() @ right.float() for left, right in zip(a.split(8, -1), b.split(8, -2)))
        return sum(part.to(dtype) for part in parts)


@pytest.fixture
def for_a_gpu(monkeypatch):
    """Gives a graph as it is compiled for a GPU of some capability, and a function that runs that on the CPU."""
    monkeypatch.setattr(devices, "weights_on", lambda weights, device: weights)

    def prepare(graph, precision, capability=(9, 0)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        set_precision(graph := devices.on_device(graph.copy(), torch.device("cuda", 0)), precision)
        return graph, _under(graph)

    return prepare


def _under(graph):
    run = devices.on_device(graph, devices.CPU).bound()

    def with_cublas(*inputs):
        with Cublas(), torch.no_grad():
            return run(*inputs)[0]

    return with_cublas


def dense_stage(program):
    return cut_for(Job(program._graph, program._schema, Settings())).stages()[-1].graph


PRODUCTS = {
    "linear": lambda self, x: nn.functional.linear(x[:, 0], self.weight, self.bias),
    "on tokens": lambda self, x: nn.functional.linear(x, self.weight, self.bias),
    "addmm": lambda self, x: torch.addmm(self.bias, x[:, 0], self.weight.t()),
    "einsum": lambda self, x: torch.einsum("bld,od->blo", x, self.weight),
    "in the batch": lambda self, x: x[:, 0] @ x[:, 1].t(),
    "batched": lambda self, x: x @ x.transpose(1, 2),
    "convolution": lambda self, x: nn.functional.conv1d(x, self.weight.view(2, 2, -1), self.bias[:2]),
}


@needs_cuda_build
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_16_bit_product_sums_in_fp32_and_does_not_overflow(name, for_a_gpu):
    """Both types hold these factors exactly, and neither holds the sums."""
    model = Function(PRODUCTS[name], weight=torch.randint(60, (4, 256)).float(), bias=torch.randn(4))
    x = torch.randint(60, (5, 2, 256 if name != "convolution" else 258)).float()
    program = recexport.export(model, (x[:3],))
    for graph, precision in ((dense_stage(program), "fp16"), (program.portable()._graph, "bf16")):
        graph, run = for_a_gpu(graph, precision)
        assert len(list(graph.calls(aten.mm.dtype))) == (name != "batched")
        torch.testing.assert_close(run(x), model(x), rtol=1e-6, atol=0)


@needs_cuda_build
def test_a_gpu_without_bf16_computes_in_fp32(for_a_gpu):
    stage = dense_stage(recexport.export(nn.Linear(4, 4), (torch.randn(3, 4),)))
    for precision, factors in (("bf16", torch.float32), ("fp16", torch.float16)):
        (product,) = filter(is_matmul, for_a_gpu(stage, precision, (7, 5))[0].nodes)
        assert dtype_of(product.args[0]) == factors


@needs_cuda_build
@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_cudnn_gets_a_convolution_only_where_tf32_is_asked_for(precision, for_a_gpu):
    graph, _ = for_a_gpu(dense_stage(recexport.export(nn.Conv1d(4, 4, 3), (torch.randn(3, 4, 9),))), precision)
    assert any(map(is_convolution, graph.nodes)) == (precision == "tf32")


def test_a_convolution_in_a_branch():
    model = Function(
        lambda self, x: torch.cond(x.sum() > 0, self.a, self.b, (x,)), a=nn.Conv1d(2, 2, 2), b=nn.Conv1d(2, 2, 2)
    )
    graph = recexport.export(model, (x := torch.randn(3, 2, 5),))._graph.copy()
    assert convolutions_as_products(graph) == 2
    torch.testing.assert_close(graph.bound()(x)[0], model(x))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2),
        lambda: nn.Conv1d(4, 4, 4, padding="same", groups=4, bias=False),
        lambda: nn.Conv1d(4, 6, 2, padding="valid", groups=2),
        lambda: nn.Conv2d(4, 3, (2, 5), stride=(1, 2), padding=(1, 0)),
        lambda: nn.Conv3d(4, 3, 2, padding=1),
        lambda: nn.ConvTranspose1d(4, 3, 3, stride=2),
    ],
    ids=["strided", "depthwise", "grouped", "2d", "3d", "transposed"],
)
def test_convolutions_without_cudnn(layer):
    model, dynamic = layer(), torch.export.Dim.DYNAMIC

    def draw(samples, length):
        return torch.randn(samples, 4, length, *[5] * (model.weight.dim() - 3))

    graph = dense_stage(recexport.export(model, (draw(3, 9),), dynamic_shapes=({0: dynamic, 2: dynamic},)))
    assert convolutions_as_products(graph) == 1
    assert all(dtype_of(node) == torch.float64 for node in graph.nodes if is_convolution(node))
    assert any(map(is_convolution, graph.nodes)) == model.transposed
    for x in (draw(1, 6), draw(7, 12)):
        torch.testing.assert_close(graph.bound()(x)[0], model(x))
