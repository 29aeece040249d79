"""FBGEMM's operators that pick or reorder runs of a jagged tensor, or rows of a dense one."""

import math

import torch
from torch import Tensor

from recexport.decomps.fbgemm.checks import checked_index, checked_offsets, checked_sizes, lengths_between, read
from recexport.decomps.jagged import limited_size
from recexport.decomps.registry import decomposes
from recexport.ops.checks import require
from recexport.ops.segments import segment_positions, take


def _select(
    lengths: Tensor, runs: Tensor, values: Tensor, weights: Tensor | None, total: int | None
) -> tuple[Tensor, Tensor | None]:
    """The values and weights of `runs`. Both `lengths` and `runs` must be checked already."""
    needed = take(lengths, runs).sum()
    if total is None:
        total = limited_size(needed, math.prod(values.shape[1:]))
    else:
        require(needed <= total, "the selected lengths add up to more than the size given for them")
    index = segment_positions(lengths, runs, total)
    return take(values, index), None if weights is None else take(weights, index)


@decomposes("fbgemm.permute_1D_sparse_data")
def permute_1d(
    permute: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None = None, total: int | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    valid, runs = checked_sizes(lengths, values.shape[0]), checked_index(permute, lengths.shape[0])
    return take(valid, runs).to(lengths.dtype), *_select(valid, runs, values, weights, total)


@decomposes("fbgemm.permute_2D_sparse_data")
def permute_2d(
    permute: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None = None, total: int | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    valid, keys = checked_sizes(lengths, values.shape[0]), checked_index(permute, lengths.shape[0])
    return read(valid, keys).to(lengths.dtype), *_select(valid.sum(1), keys, values, weights, total)


@decomposes("fbgemm.permute_2D_sparse_data_input1D")
def permute_2d_flat(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    stride: int,
    weights: Tensor | None = None,
    total: int | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    bags = permute.long()[:, None] * stride + torch.arange(stride, device=permute.device)
    return permute_1d(bags.flatten(), lengths, values, weights, total)


@decomposes("fbgemm.keyed_jagged_index_select_dim1")
def keyed_jagged_index_select_dim1(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch: int,
    weights: Tensor | None = None,
    total: int | None = None,
) -> list[Tensor]:
    firsts = torch.arange(lengths.shape[0] // batch, device=lengths.device) * batch
    bags = firsts[:, None] + checked_index(indices, batch)
    # The offsets need not start at 0, and the values before the first belong to no bag.
    bounds = checked_offsets(offsets, values.shape[0])
    runs = lengths_between(torch.nn.functional.pad(bounds, (1, 0)))
    require(lengths_between(bounds) == lengths, "lengths and offsets disagree")
    chosen = bags.flatten() + 1
    values, weights = _select(runs, chosen, values, weights, total)
    return [values, take(runs, chosen).to(lengths.dtype), *([] if weights is None else [weights])]


@decomposes("fbgemm.jagged_index_select")
def jagged_index_select(values: Tensor, lengths: Tensor, indices: Tensor, rows: int | None = None) -> list[Tensor]:
    selected_lengths, selected, _ = permute_1d(indices, lengths, values, None, rows)
    return [selected, selected_lengths]


@decomposes("fbgemm.jagged_index_select_2d_forward_v2")
def jagged_index_select_by_ends(
    values: Tensor, indices: Tensor, input_ends: Tensor, output_ends: Tensor, rows: int | None = None
) -> Tensor:
    lengths = lengths_between(torch.nn.functional.pad(input_ends, (1, 0)))
    selected, selected_lengths = jagged_index_select(values, lengths, indices, rows)
    require(selected_lengths.cumsum(0) == output_ends, "the output offsets are not those of the selected runs")
    return selected


@decomposes("fbgemm.group_index_select_dim0")
def group_index_select_dim0(inputs: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
    return [read(tensor, checked_index(index, tensor.shape[0])) for tensor, index in zip(inputs, indices)]


@decomposes("fbgemm.batch_index_select_dim0")
def batch_index_select_dim0(
    inputs: Tensor, indices: Tensor, counts: list[int], rows: list[int], columns: list[int], interleave: bool = False
) -> Tensor:
    torch._check(inputs.shape[0] == sum(height * width for height, width in zip(rows, columns)))
    torch._check(indices.shape[0] == sum(counts))
    parts, start, first = [], 0, 0
    for count, height, width in zip(counts, rows, columns):
        chosen = checked_index(read(indices, torch.arange(count, device=indices.device) + first), height)
        parts.append(read(inputs, start + chosen[:, None] * width + torch.arange(width, device=indices.device)))
        start, first = start + height * width, first + count
    return torch.cat(parts, 1).flatten() if interleave else torch.cat([part.flatten() for part in parts])
