"""A KeyedJaggedTensor's tensors, in the form that our operators take. TorchRec's private fields are read here.

Everything traces. Nothing reads or fills a cache, so a trace does not depend on what the caller computed before.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from recexport.ops.checks import require
from recexport.ops.segments import constant, take

if TYPE_CHECKING:
    from torchrec import JaggedTensor, KeyedJaggedTensor

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)  # what ids and lengths may be


class Bags(NamedTuple):
    """A jagged batch. `lengths` is [keys, batch], or flat with `strides`. `inverse` has its rows in key order."""

    values: Tensor
    weights: Tensor | None
    lengths: Tensor
    strides: Tensor | None = None
    inverse: Tensor | None = None


class StoredFields(NamedTuple):
    """A KeyedJaggedTensor's fields, as it stores them."""

    keys: list[str]
    values: Tensor
    weights: Tensor | None
    lengths: Tensor | None
    offsets: Tensor | None
    strides: Tensor | None  # [keys, ranks]
    inverse: tuple[list[str], Tensor] | None  # the inverse indices, after their own keys


def fields_of(kjt: "KeyedJaggedTensor") -> StoredFields:
    strides, inverse = kjt._stride_per_key_per_rank, kjt._inverse_indices
    return StoredFields(kjt._keys, kjt._values, kjt._weights, kjt._lengths, kjt._offsets, strides, inverse)


def lengths_between(offsets: Tensor) -> Tensor:
    require(offsets[:1] == 0, "offsets do not start at 0")
    return offsets.diff()


def flat_lengths(jagged: "JaggedTensor | KeyedJaggedTensor") -> Tensor:
    return lengths_between(jagged._offsets) if jagged._lengths is None else jagged._lengths


def is_variable(kjt: "KeyedJaggedTensor") -> bool:
    return kjt._stride_per_key_per_rank is not None or kjt._inverse_indices is not None


def _in_key_order(keys: list[str], inverse_keys: list[str], inverse: Tensor) -> Tensor:
    if list(inverse_keys) == list(keys):
        return inverse
    # A key without inverse indices cannot be pooled. `take` gives it zeros.
    rows = [inverse_keys.index(key) if key in inverse_keys else len(inverse_keys) for key in keys]
    return take(inverse, constant(rows, inverse))


def bags_of(kjt: "KeyedJaggedTensor") -> Bags:
    keys, values, weights, _, _, strides, inverse = fields_of(kjt)
    lengths = flat_lengths(kjt)
    if not is_variable(kjt):
        return Bags(values, weights, lengths.reshape(len(keys), -1) if keys else lengths.reshape(0, 0))
    if strides is None:
        strides = torch.ones_like(lengths).reshape(len(keys), -1).sum(1)
    else:
        strides = strides.reshape(len(keys)) if strides.shape[1] == 1 else strides.sum(1)
    return Bags(
        values, weights, lengths.reshape(-1), strides, None if inverse is None else _in_key_order(keys, *inverse)
    )


def keyed(keys: list[str], bags: Bags) -> "KeyedJaggedTensor":
    from torchrec import KeyedJaggedTensor

    return KeyedJaggedTensor(
        keys=list(keys),
        values=bags.values,
        weights=bags.weights,
        lengths=bags.lengths.reshape(-1),
        stride_per_key_per_rank=None if bags.strides is None else bags.strides.reshape(len(keys), 1),
        inverse_indices=None if bags.inverse is None else (list(keys), bags.inverse),
    )


def gathered(bags: Bags, index: Tensor) -> tuple[Tensor, Tensor | None]:
    """The values and weights at `index`."""
    return bags.values.index_select(0, index), None if bags.weights is None else bags.weights.index_select(0, index)
