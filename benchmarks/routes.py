"""The ways to serve a model: recexport's, and those of the stock stack with its usual workarounds."""

import copy
import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
import torchrec.fx
from rankers import Request
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree
from torchrec import KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model
from torchrec.pt2.utils import register_fake_classes

import recexport

if TYPE_CHECKING:
    import onnxruntime

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Serve = Callable[..., Tensor]


def _arrived(kjt: KeyedJaggedTensor) -> KeyedJaggedTensor:
    return KeyedJaggedTensor(
        kjt.keys(),
        kjt.values(),
        lengths=kjt.lengths(),
        stride_per_key_per_rank=kjt.stride_per_key_per_rank() or None,
        inverse_indices=kjt.inverse_indices_or_none(),
    )


def fresh(*request: object) -> tuple:
    """The request as it arrives, before anything has filled its caches."""
    return tuple(_arrived(part) if isinstance(part, KeyedJaggedTensor) else part for part in request)


def on_fbgemm(model: nn.Module, example: Request) -> nn.Module:
    """With FBGEMM's table-batched kernel, and the tables at the precision that they have."""
    if any(isinstance(module, nn.EmbeddingBag | nn.Embedding) for module in model.modules()):
        model = quantize_inference_model(copy.deepcopy(model), quantization_dtype=torch.float32)
    model(*fresh(*example))  # these modules set themselves up on their first call
    return model


def torchscript(model: nn.Module, example: Request) -> Serve:
    traced = torchrec.fx.symbolic_trace(
        on_fbgemm(model, example), leaf_modules=["IntNBitTableBatchedEmbeddingBagsCodegen"]
    )
    return torch.jit.freeze(torch.jit.script(traced).eval())


class Unpacked(nn.Module):
    def __init__(self, model: nn.Module, keys: list[str]) -> None:
        super().__init__()
        self.model, self.keys = model, keys

    def forward(self, dense: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
        return self.model(dense, KeyedJaggedTensor(self.keys, ids, lengths=lengths))


def stock_export(model: nn.Module, example: Request) -> torch.export.ExportedProgram:
    dense, kjt = example
    if kjt.variable_stride_per_key() or len(kjt.keys()) > 100:
        raise NotImplementedError("stock export of a variable batch or of hundreds of features is not tried")
    register_fake_classes()
    with shape_config.patch(backed_size_oblivious=True):
        shapes = [{0: torch.export.Dim.AUTO}] * 3
        return torch.export.export(
            Unpacked(model, kjt.keys()), (dense, kjt.values(), kjt.lengths()), dynamic_shapes=shapes
        )


def packaged(program: torch.export.ExportedProgram) -> Serve:
    package = torch._inductor.aoti_compile_and_package(program, inductor_configs={"freezing": True})
    run = torch._inductor.aoti_load_package(package)
    return lambda dense, kjt: run(dense, kjt.values(), kjt.lengths())


def aotinductor(model: nn.Module, example: Request) -> Serve:
    return packaged(stock_export(on_fbgemm(model, example), example))


def onnx_session(model: bytes | str) -> "onnxruntime.InferenceSession":
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    return onnxruntime.InferenceSession(model, options)


def onnx_runtime(model: nn.Module, example: Request) -> Serve:
    converted = torch.onnx.export(stock_export(model, example), verbose=False).model_proto
    session = onnx_session(converted.SerializeToString())

    def run(dense: Tensor, kjt: KeyedJaggedTensor) -> Tensor:
        feed = {"dense": dense.numpy(), "ids": kjt.values().numpy(), "lengths": kjt.lengths().numpy()}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def plain_onnx_runtime(model: nn.Module, *example: Tensor | dict[str, Tensor]) -> Serve:
    """For a model that takes tensors, or one dict of them."""
    sizes = torch.export.ShapesCollection()
    for tensor in pytree.tree_leaves(example):
        sizes[tensor] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, example, dynamic_shapes=sizes)
    session = onnx_session(torch.onnx.export(program, verbose=False).model_proto.SerializeToString())
    names = [each.name for each in session.get_inputs()]

    def run(*request: Tensor | dict[str, Tensor]) -> Tensor:
        tensors = request[0].values() if isinstance(request[0], dict) else request
        return torch.from_numpy(session.run(None, {name: each.numpy() for name, each in zip(names, tensors)})[0])

    return run


STOCK = {
    "eager": lambda model, example: model,
    "fbgemm": on_fbgemm,
    "torchscript": torchscript,
    "aotinductor": aotinductor,
    "onnxruntime": onnx_runtime,
}
EXPORTING = ("aotinductor", "onnxruntime")


def compiled(model: nn.Module, examples: Sequence[tuple], portable: bool = False, **options: object) -> Serve:
    """Exported on the first example. Automatic precision is calibrated on them all."""
    program = recexport.export(model, examples[0])
    if options.get("precision") == "auto":
        options |= {"calibration": examples, "max_error": 0.01}
    return (program.portable() if portable else program).compile(**options)


def our_onnx(model: nn.Module, examples: Sequence[Request], device: str) -> Serve:
    if device != "cpu":
        raise ValueError("recexport_onnx is timed on the CPU only")
    program = recexport.export(model, examples[0])
    with tempfile.TemporaryDirectory() as folder:
        program.save_onnx(f"{folder}/model.onnx")
        session = onnx_session(f"{folder}/model.onnx")
    names = [entry.name for entry in session.get_inputs()]

    def run(*request: object) -> Tensor:
        feed = {name: tensor.numpy() for name, tensor in zip(names, program.flatten(*request))}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


OURS = {
    "recexport": compiled,
    "recexport_aoti": functools.partial(compiled, portable=True),
    "recexport_onnx": our_onnx,
    "recexport_inductor": functools.partial(compiled, dense="inductor"),
    **{f"recexport_{name}": functools.partial(compiled, precision=name) for name in ("bf16", "int8", "auto")},
}
