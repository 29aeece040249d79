"""The operators that give one entry for each sample of a jagged batch. The optimize stage writes them."""

import torch
from torch import Tensor

from recexport.decomps.jagged import checked_batch
from recexport.decomps.lookup import feature_rows, for_each_id
from recexport.decomps.registry import decomposes
from recexport.ops.checks import require
from recexport.ops.padding import pad_between
from recexport.ops.segments import ids_per_key, offsets_of, take
from recexport.ops.tables.layout import Layout, parse
from recexport.ops.tables.rows import read_rows
from recexport.ops.vbe import group_samples

_NO_LIMIT = 2**62


def _of_each_sample(by_bag: Tensor, strides: Tensor | None, inverse: Tensor | None, key: int) -> Tensor:
    """[batch]: for one key, the entry of each sample's bag. `by_bag` has the shape of the lengths."""
    if strides is None or inverse is None:
        return by_bag[key]
    return take(by_bag, inverse[key] + offsets_of(strides)[key])


def _safe_ids(layout: Layout, ids: Tensor, counts: Tensor) -> Tensor:
    """The ids as int64, asserted to be inside the tables of their keys, and 0 where they are not."""
    if layout.skip_bad_ids:
        return ids.long()
    limits = [_NO_LIMIT] * len(layout.keys)
    for feature in layout.features:
        limits[feature.key] = min(limits[feature.key], layout.tables[feature.table].id_limit)
    ids, limit = ids.long(), for_each_id(limits, counts, ids)
    good = (ids >= 0) & (ids < limit)
    require(good | (limit == _NO_LIMIT) if _NO_LIMIT in limits else good, "an id is outside its table")
    return ids * good


def _read(storage: list[Tensor], layout: Layout, feature: int, ids: Tensor) -> Tensor:
    table = layout.tables[layout.features[feature].table]
    if table.pruning or layout.skip_bad_ids:
        return feature_rows(storage, layout, layout.features[feature], ids)
    return read_rows(storage, table, ids).to(layout.dtype)


@decomposes("recexport.key_lengths")
def key_lengths(ids: Tensor, lengths: Tensor, strides: Tensor | None, inverse: Tensor | None, key: int) -> Tensor:
    return _of_each_sample(*checked_batch(ids, lengths, strides, inverse), key).to(lengths.dtype, copy=True)


@decomposes("recexport.padded_lookup")
def padded_lookup(
    storage: list[Tensor],
    layout: str,
    ids: Tensor,
    lengths: Tensor,
    strides: Tensor | None,
    inverse: Tensor | None,
    feature: int,
    width: int,
    padding: float,
) -> Tensor:
    parsed = parse(layout)
    lengths, strides, inverse = checked_batch(ids, lengths, strides, inverse)
    by_bag, key = (lengths, lengths.flatten().cumsum(0).view(lengths.shape)), parsed.features[feature].key
    own, ends = (_of_each_sample(entries, strides, inverse, key) for entries in by_bag)
    padded = pad_between(_safe_ids(parsed, ids, ids_per_key(lengths, strides)), ends - own, ends, width, 0)
    rows = _read(storage, parsed, feature, padded.flatten()).view(*padded.shape, parsed.dims[feature])
    return torch.where((torch.arange(width, device=ids.device) < own[:, None])[..., None], rows, padding)


@decomposes("recexport.single_lookup")
def single_lookup(
    storage: list[Tensor],
    layout: str,
    ids: Tensor,
    lengths: Tensor,
    strides: Tensor | None,
    inverse: Tensor | None,
    feature: int,
) -> Tensor:
    parsed = parse(layout)
    lengths, strides, inverse = checked_batch(ids, lengths, strides, inverse)
    key, counts = parsed.features[feature].key, ids_per_key(lengths, strides)
    if inverse is None:
        holds, places = counts[key] == lengths.shape[1], torch.arange(lengths.shape[1], device=ids.device)
        places = places + offsets_of(counts)[key]
    else:
        holds = _of_each_sample(lengths, strides, inverse, key) == 1
        places = _of_each_sample(lengths.cumsum(0), strides, inverse, key) - 1
    require(holds, f"the model takes one id of key {key} for each sample")
    return _read(storage, parsed, feature, take(_safe_ids(parsed, ids, counts), places) * holds)


decomposes("recexport.distinct_samples")(group_samples)
