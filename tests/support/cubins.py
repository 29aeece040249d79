"""Compiling the kernels that some operator calls launch, for a GPU that need not exist."""

from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type


def launched(operator, *arguments):
    """The source of each kernel that this call launches, with its arguments' types. None of them runs."""
    sources = []

    def record(kernel, *given, grid, warmup):
        constants = {own.name: each for own, each in zip(kernel.params, given, strict=True) if own.is_constexpr}
        types = {
            name: "constexpr" if name in constants else mangle_type(each) if torch.is_tensor(each) else "i32"
            for name, each in zip(kernel.arg_names, given)
        }
        aligned = {(at,): [["tt.divisibility", 16]] for at, each in enumerate(given) if torch.is_tensor(each)}
        sources.append(ASTSource(kernel, types, constants, aligned))

    with mock.patch.object(JITFunction, "run", record):
        operator(*arguments)
    return sources


def compiled_for(capability, source):
    return triton.compile(source, target=GPUTarget("cuda", capability, 32))
