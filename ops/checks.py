"""What makes a batch valid, and the errors that say where it is not."""

import json
from collections.abc import Sequence

import torch
from torch import Tensor

from recexport.ops.errors import InputError

# No tensor that a request makes us allocate has more elements: 4 GiB of float32.
MAX_ELEMENTS = 2**30
# Starts the message of an assertion that blames the batch.
BAD_BATCH = "bad batch: "
BAD_LOOKUP = BAD_BATCH + "a lookup has set the error word"
DOES_NOT_FIT = "the batch does not fit the model's shapes or indices: "


def require(holds: Tensor, otherwise: str) -> None:
    """Assert inside a graph. Back ends may reorder or defer this, so what follows must be safe without it."""
    torch._assert_async(holds.all(), BAD_BATCH + otherwise)


def first_true(mask: Tensor) -> int | None:
    return int(mask.flatten().nonzero()[0]) if mask.any() else None


def check_size(elements: int, what: str) -> None:
    if elements > MAX_ELEMENTS:
        raise InputError(f"{what} would hold {elements:,} elements, over the limit of {MAX_ELEMENTS:,}")


def check_partition(sizes: Tensor, total: int, what: str, whole: str) -> None:
    """Raise unless `sizes` cut `total` elements into consecutive runs."""
    # Bounding each size first keeps the sum from wrapping.
    if (at := first_true((sizes < 0) | (sizes > total))) is not None:
        raise InputError(f"{what} {int(sizes.flatten()[at])} at position {at} is outside [0, {total}]")
    if int(sizes.sum()) != total:
        raise InputError(f"the {what}s add up to {int(sizes.sum())}, but there are {total} {whole}")


def rows_per_key(lengths: Tensor, strides: Tensor | None) -> list[int]:
    return [lengths.shape[1]] * lengths.shape[0] if strides is None else strides.tolist()


def check_bags(keys: Sequence[str], count: int, lengths: Tensor, strides: Tensor | None) -> None:
    if strides is not None:
        check_partition(strides, lengths.numel(), "stride", "lengths")
    if (at := first_true((lengths < 0) | (lengths > count))) is not None:
        row, length = at, int(lengths.flatten()[at])
        for key, rows in zip(keys, rows_per_key(lengths, strides)):
            if row < rows:
                why = "is negative" if length < 0 else f"exceeds the batch's {count} ids"
                raise InputError(f"feature {key!r}: length {length} at row {row} {why}")
            row -= rows
    if int(lengths.sum()) != count:
        names = ", ".join(map(repr, keys[:8])) + (", ..." if len(keys) > 8 else "")
        raise InputError(f"the lengths of {names} add up to {int(lengths.sum())}, but there are {count} ids")


def check_inverse(keys: Sequence[str], inverse: Tensor, strides: Tensor) -> None:
    if (at := first_true((inverse < 0) | (inverse >= strides.to(inverse.device)[:, None]))) is not None:
        key, row = divmod(at, inverse.shape[1])
        raise InputError(
            f"feature {keys[key]!r}: inverse index {int(inverse[key, row])} at position {row} "
            f"is outside its {int(strides[key])} rows"
        )


def check_jagged(
    keys: Sequence[str], values: Tensor, lengths: Tensor, strides: Tensor | None, inverse: Tensor | None
) -> None:
    check_bags(keys, values.shape[0], lengths, strides)
    if inverse is not None and strides is not None:
        check_inverse(keys, inverse, strides)


@torch.library.custom_op("recexport::checked_lengths", mutates_args=())
def checked_lengths(
    values: Tensor, lengths: Tensor, strides: Tensor | None, inverse: Tensor | None, keys: str
) -> Tensor:
    """`lengths`, once they are known to describe `values`. `keys` is a JSON list, for the error."""
    check_jagged(json.loads(keys), values, lengths, strides, inverse)
    return lengths.clone(memory_format=torch.contiguous_format)


@checked_lengths.register_fake
def _(values: Tensor, lengths: Tensor, strides: Tensor | None, inverse: Tensor | None, keys: str) -> Tensor:
    return lengths.new_empty(lengths.shape)
