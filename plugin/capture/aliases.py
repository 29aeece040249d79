"""How a model's parameters and buffers relate to the graph's weights. `runtime/changes.py` has the record's meaning."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from recexport.batch.schema import dtype_name
from recexport.capture.modules.sharded import Sharded
from recexport.internals import is_fake
from recexport.runtime.changes import shard_by_shard, unwrapped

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
                yield f"{path}.{name}" if path else name, tensor


def aliases_of(model: object, weights: dict[str, Tensor]) -> dict[str, Any]:
    """The schema's `state_dict`. An entry of the model's state that is left out is one that an update refuses."""
    if not isinstance(model, nn.Module):
        return {}
    sharing: dict[object, list[str]] = {}
    for name, weight in weights.items():
        sharing.setdefault(_storage(weight), []).append(name)
    aliases: dict[str, Any] = {}
    for name, held in _state(model):
        if name in weights or (storage := _storage(tensor := unwrapped(held))) is None:
            continue
        own = _bytes_spanned(tensor)
        spans = {other: _bytes_spanned(weights[other]) for other in sharing.get(storage, ())}
        overlapped = [other for other, span in spans.items() if max(own.start, span.start) < min(own.stop, span.stop)]
        if not overlapped and not (own and name.endswith(_COPIED)):
            aliases[name] = None
        elif len(overlapped) == 1 and (place := _place(tensor, overlapped[0], weights[overlapped[0]])):
            aliases[name] = place
    return aliases
