"""Compiling a program's stages for a CUDA device that is only described. Real cubins come out, and nothing runs.

    python described_gpu.py NAME...    prints, as JSON, what the stages of these models launch and wait for

A name is one of `cut_models`, and may end in the numbers of the only stages to build, as in `dlrm:0`.

It changes torch for good, and so has a process of its own.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import types

import torch
import triton
from cut_models import exported
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.runtime import triton_helpers, triton_heuristics
from triton.backends.compiler import GPUTarget

from recexport.backends import devices
from recexport.backends.aoti import executable, internals
from recexport.backends.aoti.stage import InductorStage
from recexport.backends.base import Job, Settings
from recexport.backends.staged.executable import cut_for
from recexport.internals import fake_mode_of
from recexport.ir.nodes import value
from recexport.passes.fold_constants import Derivation

CUDA = torch.device("cuda", 0)
H100 = types.SimpleNamespace(name="H100", major=9, minor=0, gcnArchName="", warp_size=32, total_memory=80 << 30)
vars(H100).update(multi_processor_count=132, regs_per_multiprocessor=1 << 16, L2_cache_size=50 << 20)
vars(H100).update(max_threads_per_multi_processor=2048, max_threads_per_block=1024)
vars(H100).update(shared_memory_per_block=48 << 10, shared_memory_per_block_optin=227 << 10)


def answer(with_this):
    return lambda *_, **__: with_this


def no_launch(*_, **__):
    raise AssertionError("a kernel was launched while compiling")


def describe_gpu(stubs):
    """`torch.cuda.is_available()` stays false, so that fake tensors do not look for a driver."""
    answers = {"get_device_properties": H100, "get_device_capability": (9, 0), "get_device_name": H100.name}
    answers |= {"device_count": 1, "is_bf16_supported": True}
    for name in ("current_device", "set_device", "synchronize", "exchange_device", "maybe_exchange_device"):
        answers |= {name: 0, f"_{name}": 0}
    for name, given in answers.items():
        for owner in filter(lambda owner, name=name: hasattr(owner, name), (torch.cuda, CudaInterface)):
            setattr(owner, name, staticmethod(answer(given)))
    CudaInterface.is_available = staticmethod(answer(True))
    torch.utils._triton.has_triton.cache_clear()

    driver = {"get_current_target": GPUTarget("cuda", 90, 32), "get_current_device": 0, "get_current_stream": 0}
    triton.runtime.driver.set_active(types.SimpleNamespace(**{name: answer(given) for name, given in driver.items()}))
    triton_helpers.set_driver_to_gpu = answer(None)
    loaded = {"_run": no_launch, "function": 0, "n_regs": 32, "n_spills": 0}
    triton.compiler.CompiledKernel._init_handles = lambda kernel: vars(kernel).update(loaded)
    triton_heuristics.CachingAutotuner.run = no_launch
    config.load_config({"compile_threads": 1})

    # Fake weights have no address, and Inductor would take them all for one.
    address = torch.UntypedStorage.data_ptr
    torch.UntypedStorage.data_ptr = lambda storage: address(storage) if storage.device.type == "cpu" else id(storage)
    torch.fx.experimental.proxy_tensor.CONSTANT_NUMEL_LIMIT = torch._subclasses.fake_tensor.CONSTANT_NUMEL_LIMIT = 0
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", f"{stubs}/libcuda.so"], check=True)
    os.environ["LIBRARY_PATH"] = stubs


def fakes_on_the_gpu(tensors, mode):
    with mode:
        return {name: torch.empty(each.shape, dtype=each.dtype, device=CUDA) for name, each in tensors.items()}


def compile_library(module, inputs, checks):
    """Each copy of a graph has a fake mode of its own, which its fake weights must share."""
    module._buffers |= fakes_on_the_gpu(module._buffers, fake_mode_of(inputs))
    return internals.compile_library(module, inputs, checks)


def built(stage):
    mode = fake_mode_of([value(node) for node in stage.graph.inputs])
    devices.weights_on = lambda weights, device: fakes_on_the_gpu(weights, mode) if device == CUDA else weights
    Derivation.__call__ = lambda self, _: fakes_on_the_gpu(dict(zip(self.names, map(value, self.graph.results))), mode)
    executable.compile_library = compile_library
    return InductorStage(stage.graph, CUDA, Settings())


def compiled(stage):
    sources, edit = [], internals.edit_wrapper
    internals.edit_wrapper = lambda source, checks: sources.append(source) or edit(source, checks)
    made = built(stage)
    internals.edit_wrapper, body = edit, sources[0].partition("::run_impl(")[2]
    # A number that is read from a copy on the host costs no further wait.
    copies, items = (
        re.findall(rf"\baoti_torch_{call}\((?:[\w(]*\()?(buf\d+)", body) for call in ("copy_", r"item_\w+")
    )
    return {
        "cubins": sum(name.endswith(".cubin") for name in made.records({})),
        "launches": re.findall(r"\b(?:call_|aoti_torch_cuda_|aoti_torch_(?=proxy))(\w+?)(?:_\d+)?\(", body),
        "waits": len(copies) + sum(item not in copies for item in items),
        "checks": len(made._checks),
    }


def stages_of(asked):
    name, _, numbers = asked.partition(":")
    program = exported(name)[2]
    stages = cut_for(Job(program._graph, program._schema, Settings())).stages()
    return [stage for stage in stages if not numbers or str(stage.number) in numbers]


if __name__ == "__main__":
    stages = {name: stages_of(name) for name in sys.argv[1:]}
    with tempfile.TemporaryDirectory() as folder:
        describe_gpu(folder)
        print(json.dumps({name: list(map(compiled, own)) for name, own in stages.items()}))
