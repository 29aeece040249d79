"""Offsets and id counts of a jagged batch, for each key. They stay in tensors, so a GPU never waits for them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from recexport.decomps.jagged import as_size, checked_batch
from recexport.ops.segments import constant, ids_per_key, offsets_of

aten = torch.ops.aten


def _repeated(numbers: Tensor, firsts: Tensor, total: Any) -> Tensor:
    """A vector of `total` entries that holds `numbers[i]` from index `firsts[i]` on. A cumsum beats a gather here."""
    changes = numbers - torch.nn.functional.pad(numbers, (1, 0))[:-1]
    return firsts.new_zeros(total + 1).scatter_add(0, firsts, changes).cumsum(0).narrow(0, 0, total)


def for_each_id(numbers: list[int], counts: Tensor, ids: Tensor) -> Tensor | int:
    """`numbers[key]` for each id, where a key has `counts[key]` ids. It is one int if all are the same."""
    return from_firsts(numbers, offsets_of(counts)[:-1], ids)


def from_firsts(numbers: list[int], firsts: Tensor, ids: Tensor) -> Tensor | int:
    """`for_each_id`, given where each key's ids start."""
    return numbers[0] if len(set(numbers)) == 1 else _repeated(constant(numbers, ids), firsts, ids.shape[0])


class CheckedBags(NamedTuple):
    """A jagged batch whose lengths have been checked."""

    ids: Tensor
    lengths: Tensor
    weights: Tensor | None
    strides: Tensor | None
    inverse: Tensor | None

    @staticmethod
    def checked(
        ids: Tensor, lengths: Tensor, weights: Tensor | None, strides: Tensor | None, inverse: Tensor | None
    ) -> "CheckedBags":
        lengths, strides, inverse = checked_batch(ids, lengths, strides, inverse)
        return CheckedBags(ids, lengths, weights, strides, inverse)

    def offsets(self) -> Tensor:
        return offsets_of(self.lengths.flatten())

    def starts(self) -> Tensor:
        """Where each bag's ids start, in the shape of the lengths."""
        return self.offsets()[:-1].view(self.lengths.shape)

    def firsts(self) -> Tensor:
        """Where each key's ids start."""
        if self.strides is not None:
            return self.offsets()[offsets_of(self.strides)[:-1]]
        return self.offsets()[torch.arange(self.lengths.shape[0], device=self.ids.device) * self.lengths.shape[1]]

    def counts(self) -> Tensor:
        """How many ids each key has."""
        return ids_per_key(self.lengths, self.strides)


def of_keys(by_key: Tensor, keys: list[int]) -> Tensor:
    """`by_key[keys]`"""
    if keys == list(range(keys[0], keys[-1] + 1)):
        return by_key.narrow(0, keys[0], len(keys))
    return by_key[constant(keys, by_key)]


def runs_of_keys(counts: Tensor, keys: list[int]) -> Tensor:
    """The positions of the elements of these keys, in a tensor that has `counts[key]` elements for each key."""
    chosen, starts = of_keys(counts, keys), of_keys(offsets_of(counts), keys)
    total, firsts = as_size(chosen.sum()), offsets_of(chosen)[:-1]
    adjacent = keys == list(range(keys[0], keys[-1] + 1))
    shifts = starts[0] if adjacent else _repeated(starts - firsts, firsts, total)
    return torch.arange(total, device=counts.device) + shifts


def only_keys(bags: CheckedBags, keys: list[int]) -> CheckedBags:
    """The batch with only these keys."""
    index = runs_of_keys(bags.counts(), keys)
    ids, weights = (
        bags.ids.index_select(0, index),
        None if bags.weights is None else bags.weights.index_select(0, index),
    )
    if bags.strides is None or bags.inverse is None:
        return CheckedBags(ids, of_keys(bags.lengths, keys), weights, None, None)
    lengths = bags.lengths.index_select(0, runs_of_keys(bags.strides, keys))
    return CheckedBags(ids, lengths, weights, of_keys(bags.strides, keys), of_keys(bags.inverse, keys))


def join_spans(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The concatenation of `arange(start, start + length)` for each span, and each span's offset in that.

    `passes.tables.bags` matches these calls.
    """
    ends, total = lengths.cumsum(0), as_size(lengths.sum())
    jumps = starts - aten.constant_pad_nd.default(starts + lengths, [1, -1], 1)
    steps = lengths.new_ones(total + 1).scatter_add(0, ends - lengths, jumps)
    return aten.slice.Tensor(steps.cumsum(0), 0, 0, total), aten.constant_pad_nd.default(ends, [1, 0], 0)
