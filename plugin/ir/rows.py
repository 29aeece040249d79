"""Which values are computed sample by sample, and where in each the samples lie.

Such a value is the same function of each sample's own inputs, so samples may be computed in any grouping:
tile by tile, or once for all that are equal. An operator without a rule here is taken to mix samples.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from recexport.ir.constants import constants, is_random, is_static
from recexport.ir.graph import Graph
from recexport.ir.nodes import RESHAPES, argument, is_call, rank_of, shape_of, value
from recexport.ops import fused

aten, ops = torch.ops.aten, torch.ops.recexport


class Axis(NamedTuple):
    """Dimension `dim` runs over (outer, sample, inner), as when attention folds heads into the batch."""

    samples: Any  # their number, as an expression
    dim: int
    inner: int = 1


# These make samples out of tensors that they index themselves.
SOURCES = (
    ops.pooled_lookup.default,
    ops.row_lookup.default,
    torch.ops.recexport.padded_lookup.default,
    torch.ops.recexport.single_lookup.default,
    torch.ops.recexport.key_lengths.default,
    fused.expand_rows,
)
FILLS = (aten.zeros_like.default, aten.ones_like.default, aten.full_like.default)
SOFTMAXES = (aten.softmax.int, aten._softmax.default, aten._safe_softmax.default)
REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default)
MATMULS = (aten.matmul.default, aten.bmm.default)
_ALSO_POINTWISE = (
    aten._to_copy.default,
    aten.alias.default,
    aten.clone.default,
    aten.detach.default,
    aten.masked_fill.Scalar,
    aten.masked_fill.Tensor,
    aten.where.Scalar,
    aten.where.ScalarOther,
    aten.where.ScalarSelf,
    aten.rsub.Scalar,
    aten.__and__.Tensor,
    aten.__or__.Tensor,
    aten.gelu.default,
    aten.silu.default,
    aten.leaky_relu.default,
    aten.hardtanh.default,
    aten.square.default,
    aten._prelu_kernel.default,
    *FILLS,
)


def is_pointwise(node: Any) -> bool:
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return (tagged and not is_random(node)) or node.target in _ALSO_POINTWISE


def reduced_dims(node: Any) -> list[int]:
    """Of a reduction or a `sum_product`."""
    if node.target is fused.sum_product:
        dims, rank = node.args[2], max(map(rank_of, node.args[:2]))
    else:
        dims, rank = argument(node, "dim"), rank_of(node.args[0])
    return sorted(dim % rank for dim in dims or range(rank))


def permutation(node: Any) -> list[int]:
    order = list(range(rank_of(node)))
    if node.target is aten.permute.default:
        return [order[dim] for dim in node.args[1]]
    first, second = node.args[1:]
    order[first], order[second] = order[second], order[first]
    return order


def _per_sample(size: Any, samples: Any) -> int | None:
    ratio = None if isinstance(size, int) else size / samples
    return int(ratio) if ratio is not None and ratio.is_Integer else None


def sample_shape(node: Any, axis: Axis) -> list[int]:
    """The shape for a batch of one."""
    return [size if isinstance(size, int) else int(size / axis.samples) for size in shape_of(node)]


def _leading(node: Any) -> Axis | None:
    shape = shape_of(node) if isinstance(value(node), Tensor) else ()
    fits = shape and not isinstance(shape[0], int) and all(isinstance(size, int) for size in shape[1:])
    return Axis(shape[0], 0) if fits else None


class Rowwise:
    """`axes` has the nodes that work sample by sample, among those that `accept` takes."""

    def __init__(self, graph: Graph, accept: Callable[[fx.Node, "Rowwise"], bool] | None = None) -> None:
        self.constants = constants(graph)
        self.axes: dict[fx.Node, Axis] = {}
        for node in graph.nodes:
            if node.op != "call_function" or not isinstance(value(node), Tensor) or is_static(value(node)):
                continue
            axis = _leading(node) if node.target in SOURCES else self._derived(node)
            if axis is not None and self._fits(node, axis) and (accept is None or accept(node, self)):
                self.axes[node] = axis

    def axis(self, node: Any) -> Axis | None:
        """Also of a value that comes from elsewhere, whose first dimension counts as its samples."""
        return self.axes.get(node) or _leading(node)

    def is_plain(self, node: fx.Node) -> bool:
        """Whether the node has one row for each sample."""
        return self.axis(node) == _leading(node)

    @staticmethod
    def _fits(node: fx.Node, axis: Axis) -> bool:
        shape = shape_of(node)
        varying = [dim for dim, size in enumerate(shape) if not isinstance(size, int)]
        return varying == [axis.dim] and (_per_sample(shape[axis.dim], axis.samples) or 0.5) % axis.inner == 0

    def _common(self, operands: Any, rank: int) -> Axis | None:
        """The one axis of operands that broadcast to `rank` dimensions. A static operand is the same for all."""
        found = set()
        for operand in operands:
            if isinstance(operand, fx.Node) and not is_static(value(operand)):
                axis = self.axis(operand)
                found.add(axis and axis._replace(dim=axis.dim + rank - rank_of(operand)))
        return found.pop() if len(found) == 1 else None

    def _derived(self, node: Any) -> Axis | None:
        target, rank = node.target, rank_of(node)
        if is_call(node, *RESHAPES):
            return self._reshaped(node)
        if target is aten.expand.default:
            return _leading(node) if is_static(value(node.args[0])) else self._common(node.args[:1], rank)
        if is_pointwise(node):
            return self._common(node.all_input_nodes, rank)
        if target is fused.sum_product:
            return self._reduced(node, self._common(node.args[:2], max(map(rank_of, node.args[:2]))), node.args[3])
        if target is aten.cat.default:
            return self._apart(self._common(node.args[0], rank), [argument(node, "dim") % rank])
        if target in (*MATMULS, aten.scaled_dot_product_attention.default):
            has_vector = any(rank_of(operand) < 2 for operand in node.all_input_nodes)
            return None if has_vector else self._apart(self._common(node.all_input_nodes, rank), [rank - 2, rank - 1])
        if target is fused.linear:
            plain = node.args[5] is None or self.axis(node.args[5]) == self.axis(node.args[0])
            return self._apart(self._common(node.args[:4], rank), [rank - 1]) if plain else None
        first = node.args[0] if node.args else None
        others = [operand for operand in node.all_input_nodes if operand is not first]
        if not isinstance(first, fx.Node) or not is_static([value(other) for other in others]):
            return None
        axis = self.axis(first)
        return axis and self._of_one_operand(node, axis, rank_of(first))

    def _of_one_operand(self, node: Any, axis: Axis, rank: int) -> Axis | None:
        target = node.target
        if target in (aten.permute.default, aten.transpose.int):
            return axis._replace(dim=permutation(node).index(axis.dim))
        if target is aten.slice.Tensor:
            return self._apart(axis, [argument(node, "dim") % rank])
        if target is aten.select.int:
            dim = node.args[1] % rank
            return self._apart(axis, [dim]) and axis._replace(dim=axis.dim - (dim < axis.dim))
        if target in (*SOFTMAXES, aten.index_select.default):
            return self._apart(axis, [node.args[1] % rank])
        if target in REDUCTIONS:
            return self._reduced(node, axis, argument(node, "keepdim"))
        if target is aten.layer_norm.default:
            return self._apart(axis, range(rank - len(node.args[1]), rank))
        if target is aten.index.Tensor:
            # Indices that are not neighbours would move to the front.
            indexed = [dim for dim, index in enumerate(node.args[1]) if index is not None]
            return axis if axis.dim < indexed[0] and indexed[-1] - indexed[0] < len(indexed) else None
        return axis if target is fused.dot_pairs and axis.dim == 0 else None

    @staticmethod
    def _apart(axis: Axis | None, dims: Any) -> Axis | None:
        return None if axis is None or axis.dim in dims else axis

    def _reduced(self, node: Any, axis: Axis | None, keepdim: bool) -> Axis | None:
        dims = reduced_dims(node)
        axis = self._apart(axis, dims)
        return axis if axis is None or keepdim else axis._replace(dim=axis.dim - sum(dim < axis.dim for dim in dims))

    def _reshaped(self, node: Any) -> Axis | None:
        """A reshape keeps the number of elements that follow one step along the samples."""
        axis, shape = self.axis(node.args[0]), shape_of(node)
        varying = [dim for dim, size in enumerate(shape) if not isinstance(size, int)]
        if axis is None or len(varying) != 1:
            return None
        step = axis.inner * math.prod(shape_of(node.args[0])[axis.dim + 1 :])
        after = math.prod(shape[varying[0] + 1 :])
        return Axis(axis.samples, varying[0], step // after) if after and step and step % after == 0 else None
