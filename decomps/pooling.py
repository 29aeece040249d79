"""The pooled lookup. Features whose tables share a storage matrix are pooled together."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recexport.decomps.bags import CheckedBags, for_each_id, join_spans, of_keys, only_keys, runs_of_keys
from recexport.decomps.lookup import checked_ids, named, stacked_rows, whole_storage
from recexport.decomps.registry import decomposes
from recexport.ops.segments import constant, offsets_of, take
from recexport.ops.tables.formats import TORCH_INT8
from recexport.ops.tables.layout import Feature, Layout, Table, parse
from recexport.ops.tables.rows import first_row_of, pool, pool_int8, pool_rows, read_rows
from recexport.ops.vbe import bags_of_samples


def feature_groups(storage: list[Tensor], layout: Layout) -> list[tuple[Table, list[int]]]:
    """Features that one kernel can pool, with the table that it reads. No key comes twice in a group."""
    groups: dict[tuple[Table, str, int], list[int]] = {}
    uses: dict[tuple[Table, str, int], int] = {}
    for index, feature in sorted(enumerate(layout.features), key=lambda entry: entry[1].key):
        table = layout.tables[feature.table]
        kind = (whole_storage(storage, table) or table, feature.pooling)
        uses[(*kind, feature.key)] = use = uses.get((*kind, feature.key), -1) + 1
        groups.setdefault((*kind, use), []).append(index)
    return [(table, members) for (table, _, _), members in groups.items()]


def _first_columns(pooled: Tensor, dim: int) -> Tensor:
    """Drop the columns with which TORCH_INT8 pads its rows."""
    return pooled if pooled.shape[-1] == dim else pooled[..., :dim]


def _pool(
    storage: list[Tensor], table: Table, pooling: str, ids: Tensor, lengths: Tensor, weights: Any, good: Any
) -> Any:
    matrix, home = storage[table.shards[0].storage], ids.device
    # The last bag takes any ids left over, as after a failed assertion. The kernels need that.
    offsets = torch.cat([offsets_of(lengths)[:-1], lengths.new_full([1], ids.shape[0])]).to(matrix.device)
    ids = ids.to(matrix.device)
    weights, good = (None if tensor is None else tensor.to(matrix.device) for tensor in (weights, good))
    if table.padding_id is not None:
        good = ids != table.padding_id if good is None else good & (ids != table.padding_id)
    kernel = pool_int8 if table.format == TORCH_INT8.name else pool if matrix.dtype == torch.float32 else None
    if kernel and good is None and pooling != "max" and whole_storage(storage, table):
        pooled = _first_columns(kernel(matrix, ids, offsets, weights), table.dim)
        return (pooled / offsets.diff().clamp(min=1)[:, None] if pooling == "mean" else pooled).to(home)
    return pool_rows(read_rows(storage, table, ids), offsets, weights, good, pooling).to(home)


def _pool_group(
    storage: list[Tensor], layout: Layout, table: Table, features: list[Feature], bags: CheckedBags
) -> Tensor:
    """[batch, features * dim], for one of `feature_groups`."""
    keys = [feature.key for feature in features]
    places: Sequence[int] = range(len(layout.keys))
    if len(keys) < len(layout.keys) and bags.ids.device.type == "cpu":
        # On a GPU, reading the number of the group's ids costs more than pooling the others in vain.
        bags, places = only_keys(bags, keys), keys
    (ids, lengths, weights, strides, inverse), counts = bags, bags.counts()

    own = {feature.key: layout.tables[feature.table] for feature in features}
    bases = {key: first_row_of(own[key].shards[0]) if whole_storage(storage, own[key]) else 0 for key in keys}
    if len(places) > len(keys):
        ids = ids * for_each_id([int(key in own) for key in places], counts, ids)
    limit = for_each_id([own.get(key, own[keys[0]]).id_limit for key in places], counts, ids)
    ids, good = checked_ids(storage, layout, table, ids, limit, named(features))
    if any(bases.values()):
        ids = ids + for_each_id([bases.get(key, bases[keys[0]]) for key in places], counts, ids)
    pooled = _pool(storage, table, features[0].pooling, ids, lengths.flatten(), weights, good)

    if strides is None or inverse is None:
        pooled = pooled.view(len(places), lengths.shape[1], table.dim).transpose(0, 1)
    else:
        pooled = take(pooled, bags_of_samples(strides, inverse).t())
    if len(places) > len(keys):
        pooled = pooled.index_select(1, constant(keys, ids))
    return pooled.to(layout.dtype).clone(memory_format=torch.contiguous_format).flatten(1)


def _is_direct(storage: list[Tensor], layout: Layout, table: Table, features: list[Feature], ids: Tensor) -> bool:
    """Whether one of torch's CPU kernels pools this group straight from its matrix."""
    matrix = storage[table.shards[0].storage]
    has_kernel = table.format == TORCH_INT8.name or matrix.dtype == torch.float32
    is_plain = not layout.skip_bad_ids and features[0].pooling != "max" and whole_storage(storage, table) is not None
    return has_kernel and is_plain and matrix.device.type == ids.device.type == "cpu"


def _pool_directly(
    storage: list[Tensor], layout: Layout, table: Table, features: list[Feature], bags: CheckedBags, rows: Tensor
) -> Tensor:
    """A faster `_pool_group`, for a group that `_is_direct` accepts. `rows` are the ids as rows of its matrix."""
    keys, weights, starts, lengths = [feature.key for feature in features], bags.weights, bags.starts(), bags.lengths
    if len(keys) == len(layout.keys) and bags.strides is None:
        # The last bag takes any ids left over, as after a failed assertion. The kernels need that.
        offsets = torch.cat([starts.flatten(), starts.new_full([1], rows.shape[0])])
    else:
        if bags.strides is None:
            starts, lengths = of_keys(starts, keys), of_keys(lengths, keys)
        else:
            chosen = runs_of_keys(bags.strides, keys)
            # The spare bag is for the inverse indices of a batch that failed its checks.
            starts, lengths = (torch.nn.functional.pad(each[chosen], (0, 1)) for each in (starts, lengths))
        positions, offsets = join_spans(starts.flatten(), lengths.flatten())
        rows, weights = rows.index_select(0, positions), None if weights is None else weights.index_select(0, positions)
    kernel = pool_int8 if table.format == TORCH_INT8.name else pool
    pooled, is_mean = kernel(storage[table.shards[0].storage], rows, offsets, weights), features[0].pooling == "mean"
    if bags.strides is None or bags.inverse is None:
        pooled = _first_columns(pooled.view(len(keys), lengths.shape[1], pooled.shape[1]).transpose(0, 1), table.dim)
        pooled = pooled / lengths.t().clamp(min=1)[..., None] if is_mean else pooled
    else:
        pooled = _first_columns(pooled, table.dim)
        pooled = pooled / lengths.clamp(min=1)[:, None] if is_mean else pooled
        index = bags_of_samples(of_keys(bags.strides, keys), of_keys(bags.inverse, keys)).t()
        pooled = pooled[index.clone(memory_format=torch.contiguous_format).flatten()].view(*index.shape, table.dim)
    return pooled.to(layout.dtype).clone(memory_format=torch.contiguous_format).flatten(1)


def _in_feature_order(parts: list[Tensor], groups: list[tuple[Table, list[int]]], layout: Layout) -> Tensor:
    """Concatenate the groups' results, and put their columns in the order of the layout's features."""
    pooled = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    order, dims = [index for _, members in groups for index in members], layout.dims
    if order == sorted(order):
        return pooled
    starts = dict(zip(order, itertools.accumulate((dims[index] for index in order), initial=0)))
    block = math.gcd(*dims)  # columns that move together
    blocks = [(starts[index] + column) // block for index, dim in enumerate(dims) for column in range(0, dim, block)]
    return pooled.view(pooled.shape[0], len(blocks), block).index_select(1, constant(blocks, pooled)).flatten(1)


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
    parsed, bags = parse(layout), CheckedBags.checked(ids, lengths, weights, strides, inverse)
    groups = feature_groups(storage, parsed)
    members = [[parsed.features[index] for index in group] for _, group in groups]
    direct = [at for at, (table, _) in enumerate(groups) if _is_direct(storage, parsed, table, members[at], ids)]
    parts: dict[int, Tensor] = {}
    while direct:
        # Groups that have no key in common share one pass over the ids.
        taken: dict[int, Feature] = {}
        together = []
        for at in direct:
            if taken.keys().isdisjoint(feature.key for feature in members[at]):
                taken |= {feature.key: feature for feature in members[at]}
                together.append(at)
        rows = stacked_rows(parsed, list(taken.values()), bags)
        parts |= {at: _pool_directly(storage, parsed, groups[at][0], members[at], bags, rows) for at in together}
        direct = [at for at in direct if at not in parts]
    for at, (table, _) in enumerate(groups):
        if at not in parts:
            parts[at] = _pool_group(storage, parsed, table, members[at], bags)
    return _in_feature_order([parts[at] for at in sorted(parts)], groups, parsed)
