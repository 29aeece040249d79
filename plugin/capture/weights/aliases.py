"""How a model's parameters and buffers relate to the graph's weights. `runtime/changes.py` has the record's meaning."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recexport.batch.schema import dtype_name
from recexport.capture.errors.diagnosis import paths_of
from recexport.capture.modules.sharded import Sharded
from recexport.capture.weights.caches import Cache, cached_numbers, caches_of
from recexport.internals import is_fake
from recexport.runtime.changes import checksum, is_bookkeeping, shard_by_shard, unwrapped

# Capture copies what this holds into a constant, so the graph depends on it without reading it.
_COPIED = "index_remapping_hash_table"


def _storage(tensor: Tensor) -> tuple[torch.device, int] | None:
    """None for a tensor whose memory is not its own, or is absent."""
    if hasattr(tensor, "local_shards"):
        return None
    if tensor.layout != torch.strided or tensor.is_meta or is_fake(tensor):
        return None
    try:
        return tensor.device, tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return None


def _bytes_spanned(tensor: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * bool(tensor.numel()))


def _overlap(first: Tensor, second: Tensor) -> bool:
    if (storage := _storage(first)) is None or storage != _storage(second):
        return False
    one, two = _bytes_spanned(first), _bytes_spanned(second)
    return max(one.start, two.start) < min(one.stop, two.stop)


def _place(tensor: Tensor, name: str, weight: Tensor) -> str | dict[str, Any] | None:
    """Where `tensor` is in a weight that it overlaps, or None if an update could not write it there."""
    own, whole = _bytes_spanned(tensor), _bytes_spanned(weight)
    if (own, tensor.dtype, tensor.shape, tensor.stride()) == (whole, weight.dtype, weight.shape, weight.stride()):
        return name
    # An offset counts the weight's elements, since NumPy holds some types in wider ones.
    offset, rest = divmod(own.start - whole.start, weight.itemsize)
    is_retyped = tensor.dtype != weight.dtype and torch.bfloat16 in (tensor.dtype, weight.dtype)
    if offset < 0 or own.stop > whole.stop or rest or is_retyped or not weight.is_contiguous():
        return None
    dtype = dtype_name(tensor.dtype)
    return {"weight": name, "offset": offset, "dtype": dtype, "shape": [*tensor.shape], "strides": [*tensor.stride()]}


def _state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The entries of a `state_dict`, without the hooks that may flush a cache or wait for other ranks."""
    for path, module in nn.Module.named_modules(model, remove_duplicate=False):
        if isinstance(module, Sharded):  # its hook only names views of its tables
            yield from shard_by_shard(module.state_dict(prefix=f"{path}." if path else ""))
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield from shard_by_shard({f"{path}.{name}" if path else name: tensor})


def _renamed_constants(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[tuple[str, str]]:
    """Each tensor attribute outside the `state_dict` that is a weight of another name, with that name."""
    by_memory = {(_storage(weight), weight.data_ptr()): name for name, weight in weights.items() if _storage(weight)}
    for module, path in paths_of(model).items():
        for attribute, held in (vars(module) | module._buffers).items():
            if type(held) is Tensor and _storage(held) and (name := f"{path}.{attribute}".lstrip(".")) not in weights:
                weight = by_memory.get((_storage(held), held.data_ptr()))
                if weight and _place(held, weight, weights[weight]) == weight:
                    yield name, weight


def _is_under(name: str, paths: set[str]) -> bool:
    return any(f"{name}.".startswith(f"{path}.") for path in paths)


def _may_feed(name: str, entry: Tensor, cache: Cache, cached: Tensor, is_read: bool) -> bool:
    """Whether an entry of the state may be what a cache was computed from.

    If the graph does not read the entry, a cache is the likeliest reason, so the default is then yes.
    """
    if _is_under(name, cache.sources):
        return True
    has_its_rows = cached.shape[:1] == entry.shape[:1]  # as when a script fills what the constructor only allocates
    if cached.is_floating_point() and (cache.is_given or (cache.may_be_given and has_its_rows)):
        return True
    return not is_read and (has_its_rows or not cache.is_built_once)


def _read_in(where: str) -> str:
    return f"the value read in {where}"


def _cached_entries(
    model: nn.Module,
    state: dict[str, Tensor],
    weights: dict[str, Tensor],
    aliases: dict[str, Any],
    frozen: Mapping[Tensor, str],
) -> dict[str, Any]:
    """The records of the weights, and of the unread entries, that a cache may have been computed from."""
    in_state = {None, *map(_storage, state.values())}
    # A cache that Python has read is in the graph as a branch or a number, which no update can replace.
    read = [
        (_read_in(where), cache.sources)
        for tensor, where in frozen.items()
        if _storage(tensor) not in in_state
        for cache in caches_of(model, {where: tensor}).values()
    ]
    caches = caches_of(model, {name: weight for name, weight in weights.items() if _storage(weight) not in in_state})
    checksum_of_cache = functools.cache(lambda name: checksum(weights[name]))
    in_numbers = functools.cache(lambda is_read: cached_numbers(model, likely_only=is_read))
    records: dict[str, Any] = {}
    for name, entry in state.items():
        if (alias := name if name in weights else aliases.get(name, False)) is False or is_bookkeeping(name):
            continue
        fed = [own for own, cache in caches.items() if _may_feed(name, entry, cache, weights[own], alias is not None)]
        cached_in: dict[str, int | None] = {own: checksum_of_cache(own) for own in fed}
        cached_in |= {own: None for own, sources in in_numbers(alias is not None).items() if _is_under(name, sources)}
        cached_in |= {own: None for own, sources in read if _is_under(name, sources)}
        if cached_in and alias is None:
            records[name] = {"checksum": checksum(entry), "cached_in": cached_in}
        elif cached_in:
            record = records.setdefault(alias["weight"] if isinstance(alias, dict) else alias, {"cached_in": {}})
            record["cached_in"] |= cached_in
    return records


def aliases_of(model: object, weights: dict[str, Tensor], frozen: Mapping[Tensor, str]) -> dict[str, Any]:
    """The schema's `state_dict`. An entry of the model's state that is left out is one that an update refuses.

    frozen: the tensors whose values the model's Python read while it was traced, and where.
    """
    if not isinstance(model, nn.Module):
        return {}
    sharing: dict[object, list[str]] = {}
    for name, weight in weights.items():
        sharing.setdefault(_storage(weight), []).append(name)
    aliases: dict[str, Any] = dict(_renamed_constants(model, weights))
    state = {name: unwrapped(held) for name, held in _state(model)}
    for name, tensor in state.items():
        if name in weights or (storage := _storage(tensor)) is None:
            continue
        overlapped = [other for other in sharing.get(storage, ()) if _overlap(tensor, weights[other])]
        if not overlapped and not (tensor.numel() and name.endswith(_COPIED)):
            aliases[name] = None
        elif len(overlapped) == 1 and (place := _place(tensor, overlapped[0], weights[overlapped[0]])):
            aliases[name] = place
    records = _cached_entries(model, state, weights, aliases, frozen)
    unread = {name: state[name] for name, alias in aliases.items() if alias is None}
    for source, where in frozen.items():
        parts = [part for _, part in shard_by_shard({"": source})]
        for name, tensor in (weights | unread).items():
            if any(_overlap(tensor, part) for part in parts):
                record = records.setdefault(name, {"checksum": checksum(tensor)} if name in unread else {})
                record.setdefault("cached_in", {})[_read_in(where)] = None
    return aliases | records
