"""The private parts of Inductor that we rely on. tests/backends/aoti/test_aoti.py fails when one moves."""

import contextlib
import re
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from recexport.backends.aoti.shims import shims_of
from recexport.backends.aoti.source import carry_exceptions, edit_wrapper
from recexport.internals import fake_mode_of, general_sizes, operators_at_general_sizes
from recexport.ir.source import failures_explained
from recexport.ops.errors import ExportError

_OPTIONS = {
    "aot_inductor.package": True,
    # The library expects its weights at its own end, and is built without any.
    "aot_inductor.force_mmap_weights": True,
    "aot_inductor.package_constants_in_so": False,
    # No weight's value may reach the code.
    "always_keep_tensor_constants": True,
    "joint_graph_constant_folding": False,
    "freezing": False,
    "aot_inductor.use_runtime_constant_folding": False,
    # As many threads as the server has, and not as many as suited the example.
    "cpp.dynamic_threads": True,
    "assert_indirect_indexing": True,
    # No GPU kernel is timed, so each is compiled in its likeliest configuration alone.
    "triton.autotune_pointwise": False,
}
_OPTIONS_IF_KNOWN = {"aot_inductor.enable_line_tables": False}
# Calls that a library can have on a GPU at once, sharing its weights. A further one waits for the oldest to finish.
_GPU_RUNNERS = 8
_compiling = threading.Lock()


@dataclass
class Constant:
    """A tensor that a library reads, in the order in which it expects them."""

    name: str
    size: int  # in bytes, with padding
    tensor: Tensor


@contextlib.contextmanager
def _sizes_left_dynamic(module: fx.GraphModule) -> Iterator[None]:
    """Inductor may assume that a size is as in the example, and a library would never check that."""
    values = [node.meta.get("val") for node in module.graph.nodes]
    shapes = fake_mode_of(values).shape_env
    known = len(shapes.guards)
    with general_sizes(), operators_at_general_sizes(values):
        yield
    for guard in shapes.guards[known:]:
        if isinstance(guard.expr, sympy.Eq):
            raise ExportError(f"Inductor's code holds only while {guard.expr}", hint="use another back end")


def _save_kernels_unlaunched(wrapper: Any) -> None:
    """In place of timing each GPU kernel on zeros and made-up sizes, on which an index leaves its tensor."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    defined: dict[str, Any] = {}
    exec(f"{wrapper.kernel_autotune_defs.getvalue()}\nasync_compile.wait(globals())", defined)
    for kernel in defined.values():
        if isinstance(kernel, CachingAutotuner):
            if not kernel.launchers:
                kernel.precompile()
            kernel.save_gpu_kernel(None, kernel.launchers[0])


def compile_library(
    module: fx.GraphModule, inputs: list[Tensor], checks: list[str]
) -> tuple[dict[str, bytes], list[Constant]]:
    """The files that run `module` on tensors like these fake ones, by name, and the constants that they lack."""
    from torch._inductor import aot_compile, config
    from torch._inductor.codecache import AotCodeCompiler
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    build = AotCodeCompiler.compile
    constants: list[Constant] = []
    declarations, shims = shims_of(module)

    def edited(graph: Any, wrapper: str, kernels: str, *args: Any, **kwargs: Any) -> Any:
        fields = [
            re.findall(rf'constants_info_\[\d+\]\.{field} = "?(.*?)"?;', wrapper)
            for field in ("name", "original_fqn", "data_size")
        ]
        constants.extend(
            Constant(fqn, int(size), graph.constants[name]) for name, fqn, size in zip(*fields, strict=True)
        )
        wrapper, kernels = carry_exceptions(edit_wrapper(wrapper, checks)), carry_exceptions(kernels) + shims
        return build(graph, wrapper, kernels, *args, **kwargs)

    results: Any = module.graph.output_node().args[0]
    vars(module).update(
        _in_spec=pytree.tree_structure(((0,) * len(inputs), {})), _out_spec=pytree.tree_structure((0,) * len(results))
    )
    known = {name: setting for name, setting in _OPTIONS_IF_KNOWN.items() if name in config._config}  # type: ignore[attr-defined]
    with (
        _compiling,
        failures_explained("AOTInductor", "use compile() for a CPU, save_torchscript or save_onnx"),
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(AotCodeCompiler, "compile", edited),
        mock.patch.object(PythonWrapperCodegen, "generate_and_run_autotune_block", _save_kernels_unlaunched),
        _sizes_left_dynamic(module),
        torch.random.fork_rng(devices=[]),  # Inductor draws its magic number from the user's generator
        torch.no_grad(),
    ):
        options = {**_OPTIONS, **known, "aot_inductor.output_path": folder}
        options["aot_inductor.custom_ops_to_c_shims"] = declarations
        paths: Any = aot_compile(module, tuple(inputs), options=options)
        files = [Path(path) for path in paths if isinstance(path, str) and path]
        # torch 2.11 finds the metadata by the name of the source, and needs nothing in it.
        return {
            file.name: b"" if file.suffix == ".cpp" else file.read_bytes() for file in files if file.suffix != ".o"
        }, constants


def open_package(path: Path, device: torch.device, constants: dict[str, Tensor]) -> Any:
    """A function from a list of inputs to a list of outputs. It reads `constants` in place: keep them alive."""
    index, runners = -1 if device.index is None else device.index, 1 if device.type == "cpu" else _GPU_RUNNERS
    loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, runners, index)
    if constants:
        loader.load_constants(constants, False, True, True)
    return loader.boxed_run
