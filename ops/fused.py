"""What the fusing passes write into a graph for the native kernels. These plain forms define them.

They are functions, not operators, since such a graph is never traced again or saved.
"""

import torch
from torch import Tensor

from recexport.ops.checks import check_jagged
from recexport.ops.errors import InputError
from recexport.ops.lookup import sequence_lookup
from recexport.ops.padding import to_padded
from recexport.ops.segments import segment_index
from recexport.ops.tables.layout import parse
from recexport.ops.vbe import bags_of_samples


def key_lengths(ids: Tensor, lengths: Tensor, strides: Tensor | None, inverse: Tensor | None, key: int) -> Tensor:
    """Each sample's length of one key."""
    count = (lengths if strides is None else strides).shape[0]
    check_jagged([f"#{index}" for index in range(count)], ids, lengths, strides, inverse)
    return lengths[key] if strides is None or inverse is None else lengths[bags_of_samples(strides, inverse)[key]]


def _each_samples_rows(
    storage: list[Tensor],
    layout: str,
    ids: Tensor,
    lengths: Tensor,
    strides: Tensor | None,
    inverse: Tensor | None,
    feature: int,
) -> tuple[Tensor, Tensor]:
    key = parse(layout).features[feature].key
    rows, own = (
        sequence_lookup(storage, layout, ids, lengths, strides)[feature],
        key_lengths(ids, lengths, strides, inverse, key),
    )
    if strides is not None and inverse is not None:
        rows = rows[segment_index(rows, lengths.split(strides.tolist())[key], inverse[key])]
    return rows, own


def padded_lookup(
    storage: list[Tensor],
    layout: str,
    ids: Tensor,
    lengths: Tensor,
    strides: Tensor | None,
    inverse: Tensor | None,
    feature: int,
    width: int,
    padding: float,
) -> Tensor:
    """[batch, width, dim]: one feature of a sequence lookup, padded. The ids of all its features are checked."""
    return to_padded(*_each_samples_rows(storage, layout, ids, lengths, strides, inverse, feature), width, padding)


def single_lookup(
    storage: list[Tensor],
    layout: str,
    ids: Tensor,
    lengths: Tensor,
    strides: Tensor | None,
    inverse: Tensor | None,
    feature: int,
) -> Tensor:
    """[batch, dim]: one feature of a sequence lookup, which the model takes to have as many ids as samples."""
    rows, own = _each_samples_rows(storage, layout, ids, lengths, strides, inverse, feature)
    if rows.shape[0] != own.shape[0]:
        raise InputError(f"the model takes one id for each of {own.shape[0]} samples, but there are {rows.shape[0]}")
    return rows


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None, relu: bool, live: Tensor | None
) -> Tensor:
    """`x @ weight.T + bias + addend`. With `live`, only that many positions of each sample are defined."""
    result = torch.nn.functional.linear(x, weight, bias)
    result = result if addend is None else result + addend
    return result.relu() if relu else result


def dot_pairs(x: Tensor, firsts: Tensor, seconds: Tensor) -> Tensor:
    """[batch, pairs]: the dot products of these pairs of each sample's vectors."""
    return (x @ x.transpose(1, 2))[:, firsts, seconds]


def sum_product(a: Tensor, b: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return (a * b).sum(dims, keepdim)


def distinct_samples(inverse: Tensor, keys: list[int]) -> tuple[Tensor, Tensor]:
    """The inverse indices of one sample from each class that agrees on `keys`, and each sample's class."""
    classes, index = inverse[keys].unique(dim=1, return_inverse=True)
    samples = torch.arange(inverse.shape[1], device=inverse.device)
    return inverse[:, index.new_empty(classes.shape[1]).scatter_(0, index, samples)], index


def expand_rows(rows: Tensor, index: Tensor) -> Tensor:
    """What was computed for each class of samples, for each sample."""
    return rows.index_select(0, index)
