"""Bringing a batch into the example's form: its key order, integer types, and lengths rather than offsets."""

from collections import Counter
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from recexport.batch.jagged import INTEGERS, Bags, fields_of, gathered
from recexport.batch.schema import Port
from recexport.ops.checks import check_bags, first_true
from recexport.ops.errors import InputError
from recexport.ops.segments import ids_per_key, offsets_of, segment_positions

if TYPE_CHECKING:
    from torchrec import JaggedTensor, KeyedJaggedTensor


def wrong_type(where: str, expected: str, value: object) -> InputError:
    return InputError(f"{where} must be {expected}, as at export; this {type(value).__name__} is not")


def _unfit(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor.long() < torch.iinfo(dtype).min) | (tensor.long() > torch.iinfo(dtype).max)


def converted(tensor: Tensor, port: Port, where: str) -> Tensor:
    """Cast a tensor to the port's type, or raise if that would change a value's meaning."""
    dtype = port.torch_dtype
    if tensor.dtype in INTEGERS and dtype in INTEGERS:
        if (at := first_true(_unfit(tensor, dtype))) is not None:
            raise InputError(f"{where}: {int(tensor.flatten()[at])} at position {at} does not fit {port.dtype}")
    elif tensor.dtype != dtype and tensor.numel() and not (port.role == "weights" and tensor.is_floating_point()):
        raise InputError(f"{where} must be {port.dtype}, not {tensor.dtype} (it starts with {tensor.flatten()[0]})")
    return tensor.to(dtype)


def conformed_ids(ids: Tensor, port: Port, where: str, skip: bool, counts: Tensor | None = None) -> Tensor:
    """Cast ids to the port's type. One that would wrap is a bad id. `counts` has the number of ids of each key."""
    if ids.dtype not in INTEGERS or port.torch_dtype not in INTEGERS:
        return converted(
            ids, port, f"{where} (the ids of {', '.join(map(repr, port.keys[:8]))})" if port.keys else where
        )
    unfit = _unfit(ids, port.torch_dtype)
    if skip and port.id_limits:
        ids = ids.masked_fill(unfit, -1)
    elif counts is not None and (at := first_true(unfit)) is not None:
        starts = offsets_of(counts)
        key = int((starts <= at).sum()) - 1
        raise InputError(
            f"feature {port.keys[key]!r}: id {int(ids[at])} at position {at - int(starts[key])} "
            f"does not fit {port.dtype}, the type of the ids at export"
        )
    return converted(ids, port, where)


def check_start(offsets: Tensor, where: str) -> None:
    if offsets.dim() != 1:
        raise InputError(f"{where}: the offsets have shape {list(offsets.shape)}, but must have one dimension")
    if offsets.numel() and (start := offsets[0].item()):
        raise InputError(f"{where}: the offsets start at {start}, not at 0")


def _lengths(lengths: Tensor | None, offsets: Tensor | None, where: str) -> Tensor:
    bounds = offsets if lengths is None else lengths
    if bounds is None or (bounds.numel() and bounds.dtype not in INTEGERS):
        raise InputError(f"{where} needs lengths or offsets of an integer type")
    if offsets is not None:
        check_start(offsets, where)
    return bounds.long().diff() if lengths is None else lengths.reshape(-1).long()


def _check_weights(values: Tensor, weights: Tensor | None, ports: dict[str, Port], where: str) -> None:
    if weights is None and "weights" in ports:
        raise InputError(f"{where} has no weights, but the program was exported with them")
    if weights is not None and "weights" not in ports:
        raise InputError(f"{where} has weights, but the program was exported without them")
    if weights is not None and weights.shape[:1] != values.shape[:1]:
        raise InputError(f"{where} has {weights.shape[0]} weights for {values.shape[0]} values")


def _in_port_types(bags: Bags, ports: dict[str, Port], where: str, skip: bool, counts: Tensor | None) -> list[Tensor]:
    ids = conformed_ids(bags.values, ports["values"], where, skip, counts)
    rest = [converted(getattr(bags, role), port, f"{where}.{role}") for role, port in ports.items() if role != "values"]
    return [tensor.contiguous() for tensor in (ids, *rest)]


def conformed_jagged(jagged: "JaggedTensor", ports: dict[str, Port], where: str, skip: bool) -> list[Tensor]:
    if not hasattr(jagged, "to_padded_dense"):
        raise wrong_type(where, "a JaggedTensor", jagged)
    lengths = _lengths(jagged.lengths_or_none(), jagged.offsets_or_none(), where)
    _check_weights(jagged.values(), jagged.weights_or_none(), ports, where)
    return _in_port_types(Bags(jagged.values(), jagged.weights_or_none(), lengths), ports, where, skip, None)


def _places(found: list[str], keys: list[str], unread: list[str], what: str) -> list[int]:
    """Where each of `keys` is in `found`. One that is absent and never read is placed just past the end."""
    place, copies = {key: index for index, key in enumerate(found)}, Counter(found)
    if list(found) == keys:
        return list(range(len(keys)))
    for key in keys:
        if copies[key] > 1:
            raise InputError(f"feature {key!r} is a duplicate key of {what}, at {found.index(key)} and {place[key]}")
        if key not in place and key not in unread:
            raise InputError(f"feature {key!r} is missing from {what}")
    return [place.get(key, len(found)) for key in keys]


def conformed_kjt(
    kjt: "KeyedJaggedTensor", keys: list[str], ports: dict[str, Port], where: str, skip: bool
) -> list[Tensor]:
    found, values, weights, lengths, offsets, strides, inverse = fields_of(kjt)
    for role, field in (("values", values), ("weights", weights), ("lengths", lengths), ("offsets", offsets)):
        if field is not None and not (isinstance(field, Tensor) and field.dim()):
            raise wrong_type(f"{where}.{role}", "a tensor of at least one dimension", field)
    lengths, unread = _lengths(lengths, offsets, where), ports["values"].unread_keys
    _check_weights(values, weights, ports, where)
    order = torch.tensor(_places(found, keys, unread, where), dtype=torch.int64, device=lengths.device)
    if (strides is not None and "strides" not in ports) or (inverse is not None and "inverse" not in ports):
        raise InputError(f"{where} is a variable batch unlike the example: export with one like it, or use expand_vbe")
    if strides is None:
        if lengths.shape[0] % max(len(found), 1):
            raise InputError(f"{where} has {lengths.shape[0]} lengths, which its {len(found)} keys cannot share")
        batch = lengths.shape[0] // max(len(found), 1)
        strides = lengths.new_full((len(found), 1), batch)
        inverse = inverse or (found, torch.arange(batch, device=lengths.device).expand(len(found), -1))
    strides = strides.sum(-1).to(lengths.device)
    if strides.shape != (len(found),):
        raise InputError(f"{where} has {strides.numel()} strides for {len(found)} keys")

    bags = Bags(values, weights, lengths, strides)
    if list(found) != keys:
        check_bags(found, values.shape[0], lengths, strides)
        bags = _selected(bags, order, 1 if "strides" in ports else lengths.shape[0] // max(len(found), 1))
    counts = ids_per_key(bags.lengths, bags.strides) if values.dtype != ports["values"].torch_dtype else None
    if counts is not None and first_true(_unfit(bags.values, torch.int32)) is not None:
        check_bags(keys, bags.values.shape[0], bags.lengths, bags.strides)
    if "strides" not in ports:
        bags = bags._replace(lengths=bags.lengths.view(len(keys), bags.lengths.shape[0] // max(len(keys), 1)))
    if "inverse" in ports:
        bags = bags._replace(inverse=_inverse(inverse, keys, unread, set(keys) - set(found), where))
    return _in_port_types(bags, ports, where, skip, counts)


def _selected(bags: Bags, order: Tensor, spare_rows: int) -> Bags:
    """Select the keys at `order`. The index past the last key stands for a key whose bags are all empty."""
    assert bags.strides is not None
    lengths = torch.cat([bags.lengths, bags.lengths.new_zeros(spare_rows)])
    strides = torch.cat([bags.strides, bags.strides.new_full((1,), spare_rows)])
    counts = ids_per_key(lengths, strides)
    values, weights = gathered(bags, segment_positions(counts, order, int(counts[order].sum())))
    return Bags(values, weights, lengths[segment_positions(strides, order, int(strides[order].sum()))], strides[order])


def _inverse(
    inverse: tuple[list[str], Tensor] | None, keys: list[str], unread: list[str], absent: set[str], where: str
) -> Tensor:
    if inverse is None:
        raise InputError(f"{where} has no inverse indices, but the program was exported with them")
    found, rows = inverse
    if rows.dim() != 2 or rows.shape[0] != len(found):
        raise InputError(f"the inverse indices of {where} have shape {list(rows.shape)} for {len(found)} keys")
    places = _places(found, keys, unread, f"the inverse indices of {where}")
    # TorchRec keeps the inverse indices of a key that it drops.
    places = [len(found) if key in absent else place for key, place in zip(keys, places)]
    return torch.cat([rows, rows.new_zeros(1, rows.shape[1])])[places]
