"""Opening a library with torch's private loader, for threads to share."""

import os
import queue
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from recexport.backends.devices import current, running_on
from recexport.files import archive
from recexport.ir.partition import Run

# Calls that a library can have under way at once, sharing its weights. A further one waits for the oldest to finish.
_LEAST_RUNNERS = 8


def open_package(files: dict[str, bytes], device: torch.device, constants: dict[str, Tensor]) -> Run:
    """A function from inputs to outputs. It reads `constants` in place: keep them alive."""
    runners = max(_LEAST_RUNNERS, os.cpu_count() or 0) if device.type == "cpu" else _LEAST_RUNNERS
    # The loader makes the library's GPU the current one. It keeps a copy of the files, and reads kernels from that.
    with tempfile.TemporaryDirectory() as folder, current(device):
        archive.write_package(path := Path(folder, "model.pt2"), files)
        index = -1 if device.index is None else device.index
        loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, runners, index)
    if constants:
        loader.load_constants(constants, False, True, True)
    # Callers wait for a runner here. In the library they would hold the GIL, which a call needs back before it frees
    # its runner, and a call that fails wakes nobody there.
    free = queue.SimpleQueue[None]()
    for _ in range(runners):
        free.put(None)

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        free.get()
        try:
            return loader.run(inputs)  # type: ignore[arg-type]
        finally:
            free.put(None)

    return running_on(device, run)  # torch takes its stream, and makes its events, on the current GPU
