"""Lookups, lengths, and the expansion of shared rows: the operators that give a region its rows."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import fx

from recexport.backends.native.lower.tiles.region import RegionWriter
from recexport.backends.native.lower.tiles.registry import lowers
from recexport.backends.native.plan import steps
from recexport.backends.native.plan.tables import why_not_native
from recexport.backends.native.plan.views import View, unmerged
from recexport.ir.lookups import Batch, Lookup
from recexport.ir.nodes import INDEX_TYPES, argument, dtype_of, operand, shape_of
from recexport.ir.rows import Rowwise
from recexport.ops import fused

ops = torch.ops.recexport
_WORK_PER_BAG, _WORK_PER_ID = 200, 400


def why_not_readable_tables(node: fx.Node, is_constant: Callable[[fx.Node], bool]) -> str | None:
    """The kernels read constant tables of a format that they know, at integer ids that come from the request."""
    lookup = Lookup.of(node)
    if not all(map(is_constant, lookup.storage)):
        return "its table is computed from the inputs"
    batch = () if node.target is fused.column_lookup else filter(None, lookup.batch)
    if any(dtype_of(each) not in INDEX_TYPES or is_constant(each) for each in batch):
        return "its ids or lengths are constants, or neither int32 nor int64"
    return why_not_native(lookup.layout)


def why_not_lookup(node: fx.Node, rows: Rowwise) -> str | None:
    return why_not_readable_tables(node, rows.constants.__contains__)


@lowers(ops.pooled_lookup.default, why_not=why_not_lookup, is_heavy=True)
def pooled(region: RegionWriter, node: fx.Node) -> View:
    lookup, out = Lookup.of(node), region.out(node)
    layout, tables = lookup.layout, region.tables
    columns = itertools.accumulate(layout.dims[:-1], initial=0)
    step = steps.Pool(
        batch=region.batch(lookup.batch, layout.keys, () if lookup.batch.inverse is None else tables.checked(lookup)),
        weights=None if lookup.weights is None else region.function.floats(lookup.weights),
        features=[tables.feature(lookup, index, column) for index, column in enumerate(columns)],
        skips_bad_ids=layout.skip_bad_ids,
        out=unmerged(out, 0),
    )
    region.emit.add(step, work=_WORK_PER_BAG * len(step.features))
    return out


def _places(region: RegionWriter, node: fx.Node) -> int | None:
    """The value that holds a lookup's tokens, which are then the region's rows."""
    return (places := argument(node, "places")) and region.integers(places)["value"]


@lowers(
    ops.padded_lookup.default, ops.single_lookup.default, fused.padded_lookup_at, why_not=why_not_lookup, is_heavy=True
)
def padded(region: RegionWriter, node: fx.Node) -> View:
    lookup, out, is_single = Lookup.of(node), region.out(node), node.target is ops.single_lookup.default
    places = _places(region, node)
    step = steps.Padded(
        batch=region.batch(lookup.batch, lookup.layout.keys, region.tables.checked(lookup)),
        width=1 if is_single else argument(node, "width"),
        exact=is_single,
        padding=0.0 if is_single else float(argument(node, "padding")),
        places=places,
        features=[region.tables.feature(lookup, argument(node, "feature"))],
        skips_bad_ids=lookup.layout.skip_bad_ids,
        out=unmerged(out if is_single or places is not None else out.transformed(lambda meta: meta[0]), 1),
    )
    region.emit.add(step, work=2 * math.prod(out.shape))
    return out


@lowers(ops.row_lookup.default, fused.row_lookup_at, fused.column_lookup, why_not=why_not_lookup, is_heavy=True)
def rows(region: RegionWriter, node: fx.Node) -> View:
    lookup, out = Lookup.of(node), region.out(node)
    if out.viewed([-1, out.shape[-1]]) is None:
        out = region.emit.scratch(out.shape)
    positions = region.emit.reshape(out, [-1, out.shape[-1]])
    places, ids = _places(region, node), lookup.batch.ids
    each = math.prod(size for size in shape_of(ids)[1:] if isinstance(size, int))
    step = steps.RowLookup(
        name=lookup.layout.keys[0],
        ids=region.integers(ids),
        width=positions.shape[0] if places is None else each,
        places=places,
        columns={"first": argument(node, "first"), "in_all": each} if node.target is fused.column_lookup else None,
        features=[region.tables.feature(lookup, 0)],
        skips_bad_ids=lookup.layout.skip_bad_ids,
        out=unmerged(positions, 1),
    )
    region.emit.add(step, work=_WORK_PER_ID * positions.shape[0])
    return out


def _why_not_lengths(node: fx.Node, rows: Rowwise) -> str | None:
    is_integer = all(dtype_of(each) in INDEX_TYPES for each in (node, *node.all_input_nodes))
    return None if is_integer else "its batch is neither int32 nor int64"


@lowers(ops.key_lengths.default, why_not=_why_not_lengths, is_heavy=True)
def lengths(region: RegionWriter, node: fx.Node) -> View:
    out, batch = region.out(node), region.batch(Batch.of(node))
    region.emit.add(steps.Lengths(batch=batch, key=argument(node, "key"), out=unmerged(out, 0)))
    return out


def _why_not_rows(node: fx.Node, rows: Rowwise) -> str | None:
    index = operand(node, "index")
    if index in rows.constants or dtype_of(index) not in INDEX_TYPES:
        return "its indices are constants, or neither int32 nor int64"
    is_exact = dtype_of(node) not in INDEX_TYPES or (operand(node) in rows.axes and argument(node, "fill") is None)
    return None if is_exact else "it repeats integers"


@lowers(fused.take_rows, why_not=_why_not_rows, is_heavy=True)
def take_rows(region: RegionWriter, node: fx.Node) -> View:
    out, source, index = region.out(node, contiguous=True), operand(node), operand(node, "index")
    width, fill = math.prod(shape_of(source)[1:]), argument(node, "fill")
    step = steps.GatherRows(
        source=region.function.table(source) if region.is_constant(source) else region.function.value(source),
        width=width,
        index=region.integers(index)["value"],
        count=math.prod(out.shape) // width,
        fill=None if fill is None else float(fill),
        out=unmerged(out, 0),
    )
    region.emit.add(step, work=2 * math.prod(out.shape))
    return out
