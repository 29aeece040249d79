"""Pointwise operators whose decompositions in torch take more steps than they need."""

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines, in_float32

aten = torch.ops.aten


@defines(aten.nan_to_num.default, when=lambda x, nan, *limits: x.is_floating_point() and limits == (None, None))
def _nan_to_num(x: Tensor, nan: float | None, *_: object) -> Tensor:
    limits = torch.finfo(x.dtype)
    return torch.where(x.isnan(), 0.0 if nan is None else nan, x.clamp(limits.min, limits.max))


@defines(aten.logaddexp.default, when=lambda a, b: a.is_floating_point() and a.dtype == b.dtype)
@in_float32
def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """Equal infinities have no difference."""
    larger = a.maximum(b)
    return larger + (a.minimum(b) - larger).masked_fill(a == b, 0).exp().log1p()
