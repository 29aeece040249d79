"""Which class or which set a value belongs to."""

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines, fixed
from recexport.ir.builder import CannotBuild

aten = torch.ops.aten
_MOST_COMPARED = 8


@defines(aten.one_hot.default, when=lambda ids, count: not isinstance(count, int) or count > 0)
def _one_hot(ids: Tensor, count: int) -> Tensor:
    """The scatter refuses a class that is out of range, as torch does."""
    return ids.new_zeros(*ids.shape, count).scatter(-1, ids.unsqueeze(-1), 1)


@defines(aten.isin.Tensor_Tensor)
def _isin(x: Tensor, wanted: Tensor, assume_unique: bool, invert: bool) -> Tensor:
    if not x.dim() or x.dtype.is_floating_point != wanted.dtype.is_floating_point:
        raise CannotBuild
    if (count := fixed(wanted.numel())) <= _MOST_COMPARED or x.dtype.is_floating_point:  # a NaN has no place in order
        found = (x.unsqueeze(-1) == wanted.reshape(fixed(count, _MOST_COMPARED))).any(-1)
    else:
        ordered, x = wanted.reshape(count).long().sort().values, x.long()
        places = torch.searchsorted(ordered, x).clamp_max(count - 1)
        found = ordered.index_select(0, places.flatten()).reshape(x.shape) == x
    return found.logical_not() if invert else found
