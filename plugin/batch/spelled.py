"""Takes the tensors out of TorchRec's jagged containers, in whatever key order and types the request has them.

The C library converts them to the schema's form. Only what it cannot see is checked here: which fields are present.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recexport.batch.jagged import fields_of
from recexport.batch.schema import Port
from recexport.ops.errors import InputError
from recexport.ops.native.tensors import KeyNames, Spelled, key_names

# Appends an argument's tensors to a list, one for each of its ports. Each is a Tensor or a Spelled.
Read = Callable[[Any, list[Any]], None]


def wrong_type(where: str, expected: str, value: object) -> InputError:
    return InputError(f"{where} must be {expected}, as at export; this {type(value).__name__} is not")


def _weights_differ(where: str, was_weighted: bool) -> InputError:
    has, had = ("no weights", "with") if was_weighted else ("weights", "without")
    return InputError(f"{where} has {has}, but the program was exported {had} them")


def _lengths(lengths: Any, offsets: Any, keys: KeyNames | None, rows: int, own_rows: int | None) -> Spelled:
    """`rows` is the request's number of keys, and `own_rows` the schema's, or None where its lengths are flat."""
    if lengths is None:
        bags = max(offsets.numel() - 1, 0)
    else:
        bags = (lengths := lengths if lengths.dim() == 1 else lengths.reshape(-1)).numel()
        if offsets is not None and offsets.is_cpu and offsets.numel() and offsets.flatten()[0].item():
            lengths = None  # they may be a cache of these offsets, which the library must then see and refuse
    shape = (bags,) if own_rows is None else (own_rows, bags // (rows or 1))
    return Spelled(offsets if lengths is None else lengths, keys, lengths is None, shape)


def jagged_reader(ports: dict[str, Port], where: str) -> Read:
    is_weighted = "weights" in ports

    def read(jagged: Any, flat: list[Any]) -> None:
        if not hasattr(jagged, "to_padded_dense"):
            raise wrong_type(where, "a JaggedTensor", jagged)
        if ((weights := jagged.weights_or_none()) is not None) != is_weighted:
            raise _weights_differ(where, is_weighted)
        lengths = _lengths(jagged.lengths_or_none(), jagged.offsets_or_none(), None, 1, None)
        flat += (jagged.values(), weights, lengths) if is_weighted else (jagged.values(), lengths)

    return read


def keyed_jagged_reader(ports: dict[str, Port], where: str) -> Read:
    keys, is_weighted = ports["values"].keys, "weights" in ports
    is_variable, has_inverse = "strides" in ports, "inverse" in ports
    own_rows = len(keys) if len(ports["lengths"].shape) == 2 else None

    def as_variable(found: list[str], bags: Spelled) -> tuple[Tensor, tuple[list[str], Tensor] | None]:
        """The strides and the inverse indices that give each sample of an ordinary batch its own bags."""
        samples, rest = divmod(bags.shape[0], len(found) or 1)
        if rest:
            raise InputError(f"{where} has {bags.shape[0]} lengths, which its {len(found)} keys cannot share")
        strides = bags.tensor.new_full((len(found), 1), samples, dtype=ports["strides"].torch_dtype)
        if not has_inverse:
            return strides, None
        rows = torch.arange(samples, dtype=ports["inverse"].torch_dtype, device=strides.device)
        return strides, (found, rows.expand(len(found), -1).contiguous())

    def read(kjt: Any, flat: list[Any]) -> None:
        try:
            found, values, weights, lengths, offsets, strides, inverse = fields_of(kjt)
            names = None if found == keys else key_names(tuple(found))
            bags = _lengths(lengths, offsets, names, len(found), own_rows)
        except (AttributeError, TypeError):
            raise wrong_type(where, "a KeyedJaggedTensor of tensors, with lengths or offsets", kjt) from None
        if (weights is not None) != is_weighted:
            raise _weights_differ(where, is_weighted)
        if (strides is not None and not is_variable) or (inverse is not None and not has_inverse):
            cure = "export with one like it, or use expand_vbe"
            raise InputError(f"{where} is a variable batch unlike the example: {cure}")
        flat += (values, weights, bags) if is_weighted else (values, bags)
        if not is_variable:
            return
        if strides is None:
            strides, in_order = as_variable(found, bags)
            inverse = inverse or in_order
        flat.append(strides if strides.numel() == len(found) else strides.sum(-1))  # a column for each rank
        if has_inverse:
            if inverse is None:
                raise InputError(f"{where} has no inverse indices, but the program was exported with them")
            names, rows = None if inverse[0] == keys else key_names(tuple(inverse[0])), inverse[1]
            flat.append(rows if names is None else Spelled(rows, names, False, rows.shape))

    return read
