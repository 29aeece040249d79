"""The operators that give one entry for each sample of a jagged batch. The optimize stage writes them."""

import torch
from torch import Tensor

from recexport.decomps.bags import CheckedBags, for_each_id, of_keys
from recexport.decomps.jagged import checked_batch
from recexport.decomps.lookup import feature_rows, gathered_storage, read_stacked, stacked_rows
from recexport.decomps.registry import decomposes
from recexport.ops.checks import require
from recexport.ops.padding import pad_between
from recexport.ops.segments import ids_per_key, offsets_of, take
from recexport.ops.tables.layout import Layout, Table, parse
from recexport.ops.tables.rows import read_rows
from recexport.ops.vbe import bags_of_samples, group_samples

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
    return read_stacked(storage, table, ids).to(layout.dtype)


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


def _matrix_of(storage: list[Tensor], layout: Layout, feature: int) -> Table | None:
    return gathered_storage(storage, layout.tables[layout.features[feature].table])


def can_join(storage: list[Tensor], layout: Layout) -> bool:
    """Whether `joined_lookup` can read the features of this layout."""
    keys = {each.key for each in layout.features}
    plain = all(_matrix_of(storage, layout, each) for each in range(len(layout.features)))
    return plain and len(keys) == len(layout.features) and not layout.skip_bad_ids


@decomposes("recexport.joined_lookup")
def joined_lookup(
    storage: list[Tensor],
    layout: str,
    ids: Tensor,
    lengths: Tensor,
    strides: Tensor | None,
    inverse: Tensor | None,
    features: list[int],
    width: int | None,
    padding: float,
) -> Tensor:
    """One gather. The features' tables must share a matrix, and the layout must pass `can_join`."""
    parsed = parse(layout)
    _, lengths, _, strides, inverse = batch = CheckedBags.checked(ids, lengths, None, strides, inverse)
    keys, matrix = [parsed.features[feature].key for feature in features], _matrix_of(storage, parsed, features[0])
    assert matrix is not None
    # Positions count from 1, and 0 stands for no id.
    rows = torch.nn.functional.pad(stacked_rows(parsed, parsed.features, batch), (1, 0))
    starts = batch.starts()
    if strides is None or inverse is None:
        starts, own = of_keys(starts, keys), of_keys(lengths, keys)
    else:
        bags = of_keys(bags_of_samples(strides, inverse), keys)
        starts, own = take(starts, bags), take(lengths, bags)
    if width is not None:
        steps = torch.arange(1, width + 1, device=ids.device)
        present, positions = steps <= own[..., None], starts[..., None] + steps
    elif inverse is None:
        present = starts[:, -1:] + own[:, -1:] - starts[:, :1] == lengths.shape[1]
        positions = starts[:, :1] + torch.arange(1, lengths.shape[1] + 1, device=ids.device)
    else:
        present, positions = own == 1, starts + 1
    if width is None:
        require(present, f"the model takes one id of each of {len(keys)} keys for each sample")
    positions = (positions * present).movedim(0, -1).clone(memory_format=torch.contiguous_format)
    found = read_rows(storage, matrix, rows[positions.flatten()]).to(parsed.dtype)
    found = found.view(*positions.shape, matrix.dim)
    return (found if width is None else torch.where((positions > 0)[..., None], found, padding)).flatten(-2)


decomposes("recexport.distinct_samples")(group_samples)
