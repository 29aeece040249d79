"""Work goes to the GPU that was asked for, and the caller's stays current. Two GPUs are played by the CPU."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from natively import Function
from torch import nn

import recexport
from recexport.backends import choice, devices
from recexport.backends.base import Executable, Settings
from recexport.backends.registry import BACKENDS
from recexport.backends.staged.placement import device_for
from recexport.backends.staged.streams import Streams

SECOND = torch.device("cuda", 1)


class Thread(threading.local):
    """What CUDA keeps for each thread."""

    device, has_context = 0, False


class Library(Executable):
    """As AOTInductor's: loading sets the device, and a call launches on the current one, if it has a context."""

    thread, seen = Thread(), None

    def __init__(self, job):
        self._graph, self._asked = job.graph, job.stage.device if job.stage else torch.device(job.settings.device)
        self.seen.append(("compile", self.thread.device))

    @classmethod
    def takes_whole_program(cls, settings, devices):
        return settings.portable

    @classmethod
    def compile(cls, job):
        return cls(job)

    def bind(self, weights):
        torch.cuda.set_device(self._asked)

        def run(*inputs):
            assert self.thread.has_context
            self.seen.append(("call", self.thread.device))
            return self._graph.bound(weights)(*inputs)

        return run


@pytest.fixture
def seen(monkeypatch):
    """Each compilation and call of a `Library`, with the device that was current."""
    thread, to = Thread(), torch.Tensor.to

    def set_device(device):
        thread.device, thread.has_context = device.index, True

    @contextlib.contextmanager
    def on(device):
        before, thread.device = thread.device, device.index
        try:
            yield
        finally:
            thread.device = before

    def moved(tensor, *args, **kwargs):
        return tensor if args and getattr(args[0], "type", None) == "cuda" else to(tensor, *args, **kwargs)

    calls = {"set_device": set_device, "device": on, "current_device": lambda: thread.device, "device_count": lambda: 2}
    calls |= {"mem_get_info": lambda device: (2**30, 2**30), "synchronize": mock.Mock(), "Stream": mock.Mock()}
    for name, function in calls.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.Tensor, "to", moved)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: False)
    monkeypatch.setattr(Streams, "run", lambda self, call, *inputs: call(*inputs))
    monkeypatch.setitem(BACKENDS, "inductor", f"{__name__}:Library")
    monkeypatch.setattr(Library, "thread", thread)
    monkeypatch.setattr(Library, "seen", [])
    return Library.seen


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("index", [0, 1])
def test_compiling_calling_updating_and_loading(index, validate, seen, tmp_path):
    model, x = nn.Linear(4, 2), torch.randn(3, 4)
    Library.thread.device = callers = 1 - index
    fast = recexport.export(model, (x,)).compile(device=f"cuda:{index}", dense="inductor", validate=validate)
    assert torch.cuda.current_device() == callers
    fast.update(weights={"bias": model.bias.data.add_(1)})
    assert torch.cuda.current_device() == callers
    fast.save(tmp_path / "model.pt2")
    for program in (fast, recexport.load(tmp_path / "model.pt2")):
        torch.testing.assert_close(program(x), model(x))
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda own=program: (own(x), torch.cuda.current_device())).result()[1] == 0
    assert torch.cuda.current_device() == callers
    assert set(seen) == {("compile", index), ("call", index)}


def test_a_portable_program_is_compiled_for_the_gpu_that_is_asked_for(seen, monkeypatch):
    monkeypatch.setattr(choice, "on_device", lambda graph, device: seen.append(("moved", device.index)) or graph)
    program = recexport.export(nn.Linear(4, 2), (torch.randn(3, 4),)).portable()
    choice.build(program._graph, program._schema, Settings("cuda:1", portable=True))
    assert seen == [("moved", 1), ("compile", 1)] and torch.cuda.current_device() == 0
    with pytest.raises(recexport.ExportError, match="there is no CUDA GPU cuda:2"):
        program.compile(device="cuda:2")


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="for fake CUDA tensors")
def test_a_graph_without_weights_runs_where_its_inputs_are(seen, monkeypatch):
    """As one between two of Dynamo's graph breaks may be."""
    program = recexport.export(Function(lambda self, x: x.sigmoid()), (torch.randn(3, 4),))
    monkeypatch.setattr(choice.StagedExecutable, "compile", lambda job: device_for(job.graph, job.settings))
    assert choice.build(devices.on_device(program._graph, SECOND), program._schema, Settings()) == SECOND
