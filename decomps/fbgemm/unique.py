"""FBGEMM's removal of repeated ids, which it has only for GPUs."""

import torch
from torch import Tensor

from recexport.decomps.fbgemm.checks import checked_offsets, feature_of_each, locate, read
from recexport.decomps.jagged import as_size
from recexport.decomps.registry import decomposes
from recexport.ops.segments import offsets_of, take


def _spread(bases: Tensor, groups: Tensor, distinct: Tensor, is_new: Tensor, bags: int) -> Tensor:
    """Lengths that share each table's distinct ids evenly among the bags of its features."""
    features = bases.shape[0] - 1
    groups = checked_offsets(groups, features)
    # The last table takes all that is left, even beyond its size.
    below = (distinct < read(bases, groups)[:, None]) | (groups == features)[:, None]
    counts = (below & is_new).sum(1).diff()
    bounds = groups * (bags // features)
    group, position = locate(bounds, bags)
    count, among = take(counts, group), take(bounds.diff(), group).clamp(min=1)
    return count // among + (position < count % among).long()


@decomposes("fbgemm.jagged_unique_indices")
def jagged_unique_indices(bases: Tensor, groups: Tensor, offsets: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
    """`bases` moves each feature's ids to its table's range, and `groups` marks the features that share a table."""
    bases, every = bases.long(), torch.arange(ids.shape[0], device=ids.device)
    ordered, order = (ids + read(bases, feature_of_each(offsets, bases.shape[0] - 1, ids.shape[0]))).sort()
    is_new = (every == 0) | (ordered != take(ordered, every - 1))
    rank = is_new.long().cumsum(0) - 1
    inverse = torch.zeros_like(order).scatter(0, order, rank)
    unique = take(
        torch.zeros_like(ids).scatter(0, inverse, ids), torch.arange(as_size(is_new.sum()), device=ids.device)
    )
    lengths = _spread(bases, groups, ordered, is_new, offsets.shape[0] - 1)
    return lengths.to(offsets.dtype), offsets_of(lengths).to(offsets.dtype), unique, inverse
