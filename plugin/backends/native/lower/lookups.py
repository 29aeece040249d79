"""Lookups, lengths, and the expansion of shared rows: the operators that a region's samples come from."""

import itertools
import math

import torch
from torch import Tensor, fx

from recexport.backends.native import steps
from recexport.backends.native.region import Builder
from recexport.backends.native.registry import lowers
from recexport.backends.native.tables import INDEX_TYPES, column_blocks, id_limits, why_not_native
from recexport.backends.native.views import View, unmerged
from recexport.ir.lookups import Batch, Lookup
from recexport.ir.nodes import argument, dtype_of, operand
from recexport.ir.rows import Rowwise
from recexport.ops import fused

ops = torch.ops.recexport
_WORK_PER_BAG, _WORK_PER_ID = 200, 400


def why_not_lookup(node: fx.Node, rows: Rowwise) -> str | None:
    lookup = Lookup.of(node)
    if not rows.constants.issuperset(lookup.storage):
        return "its table is computed from the inputs"
    if any(dtype_of(each) not in INDEX_TYPES or each in rows.constants for each in lookup.batch if each is not None):
        return "its ids or lengths are constants, or neither int32 nor int64"
    return why_not_native(lookup.layout)


def _storage(builder: Builder, lookup: Lookup) -> list[Tensor]:
    return [builder.constants[tensor] for tensor in lookup.storage]


@lowers(ops.pooled_lookup.default, why_not=why_not_lookup, is_heavy=True)
def pooled(builder: Builder, node: fx.Node) -> View:
    lookup, out = Lookup.of(node), builder.out(node)
    layout, storage = lookup.layout, _storage(builder, lookup)
    batch = builder.arguments.batch(lookup.batch, {} if lookup.batch.inverse is None else id_limits(layout))
    columns = zip(layout.features, itertools.accumulate(layout.dims, initial=0))
    tables = [block for feature, at in columns for block in column_blocks(builder.emit, storage, layout, feature, at)]
    weights = builder.arguments.weights_of(lookup.weights, lookup.batch.ids)
    step = steps.Pool(batch=batch, weights=weights, tables=tables, out=unmerged(out, 0))
    builder.emit.add(step, work=_WORK_PER_BAG * len(tables))
    return out


@lowers(ops.padded_lookup.default, ops.single_lookup.default, why_not=why_not_lookup, is_heavy=True)
def padded(builder: Builder, node: fx.Node) -> View:
    lookup, out, is_single = Lookup.of(node), builder.out(node), node.target is ops.single_lookup.default
    feature = lookup.layout.features[argument(node, "feature")]
    step = steps.Padded(
        batch=builder.arguments.batch(lookup.batch, id_limits(lookup.layout)),
        width=1 if is_single else argument(node, "width"),
        exact=is_single,
        padding=steps.Real(0.0 if is_single else argument(node, "padding")),
        tables=column_blocks(builder.emit, _storage(builder, lookup), lookup.layout, feature),
        out=unmerged(out if is_single else out.transformed(lambda meta: meta[0]), 1),
    )
    builder.emit.add(step, work=2 * math.prod(out.shape))
    return out


@lowers(ops.row_lookup.default, why_not=why_not_lookup, is_heavy=True)
def rows(builder: Builder, node: fx.Node) -> View:
    lookup, out = Lookup.of(node), builder.out(node)
    if out.viewed([-1, out.shape[-1]]) is None:
        out = builder.emit.scratch(out.shape)
    positions = builder.emit.reshape(out, [-1, out.shape[-1]])
    step = steps.Rows(
        ids=builder.arguments.integers_by_sample(lookup.batch.ids),
        width=positions.shape[0],
        tables=column_blocks(builder.emit, _storage(builder, lookup), lookup.layout, lookup.layout.features[0]),
        out=unmerged(positions, 1),
    )
    builder.emit.add(step, work=_WORK_PER_ID * step.width)
    return out


def _why_not_lengths(node: fx.Node, rows: Rowwise) -> str | None:
    is_integer = all(dtype_of(each) in INDEX_TYPES for each in (node, *node.all_input_nodes))
    return None if is_integer else "its batch is neither int32 nor int64"


@lowers(ops.key_lengths.default, why_not=_why_not_lengths, is_heavy=True)
def lengths(builder: Builder, node: fx.Node) -> View:
    out, batch = builder.out(node), builder.arguments.batch(Batch.of(node), {})
    builder.emit.add(steps.Lengths(batch=batch, key=argument(node, "key"), out=unmerged(out, 0)))
    return out


def _why_not_expansion(node: fx.Node, rows: Rowwise) -> str | None:
    is_exact = dtype_of(node) not in INDEX_TYPES or operand(node) in rows.axes
    return None if is_exact else "it repeats integers"


@lowers(fused.expand_rows, why_not=_why_not_expansion, is_heavy=True)
def expand_rows(builder: Builder, node: fx.Node) -> View:
    out = builder.out(node, contiguous=True)
    step = steps.GatherRows(
        source=builder.arguments.rows_to_gather(operand(node)),
        width=math.prod(out.shape),
        index=builder.arguments.integers_by_sample(operand(node, "index")),
        out=unmerged(out, 0),
    )
    builder.emit.add(step)
    return out
