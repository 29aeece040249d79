"""A KeyedJaggedTensor that enters a graph as it is, with no schema to have checked it first."""

import dataclasses
import json

import torch
from torchrec import KeyedJaggedTensor

from recexport.batch.jagged import INTEGERS, Bags, bags_of, fields_of
from recexport.capture.tracing.substitution import static, stock
from recexport.ops.errors import InputError

_unchecked_bags = stock(bags_of)


@static
def _as_json(*keys: str) -> str:
    return json.dumps(keys)


@static
def _refuse(why: str, *numbers: int) -> None:
    raise InputError(why.format(*numbers))


def _check_shapes(kjt: KeyedJaggedTensor) -> None:
    """Refuse fields whose shapes disagree. The conditions become guards, so they cost a good batch nothing."""
    keys, values, weights, lengths, offsets, strides, inverse = fields_of(kjt)
    bounds = offsets if lengths is None else lengths
    if bounds is None or (bounds.dtype not in INTEGERS and bounds.numel() > 0):
        return _refuse("the batch needs lengths or offsets of an integer type")
    if weights is not None and weights.shape[0] != values.shape[0]:
        _refuse("the batch has {} weights for {} ids", weights.shape[0], values.shape[0])
    rows = bounds.numel() - 1 if lengths is None else bounds.numel()
    if strides is None and rows % len(keys) != 0:
        _refuse("the batch has {} lengths, which its {} keys cannot share", rows, len(keys))
    if strides is not None and strides.shape[0] != len(keys):
        _refuse("the batch has {} strides for {} keys", strides.shape[0], len(keys))
    if inverse is not None and (inverse[1].dim() != 2 or inverse[1].shape[0] != len(inverse[0])):
        _refuse("the inverse indices of the batch must have one row for each of their {} keys", len(inverse[0]))


def checked_bags(kjt: KeyedJaggedTensor) -> Bags:
    """`bags_of`, with lengths that are known to describe the values."""
    if not kjt.keys():
        return _unchecked_bags(kjt)
    _check_shapes(kjt)
    values, weights, lengths, strides, inverse = _unchecked_bags(kjt)
    lengths = torch.ops.recexport.checked_lengths(values, lengths, strides, inverse, _as_json(*kjt.keys()))
    return Bags(values, weights, lengths, strides, inverse)


def holds_batch_of_one(value: object, depth: int = 4) -> bool:
    """Whether there is a KeyedJaggedTensor of one sample in `value`, or in the containers that it holds."""
    if isinstance(value, KeyedJaggedTensor):
        keys, _, _, lengths, offsets, _, inverse = fields_of(value)
        if inverse is not None:
            return inverse[1].shape[-1] == 1
        if lengths is not None:
            return lengths.numel() == len(keys)
        return offsets is not None and offsets.numel() == len(keys) + 1
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return depth > 0 and any(holds_batch_of_one(child, depth - 1) for child in children)
