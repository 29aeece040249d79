"""All that we use of Torch-TensorRT, most of it private. Its tests fail when a part moves.

Its own `compile` loads each plan that it builds, and so needs a GPU. These are the same steps, up to the plan.
"""

import contextlib
import functools
import importlib.util
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from recexport.backends.devices import CPU, current
from recexport.backends.tensorrt.operators import why_not_exact
from recexport.backends.tensorrt.stubs import cuda_queries_stubbed
from recexport.decomps.registry import Decompositions
from recexport.ir.graph import Graph
from recexport.ir.nodes import value
from recexport.ops.errors import ExportError
from recexport.ops.fbgemm.loading import installed_release

Shapes = Sequence[tuple[list[int], list[int]]]  # the least and the most of each input
_NO_ENGINE = "TensorRT's log says more; dense='inductor' needs no engine"
_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int8, torch.bool)
_in_use = threading.RLock()  # its registry of converters holds the settings of the current compilation


def has_tensorrt() -> bool:
    """Both flavours install a package of this name."""
    return importlib.util.find_spec("torch_tensorrt") is not None


def unsupported(device: torch.device) -> dict[str, str]:
    """Why the installed flavour must not run there, and the cure. The RTX one knows only some GPUs, and no H100."""
    if installed_release("torch-tensorrt-rtx") is None:
        return {}
    import tensorrt_rtx

    major, minor = torch.cuda.get_device_capability(device)
    if not hasattr(tensorrt_rtx.ComputeCapability, f"SM{major}{minor}"):
        fault = "does not support"
    elif major < 8:  # there it also crashes on bf16, and needs a plan that is built for Turing alone
        fault = "gives zeros for an fp32 product on"
    else:
        return {}
    why = f"TensorRT-RTX {fault} {torch.cuda.get_device_name(device)}, of capability {major}.{minor}"
    return {why: "uninstall torch-tensorrt-rtx, and install torch-tensorrt from NVIDIA's index"}


def missing_packages() -> dict[str, str]:
    how = "pip install 'recexport[tensorrt]', or install torch-tensorrt from NVIDIA's index"
    return {} if has_tensorrt() else {"Torch-TensorRT is not installed": how}


@contextlib.contextmanager
def opened(precision: str, device: torch.device = CPU) -> Iterator["Library"]:
    for what, how in missing_packages().items():
        raise ExportError(what, hint=how)
    with _in_use, cuda_queries_stubbed(), _quiet(), current(device):
        yield Library(precision)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide Torch-TensorRT's warnings about optional packages, unless the user has set its log level."""
    log = logging.getLogger("torch_tensorrt")
    level = log.level
    log.setLevel(level or logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


@functools.cache
def _import() -> ModuleType:
    try:
        import torch_tensorrt
    except Exception as error:
        hint = "Torch-TensorRT needs a CUDA build of torch, of its own version"
        raise ExportError(f"Torch-TensorRT is installed, but fails to import: {error}", hint=hint) from error
    return torch_tensorrt


def _with_types(module: fx.GraphModule) -> fx.GraphModule:
    """Some converters read types from `tensor_meta`, and refuse without it."""
    from torch.fx.passes.shape_prop import _extract_tensor_metadata

    for node in module.graph.nodes:
        if isinstance(value(node), torch.Tensor):
            node.meta["tensor_meta"] = _extract_tensor_metadata(value(node), include_contiguity=False)
    return module


class Library:
    """Torch-TensorRT's lowering, conversion and building, for one precision. Get one from `opened`."""

    def __init__(self, precision: str) -> None:
        self._package = _import()
        from torch_tensorrt.dynamo._settings import CompilationSettings
        from torch_tensorrt.dynamo.conversion import DYNAMO_CONVERTERS

        # Older releases lack the setting, and the pass that swaps the user's mask for a causal one.
        keep_masks = {"attn_bias_is_causal": False} if hasattr(CompilationSettings, "attn_bias_is_causal") else {}
        self.settings = CompilationSettings(
            device=self._package.Device(gpu_id=torch.cuda.current_device()),
            min_block_size=1,
            disable_tf32=precision != "tf32",
            use_fp32_acc=True,  # or a sum of fp16 products may itself be in fp16
            **keep_masks,
        )
        self._converters = DYNAMO_CONVERTERS
        self._converters.set_compilation_settings(self.settings)

    @property
    def version(self) -> str:
        """What a plan depends on, beside its network."""
        import tensorrt

        gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
        return f"TensorRT{'-RTX' * self._is_rtx} {tensorrt.__version__}, {gpu}"

    @property
    def _is_rtx(self) -> bool:
        return bool(self._package.ENABLED_FEATURES.tensorrt_rtx)

    def decompositions(self) -> Decompositions:
        from torch_tensorrt.dynamo.lowering import get_decompositions

        return dict(get_decompositions(False))

    def before_decomposing(self, program: ExportedProgram) -> ExportedProgram:
        from torch_tensorrt.dynamo.lowering import pre_export_lowering

        return pre_export_lowering(program, self.settings)

    def after_decomposing(self, module: fx.GraphModule) -> fx.GraphModule:
        """Folds constants, among other things. It changes `module`."""
        from torch_tensorrt.dynamo.lowering import post_lowering

        return _with_types(post_lowering(module, self.settings))

    def why_not(self, node: fx.Node) -> str | None:
        """Why no engine can run this call."""
        tensors = pytree.tree_leaves([value(each) for each in (node, *node.all_input_nodes)])
        for dtype in (tensor.dtype for tensor in tensors if isinstance(tensor, torch.Tensor)):
            if dtype not in _TYPES:
                return f"TensorRT does not compute in {str(dtype).removeprefix('torch.')}"
        if node.target not in self._converters:
            return "Torch-TensorRT has no converter for it"
        if reason := why_not_exact(node):
            return reason
        if (found := self._converters.get(node)) is None:
            return "Torch-TensorRT's converter refuses these arguments or dynamic sizes"
        return "TensorRT would size its result on the device" if found[2].get("requires_output_allocator") else None

    def convert(self, module: fx.GraphModule, shapes: Shapes) -> Any:
        """Torch-TensorRT's interpreter, which holds the module's network."""
        from torch_tensorrt.dynamo.conversion import TRTInterpreter
        from torch_tensorrt.dynamo.conversion._conversion import infer_module_output_dtypes

        class Interpreter(TRTInterpreter):
            def output(self, target: str, args: tuple[Sequence[object]], kwargs: dict[str, object]) -> object:
                # A converter with nothing to do returns its operand, which may be an input or another output.
                net, (given,) = self.ctx.net, args
                results = [net.add_identity(x).get_output(0) if hasattr(x, "is_network_input") else x for x in given]
                return super().output(target, (results,), kwargs)

        inputs = [
            self._package.Input(shape=most, dtype=value(node).dtype)
            if least == most
            else self._package.Input(min_shape=least, opt_shape=most, max_shape=most, dtype=value(node).dtype)
            for node, (least, most) in zip(module.graph.find_nodes(op="placeholder"), shapes, strict=True)
        ]
        try:
            interpreter = Interpreter(_with_types(module), inputs, infer_module_output_dtypes(module), self.settings)
            # Each call has passed `why_not`. A cast that only joins an input to an output has another converter.
            with mock.patch.object(self.settings, "assume_dynamic_shape_support", True):
                interpreter._construct_trt_network_def()
        except Exception as error:
            raise ExportError(f"Torch-TensorRT failed to convert the dense part: {error}", hint=_NO_ENGINE) from error
        return interpreter

    def build(self, module: fx.GraphModule, shapes: Shapes) -> bytes:
        """Build the serialized plan of a module."""
        if not self._is_rtx and not torch.cuda.is_available():
            hint = "torch-tensorrt-rtx builds plans without one"
            raise ExportError("this flavour of TensorRT builds on a CUDA GPU, and there is none", hint=hint)
        interpreter = self.convert(module, shapes)
        config = interpreter._populate_trt_builder_config()
        if (plan := interpreter.builder.build_serialized_network(interpreter.ctx.net, config)) is None:
            raise ExportError("TensorRT failed to build the dense part", hint=_NO_ENGINE)
        return bytes(plan)

    def load(self, plan: bytes, module: fx.GraphModule) -> Callable[..., Tensor | Sequence[Tensor]]:
        """Load the plan of `module` onto the GPU. The function returns a lone result bare, and is not thread-safe."""
        from torch_tensorrt.dynamo.runtime import TorchTensorRTModule

        inputs = [node.target for node in module.graph.find_nodes(op="placeholder")]
        outputs = [f"output{index}" for index in range(len(Graph(module, {}).results))]
        return TorchTensorRTModule(plan, inputs, outputs, name="recexport", settings=self.settings)
