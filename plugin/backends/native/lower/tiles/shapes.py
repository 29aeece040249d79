"""Operators that only rearrange a sample's values. Most become views, and cost nothing."""

import math

import torch
from torch import Tensor, fx

from recexport.backends.native.lower.tiles.dtypes import why_not_readable
from recexport.backends.native.lower.tiles.region import RegionWriter
from recexport.backends.native.lower.tiles.registry import lowers
from recexport.backends.native.plan import steps
from recexport.backends.native.plan.views import View, unmerged
from recexport.ir.constants import blaming_weights
from recexport.ir.nodes import RESHAPES, operand, parts_of, rank_of
from recexport.ir.rows import Rowwise

aten = torch.ops.aten


def _applied_to(tensor: Tensor, region: RegionWriter, node: fx.Node) -> Tensor:
    """Call a node's operator with `tensor` in place of its first argument. Its other inputs must be constants."""
    _, *rest = node.args
    args, kwargs = fx.node.map_arg((rest, node.kwargs), region.constants.fixed_value)
    assert callable(node.target)
    return node.target(tensor, *args, **kwargs)


@lowers(*RESHAPES, why_not=why_not_readable, ignores_sizes=True)
def reshape(region: RegionWriter, node: fx.Node) -> View:
    source = region.view(operand(node))
    if viewed := source.viewed(region.shape(node)):
        return viewed
    out = region.out(node, contiguous=True)  # which saves a second copy
    region.copy_into(source, out.transformed(lambda meta: meta.view(source.shape)))
    return out


@lowers(aten.expand.default, why_not=why_not_readable, ignores_sizes=True)
def expand(region: RegionWriter, node: fx.Node) -> View:
    return region.view(operand(node)).expand(region.shape(node))


@lowers(aten.permute.default, aten.transpose.int, why_not=why_not_readable)
@lowers(aten.slice.Tensor, aten.select.int, aten.unfold.default, why_not=why_not_readable)
def restride(region: RegionWriter, node: fx.Node) -> View:
    return region.view(operand(node)).transformed(lambda meta: _applied_to(meta, region, node))


def _why_not_cat(node: fx.Node, rows: Rowwise) -> str | None:
    if any(rank_of(part) != rank_of(node) for part in parts_of(node)):
        return "a part is empty"
    return why_not_readable(node, rows)


@lowers(aten.cat.default, why_not=_why_not_cat)
def cat(region: RegionWriter, node: fx.Node) -> View:
    out = region.out(node)
    for index, part in enumerate(parts_of(node)):
        region.copy_into(region.view(part), region.part_of(out, node, index))
    return out


def why_not_indexing(node: fx.Node, rows: Rowwise) -> str | None:
    """The rule for an operator that picks from its first argument by the others, which must be constants."""
    source, *indices = node.all_input_nodes
    if not rows.constants.issuperset(indices):
        return "its indices vary"
    return why_not_readable(node, rows, [source])


@lowers(aten.index.Tensor, aten.index_select.default, why_not=why_not_indexing)
def pick(region: RegionWriter, node: fx.Node) -> View:
    """Finds the offsets to read by indexing a tensor of offsets in the same way."""
    source, out = region.view(operand(node)), region.out(node, contiguous=True)
    sizes, strides = source.shape, source.meta.stride()
    places = torch.arange(1 + sum((size - 1) * step for size, step in zip(sizes, strides)), device="cpu").as_strided(
        sizes, strides
    )
    with blaming_weights(node):  # an index may be out of range, or a mask may keep another number of elements
        picked = _applied_to(places, region, node).reshape(out.shape)
    step = steps.Pick(places=picked.flatten().tolist(), source=unmerged(source, 0), out=unmerged(out, 0))
    region.emit.add(step, work=16 * math.prod(out.shape))
    return out
