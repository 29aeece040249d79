"""Making the arguments of FBGEMM's operators safe to use. Each check asserts, and is harmless if that fails.

Unlike our own operators, FBGEMM's let runs cover only a part of their values.
"""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from recexport.ops.checks import require
from recexport.ops.segments import take


def starts_and_ends(offsets: Tensor) -> tuple[Tensor, Tensor]:
    runs = offsets.shape[0] - 1
    torch._check(runs >= 0)
    return offsets.narrow(0, 0, runs), offsets.narrow(0, 1, runs)


def lengths_between(offsets: Tensor) -> Tensor:
    starts, ends = starts_and_ends(offsets)
    return ends - starts


def checked_offsets(offsets: Tensor, total: int) -> Tensor:
    """`offsets` as int64, asserted to rise within `total` things. If they do not, the runs are all empty."""
    offsets = offsets.long()
    valid = ((offsets >= 0) & (offsets <= total)).all() & (lengths_between(offsets) >= 0).all()
    require(valid, "offsets fall, or are outside their values")
    return torch.where(valid, offsets, 0)


def checked_sizes(lengths: Tensor, total: int) -> Tensor:
    """`lengths` as int64, asserted to fit in `total` things. If they do not, the runs are all empty."""
    lengths = lengths.long()
    valid = ((lengths >= 0) & (lengths <= total)).all() & (lengths.sum() <= total)
    require(valid, "lengths are negative, or add up to more than their values")
    return torch.where(valid, lengths, 0)


def checked_index(index: Tensor, count: int) -> Tensor:
    index = index.long()
    inside = (index >= 0) & (index < count)
    require(inside, "an index is out of range")
    return torch.where(inside, index, 0)


def read(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, with any value for an index out of range. Unlike `take`, it does not copy a table."""
    if not statically_known_true(table.shape[0] > 0):
        return take(table, index)
    rows = table.index_select(0, index.flatten().clamp(0, table.shape[0] - 1))
    return rows.view(*index.shape, *table.shape[1:])


def locate(offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For each of `total` elements, its run and its position there. Outside all runs, the run is one past the last."""
    offsets = checked_offsets(offsets, total)
    begun = offsets.new_zeros(total + 1).scatter_add(0, offsets, torch.ones_like(offsets)).cumsum(0).narrow(0, 0, total)
    run = torch.where(begun > 0, begun, offsets.shape[0]) - 1
    return run, torch.arange(total, device=offsets.device) - offsets.index_select(0, run)


def feature_of_each(offsets: Tensor, features: int, total: int) -> Tensor:
    """For each of `total` ids, its feature, where `offsets` has the same number of bags for each feature."""
    bags = offsets.shape[0] - 1
    firsts = torch.arange(features + 1, device=offsets.device) * (bags // features)
    bounds = checked_offsets(offsets, total).index_select(0, firsts)
    require(firsts[-1] == bags, "the features do not have the same number of bags")
    return locate(bounds, total)[0].clamp(max=features - 1)
