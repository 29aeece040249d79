"""Cutting and rearranging a tensor by lengths that stay in a tensor."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from recexport.ops.checks import check_partition, check_size, first_true
from recexport.ops.errors import InputError
from recexport.ops.literals import literal


def constant(numbers: Sequence[float], like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    # Made on the CPU first: a literal on a fake CUDA device needs a driver.
    return literal(numbers, dtype).to(like.device)


def offsets_of(lengths: Tensor) -> Tensor:
    """Where each run starts, and then where the last one ends, as int64."""
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int64), (1, 0))


def ids_per_key(lengths: Tensor, strides: Tensor | None) -> Tensor:
    """How many ids each key has. `lengths` is [keys, batch], or flat with each key's row count in `strides`."""
    if strides is None:
        return lengths.sum(1)
    bounds = offsets_of(strides.to(lengths.device)).clamp(0, lengths.shape[0])
    return offsets_of(lengths).index_select(0, bounds).diff()


def run_of_each(lengths: Tensor, total: int) -> Tensor:
    """For each of `total` elements, the run that holds it. It stays in range whatever the lengths are."""
    ends = lengths.cumsum(0, dtype=torch.int64)[:-1].clamp(0, total)
    steps = ends.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends))
    return steps.cumsum(0).narrow(0, 0, total)


def positions_in_runs(lengths: Tensor, total: int) -> Tensor:
    starts = offsets_of(lengths).index_select(0, run_of_each(lengths, total))
    return torch.arange(total, device=lengths.device) - starts


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, where an index that is too large reads zeros, and a negative one counts as 0."""
    spare = values.new_zeros(1, *values.shape[1:])  # there may be no values at all
    # Flattening a transposed index would rule out a size of 1.
    index = index.clone(memory_format=torch.contiguous_format)
    picked = torch.cat([values, spare]).index_select(0, index.flatten().clamp(0, values.shape[0]))
    return picked.view(*index.shape, *values.shape[1:])


def segment_positions(lengths: Tensor, indices: Tensor, total: int) -> Tensor:
    """The positions of the `total` elements of the segments `indices`, in that order."""
    chosen = take(lengths, indices)
    shift = take(offsets_of(lengths), indices) - offsets_of(chosen)[:-1]
    return torch.arange(total, device=lengths.device) + take(shift, run_of_each(chosen, total))


def with_rows(like: Tensor, rows: int | torch.SymInt) -> Tensor:
    return like.new_empty(rows, *like.shape[1:])


@torch.library.custom_op("recexport::split_by_lengths", mutates_args=())
def split_by_lengths(values: Tensor, lengths: Tensor) -> list[Tensor]:
    """`values.split(lengths.tolist())`, with the sizes read on each call and never when tracing."""
    check_partition(lengths, values.shape[0], "length", "values")
    return [piece.clone(memory_format=torch.contiguous_format) for piece in values.split(lengths.tolist())]


@split_by_lengths.register_fake
def _(values: Tensor, lengths: Tensor) -> list[Tensor]:
    new_size = torch.library.get_ctx().new_dynamic_size
    return [with_rows(values, new_size()) for _ in range(lengths.shape[0])]


split_by_lengths.register_autograd(lambda ctx, grads: (torch.cat(grads), None))


@torch.library.custom_op("recexport::segment_index", mutates_args=())
def segment_index(values: Tensor, lengths: Tensor, indices: Tensor) -> Tensor:
    """The index into `values` that gathers the segments `indices`, which may repeat."""
    check_partition(lengths, values.shape[0], "length", "values")
    if (at := first_true((indices < 0) | (indices >= lengths.shape[0]))) is not None:
        raise InputError(f"index {int(indices[at])} at position {at} is outside the {lengths.shape[0]} segments")
    total = int(lengths[indices].sum())
    check_size(total * math.prod(values.shape[1:]), "the selected segments")
    return segment_positions(lengths, indices, total)


@segment_index.register_fake
def _(values: Tensor, lengths: Tensor, indices: Tensor) -> Tensor:
    return lengths.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)
