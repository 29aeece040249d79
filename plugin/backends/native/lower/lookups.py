"""The steps that make samples: lookups, lengths, and the expansion of shared rows."""

import itertools
import math
from typing import Any

import torch

from recexport.backends.native.emitter import View, bits_of, unmerged
from recexport.backends.native.region import Builder, lowers
from recexport.backends.native.tables import column_blocks, id_limits
from recexport.ops import fused
from recexport.ops.tables.layout import parse

ops = torch.ops.recexport
_WORK_PER_BAG, _WORK_PER_ID = 200, 400


def _storage(builder: Builder, node: Any) -> list[torch.Tensor]:
    return [builder.constants[tensor] for tensor in node.args[0]]


@lowers(ops.pooled_lookup.default)
def pooled(builder: Builder, node: Any) -> View:
    _, text, ids, lengths, weights, strides, inverse = node.args
    layout, storage, out = parse(text), _storage(builder, node), builder.out(node)
    batch = builder.arguments.batch(ids, lengths, strides, inverse, {} if inverse is None else id_limits(layout))
    columns = zip(layout.features, itertools.accumulate(layout.dims, initial=0))
    tables = [block for feature, at in columns for block in column_blocks(builder.emit, storage, layout, feature, at)]
    builder.emit.steps.append(("pool", batch, builder.arguments.weights_of(weights, ids), tables, unmerged(out, 0)))
    builder.emit.work += _WORK_PER_BAG * len(tables)
    return out


@lowers(torch.ops.recexport.padded_lookup.default, torch.ops.recexport.single_lookup.default)
def padded(builder: Builder, node: Any) -> View:
    layout, out, is_single = (
        parse(node.args[1]),
        builder.out(node),
        node.target is torch.ops.recexport.single_lookup.default,
    )
    width, padding = (1, 0.0) if is_single else node.args[7:]
    batch = builder.arguments.batch(*node.args[2:6], id_limits(layout))  # type: ignore[call-arg, arg-type]
    tables = column_blocks(builder.emit, _storage(builder, node), layout, layout.features[node.args[6]])
    positions = out if is_single else out.seen(lambda meta: meta[0])
    builder.emit.steps.append(("padded", batch, width, is_single, bits_of(padding), tables, unmerged(positions, 1)))
    builder.emit.work += 2 * math.prod(out.shape)
    return out


@lowers(ops.row_lookup.default)
def rows(builder: Builder, node: Any) -> View:
    layout, out = parse(node.args[1]), builder.out(node)
    if out.viewed([-1, out.shape[-1]]) is None:
        out = builder.emit.scratch(out.shape)
    positions = builder.emit.reshape(out, [-1, out.shape[-1]])
    tables = column_blocks(builder.emit, _storage(builder, node), layout, layout.features[0])
    ids = builder.arguments.integers_by_sample(node.args[2])
    builder.emit.steps.append(("rows", ids, positions.shape[0], tables, unmerged(positions, 1)))
    builder.emit.work += _WORK_PER_ID * positions.shape[0]
    return out


@lowers(torch.ops.recexport.key_lengths.default)
def lengths(builder: Builder, node: Any) -> View:
    ids, lengths, strides, inverse, key = node.args
    out = builder.out(node)
    builder.emit.steps.append(
        ("lengths", builder.arguments.batch(ids, lengths, strides, inverse, {}), key, unmerged(out, 0))
    )
    return out


@lowers(fused.expand_rows)
def expand_rows(builder: Builder, node: Any) -> View:
    out, arguments = builder.out(node, contiguous=True), builder.arguments
    source, index = arguments.rows_to_gather(node.args[0]), arguments.integers_by_sample(node.args[1])
    builder.emit.steps.append(("gather_rows", source, math.prod(out.shape), index, unmerged(out, 0)))
    return out
