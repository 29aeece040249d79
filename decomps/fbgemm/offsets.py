"""FBGEMM's arithmetic on lengths, offsets and permutations."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from recexport.decomps.fbgemm.checks import checked_index, checked_sizes, locate
from recexport.decomps.jagged import limited_size
from recexport.decomps.registry import decomposes
from recexport.ops.checks import MAX_ELEMENTS, require
from recexport.ops.segments import offsets_of, take


@decomposes("fbgemm.asynchronous_complete_cumsum")
def complete_cumsum(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(-1).to(lengths.dtype), (1, 0))


@decomposes("fbgemm.asynchronous_inclusive_cumsum")
def inclusive_cumsum(lengths: Tensor) -> Tensor:
    return lengths.flatten().cumsum(0).to(lengths.dtype).view(lengths.shape)


@decomposes("fbgemm.asynchronous_exclusive_cumsum")
def exclusive_cumsum(lengths: Tensor) -> Tensor:
    return complete_cumsum(lengths.flatten()).narrow(0, 0, lengths.numel()).view(lengths.shape)


@decomposes("fbgemm.offsets_range")
def offsets_range(starts: Tensor, size: int) -> Tensor:
    end = starts.new_zeros(1, dtype=torch.int64) + size
    return locate(torch.cat([starts.long(), end]), size)[1].to(starts.dtype)


@decomposes("fbgemm.lengths_range")
def lengths_range(lengths: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    valid = checked_sizes(lengths, MAX_ELEMENTS)
    size = limited_size(valid.sum()) if shape is None else math.prod(shape)
    return locate(offsets_of(valid), size)[1].to(lengths.dtype)


@decomposes("fbgemm.segment_sum_csr")
def segment_sum_csr(batch_size: int, offsets: Tensor, values: Tensor) -> Tensor:
    # Differences of one cumulative sum would lose a small segment of floats behind a large one.
    run, _ = locate(offsets.long() * batch_size, values.shape[0])
    return values.new_zeros(offsets.shape[0]).scatter_add(0, run, values).narrow(0, 0, offsets.shape[0] - 1)


@decomposes("fbgemm.invert_permute")
def invert_permute(permute: Tensor) -> Tensor:
    index, every = checked_index(permute, permute.shape[0]), torch.arange(permute.shape[0], device=permute.device)
    inverse = torch.zeros_like(index).scatter(0, index, every)
    require(index.index_select(0, inverse) == every, "a permutation repeats an index")
    return inverse.to(permute.dtype)


@decomposes("fbgemm.expand_into_jagged_permute")
def expand_into_jagged_permute(permute: Tensor, input_offsets: Tensor, output_offsets: Tensor, size: int) -> Tensor:
    run, position = locate(output_offsets, size)
    starts = take(input_offsets, checked_index(permute, input_offsets.shape[0] - 1))
    return (take(starts, run) + position).to(input_offsets.dtype)
