"""A jagged container's tensors as the request has them, for the C library to bring into the example's form."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from recexport.batch.conform import check_start
from recexport.batch.jagged import fields_of
from recexport.batch.schema import Port
from recexport.ops.errors import InputError
from recexport.ops.native.library import Handle, LibraryError
from recexport.ops.native.tensors import Refused, Spelled, caller, key_names

# What reading a malformed request raises. The reader in torch then says what is wrong with it.
NOT_TAKEN = (InputError, AttributeError, TypeError, IndexError)
Spell = Callable[[Any], list[Any]]


def _lengths(lengths: Any, offsets: Any, keys: Any, rows: int, own_rows: int) -> Spelled:
    """`rows` is the request's number of keys, and `own_rows` the schema's, or 0 where its lengths are flat."""
    if lengths is None:
        bags = offsets.numel() - 1
    else:
        bags = lengths.numel()
        if offsets is not None:
            check_start(offsets, "")  # the lengths may be a cache of these
    if bags < 0 or not rows:
        raise Refused("there are no bags")
    shape = (own_rows, bags // rows) if own_rows else (bags,)
    return Spelled(offsets if lengths is None else lengths, keys, lengths is None, shape)


@functools.lru_cache(maxsize=64)
def _one_bag_each(keys: int, samples: int) -> tuple[Tensor, Tensor]:
    """The strides and the inverse indices that make an ordinary batch a variable one."""
    return torch.full((keys,), samples, device="cpu"), torch.arange(samples, device="cpu").expand(keys, -1)


def spelled_jagged(ports: dict[str, Port]) -> Spell:
    def spell(jagged: Any) -> list[Any]:
        weights = jagged.weights_or_none()
        if (weights is not None) != ("weights" in ports) or not hasattr(jagged, "to_padded_dense"):
            raise Refused("it is unlike the example")
        lengths = _lengths(jagged.lengths_or_none(), jagged.offsets_or_none(), None, 1, 0)
        return [jagged.values(), lengths] if weights is None else [jagged.values(), weights, lengths]

    return spell


def spelled_kjt(ports: dict[str, Port]) -> Spell:
    keys, is_weighted, is_variable, has_inverse = (
        ports["values"].keys,
        *(role in ports for role in ("weights", "strides", "inverse")),
    )
    own_rows = 0 if is_variable else len(keys)

    def spell(kjt: Any) -> list[Any]:
        found, values, weights, lengths, offsets, strides, inverse = fields_of(kjt)
        bags = _lengths(lengths, offsets, None if found == keys else key_names(tuple(found)), len(found), own_rows)
        if is_variable and strides is None:
            if bags.shape[0] % len(found):
                raise Refused("the keys cannot share the lengths")
            strides, rows = _one_bag_each(len(found), bags.shape[0] // len(found))
            inverse = inverse or ((found, rows) if has_inverse else None)
        if (weights is not None, strides is not None, inverse is not None) != (is_weighted, is_variable, has_inverse):
            raise Refused("it is unlike the example")
        fields = [values, weights, bags] if is_weighted else [values, bags]
        if strides is not None:
            fields.append(strides)
        if inverse is not None:
            names = None if inverse[0] == keys else key_names(tuple(inverse[0]))
            fields.append(Spelled(inverse[1], names, False, inverse[1].shape))
        return fields

    return spell


def native_conformer(ports: dict[str, Port], on_bad_id: str) -> Callable[[Any], Sequence[Tensor] | None]:
    """A function from a KeyedJaggedTensor to its tensors in the example's form, or None if the library refuses it."""
    spell, count = spelled_kjt(ports), len(ports)

    @functools.cache
    def identity() -> Callable[..., Sequence[Tensor]]:
        outputs = [{"value": at, "dtype": port.dtype, "shape": [None]} for at, port in enumerate(ports.values())]
        function = {"inputs": count, "values": count, "batches": [], "calls": [], "outputs": outputs}
        plan = {"version": 1, "weights": [], "constants": [], "tables": [], "functions": [function]}
        schema = json.dumps(
            {"inputs": [*ports.values()], "outputs": [*ports.values()], "on_bad_id": on_bad_id}, default=vars
        )
        handle = Handle.of_plan(json.dumps(plan).encode(), b"", schema, [], None)
        return caller(handle, 0, outputs)

    def conform(kjt: Any) -> Sequence[Tensor] | None:
        try:
            fields = spell(kjt)
            return identity()(*fields) if type(fields[0]) is Tensor else None
        except (*NOT_TAKEN, LibraryError):
            return None

    return conform
