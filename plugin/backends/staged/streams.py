"""A CUDA stream for each calling thread, so that waiting for its own checks does not wait for other threads' work."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from recexport.ir.partition import Run


class Streams(threading.local):
    def __init__(self, device: torch.device) -> None:
        self._device, self._own = device, torch.cuda.Stream(device)

    def run(self, call: Run, *inputs: Tensor) -> Sequence[Tensor]:
        """Run on this thread's stream, in order with the default one. A caller that has set a stream keeps it."""
        callers = torch.cuda.current_stream(self._device)
        if callers != torch.cuda.default_stream(self._device):
            return call(*inputs)
        self._own.wait_stream(callers)
        try:
            with torch.cuda.stream(self._own):
                results = call(*inputs)
        finally:
            callers.wait_stream(self._own)
        for result in results:  # or this thread's next call could take a result's memory while another still reads it
            result.record_stream(callers)
        return results
