"""Sums, extrema, distances, softmax and layer normalisation over a sample's own dimensions."""

import math
from collections.abc import Sequence

import torch
from torch import fx

from recexport.backends.native.lower.tiles.dtypes import operand_types, why_not_float, why_not_readable
from recexport.backends.native.lower.tiles.region import RegionWriter
from recexport.backends.native.lower.tiles.registry import lowers
from recexport.backends.native.plan import steps
from recexport.backends.native.plan.emitter import Emitter
from recexport.backends.native.plan.views import View, merged
from recexport.ir.axes.table import SOFTMAXES, reduced_dims
from recexport.ir.nodes import INDEX_TYPES, Target, argument, dtype_of, operand
from recexport.ir.rows import Rowwise
from recexport.ops import fused

aten = torch.ops.aten


def reduce(emit: Emitter, kind: str, a: View, b: View | None, dims: Sequence[int], out: View) -> View:
    """The "sum", "mean", "amax" or "amin" of `a * b`."""
    b = b or emit.constant(1.0)
    shape = list(torch.broadcast_shapes(a.shape, b.shape))
    others = [dim for dim in range(len(shape)) if dim not in dims]
    kept, length = [shape[dim] for dim in others], math.prod(shape[dim] for dim in dims)
    a, b = (
        emit.reshape(view.expand(shape).transformed(lambda meta: meta.permute(*others, *dims)), [*kept, length])
        for view in (a, b)
    )
    loops, (walked_a, walked_b, walked_out) = merged(kept, a, b, out.transformed(lambda meta: meta.view(kept)))
    step = steps.Reduce(
        kind="sum" if kind == "mean" else kind,
        factor=1 / length if kind == "mean" else 1.0,
        length=length,
        a_stride=a.meta.stride(-1),
        b_stride=b.meta.stride(-1),
        shape=loops,
        a=walked_a,
        b=walked_b,
        out=walked_out,
    )
    emit.add(step, work=2 * math.prod(shape))
    return out


def _why_not_reduction(node: fx.Node, rows: Rowwise) -> str | None:
    is_count = operand_types(node) == {torch.bool} and dtype_of(node) in INDEX_TYPES
    return why_not_readable(node, rows) if is_count else why_not_float(node, rows)


def _reduction(target: Target, kind: str) -> None:
    @lowers(target, why_not=_why_not_reduction)
    def lower(region: RegionWriter, node: fx.Node) -> View:
        return reduce(region.emit, kind, region.view(operand(node)), None, reduced_dims(node), region.out(node))


_reduction(aten.sum.dim_IntList, "sum")
_reduction(aten.mean.dim, "mean")
_reduction(aten.amax.default, "amax")
_reduction(aten.amin.default, "amin")


@lowers(fused.sum_product, why_not=_why_not_reduction)
def sum_product(region: RegionWriter, node: fx.Node) -> View:
    a, b = region.view(argument(node, "a")), region.view(argument(node, "b"))
    return reduce(region.emit, "sum", a, b, reduced_dims(node), region.out(node))


def _why_not_distances(node: fx.Node, rows: Rowwise) -> str | None:
    return why_not_float(node, rows) or (None if argument(node, "p") in (1, 2) else "its norm has no kernel")


@lowers(aten._cdist_forward.default, why_not=_why_not_distances, is_heavy=True)
def distances(region: RegionWriter, node: fx.Node) -> View:
    emit, out = region.emit, region.out(node, contiguous=True)
    a, b = (emit.dense_along_last(region.view(argument(node, name))) for name in ("x1", "x2"))
    *rows, count = out.shape
    length = a.shape[-1]
    a, b = a.expand([*rows, length]), b.transformed(lambda meta: meta.unsqueeze(-3)).expand([*out.shape, length])
    shape, walked = merged(rows, a, b, out)
    step = steps.Distances(int(argument(node, "p")), length, count, b.meta.stride(-2), shape, *walked)
    emit.add(step, work=2 * length * math.prod(out.shape))
    return out


def softmax(emit: Emitter, scores: View, dim: int, is_safe: bool) -> View:
    source = emit.dense_along_last(scores.transformed(lambda meta: meta.movedim(dim, -1)))
    out = emit.scratch(source.shape)
    shape, (walked_source, walked_out) = merged(source.shape[:-1], source, out)
    step = steps.Softmax(is_safe=is_safe, length=source.shape[-1], shape=shape, source=walked_source, out=walked_out)
    emit.add(step, work=32 * math.prod(source.shape))
    return out.transformed(lambda meta: meta.movedim(-1, dim))


@lowers(*SOFTMAXES, why_not=why_not_float)
def normalised(region: RegionWriter, node: fx.Node) -> View:
    is_safe = node.target is aten._safe_softmax.default
    scores = region.view(operand(node))  # a constant may have no dimensions
    found = softmax(region.emit, scores.expand(scores.shape or [1]), argument(node, "dim"), is_safe)
    return region.emit.reshape(found, scores.shape)


@lowers(aten.layer_norm.default, why_not=why_not_float)
def layer_norm(region: RegionWriter, node: fx.Node) -> View:
    emit, out, dims = region.emit, region.out(node, contiguous=True), len(argument(node, "normalized_shape"))
    *rows, length = flat = [*out.shape[:-dims], math.prod(out.shape[-dims:])]

    def flattened(given: fx.Node | None, otherwise: float) -> View:
        view = emit.constant(torch.full([length], otherwise, device="cpu")) if given is None else region.view(given)
        return emit.dense_along_last(emit.reshape(view, [*view.shape[: -dims if given else -1], length])).expand(flat)

    views = flattened(operand(node), 0), flattened(argument(node, "weight"), 1), flattened(argument(node, "bias"), 0)
    shape, walked = merged(rows, *views, emit.reshape(out, flat))
    emit.add(steps.LayerNorm(length, float(argument(node, "eps")), shape, *walked), work=8 * math.prod(flat))
    return out


@lowers(fused.largest, why_not=why_not_float, is_heavy=True)
def largest(region: RegionWriter, node: fx.Node) -> View:
    result, dim = region.out(node), argument(node, "dim")
    source, out = (
        view.transformed(lambda meta: meta.movedim(dim, -1)) for view in (region.view(operand(node)), result)
    )
    (length, k), (shape, walked) = (source.shape[-1], out.shape[-1]), merged(out.shape[:-1], source, out)
    step = steps.Largest(length, k, source.meta.stride(-1), out.meta.stride(-1), shape, *walked)
    region.emit.add(step, work=4 * k * math.prod(source.shape))
    return result
