"""The fakes that FBGEMM lacks or gets wrong, in force only inside `corrected_fakes()`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._library.simple_registry import singleton
from torch._library.utils import Kernel

FAKES: dict[str, Callable[..., Any]] = {}


def _offsets_range(offsets: Tensor, range_size: Any) -> Tensor:
    return offsets.new_empty(range_size)


FAKES["offsets_range"] = _offsets_range


@contextlib.contextmanager
def corrected_fakes() -> Iterator[None]:
    """Trace FBGEMM's operators with right shapes, types and devices. Eager results do not change."""
    with contextlib.ExitStack() as undo:
        for name, fake in FAKES.items():
            if hasattr(torch.ops.fbgemm, name):
                kernels, kernel = singleton.find(f"fbgemm::{name}").fake_impl.kernels, Kernel(fake, __name__)
                kernels.append(kernel)
                undo.callback(kernels.remove, kernel)
        yield
