"""A loaded plan that threads can share."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from recexport.backends.devices import aligned, current

_BINDING_ALIGNMENT = 256


class Engine:
    """An engine has one execution context, with one set of bindings and one workspace.

    A lock keeps calls from mixing their bindings. They return before the GPU has run them, so an event keeps a call
    on another stream out of the workspace until then.
    """

    def __init__(self, run: Callable[..., Tensor | Sequence[Tensor]], device: torch.device) -> None:
        self._run, self._device, self._lock = run, device, threading.Lock()
        self._cuda = torch.get_device_module(device)
        self._finished = self._cuda.Event()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        with self._lock, current(self._device):
            stream = self._cuda.current_stream(self._device)
            self._finished.wait(stream)
            results = self._run(*[aligned(tensor, _BINDING_ALIGNMENT) for tensor in inputs])
            self._finished.record(stream)
        return (results,) if isinstance(results, Tensor) else results
