"""Operators that only rearrange a sample's values. Most become views, and cost nothing."""

import math
from typing import Any

import torch

from recexport.backends.native.emitter import View, unmerged
from recexport.backends.native.region import Builder, lowers
from recexport.ir.nodes import RESHAPES

aten = torch.ops.aten


@lowers(*RESHAPES)
def reshape(builder: Builder, node: Any) -> View:
    return builder.emit.reshape(builder.view(node.args[0]), builder.shape(node))


@lowers(aten.expand.default)
def expand(builder: Builder, node: Any) -> View:
    return builder.view(node.args[0]).expand(builder.shape(node))


@lowers(aten.permute.default, aten.transpose.int, aten.slice.Tensor, aten.select.int)
def restride(builder: Builder, node: Any) -> View:
    return builder.view(node.args[0]).seen(lambda meta: node.target(meta, *node.args[1:], **node.kwargs))


@lowers(aten.cat.default)
def cat(builder: Builder, node: Any) -> View:
    out = builder.out(node)
    for index, part in enumerate(node.args[0]):
        builder.settle(builder.view(part), builder.part_of(out, node, index))
    return out


@lowers(aten.index.Tensor, aten.index_select.default)
def pick(builder: Builder, node: Any) -> View:
    """The same operator, on a tensor of each value's place, says which places to read."""
    source, out = builder.view(node.args[0]), builder.out(node, contiguous=True)
    sizes, strides = source.shape, source.meta.stride()
    places = torch.arange(1 + sum((size - 1) * step for size, step in zip(sizes, strides)), device="cpu").as_strided(
        sizes, strides
    )
    picked = node.target(places, *torch.fx.node.map_arg(node.args[1:], builder.constants.__getitem__))
    builder.emit.steps.append(("pick", picked.flatten().tolist(), unmerged(source, 0), unmerged(out, 0)))
    builder.emit.work += 16 * math.prod(out.shape)
    return out
