"""The lookup operators. Their kernels here are the plain ones that define them; `native` has the fast ones.

`layout` is a `Layout` as JSON, over the tensors in `storage`. `lengths` is [keys, batch], or for a variable
batch flat, with each key's row count in `strides`. Each operator checks its own batch.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from recexport.ops.checks import check_jagged, check_size, first_true, rows_per_key
from recexport.ops.errors import InputError
from recexport.ops.gradients import register_lookup_gradient
from recexport.ops.padding import to_padded
from recexport.ops.segments import ids_per_key, offsets_of, segment_index
from recexport.ops.tables.layout import Feature, Layout, parse
from recexport.ops.tables.rows import good_ids, pool_rows, read_rows


def _read(storage: Sequence[Tensor], layout: Layout, feature: Feature, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `ids`, and which of the ids are in range. A bad id raises, or reads zeros with `skip_bad_ids`."""
    table = layout.tables[feature.table]
    good = good_ids(storage, table, ids.long(), table.id_limit)
    if (at := first_true(~good)) is None:
        return read_rows(storage, table, ids).to(layout.dtype), good
    if not layout.skip_bad_ids:
        raise bad_id(layout.keys[feature.key], f"table {table.name!r}", table.id_limit, at, int(ids[at]))
    rows = read_rows(storage, table, torch.where(good, ids, 0)).to(layout.dtype)
    return torch.where(good[:, None], rows, 0.0), good


def bad_id(key: str, table: str, limit: int, position: int, value: int) -> InputError:
    return InputError(f"feature {key!r}: id {value} at position {position} is outside {table}, of ids [0, {limit})")


def _spans(counts: list[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def _rows_read(storage: Sequence[Tensor], layout: Layout, feature: Feature, ids: Tensor) -> Tensor:
    """The rows of `ids`, with no gradient for the padding id's."""
    rows, _ = _read(storage, layout, feature, ids)
    padding_id = layout.tables[feature.table].padding_id
    return rows if padding_id is None else torch.where((ids == padding_id)[:, None], rows.detach(), rows)


def _pooled(
    storage: list[Tensor],
    layout: str,
    ids: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    strides: Tensor | None,
    inverse: Tensor | None,
) -> Tensor:
    """[batch, sum of dims]: each feature's bags, pooled, side by side."""
    parsed = parse(layout)
    check_jagged(parsed.keys, ids, lengths, strides, inverse)
    if weights is not None and weights.shape != ids.shape:
        raise InputError(f"there are {weights.numel()} weights for {ids.numel()} ids")
    check_size((lengths if inverse is None else inverse).shape[-1] * sum(parsed.dims), "the pooled embeddings")
    id_spans, bag_spans = _spans(ids_per_key(lengths, strides).tolist()), _spans(rows_per_key(lengths, strides))

    def columns() -> Iterator[Tensor]:
        for feature in parsed.features:
            span, padding_id = id_spans[feature.key], parsed.tables[feature.table].padding_id
            rows, counted = _read(storage, parsed, feature, ids[span])
            if padding_id is not None:
                counted = counted & (ids[span] != padding_id)
            offsets = offsets_of(lengths.flatten()[bag_spans[feature.key]])
            scale = None if weights is None else weights[span]
            pooled = pool_rows(rows, offsets, scale, None if counted.all() else counted, feature.pooling)
            yield pooled if inverse is None else pooled.index_select(0, inverse[feature.key])

    return torch.cat(list(columns()), 1)


pooled_lookup = torch.library.custom_op("recexport::pooled_lookup", _pooled, mutates_args=())


@pooled_lookup.register_fake
def _(
    storage: list[Tensor],
    layout: str,
    ids: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    strides: Tensor | None,
    inverse: Tensor | None,
) -> Tensor:
    parsed = parse(layout)
    return ids.new_empty((lengths if inverse is None else inverse).shape[-1], sum(parsed.dims), dtype=parsed.dtype)


def _sequences(
    storage: list[Tensor], layout: str, ids: Tensor, lengths: Tensor, strides: Tensor | None
) -> list[Tensor]:
    """For each feature, [its ids, dim]."""
    parsed = parse(layout)
    check_jagged(parsed.keys, ids, lengths, strides, None)
    check_size(ids.shape[0] * max(parsed.dims), "the sequence embeddings")
    spans = _spans(ids_per_key(lengths, strides).tolist())
    return [_rows_read(storage, parsed, feature, ids[spans[feature.key]]) for feature in parsed.features]


sequence_lookup = torch.library.custom_op("recexport::sequence_lookup", _sequences, mutates_args=())


@sequence_lookup.register_fake
def _(storage: list[Tensor], layout: str, ids: Tensor, lengths: Tensor, strides: Tensor | None) -> list[Tensor]:
    parsed, new_size = parse(layout), torch.library.get_ctx().new_dynamic_size
    counts = {key: new_size() for key in dict.fromkeys(feature.key for feature in parsed.features)}
    return [ids.new_empty(counts[f.key], dim, dtype=parsed.dtype) for f, dim in zip(parsed.features, parsed.dims)]


def _rows(storage: list[Tensor], layout: str, ids: Tensor) -> Tensor:
    """[*ids.shape, dim], for a layout of one feature."""
    parsed = parse(layout)
    check_size(ids.numel() * parsed.dims[0], "the embeddings")
    return _rows_read(storage, parsed, parsed.features[0], ids.flatten()).view(*ids.shape, parsed.dims[0])


row_lookup = torch.library.custom_op("recexport::row_lookup", _rows, mutates_args=())


@row_lookup.register_fake
def _(storage: list[Tensor], layout: str, ids: Tensor) -> Tensor:
    parsed = parse(layout)
    return ids.new_empty(*ids.shape, parsed.dims[0], dtype=parsed.dtype)


def _rows_by_sample(
    storage: list[Tensor],
    layout: str,
    ids: Tensor,
    lengths: Tensor,
    strides: Tensor | None,
    inverse: Tensor | None,
    feature: int,
) -> tuple[Tensor, Tensor]:
    """One feature's rows in the order of the samples, and how many each sample has."""
    parsed = parse(layout)
    check_jagged(parsed.keys, ids, lengths, strides, inverse)
    key, rows = parsed.features[feature].key, _sequences(storage, layout, ids, lengths, strides)[feature]
    own = lengths.flatten().split(rows_per_key(lengths, strides))[key]
    return (rows, own) if inverse is None else (rows[segment_index(rows, own, inverse[key])], own[inverse[key]])


@torch.library.custom_op("recexport::padded_lookup", mutates_args=())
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
    """[batch, width, dim]: one feature of a sequence lookup, padded. The ids of all its features are checked."""
    return to_padded(*_rows_by_sample(storage, layout, ids, lengths, strides, inverse, feature), width, padding)


@torch.library.custom_op("recexport::single_lookup", mutates_args=())
def single_lookup(
    storage: list[Tensor],
    layout: str,
    ids: Tensor,
    lengths: Tensor,
    strides: Tensor | None,
    inverse: Tensor | None,
    feature: int,
) -> Tensor:
    """[batch, dim]: one feature of a sequence lookup, which the model takes to have as many ids as samples.

    In a variable batch each sample must have exactly one, so that a row does not depend on the other samples.
    """
    rows, own = _rows_by_sample(storage, layout, ids, lengths, strides, inverse, feature)
    if rows.shape[0] != own.shape[0]:
        # This replaces an assertion of the traced graph, and so raises the same error.
        raise RuntimeError(f"Runtime assertion failed: there are {rows.shape[0]} ids for {own.shape[0]} samples")
    if inverse is not None and (at := first_true(own != 1)) is not None:
        raise InputError(f"the model takes one id for each sample, but sample {at} has {int(own[at])}")
    return rows.clone()


@padded_lookup.register_fake
@single_lookup.register_fake
def _(
    storage: list[Tensor],
    layout: str,
    ids: Tensor,
    lengths: Tensor,
    strides: Tensor | None,
    inverse: Tensor | None,
    feature: int,
    width: int | None = None,
    padding: float = 0.0,
) -> Tensor:
    parsed, batch = parse(layout), (lengths if inverse is None else inverse).shape[1]
    return ids.new_empty(batch, *([] if width is None else [width]), parsed.dims[feature], dtype=parsed.dtype)


def _joined(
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
    """`padded_lookup` of several features, side by side. Without a width, `single_lookup` of them."""
    lookup, options = (single_lookup, ()) if width is None else (padded_lookup, (width, padding))
    return torch.cat([lookup(storage, layout, ids, lengths, strides, inverse, at, *options) for at in features], -1)


joined_lookup = torch.library.custom_op("recexport::joined_lookup", _joined, mutates_args=())
joined_lookup.register_fake(_joined)

register_lookup_gradient(pooled_lookup, _pooled)
register_lookup_gradient(sequence_lookup, _sequences)
register_lookup_gradient(row_lookup, _rows)

# Each takes (storage, layout, ids, ...).
LOOKUPS = (
    torch.ops.recexport.pooled_lookup.default,
    torch.ops.recexport.sequence_lookup.default,
    torch.ops.recexport.row_lookup.default,
    torch.ops.recexport.padded_lookup.default,
    torch.ops.recexport.single_lookup.default,
)
