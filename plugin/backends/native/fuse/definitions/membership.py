"""Which class or which set a value belongs to."""

import math

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines, is_fixed

aten = torch.ops.aten
_MOST_COMPARED = 8  # with more values to look for, `isin` sorts them


@defines(aten.one_hot.default, when=lambda ids, count: not isinstance(count, int) or count > 0)
def one_hot(ids: Tensor, count: int) -> Tensor:
    """The scatter refuses a class that is out of range, as torch does."""
    return ids.new_zeros(*ids.shape, count).scatter(-1, ids.unsqueeze(-1), 1)


@defines(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(x: Tensor | float, wanted: Tensor | float, assume_unique: bool, invert: bool) -> Tensor:
    if not isinstance(x, Tensor) or not isinstance(wanted, Tensor):
        found = torch.eq(x, wanted) if isinstance(x, Tensor) else torch.eq(wanted, x).any()  # type: ignore[arg-type]
    elif is_fixed(wanted.numel()) and 0 < wanted.numel() <= _MOST_COMPARED:
        found = (x.unsqueeze(-1) == wanted.flatten()).any(-1)
    else:
        dtype = torch.result_type(x, wanted)
        found = _is_among(x.flatten().to(dtype), wanted.flatten().to(dtype)).reshape(x.shape)
    return found.logical_not() if invert else found


def _is_among(x: Tensor, wanted: Tensor) -> Tensor:
    """By binary search. A NaN has no place in the order, so it stands there as an infinity, which is sought apart."""
    ordered = (wanted.masked_fill(wanted.isnan(), math.inf) if x.is_floating_point() else wanted).sort(stable=True)[0]
    found = torch.searchsorted(ordered, x, right=True) > torch.searchsorted(ordered, x)
    return found & ((x != math.inf) | (wanted == math.inf).any()) if x.is_floating_point() else found
