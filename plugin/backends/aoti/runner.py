"""Opening a library with torch's private loader, for threads to share."""

import os
import queue
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recexport.backends.devices import current, running_on
from recexport.files import archive
from recexport.ir.partition import Run
from recexport.ops.forks import give_locks

# Calls that a library can have under way at once, sharing its weights. A further one waits for the oldest to finish.
_LEAST_RUNNERS = 8


class _Runners:
    """torch's loader of a library, with a queue for the callers that wait for one of its runners."""

    def __init__(self, files: dict[str, bytes], device: torch.device, constants: dict[str, Tensor]) -> None:
        self._files, self._device, self._constants = files, device, constants
        self._count = max(_LEAST_RUNNERS, os.cpu_count() or 0) if device.type == "cpu" else _LEAST_RUNNERS
        self._loader, self._free = self._opened(), self._turns()
        self._has_lost_runners = False
        give_locks(self)

    def _opened(self) -> Any:
        # The loader makes the library's GPU the current one. It keeps a copy of the files, and reads kernels from that.
        with tempfile.TemporaryDirectory() as folder, current(self._device):
            archive.write_package(path := Path(folder, "model.pt2"), self._files)
            index = -1 if self._device.index is None else self._device.index
            loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, self._count, index)
        if self._constants:
            loader.load_constants(self._constants, False, True, True)
        return loader

    def _turns(self) -> "queue.SimpleQueue[None]":
        """Callers wait here. In the library they would hold the GIL, which a call needs before it frees its runner."""
        turns = queue.SimpleQueue[None]()
        for _ in range(self._count):
            turns.put(None)
        return turns

    def _new_locks(self) -> None:
        """A call that was under way at a fork never ends in the child, which must then open the library again."""
        self._has_lost_runners |= self._free.qsize() < self._count
        self._free, self._reopening = self._turns(), threading.Lock()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self._has_lost_runners:
            with self._reopening:
                if self._has_lost_runners:
                    self._loader, self._has_lost_runners = self._opened(), False
        (free := self._free).get()
        try:
            return self._loader.run(inputs)
        finally:
            free.put(None)


def open_package(files: dict[str, bytes], device: torch.device, constants: dict[str, Tensor]) -> Run:
    """A function from inputs to outputs. It reads `constants` in place."""
    # torch takes its stream, and makes its events, on the current GPU.
    return running_on(device, _Runners(files, device, constants))
