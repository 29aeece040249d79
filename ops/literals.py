"""Constant tensors that can be made while tracing, even inside a decomposition."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_LOSES_CONSTANTS = torch.__version__ < "2.14"


def _would_be_lost() -> bool:
    """Whether this is inside a decomposition, whose constant tensors torch forgets before 2.14."""
    tracer = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return getattr(tracer, "decomp_layers", 0) > 0


def _progressions(numbers: list[float]) -> Iterator[Tensor]:
    """Split `numbers` into arithmetic progressions, so that a long regular list takes few nodes."""
    dtype, start = torch.float64 if isinstance(numbers[0], float) else torch.int64, 0
    while start < len(numbers):
        first, count = numbers[start], 1
        step = numbers[start + 1] - first if start + 1 < len(numbers) else 0
        while start + count < len(numbers) and numbers[start + count] == count * step + first:
            count += 1
        if count < 3:
            count, step = 1, 0
        yield torch.arange(count, dtype=dtype) * step + first if step else torch.full((count,), first, dtype=dtype)
        start += count


def literal(numbers: Sequence[float], dtype: torch.dtype) -> Tensor:
    """A flat CPU tensor of `numbers`."""
    if _LOSES_CONSTANTS and not torch.compiler.is_dynamo_compiling() and _would_be_lost():
        return torch.cat(list(_progressions(list(numbers)))).to(dtype) if numbers else torch.zeros(0, dtype=dtype)
    # `torch.tensor` would leave a `detach_` in a decomposition's graph, which must be functional.
    return torch.as_tensor(numbers, dtype=dtype)
