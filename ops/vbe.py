"""Variable-batch (VBE) operators.

`strides[k]` is the number of rows of key k, and `inverse[k, b]` is the row that it gives to sample b.
"""

import torch
from torch import Tensor

from recexport.ops.checks import check_inverse, check_jagged, check_partition, check_size, first_true
from recexport.ops.errors import InputError
from recexport.ops.padding import pad_runs
from recexport.ops.segments import constant, offsets_of, segment_positions, take


def bags_of_samples(strides: Tensor, inverse: Tensor) -> Tensor:
    """[keys, batch]: where each sample's bag is among the flat lengths."""
    return inverse + offsets_of(strides.to(inverse.device))[:-1, None]


def _numbered(strides: Tensor) -> list[str]:
    return [f"#{index}" for index in range(strides.shape[0])]


@torch.library.custom_op("recexport::pad_vbe", mutates_args=())
def pad_vbe(lengths: Tensor, strides: Tensor, inverse: Tensor | None) -> Tensor:
    """[keys, batch] lengths, with empty bags after each key's own. Without `inverse`, up to the largest stride."""
    check_partition(strides, lengths.shape[0], "stride", "lengths")
    batch = int(strides.max()) if inverse is None else inverse.shape[1]
    if (key := first_true(strides > batch)) is not None:
        raise InputError(f"key #{key} has {int(strides[key])} rows, more than the batch's {batch}")
    if inverse is not None:
        check_inverse(_numbered(strides), inverse, strides)
    check_size(strides.shape[0] * batch, "the padded lengths")
    return pad_runs(lengths, strides.to(lengths.device), batch, 0)


@pad_vbe.register_fake
def _(lengths: Tensor, strides: Tensor, inverse: Tensor | None) -> Tensor:
    batch = torch.library.get_ctx().new_dynamic_size() if inverse is None else inverse.shape[1]
    return lengths.new_empty(strides.shape[0], batch)


@torch.library.custom_op("recexport::expand_vbe", mutates_args=())
def expand_vbe(values: Tensor, lengths: Tensor, strides: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    """The index into `values`, and the [keys, batch] lengths, that give each sample a copy of its bag."""
    check_jagged(_numbered(strides), values, lengths, strides, inverse)
    bags = bags_of_samples(strides, inverse)
    expanded = take(lengths, bags)
    total = int(expanded.sum())
    check_size(total, "the expanded batch")
    return segment_positions(lengths, bags.flatten(), total), expanded


@expand_vbe.register_fake
def _(values: Tensor, lengths: Tensor, strides: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    total = torch.library.get_ctx().new_dynamic_size()
    return lengths.new_empty(total, dtype=torch.int64), lengths.new_empty(inverse.shape)


@torch.library.custom_op("recexport::key_lengths", mutates_args=())
def key_lengths(ids: Tensor, lengths: Tensor, strides: Tensor | None, inverse: Tensor | None, key: int) -> Tensor:
    """[batch]: each sample's length of one key. The batch may be an ordinary one."""
    check_jagged(_numbered(lengths if strides is None else strides), ids, lengths, strides, inverse)
    if strides is None or inverse is None:
        return lengths[key].clone(memory_format=torch.contiguous_format)
    return lengths[bags_of_samples(strides, inverse)[key]]


@key_lengths.register_fake
def _(ids: Tensor, lengths: Tensor, strides: Tensor | None, inverse: Tensor | None, key: int) -> Tensor:
    return lengths.new_empty((lengths if inverse is None else inverse).shape[1])


def group_samples(inverse: Tensor, keys: list[int]) -> tuple[Tensor, Tensor]:
    """`distinct_samples` in ATen. A sample joins the first one that has its row of `keys[0]`, if all `keys` agree."""
    count, rows = inverse.shape[1], inverse.index_select(0, constant(keys, inverse))
    samples, bucket = torch.arange(count, device=inverse.device), rows[0].long().clamp(0, count - 1)
    first = torch.full_like(samples, count).scatter_reduce(0, bucket, samples, "amin").index_select(0, bucket)
    first = torch.where((rows.index_select(1, first) == rows).all(0), first, samples)
    is_first = first == samples
    chosen = is_first.nonzero().view(-1)
    torch._check(chosen.shape[0] >= 1)
    return inverse.index_select(1, chosen), (is_first.cumsum(0) - 1).index_select(0, first)


@torch.library.custom_op("recexport::distinct_samples", mutates_args=())
def distinct_samples(inverse: Tensor, keys: list[int]) -> tuple[Tensor, Tensor]:
    """Group the samples that have the same rows for `keys`.

    Returns the inverse indices of one sample from each group, and each sample's group. Equal samples may still land in
    two groups, which costs only time.

    """
    return group_samples(inverse, keys)


@distinct_samples.register_fake
def _(inverse: Tensor, keys: list[int]) -> tuple[Tensor, Tensor]:
    groups = torch.library.get_ctx().new_dynamic_size(min=1)
    return inverse.new_empty(inverse.shape[0], groups), inverse.new_empty(inverse.shape[1], dtype=torch.int64)
