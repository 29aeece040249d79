"""Linear layers, matrix products and attention."""

import math
from typing import Any

import torch

from recexport.backends.native.emitter import Emitter, View, merged, unmerged
from recexport.backends.native.lower.reductions import softmax
from recexport.backends.native.packing import pack
from recexport.backends.native.region import Builder, lowers
from recexport.ir.nodes import argument, value
from recexport.ir.rows import MATMULS
from recexport.ops import fused

aten = torch.ops.aten


@lowers(fused.linear)
def linear(builder: Builder, node: Any) -> View:
    x, weight, bias, addend, relu, live = node.args
    emit, out = builder.emit, builder.out(node)
    source = emit.dense_along_last(builder.view(x))
    addend = addend and emit.dense_along_last(builder.view(addend).expand(out.shape))
    weights = builder.constants[weight]
    packed = pack(weights, bias and builder.constants[bias], emit.library, emit.precision)
    if live is None:
        loops = (*merged(out.shape[:-1], source, addend, out), unmerged(None))
    else:
        by_position = [unmerged(view and view.seen(lambda meta: meta[0]), 1) for view in (source, addend, out)]
        loops = ([1, out.shape[1]], *by_position, unmerged(builder.view(live), 0))
    emit.steps.append(("linear", packed.kind, *reversed(weights.shape), *map(emit.address, packed[1:]), relu, loops))
    emit.work += math.prod(out.shape[:-1]) * packed.weights.numel()
    emit.weight_bytes += packed.weights.nbytes
    return out


def matmul(emit: Emitter, left: View, right: View, out: View | None = None) -> View:
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    stack = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    out = out or emit.scratch([*stack, rows, columns])
    left = emit.dense_along_last(left).expand([*stack, rows, depth])
    right = (right if right.is_dense_along(-2) else emit.dense_along_last(right)).expand([*stack, depth, columns])
    column_stride = 1 if right.is_dense_along(-1) else right.meta.stride(-1)
    strides = (left.meta.stride(-2), right.meta.stride(-2), column_stride, out.meta.stride(-2))
    emit.steps.append(("matmul", rows, depth, columns, strides, *merged(stack, left, right, out)))
    emit.work += math.prod(out.shape) * depth
    return out


@lowers(*MATMULS)
def product(builder: Builder, node: Any) -> View:
    return matmul(builder.emit, builder.view(node.args[0]), builder.view(node.args[1]), builder.out(node))


@lowers(fused.dot_pairs)
def dot_pairs(builder: Builder, node: Any) -> View:
    emit, out = builder.emit, builder.out(node)
    source = emit.dense_along_last(builder.view(node.args[0]))
    matrices, count, depth = source.shape  # a sample has several where the model folds candidates into the batch
    pairs = torch.broadcast_tensors(
        *(torch.arange(count, device="cpu")[builder.constants[index]] for index in node.args[1:])
    )
    sides = [side.tolist() for side in pairs]
    for vectors, row in zip(source.meta, out.meta):
        operands = unmerged(View(source.buffer, vectors), 1), unmerged(View(out.buffer, row), 0)
        emit.steps.append(("dot_pairs", count, depth, *sides, *operands))
    emit.work += matrices * count * count * depth
    return out


@lowers(aten.scaled_dot_product_attention.default)
def attention(builder: Builder, node: Any) -> View:
    emit, mask, scale = builder.emit, argument(node, "attn_mask"), node.kwargs.get("scale")
    queries, keys, values = map(builder.view, node.args[:3])
    scores = matmul(emit, queries, keys.seen(lambda meta: meta.transpose(-1, -2)))
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    if argument(node, "is_causal"):
        bias = emit.constant(torch.full(scores.shape[-2:], -math.inf, device="cpu").triu(1))
    elif mask is not None and value(mask).dtype == torch.bool:
        bias = emit.map("where", builder.view(mask), 0.0, -math.inf)
    else:
        bias = builder.view(0.0 if mask is None else mask)
    return matmul(
        emit, softmax(emit, emit.map("muladd", scores, scale, bias), -1, is_safe=True), values, builder.out(node)
    )
