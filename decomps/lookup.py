"""Our lookups. Features whose tables share a storage matrix are looked up together."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recexport.decomps.jagged import as_size, checked_batch, run_at
from recexport.decomps.registry import decomposes
from recexport.ops import lookup  # noqa: F401
from recexport.ops.checks import require
from recexport.ops.segments import constant, ids_per_key, offsets_of, segment_positions, take
from recexport.ops.tables.formats import TORCH_INT8
from recexport.ops.tables.layout import Feature, Layout, Table, parse
from recexport.ops.tables.rows import first_row_of, good_ids, pool, pool_int8, pool_rows, read_rows
from recexport.ops.vbe import bags_of_samples


def _checked_ids(
    storage: list[Tensor], layout: Layout, table: Table, ids: Tensor, limit: Tensor | int, name: str
) -> tuple[Tensor, Tensor | None]:
    """Ids that are safe to read, and where bad ids are skipped, which ones were good."""
    ids = ids.long()
    good = good_ids(storage, table, ids, limit)
    if not layout.skip_bad_ids:
        require(good, f"an id of {name} is outside its table")
    return ids * good, good if layout.skip_bad_ids else None


def _named(features: Sequence[Feature]) -> str:
    """Keys by number, since back ends paste an assertion's message into generated code."""
    return f"key {features[0].key}" if len(features) == 1 else f"one of {len(features)} keys"


def feature_rows(storage: list[Tensor], layout: Layout, feature: Feature, ids: Tensor) -> Tensor:
    table = layout.tables[feature.table]
    ids, good = _checked_ids(storage, layout, table, ids, table.id_limit, _named([feature]))
    rows = read_rows(storage, table, ids).to(layout.dtype)
    return rows if good is None else torch.where(good[:, None], rows, 0.0)


@decomposes("recexport.row_lookup")
def row_lookup(storage: list[Tensor], layout: str, ids: Tensor) -> Tensor:
    parsed = parse(layout)
    return feature_rows(storage, parsed, parsed.features[0], ids.flatten()).view(*ids.shape, parsed.dims[0])


@decomposes("recexport.sequence_lookup")
def sequence_lookup(
    storage: list[Tensor], layout: str, ids: Tensor, lengths: Tensor, strides: Tensor | None
) -> list[Tensor]:
    parsed = parse(layout)
    lengths, strides, _ = checked_batch(ids, lengths, strides, None)
    counts = ids_per_key(lengths, strides)
    starts = offsets_of(counts)
    keys = dict.fromkeys(feature.key for feature in parsed.features)
    ids_of = {key: run_at(ids, starts[key], counts[key]) for key in keys}
    return [feature_rows(storage, parsed, feature, ids_of[feature.key]) for feature in parsed.features]


def _whole_storage(storage: list[Tensor], table: Table) -> Table | None:
    """The storage matrix that holds `table` as a table of its own, if plain row numbers reach into it."""
    shard, matrix = table.shards[0], storage[table.shards[0].storage]
    if len(table.shards) > 1 or table.pruning or table.padding_id is not None or matrix.dim() != 2:
        return None
    whole = dataclasses.replace(shard, offset=0, rows=matrix.shape[0], placement="")
    return dataclasses.replace(table, name="", rows=matrix.shape[0], shards=(whole,))


def _groups(storage: list[Tensor], layout: Layout) -> list[tuple[Table, list[int]]]:
    """Features that one kernel can pool, with the table that it reads. No key comes twice in a group."""
    groups: dict[tuple[Table, str, int], list[int]] = {}
    uses: dict[tuple[Table, str, int], int] = {}
    for index, feature in sorted(enumerate(layout.features), key=lambda entry: entry[1].key):
        table = layout.tables[feature.table]
        kind = (_whole_storage(storage, table) or table, feature.pooling)
        uses[(*kind, feature.key)] = use = uses.get((*kind, feature.key), -1) + 1
        groups.setdefault((*kind, use), []).append(index)
    return [(table, members) for (table, _, _), members in groups.items()]


def _pool(storage: list[Tensor], table: Table, pooling: str, ids: Tensor, bags: Tensor, weights: Any, good: Any) -> Any:
    matrix, home = storage[table.shards[0].storage], ids.device
    # The last bag takes any ids left over, as after a failed assertion. The kernels need that.
    offsets = torch.cat([offsets_of(bags)[:-1], bags.new_full([1], ids.shape[0])]).to(matrix.device)
    ids = ids.to(matrix.device)
    weights, good = (None if tensor is None else tensor.to(matrix.device) for tensor in (weights, good))
    if table.padding_id is not None:
        good = ids != table.padding_id if good is None else good & (ids != table.padding_id)
    kernel = pool_int8 if table.format == TORCH_INT8.name else pool if matrix.dtype == torch.float32 else None
    if kernel and good is None and pooling != "max" and _whole_storage(storage, table):
        pooled = kernel(matrix, ids, offsets, weights)
        return (pooled / offsets.diff().clamp(min=1)[:, None] if pooling == "mean" else pooled).to(home)
    return pool_rows(read_rows(storage, table, ids), offsets, weights, good, pooling).to(home)


def _repeated(numbers: Tensor, counts: Tensor, total: Any) -> Tensor:
    """`numbers.repeat_interleave(counts)`, as a running sum of the changes. No back end gathers as fast."""
    changes = numbers - torch.nn.functional.pad(numbers, (1, 0))[:-1]
    return counts.new_zeros(total + 1).scatter_add(0, offsets_of(counts)[:-1], changes).cumsum(0).narrow(0, 0, total)


def for_each_id(numbers: list[int], counts: Tensor, ids: Tensor) -> Tensor | int:
    """The number of each id's key."""
    return numbers[0] if len(set(numbers)) == 1 else _repeated(constant(numbers, ids), counts, ids.shape[0])


def _pool_group(
    storage: list[Tensor], layout: Layout, table: Table, features: list[Feature], batch: tuple[Any, ...]
) -> Tensor:
    """[batch, features * dim]"""
    ids, lengths, weights, strides, inverse, counts = batch
    keys = [feature.key for feature in features]
    places: Sequence[int] = range(len(layout.keys))
    if len(keys) < len(layout.keys) and ids.device.type == "cpu":
        # Keep this group's keys alone. On a GPU, reading the size costs more than pooling the others in vain.
        chosen, places = constant(keys, ids), keys
        starts, counts = offsets_of(counts).index_select(0, chosen), counts.index_select(0, chosen)
        total = as_size(counts.sum())
        index = torch.arange(total) + _repeated(starts - offsets_of(counts)[:-1], counts, total)
        ids, weights = ids.index_select(0, index), None if weights is None else weights.index_select(0, index)
        if strides is None:
            lengths = lengths.index_select(0, chosen)
        else:
            lengths = take(lengths, segment_positions(strides, chosen, as_size(strides[chosen].sum())))
            strides, inverse = strides[chosen], inverse.index_select(0, chosen)

    own = {feature.key: layout.tables[feature.table] for feature in features}
    bases = {key: first_row_of(own[key].shards[0]) if _whole_storage(storage, own[key]) else 0 for key in keys}
    if len(places) > len(keys):
        ids = ids * for_each_id([int(key in own) for key in places], counts, ids)
    limit = for_each_id([own.get(key, own[keys[0]]).id_limit for key in places], counts, ids)
    ids, good = _checked_ids(storage, layout, table, ids, limit, _named(features))
    if any(bases.values()):
        ids = ids + for_each_id([bases.get(key, bases[keys[0]]) for key in places], counts, ids)
    pooled = _pool(storage, table, features[0].pooling, ids, lengths.flatten(), weights, good)

    if strides is None:
        pooled = pooled.view(len(places), lengths.shape[1], table.dim).transpose(0, 1)
    else:
        pooled = take(pooled, bags_of_samples(strides, inverse).t())
    if len(places) > len(keys):
        pooled = pooled.index_select(1, constant(keys, ids))
    return pooled.to(layout.dtype).clone(memory_format=torch.contiguous_format).flatten(1)


@decomposes("recexport.pooled_lookup")
def pooled_lookup(
    storage: list[Tensor],
    layout: str,
    ids: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    strides: Tensor | None,
    inverse: Tensor | None,
) -> Tensor:
    parsed = parse(layout)
    lengths, strides, inverse = checked_batch(ids, lengths, strides, inverse)
    groups, batch = _groups(storage, parsed), (ids, lengths, weights, strides, inverse, ids_per_key(lengths, strides))
    parts = [_pool_group(storage, parsed, table, [parsed.features[i] for i in group], batch) for table, group in groups]
    pooled = parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    order, dims = [index for _, members in groups for index in members], parsed.dims
    if order == sorted(order):
        return pooled
    starts = dict(zip(order, itertools.accumulate((dims[index] for index in order), initial=0)))
    block = math.gcd(*dims)  # columns that move together
    blocks = [(starts[index] + column) // block for index, dim in enumerate(dims) for column in range(0, dim, block)]
    return pooled.view(pooled.shape[0], len(blocks), block).index_select(1, constant(blocks, ids)).flatten(1)
