"""Lookups that give a row for each id, and the checks on ids that every lookup shares."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from recexport.decomps.bags import CheckedBags, from_firsts
from recexport.decomps.jagged import checked_batch, run_at
from recexport.decomps.registry import decomposes
from recexport.ops import lookup  # noqa: F401
from recexport.ops.checks import require
from recexport.ops.segments import ids_per_key, offsets_of
from recexport.ops.tables.layout import Feature, Layout, Table, parse
from recexport.ops.tables.rows import first_row_of, good_ids, read_rows


def checked_ids(
    storage: list[Tensor], layout: Layout, table: Table, ids: Tensor, limit: Tensor | int, name: str
) -> tuple[Tensor, Tensor | None]:
    """The ids with each bad one replaced by 0, and a mask of the good ones if the layout skips bad ids."""
    ids = ids.long()
    good = good_ids(storage, table, ids, limit)
    if not layout.skip_bad_ids:
        require(good, f"an id of {name} is outside its table")
    return ids * good, good if layout.skip_bad_ids else None


def named(features: Sequence[Feature]) -> str:
    """Name these features for an assertion. Keys go by number, since back ends paste the message into code."""
    return f"key {features[0].key}" if len(features) == 1 else f"one of {len(features)} keys"


def read_stacked(storage: list[Tensor], table: Table, ids: Tensor) -> Tensor:
    """`read_rows`, from the whole matrix that holds `table`. A runtime might copy a slice of it."""
    if (whole := gathered_storage(storage, table)) is None:
        return read_rows(storage, table, ids)
    return read_rows(storage, whole, ids + first if (first := first_row_of(table.shards[0])) else ids)


def feature_rows(storage: list[Tensor], layout: Layout, feature: Feature, ids: Tensor) -> Tensor:
    table = layout.tables[feature.table]
    ids, good = checked_ids(storage, layout, table, ids, table.id_limit, named([feature]))
    rows = read_stacked(storage, table, ids).to(layout.dtype)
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


def whole_storage(storage: list[Tensor], table: Table) -> Table | None:
    """Describe the whole matrix that `table` is stacked in as one table. None if an id needs more than an offset."""
    shard, matrix = table.shards[0], storage[table.shards[0].storage]
    if len(table.shards) > 1 or table.pruning or table.padding_id is not None or matrix.dim() != 2:
        return None
    whole = dataclasses.replace(shard, offset=0, rows=matrix.shape[0], placement="")
    return dataclasses.replace(table, name="", rows=matrix.shape[0], shards=(whole,))


def gathered_storage(storage: list[Tensor], table: Table) -> Table | None:
    """`whole_storage` for a lookup that does not pool, and so reads the padding id's row like any other."""
    return whole_storage(storage, dataclasses.replace(table, padding_id=None))


def stacked_rows(layout: Layout, features: Sequence[Feature], bags: CheckedBags) -> Tensor:
    """Each id as a row of the matrix that holds its table, once asserted to be inside that table.

    `features` have different keys and tables of one shard. The result is meaningless at the ids of other keys.
    """
    own = {feature.key: layout.tables[feature.table] for feature in features}
    keys, ids, firsts = range(len(layout.keys)), bags.ids.long(), bags.firsts()
    limit = from_firsts([own[key].id_limit if key in own else 0 for key in keys], firsts, ids)
    good = (ids >= 0) & (ids < limit)
    if len(own) == len(keys):
        holds = good
    elif all(table.id_limit for table in own.values()):
        holds = good | (limit == 0)
    else:
        holds = good | (from_firsts([int(key in own) for key in keys], firsts, ids) == 0)
    require(holds, f"an id of {named(features)} is outside its table")
    bases = [first_row_of(own.get(key, own[features[0].key]).shards[0]) for key in keys]
    return ids * good + from_firsts(bases, firsts, ids) if any(bases) else ids * good
