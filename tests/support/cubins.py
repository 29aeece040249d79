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
        # Triton and Inductor both make a constant of a size that is 1, which then lacks a tensor's methods.
        pairs = zip(kernel.params, given, strict=True)
        constants = {own.name: each for own, each in pairs if own.is_constexpr or (type(each) is int and each == 1)}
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
