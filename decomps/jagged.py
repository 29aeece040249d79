"""Our operators on jagged tensors. Whatever the lengths hold, nothing here reads out of bounds."""

import math
from typing import Any

import torch
from torch import Tensor

from recexport.decomps.fbgemm.checks import checked_offsets, locate, starts_and_ends
from recexport.decomps.registry import decomposes
from recexport.ops.checks import MAX_ELEMENTS, require
from recexport.ops.padding import pad_between, pad_runs
from recexport.ops.segments import offsets_of, segment_positions, take
from recexport.ops.vbe import bags_of_samples


def as_size(count: Tensor) -> Any:
    """A one-element tensor as a size that is read on each call."""
    size = count.clamp(min=0).item()
    torch._check(size >= 0)
    return size


def limited_size(count: Tensor, elements_each: Any = 1) -> Any:
    """`as_size`, with an assertion that `count * elements_each` is within the limit on a result's size."""
    fits = count.long().clamp(0, MAX_ELEMENTS + 1) * elements_each <= MAX_ELEMENTS  # clamped, so as not to wrap
    require(fits, f"a result would hold more than {MAX_ELEMENTS} elements")
    return as_size(torch.where(fits, count, 0))


def partition(sizes: Tensor, total: Any, what: str = "lengths") -> Tensor:
    """`sizes` as int64, asserted to be non-negative and to sum to `total`. If they are not, they all become 0."""
    sizes = sizes.long()
    valid = ((sizes >= 0) & (sizes <= total)).all() & (sizes.flatten().sum() == total)
    require(valid, f"{what} are negative or do not add up")
    return sizes * valid


def checked_inverse(inverse: Tensor, strides: Tensor) -> Tensor:
    inside = (inverse >= 0) & (inverse < strides[:, None])
    require(inside, "an inverse index is outside its feature's rows")
    return inverse.long() * inside


def checked_batch(
    values: Tensor, lengths: Tensor, strides: Tensor | None, inverse: Tensor | None
) -> tuple[Tensor, Any, Any]:
    """The lengths, strides and inverse indices, as int64 on one device, and harmless if an assertion fails."""
    if strides is not None:
        strides = partition(strides.to(lengths.device), lengths.shape[0], "strides")
        inverse = None if inverse is None else checked_inverse(inverse, strides)
    return partition(lengths, values.shape[0]), strides, inverse


@decomposes("recexport.checked_lengths")
def checked_lengths(
    values: Tensor, lengths: Tensor, strides: Tensor | None, inverse: Tensor | None, keys: str
) -> Tensor:
    return checked_batch(values, lengths, strides, inverse)[0].to(lengths.dtype)


def run_at(values: Tensor, start: Tensor, length: Tensor) -> Tensor:
    """`values[start : start + length]`. A gather needs one data-dependent size, where a slice needs two."""
    return values.index_select(0, torch.arange(as_size(length), device=values.device) + start)


@decomposes("recexport.split_by_lengths")
def split_by_lengths(values: Tensor, lengths: Tensor) -> list[Tensor]:
    lengths = partition(lengths.to(values.device), values.shape[0])
    starts = offsets_of(lengths)
    return [run_at(values, starts[index], lengths[index]) for index in range(lengths.shape[0])]


@decomposes("recexport.segment_index")
def segment_index(values: Tensor, lengths: Tensor, indices: Tensor) -> Tensor:
    lengths = partition(lengths, values.shape[0])
    require((indices >= 0) & (indices < lengths.shape[0]), "an index is outside the segments")
    total = limited_size(take(lengths, indices).sum(), math.prod(values.shape[1:]))
    return segment_positions(lengths, indices, total)


@decomposes("recexport.to_padded")
def to_padded(values: Tensor, lengths: Tensor, width: Any, padding: float) -> Tensor:
    lengths = partition(lengths, values.shape[0])
    if width is None:
        width = limited_size(lengths.max(), lengths.shape[0] * math.prod(values.shape[1:]))
    return pad_runs(values, lengths, width, padding)


@decomposes("recexport.pad_by_offsets")
def pad_by_offsets(values: Tensor, offsets: Tensor, width: Any, padding: float) -> Tensor:
    return pad_between(values, *starts_and_ends(checked_offsets(offsets, values.shape[0])), width, padding)


@decomposes("recexport.unpad_by_offsets")
def unpad_by_offsets(dense: Tensor, offsets: Tensor, count: Any) -> Tensor:
    (runs, width), (run, position) = dense.shape[:2], locate(offsets, count)
    rows = dense.reshape(runs * width, *dense.shape[2:])
    return take(rows, torch.where((run < runs) & (position < width), run * width + position, runs * width))


@decomposes("recexport.pad_vbe")
def pad_vbe(lengths: Tensor, strides: Tensor, inverse: Tensor | None) -> Tensor:
    strides = partition(strides.to(lengths.device), lengths.shape[0], "strides")
    if inverse is None:
        return pad_runs(lengths, strides, limited_size(strides.max(), strides.shape[0]), 0)
    checked_inverse(inverse, strides)
    require(strides <= inverse.shape[1], "a feature has more rows than the batch")
    return pad_runs(lengths, strides, inverse.shape[1], 0)


@decomposes("recexport.expand_vbe")
def expand_vbe(values: Tensor, lengths: Tensor, strides: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    valid, strides, inverse = checked_batch(values, lengths, strides, inverse)
    bags = bags_of_samples(strides, inverse)
    expanded = take(valid, bags)
    return segment_positions(valid, bags.flatten(), limited_size(expanded.sum())), expanded.to(lengths.dtype)
