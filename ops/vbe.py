"""Variable-batch (VBE) operators.

`strides[k]` is the number of rows of key k, and `inverse[k, b]` is the row that it gives to sample b.
"""

import torch
from torch import Tensor

from recexport.ops.checks import check_inverse, check_jagged, check_partition, check_size, first_true
from recexport.ops.errors import InputError
from recexport.ops.padding import pad_runs
from recexport.ops.segments import offsets_of, segment_positions, take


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
