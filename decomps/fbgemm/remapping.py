"""FBGEMM's maps from ids to rows: zero-collision hashing, and pruning by array or by hash table."""

import torch
from torch import Tensor

from recexport.decomps.fbgemm import unsigned
from recexport.decomps.fbgemm.checks import checked_index, checked_offsets, feature_of_each, lengths_between, read
from recexport.decomps.jagged import limited_size
from recexport.decomps.registry import decomposes
from recexport.ops.checks import require
from recexport.ops.fbgemm.fakes import unsupported

_EMPTY = -1
_INT32_MAX = 2**31 - 1


def _probes(first: Tensor, size: Tensor, count: int) -> Tensor:
    """[ids, count]: the slots that linear probing visits, all at once since a graph has no loops."""
    return (first[:, None] + torch.arange(count, device=first.device)) % size[:, None]


def _steps_to(stop: Tensor) -> Tensor:
    """The first true column of each row, or the number of columns."""
    return (stop.long().cumsum(1) == 0).sum(1)


@decomposes("fbgemm.zero_collision_hash")
def zero_collision_hash(
    ids: Tensor,
    identities: Tensor,
    max_probe: int,
    circular_probe: bool = False,
    exp_hours: int = -1,
    readonly: bool = False,
    local_sizes: Tensor | None = None,
    offsets: Tensor | None = None,
    metadata: Tensor | None = None,
    output_on_uvm: bool = False,
    disable_fallback: bool = False,
    modulo_identity: bool = False,
    input_metadata: Tensor | None = None,
    eviction_threshold: int = -1,
    eviction_policy: int = 0,
    opt_in_prob: int = -1,
    num_reserved_slots: int = -1,
    opt_in_rands: Tensor | None = None,
    runtime_meta: Tensor | None = None,
) -> tuple[Tensor, None]:
    for option, given in {
        "readonly=False": not readonly,
        "circular_probe=False": not circular_probe,
        "_modulo_identity_DPRECATED=True": modulo_identity,
        "exp_hours": exp_hours != -1,
    }.items():
        if given:
            raise unsupported("zero_collision_hash", option)
    wide, reserved = ids.long(), 0 if opt_in_prob == -1 else num_reserved_slots
    sizes, starts = torch.zeros_like(wide) + identities.shape[0], torch.zeros_like(wide)
    if local_sizes is not None and offsets is not None:
        sizes, starts = local_sizes.long(), offsets.long()
    inside = (sizes > reserved) & (starts >= 0) & (starts <= identities.shape[0] - sizes)
    require(inside, "a bucket is outside the hash table")
    sizes = (sizes - reserved).clamp(min=1)

    hashed = unsigned.murmur3(wide)
    first = unsigned.divide(hashed, sizes)[1]
    identity = wide if ids.dtype == identities.dtype else wide.sign() * (wide.abs() % _INT32_MAX)
    held = read(identities, _probes(first, sizes, max_probe) + starts[:, None])[:, :, 0]
    steps = _steps_to(held == identity[:, None])
    missing: Tensor | int = -1
    if not disable_fallback:
        missing = starts + (sizes + unsigned.divide(hashed, reserved)[1] if reserved else first)
    return torch.where(steps < max_probe, starts + (first + steps) % sizes, missing), None


def _span_of_each(bounds: Tensor, total: int, table: Tensor) -> tuple[Tensor, Tensor]:
    """Where the map of each id's table starts, and its size. An empty map stands for a table that is not pruned."""
    bounds = checked_offsets(bounds, total)
    return read(bounds, table), read(lengths_between(bounds), table)


@decomposes("fbgemm.pruned_array_lookup_from_row_idx")
def pruned_rows(ids: Tensor, tables: Tensor, mapping: Tensor, bounds: Tensor) -> Tensor:
    starts, sizes = _span_of_each(bounds, mapping.shape[0], checked_index(tables, bounds.shape[0] - 1))
    require((sizes == 0) | ((ids >= 0) & (ids < sizes)), "an id is outside its pruned table")
    return torch.where(sizes == 0, ids, read(mapping, starts + ids).to(ids.dtype))


@decomposes("fbgemm.pruned_array_lookup")
def pruned_array_lookup(ids: Tensor, offsets: Tensor, mapping: Tensor, bounds: Tensor) -> Tensor:
    return pruned_rows(ids, feature_of_each(offsets, bounds.shape[0] - 1, ids.shape[0]), mapping, bounds)


def _longest_chain(keys: Tensor) -> Tensor:
    """The most slots that linear probing can pass: twice the longest run of full ones, since a probe may wrap."""
    empty = (keys == _EMPTY).long()
    return 2 * empty.new_zeros(keys.shape[0] + 1).scatter_add(0, empty.cumsum(0), 1 - empty).max()


@decomposes("fbgemm.pruned_hashmap_lookup")
def pruned_hashmap_lookup(ids: Tensor, offsets: Tensor, slots: Tensor, bounds: Tensor) -> Tensor:
    keys, rows = slots.unbind(1)
    starts, sizes = _span_of_each(bounds, slots.shape[0], feature_of_each(offsets, bounds.shape[0] - 1, ids.shape[0]))
    capacity, mix = sizes.clamp(min=1), unsigned.mix_64 if ids.dtype == torch.int64 else unsigned.mix_32
    first = unsigned.divide(mix(unsigned.as_unsigned(ids)), capacity)[1]
    probes = limited_size(_longest_chain(keys), ids.shape[0])
    held = read(keys, _probes(first, capacity, probes) + starts[:, None])
    slot = starts + (first + _steps_to((held == ids[:, None]) | (held == _EMPTY))) % capacity
    found = torch.where((read(keys, slot) == ids) & (ids != _EMPTY), read(rows, slot), _EMPTY)
    return torch.where(sizes == 0, ids, found.to(ids.dtype))
