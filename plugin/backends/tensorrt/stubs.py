"""Stubs for the two CUDA queries that Torch-TensorRT makes as it is imported, lowers and converts."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch

# Only compared with those of NVIDIA's embedded boards. A plan that the RTX flavour builds does not depend on it.
_CAPABILITY = (8, 6)


@contextlib.contextmanager
def cuda_queries_stubbed() -> Iterator[None]:
    """Stub the queries where there is no GPU."""
    with contextlib.ExitStack() as undo:
        if not torch.cuda.is_available():
            undo.enter_context(mock.patch.object(torch.cuda, "get_device_capability", lambda device=None: _CAPABILITY))
            undo.enter_context(mock.patch.object(torch.cuda, "current_device", lambda: 0))
        yield
