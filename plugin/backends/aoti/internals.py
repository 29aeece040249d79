"""The private parts of Inductor that we rely on. tests/backends/aoti/test_aoti.py fails when one moves."""

import contextlib
import re
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from recexport.backends.aoti import lowering
from recexport.backends.aoti.guards import guard_checks, on_dimensions
from recexport.backends.aoti.shims import shims_of
from recexport.backends.aoti.source import carry_exceptions, edit_wrapper
from recexport.backends.aoti.toolkit import cuda_toolkit
from recexport.internals import expression_of, hint_of
from recexport.ir.source import failures_explained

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
    "shape_padding": False,
    **lowering.OPTIONS,
}
_OPTIONS_IF_KNOWN = {"aot_inductor.enable_line_tables": False}
_compiling = threading.Lock()


@dataclass
class LibraryConstant:
    """A tensor that a library reads, in the order in which it expects them."""

    name: str
    size: int  # in bytes, with padding
    tensor: Tensor


class CompiledLibrary(NamedTuple):
    files: dict[str, bytes]  # by name
    constants: list[LibraryConstant]  # which the files lack
    guards: list[sympy.Basic]  # on the dimensions of the inputs


def _size_from_the_data(inputs: list[Tensor]) -> int:
    """The hint for a count of ids or of masked rows, which has none of its own: the largest size that varies."""
    from torch._inductor import config

    hints = (hint_of(size) for tensor in inputs for size in tensor.shape if isinstance(size, torch.SymInt))
    return max(config.unbacked_symint_fallback, 0, *filter(None, hints))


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


def compile_library(module: fx.GraphModule, inputs: list[Tensor], checks: list[str]) -> CompiledLibrary:
    """The library that runs `module` on tensors like these fake ones."""
    from torch._inductor import aot_compile, config
    from torch._inductor.codecache import AotCodeCompiler
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    build = AotCodeCompiler.compile
    constants: list[LibraryConstant] = []
    guards: list[sympy.Basic] = []
    declarations, shims = shims_of(module)
    shapes = [list(map(expression_of, tensor.shape)) for tensor in inputs]
    values = pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    on_gpu = any(isinstance(each, Tensor) and each.is_cuda for each in values)

    def edited(graph: Any, wrapper: str, kernels: str, *args: Any, **kwargs: Any) -> Any:
        fields = [
            re.findall(rf'constants_info_\[\d+\]\.{field} = "?(.*?)"?;', wrapper)
            for field in ("name", "original_fqn", "data_size")
        ]
        constants.extend(
            LibraryConstant(fqn, int(size), graph.constants[name]) for name, fqn, size in zip(*fields, strict=True)
        )
        guards.extend(on_dimensions(needed_guards(), shapes))
        wrapper = carry_exceptions(edit_wrapper(wrapper, checks + guard_checks(guards)))
        return build(graph, wrapper, carry_exceptions(kernels) + shims, *args, **kwargs)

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
        cuda_toolkit() if on_gpu else contextlib.nullcontext(),
        lowering.for_any_size(module) as needed_guards,
        torch.random.fork_rng(devices=[]),  # Inductor draws its magic number from the user's generator
        torch.no_grad(),
    ):
        options = {**_OPTIONS, **known, "aot_inductor.output_path": folder}
        options["aot_inductor.custom_ops_to_c_shims"] = declarations
        options["unbacked_symint_fallback"] = _size_from_the_data(inputs)
        paths: Any = aot_compile(module, tuple(inputs), options=options)
        files = [Path(path) for path in paths if isinstance(path, str) and path]
        # torch 2.11 finds the metadata by the name of the source, and needs nothing in it.
        contents = {f.name: b"" if f.suffix == ".cpp" else f.read_bytes() for f in files if f.suffix != ".o"}
    return CompiledLibrary(contents, constants, guards)
