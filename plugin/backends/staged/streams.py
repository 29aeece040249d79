"""A CUDA stream for each calling thread, so that one caller's wait for its checks is no wait for the others' work."""

import contextlib
import threading
from collections.abc import Iterator

import torch


class Streams(threading.local):
    def __init__(self, device: torch.device) -> None:
        self._device, self._own = device, torch.cuda.Stream(device)

    @contextlib.contextmanager
    def own(self) -> Iterator[None]:
        """To the caller, the work is on its stream. One that has chosen a stream keeps it."""
        callers = torch.cuda.current_stream(self._device)
        if callers != torch.cuda.default_stream(self._device):
            yield
            return
        self._own.wait_stream(callers)
        try:
            with torch.cuda.stream(self._own):
                yield
        finally:
            callers.wait_stream(self._own)
