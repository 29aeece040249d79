"""Which class or which set a value belongs to."""

import functools
import math

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines, is_fixed

aten = torch.ops.aten
_MOST_COMPARED = 8  # with more values to look for, `isin` sorts them


@defines(aten.one_hot.default, when=lambda ids, count: not isinstance(count, int) or count > 0)
def one_hot(ids: Tensor, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """The scatter, which is in `dtype`, refuses a class that is out of range, as torch does."""
    return ids.new_zeros(*ids.shape, count, dtype=dtype).scatter(-1, ids.unsqueeze(-1), 1).long()


@defines(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(x: Tensor | float, wanted: Tensor | float, assume_unique: bool, invert: bool) -> Tensor:
    if not isinstance(x, Tensor) or not isinstance(wanted, Tensor):
        found = torch.eq(x, wanted) if isinstance(x, Tensor) else torch.eq(wanted, x).any()  # type: ignore[arg-type]
    else:
        dtype = torch.result_type(x, wanted)
        x, wanted = x.to(dtype), wanted.flatten().to(dtype)
        if is_fixed(wanted.numel()) and 0 < wanted.numel() <= _MOST_COMPARED:
            found = functools.reduce(torch.logical_or, [x == each for each in wanted])
        else:
            found = _is_among(x.flatten(), wanted).reshape(x.shape)
    return found.logical_not() if invert else found


def _is_among(x: Tensor, wanted: Tensor) -> Tensor:
    """By binary search. A NaN has no place in the order, so it stands there as an infinity, which is sought apart."""
    ordered = (wanted.masked_fill(wanted.isnan(), math.inf) if x.is_floating_point() else wanted).sort(stable=True)[0]
    places = torch.searchsorted(ordered, x)
    found = (torch.cat([ordered, ordered.new_zeros(1)]).index_select(0, places) == x) & (places < ordered.shape[0])
    return found & ((x != math.inf) | (wanted == math.inf).any()) if x.is_floating_point() else found
