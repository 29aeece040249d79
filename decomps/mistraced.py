"""Calls that torch puts into a graph, and then cannot run."""

from typing import Any

import torch
from torch import Tensor

from recexport.decomps.registry import Decompositions

aten = torch.ops.aten


def _cast_number(x: Any, **options: Any) -> Any:
    """Under `vmap`, as in flex_attention's `score * 2`, torch traces a cast of the Python number itself."""
    return NotImplemented if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=options.get("dtype"))


def _random_from(x: Tensor, low: int, high: int | None, generator: None = None) -> Tensor:
    """`x.random_(low, high)`. The overload is named `from`, which is a syntax error in the graph's code."""
    if high is None and x.is_floating_point():
        high = round(2 / torch.finfo(x.dtype).eps) + 1  # as far as the type holds each integer
    elif high is None:
        high = 2 if x.dtype == torch.bool else min(torch.iinfo(x.dtype).max + 1, 2**63 - 1)
    return torch.randint_like(x, low, high)


MISTRACED: Decompositions = {
    aten._to_copy.default: _cast_number,
    getattr(aten.random, "from"): _random_from,
    aten.random.to: lambda x, high, generator=None: _random_from(x, 0, high),
    aten.random.default: lambda x, generator=None: _random_from(x, 0, None),
}
