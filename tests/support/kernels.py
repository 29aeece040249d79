"""Running the GPU's kernels: on a GPU, or else in Triton's interpreter, which a process must choose as it starts."""

import os

import pytest
import torch

from recexport.backends.aoti import stage
from recexport.backends.base import Executable
from recexport.backends.registry import BACKENDS
from recexport.backends.staged import executable as staged
from recexport.backends.staged.placement import Targets
from recexport.internals import is_fake

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if IS_INTERPRETED else "cuda:0")


class Uncompiled(Executable):
    """In place of Inductor's library: the graph that it would be given, run call by call."""

    def __init__(self, graph, settings, saved):
        self.graph, self._device = graph, settings.device

    compile = None

    def bind(self, weights):
        return self.graph.bound({name: weights[name].to(self._device) for name in self.graph.weights})


class _Placement(Targets):
    sparse_backend = "inductor"


def _with_loop_bounds(patch):
    """Triton 3.6's interpreter reads a loop's bound with int(array), which newer releases of NumPy refuse."""

    def patched(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return patched


@pytest.fixture
def on_kernels(monkeypatch):
    """`compile()` then gives the stages of a GPU, whose launches run, and whose other operators are torch's."""
    monkeypatch.setattr(stage, "AotiExecutable", Uncompiled)
    monkeypatch.setattr(stage.InductorStage, "_takes_kernels", staticmethod(lambda device: True))
    monkeypatch.setattr(staged, "place", lambda *_: _Placement(DEVICE, DEVICE, "inductor"))
    monkeypatch.setitem(BACKENDS, "native", None)
    if IS_INTERPRETED:
        from triton.runtime import interpreter
        from triton.runtime.interpreter import InterpretedFunction

        for module in ("bags", "lookups", "formulas"):  # in torch 2.11, it refuses an interpreted kernel
            monkeypatch.setattr(f"recexport.ops.gpu.{module}.wrap_triton", lambda kernel: kernel)
        monkeypatch.setattr(interpreter, "_patch_lang_tensor", _with_loop_bounds(interpreter._patch_lang_tensor))
        run = InterpretedFunction.run
        monkeypatch.setattr(
            InterpretedFunction, "run", lambda own, out, *a, **k: None if is_fake(out) else run(own, out, *a, **k)
        )


def compiled(program, **options):
    return program.compile(dense="inductor", **options)


def launches(fast):
    """The names of each stage's kernels."""
    graphs = [each._executable.graph for each in fast._executable._executables]
    ours = lambda node: getattr(node.target, "namespace", None) == "recexport_gpu"  # noqa: E731
    return [[node.target._opname for node in graph.nodes if ours(node)] for graph in graphs]
