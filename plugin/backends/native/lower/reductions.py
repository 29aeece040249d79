"""Sums, extrema, softmax and layer normalisation over a sample's own dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from recexport.backends.native.emitter import Emitter, View, bits_of, merged
from recexport.backends.native.region import Builder, lowers
from recexport.ir.nodes import argument
from recexport.ir.rows import REDUCTIONS, SOFTMAXES, reduced_dims
from recexport.ops import fused

aten = torch.ops.aten


def reduce(emit: Emitter, kind: str, a: View, b: View | None, dims: Sequence[int], out: View | None = None) -> View:
    """The "sum", "mean", "amax" or "amin" of `a * b`. Without `out`, the reduced dimensions are kept."""
    b = b or emit.constant(1.0)
    shape = list(torch.broadcast_shapes(a.shape, b.shape))
    others = [dim for dim in range(len(shape)) if dim not in dims]
    kept, length = [shape[dim] for dim in others], math.prod(shape[dim] for dim in dims)
    a, b = (
        emit.reshape(view.expand(shape).seen(lambda meta: meta.permute(*others, *dims)), [*kept, length])
        for view in (a, b)
    )
    out = out or emit.scratch([1 if dim in dims else size for dim, size in enumerate(shape)])
    how = ("sum", bits_of(1 / length)) if kind == "mean" else (kind, bits_of(1.0))
    loops = merged(kept, a, b, out.seen(lambda meta: meta.view(kept)))
    emit.steps.append(("reduce", how, length, a.meta.stride(-1), b.meta.stride(-1), *loops))
    emit.work += 2 * math.prod(shape)
    return out


@lowers(*REDUCTIONS)
def reduction(builder: Builder, node: Any) -> View:
    kind = node.target.overloadpacket.__name__
    return reduce(builder.emit, kind, builder.view(node.args[0]), None, reduced_dims(node), builder.out(node))


@lowers(fused.sum_product)
def sum_product(builder: Builder, node: Any) -> View:
    a, b = map(builder.view, node.args[:2])
    return reduce(builder.emit, "sum", a, b, reduced_dims(node), builder.out(node))


def softmax(emit: Emitter, scores: View, dim: int, is_safe: bool) -> View:
    source = emit.dense_along_last(scores.seen(lambda meta: meta.movedim(dim, -1)))
    out = emit.scratch(source.shape)
    emit.steps.append(("softmax", is_safe, source.shape[-1], *merged(source.shape[:-1], source, out)))
    emit.work += 32 * math.prod(source.shape)
    return out.seen(lambda meta: meta.movedim(-1, dim))


@lowers(*SOFTMAXES)
def normalised(builder: Builder, node: Any) -> View:
    return softmax(builder.emit, builder.view(node.args[0]), node.args[1], node.target is aten._safe_softmax.default)


@lowers(aten.layer_norm.default)
def layer_norm(builder: Builder, node: Any) -> View:
    emit, x = builder.emit, builder.view(node.args[0])
    dims = range(len(x.shape) - len(node.args[1]), len(x.shape))
    centred = emit.map("sub", x, reduce(emit, "mean", x, None, dims))
    spread = emit.map("sqrt", emit.map("add", reduce(emit, "mean", centred, centred, dims), argument(node, "eps")))
    weight, bias = argument(node, "weight") or 1.0, argument(node, "bias") or 0.0
    scaled = emit.map("mul", centred, emit.map("div", 1.0, spread))
    return emit.map("muladd", scaled, builder.view(weight), builder.view(bias), out=builder.out(node))
