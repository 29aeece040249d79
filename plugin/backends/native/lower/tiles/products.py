"""Linear layers, matrix products and attention."""

import math

import torch
from torch import fx

from recexport.backends.native.lower.tiles.dtypes import why_not_float
from recexport.backends.native.lower.tiles.reductions import softmax
from recexport.backends.native.lower.tiles.region import RegionWriter
from recexport.backends.native.lower.tiles.registry import lowers
from recexport.backends.native.lower.tiles.shapes import why_not_indexing
from recexport.backends.native.plan import steps
from recexport.backends.native.plan.emitter import Emitter
from recexport.backends.native.plan.views import View, merged, unmerged
from recexport.ir.axes.table import MATMULS
from recexport.ir.constants import blaming_weights, is_static
from recexport.ir.nodes import argument, arguments, dtype_of, is_call, operand, rank_of, shape_of, value
from recexport.ir.rows import Rowwise
from recexport.ops import fused

aten = torch.ops.aten
_WEIGHTS_PER_WORD = {"fp32": 1, "bf16": 2, "int16": 2, "int8": 4}


def _why_not_linear(node: fx.Node, rows: Rowwise) -> str | None:
    if not is_static(value(node)) and rows.axis(operand(node)) is None:
        return "its input has no samples of its own"
    return why_not_float(node, rows)


def _is_rectified(x: fx.Node) -> bool:
    while is_call(x, aten.reshape.default, aten.permute.default, aten.slice.Tensor):
        x = operand(x)
    return is_call(x, aten.relu.default) or (is_call(x, fused.linear) and argument(x, "activation") == "relu")


@lowers(fused.linear, why_not=_why_not_linear, is_heavy=True)
def linear(region: RegionWriter, node: fx.Node) -> View:
    _, weight, bias, addend, activation, live = arguments(node).values()
    emit, out, is_grouped = region.emit, region.out(node), rank_of(weight) == 3
    views = (
        emit.dense_along_last(region.view(operand(node))),
        addend and emit.dense_along_last(region.view(addend).expand(out.shape)),
        out,
        live and region.view(live).expand(out.shape[:-1]),
    )
    rows = out.shape[: -2 if is_grouped else -1]
    shape, (walked_source, walked_addend, walked_out, walked_live) = merged(rows, *views)
    step = steps.Linear(
        layer=node.meta.get("layer"),
        precision=region.precision,
        weight=region.constants.of_node(weight),
        bias=bias and region.constants.of_node(bias),
        rectifies=activation == "relu",
        activation=None if activation == "relu" else activation,
        is_rectified=_is_rectified(operand(node)),
        shape=shape,
        source=walked_source,
        addend=walked_addend,
        out=walked_out,
        needed=walked_live,
        group_strides=[view.meta.stride(len(rows)) if view else 0 for view in views] if is_grouped else None,
    )
    emit.add(step, work=math.prod(out.shape) * shape_of(weight)[-1] // _WEIGHTS_PER_WORD[region.precision])
    return out


def matmul(emit: Emitter, left: View, right: View, out: View | None = None) -> View:
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    stack = list(torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]))
    out = out or emit.scratch([*stack, rows, columns])
    left = emit.dense_along_last(left).expand([*stack, rows, depth])
    right = (right if right.is_dense_along(-2) else emit.dense_along_last(right)).expand([*stack, depth, columns])
    result, shared = out, [dim for dim, size in enumerate(stack) if size > 1 and not right.meta.stride(dim)]
    if rows == 1 and shared:  # the vectors that meet one matrix are the rows of one product
        dim = max(shared, key=stack.__getitem__)
        left, out = (view.transformed(lambda meta: meta.transpose(dim, -2)) for view in (left, out))
        rows, stack = stack[dim], out.shape[:-2]
    shape, (walked_left, walked_right, walked_out) = merged(stack, left, right, out)
    step = steps.Matmul(
        rows=rows,
        depth=depth,
        columns=columns,
        left_stride=left.meta.stride(-2),
        right_stride=right.meta.stride(-2),
        right_column_stride=1 if right.is_dense_along(-1) else right.meta.stride(-1),
        out_stride=out.meta.stride(-2),
        shape=shape,
        left=walked_left,
        right=walked_right,
        out=walked_out,
    )
    emit.add(step, work=math.prod(out.shape) * depth)
    return result


def linear_of_constants(region: RegionWriter, node: fx.Node) -> View:
    """A linear layer that runs once, so that packing its weights would not pay."""
    emit, x, weight = region.emit, region.view(operand(node)), region.view(operand(node, "weight"))
    product = matmul(emit, emit.reshape(x, [-1, x.shape[-1]]), weight.transformed(torch.t))
    bias = region.view(argument(node, "bias") or 0.0)
    return emit.map("add", emit.reshape(product, region.shape(node)), bias, out=region.out(node))


def _why_not_product(node: fx.Node, rows: Rowwise) -> str | None:
    return why_not_float(node, rows) if isinstance(shape_of(node)[-1], int) else "its samples are columns"


@lowers(*MATMULS, why_not=_why_not_product, is_heavy=True)
def product(region: RegionWriter, node: fx.Node) -> View:
    left, right = (region.view(operand(node, name)) for name in arguments(node))
    return matmul(region.emit, left, right, region.out(node))


def _why_not_pairs(node: fx.Node, rows: Rowwise) -> str | None:
    return why_not_indexing(node, rows) or why_not_float(node, rows)


@lowers(fused.dot_pairs, why_not=_why_not_pairs, is_heavy=True)
def dot_pairs(region: RegionWriter, node: fx.Node) -> View:
    emit, out = region.emit, region.out(node)
    source = emit.dense_along_last(region.view(operand(node)))
    _, count, depth = source.shape  # a sample has several matrices if candidates are folded into the batch
    every = torch.arange(count, device="cpu")
    indices = [region.constants.fixed_value(operand(node, side)) for side in ("firsts", "seconds")]
    with blaming_weights(node):
        chosen = [every[side] for side in indices]
    firsts, seconds = (side.tolist() for side in torch.broadcast_tensors(*chosen))
    for vectors, row in zip(source.meta, out.meta):
        step = steps.DotPairs(
            vectors=count,
            depth=depth,
            firsts=firsts,
            seconds=seconds,
            source=unmerged(View(source.buffer, vectors), 1),
            out=unmerged(View(out.buffer, row), 0),
        )
        emit.add(step, work=count * count * depth)
    return out


def _why_not_attention(node: fx.Node, rows: Rowwise) -> str | None:
    if argument(node, "dropout_p") or argument(node, "enable_gqa"):
        return "it has dropout or grouped queries"
    if not isinstance(shape_of(node)[-2], int):
        return "its samples are queries"
    return why_not_float(node, rows)


@lowers(aten.scaled_dot_product_attention.default, why_not=_why_not_attention, is_heavy=True)
def attention(region: RegionWriter, node: fx.Node) -> View:
    emit, mask, scale = region.emit, argument(node, "attn_mask"), argument(node, "scale")
    queries, keys, values = (region.view(operand(node, name)) for name in ("query", "key", "value"))
    scores = matmul(emit, queries, keys.transformed(lambda meta: meta.transpose(-1, -2)))
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    if argument(node, "is_causal"):
        bias = emit.constant(torch.full(scores.shape[-2:], -math.inf, device="cpu").triu(1))
    elif mask is not None and dtype_of(mask) == torch.bool:
        bias = emit.map("where", region.view(mask), 0.0, -math.inf)
    else:
        bias = region.view(0.0 if mask is None else mask)
    return matmul(
        emit, softmax(emit, emit.map("muladd", scores, scale, bias), -1, is_safe=True), values, region.out(node)
    )
