"""Which values are computed sample by sample, and where in each the samples lie.

Such a value is the same function of each sample's own inputs, so samples may be computed in any grouping:
tile by tile, or once for all that are equal. An operator without a rule here is taken to mix samples.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.constants import constants, is_static
from recexport.ir.graph import Graph
from recexport.ir.lookups import BY_SAMPLE
from recexport.ir.nodes import (
    RESHAPES,
    argument,
    cat_dim,
    is_call,
    is_tensor,
    operand,
    parts_of,
    rank_of,
    shape_of,
    value,
)
from recexport.ir.views import Size
from recexport.ops import fused

aten, ops = torch.ops.aten, torch.ops.recexport


class Axis(NamedTuple):
    """Dimension `dim` runs over (outer, sample, inner), as when attention folds heads into the batch."""

    samples: Size  # their number
    dim: int
    inner: int = 1


# These make samples out of tensors that they index themselves.
SOURCES = (
    *BY_SAMPLE,
    ops.row_lookup.default,
    fused.take_rows,
    fused.column_lookup,
    fused.row_lookup_at,
    fused.padded_lookup_at,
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


def is_pointwise_operator(target: object) -> bool:
    tags = getattr(target, "tags", ())
    return (torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags) or target in _ALSO_POINTWISE


def is_pointwise(node: fx.Node) -> bool:
    return is_pointwise_operator(node.target)


def reduced_dims(node: fx.Node) -> list[int]:
    """The dimensions that a reduction or a `sum_product` takes away, in rising order."""
    if node.target is fused.sum_product:
        dims, rank = argument(node, "dims"), max(map(rank_of, node.all_input_nodes))
    else:
        dims, rank = argument(node, "dim"), rank_of(operand(node))
    return sorted(dim % rank for dim in dims or range(rank))


def permutation(node: fx.Node) -> list[int]:
    """The order in which a `permute`, a `transpose` or a `t` puts its operand's dimensions."""
    order = list(range(rank_of(node)))
    if node.target is aten.permute.default:
        return [order[dim] for dim in argument(node, "dims")]
    first, second = (0, -1) if node.target is aten.t.default else (argument(node, "dim0"), argument(node, "dim1"))
    order[first], order[second] = order[second], order[first]
    return order


def is_transpose(node: fx.Node) -> bool:
    """Whether `node` swaps the last two dimensions, and no others."""
    if not is_call(node, aten.permute.default) or (rank := rank_of(node)) < 2:
        return False
    return permutation(node) == [*range(rank - 2), rank - 1, rank - 2]


def _per_sample(size: Size, samples: Size) -> int | None:
    ratio = None if isinstance(size, int) else size / samples
    return int(ratio) if ratio is not None and ratio.is_Integer else None


def sample_shape(node: fx.Node, axis: Axis) -> list[int]:
    """The shape for a batch of one."""
    return [size if isinstance(size, int) else int(size / axis.samples) for size in shape_of(node)]


def _leading(node: fx.Node) -> Axis | None:
    shape = shape_of(node) if is_tensor(node) else ()
    fits = shape and not isinstance(shape[0], int) and all(isinstance(size, int) for size in shape[1:])
    return Axis(shape[0], 0) if fits else None


def _apart_from(axis: Axis | None, dims: Iterable[int]) -> Axis | None:
    return None if axis is None or axis.dim in dims else axis


class Rowwise:
    """`axes` has the nodes that work sample by sample, among those that `accept` takes."""

    def __init__(self, graph: Graph, accept: Callable[[fx.Node, "Rowwise"], bool] | None = None) -> None:
        self.constants = constants(graph)
        self.axes: dict[fx.Node, Axis] = {}
        for node in graph.nodes:
            if node.op != "call_function" or not is_tensor(node) or is_static(value(node)):
                continue
            axis = _leading(node) if node.target in SOURCES else self._derived(node)
            if axis is not None and self._fits(node, axis) and (accept is None or accept(node, self)):
                self.axes[node] = axis

    def axis(self, node: fx.Node) -> Axis | None:
        """Where a node's samples lie. For one that is not in `axes`, that is its first dimension."""
        return self.axes.get(node) or _leading(node)

    def is_plain(self, node: fx.Node) -> bool:
        """Whether the node has one row for each sample."""
        return self.axis(node) == _leading(node)

    @staticmethod
    def _fits(node: fx.Node, axis: Axis) -> bool:
        shape = shape_of(node)
        varying = [dim for dim, size in enumerate(shape) if not isinstance(size, int)]
        count = _per_sample(shape[axis.dim], axis.samples) if varying == [axis.dim] else None
        return count is not None and count != 0 and count % axis.inner == 0

    def _common(self, operands: Iterable[object], rank: int) -> Axis | None:
        """The one axis of operands that broadcast to `rank` dimensions. A static operand is the same for all."""
        found = set()
        for each in operands:
            if isinstance(each, fx.Node) and not is_static(value(each)):
                axis = self.axis(each)
                found.add(axis and axis._replace(dim=axis.dim + rank - rank_of(each)))
        return found.pop() if len(found) == 1 else None

    def _derived(self, node: fx.Node) -> Axis | None:
        target, rank, operands = node.target, rank_of(node), node.all_input_nodes
        if is_call(node, *RESHAPES):
            return self._reshaped(node)
        if target is aten.expand.default:
            return _leading(node) if is_static(value(operand(node))) else self._common([operand(node)], rank)
        if is_pointwise(node):
            return self._common(operands, rank)
        if target is fused.sum_product:
            return self._reduced(node, self._common(operands, max(map(rank_of, operands))))
        if target is aten.cat.default:
            return _apart_from(self._common(parts_of(node), rank), [cat_dim(node)])
        if target in (*MATMULS, aten.scaled_dot_product_attention.default):
            if any(rank_of(each) < 2 for each in operands):
                return None
            # Each row of a product is the same function of a row of its left factor, if the right one is fixed.
            by_row = target in MATMULS and is_static(value(operands[-1])) and len(operands) == 2
            return _apart_from(self._common(operands, rank), [rank - 1] if by_row else [rank - 2, rank - 1])
        if target is fused.linear:
            live = argument(node, "live")
            fits = live is None or self.axis(live) == self.axis(operand(node))
            return _apart_from(self._common(set(operands) - {live}, rank), [rank - 1]) if fits else None
        if not operands or not node.args or node.args[0] is not operands[0]:
            return None
        if not is_static([value(other) for other in operands[1:]]) or node.args.count(operands[0]) > 1:
            return None
        axis = self.axis(operands[0])
        return axis and self._of_one_operand(node, axis, rank_of(operands[0]))

    def _of_one_operand(self, node: fx.Node, axis: Axis, rank: int) -> Axis | None:
        target = node.target
        if target in (aten.permute.default, aten.transpose.int):
            return axis._replace(dim=permutation(node).index(axis.dim))
        if target in (*SOFTMAXES, aten.slice.Tensor, aten.index_select.default, fused.largest):
            return _apart_from(axis, [argument(node, "dim") % rank])
        if target is aten.select.int:
            dim = argument(node, "dim") % rank
            return _apart_from(axis, [dim]) and axis._replace(dim=axis.dim - (dim < axis.dim))
        if target in REDUCTIONS:
            return self._reduced(node, axis)
        if target is aten.linear.default:
            return _apart_from(axis, [rank - 1]) if rank_of(node) == rank else None
        if target is aten.layer_norm.default:
            return _apart_from(axis, range(rank - len(argument(node, "normalized_shape")), rank))
        if target is aten.index.Tensor:
            # Indices that are not neighbours would move to the front.
            indexed = [dim for dim, index in enumerate(argument(node, "indices")) if index is not None]
            return axis if axis.dim < indexed[0] and indexed[-1] - indexed[0] < len(indexed) else None
        return axis if target is fused.dot_pairs and axis.dim == 0 else None

    @staticmethod
    def _reduced(node: fx.Node, axis: Axis | None) -> Axis | None:
        dims = reduced_dims(node)
        if (axis := _apart_from(axis, dims)) is None or argument(node, "keepdim"):
            return axis
        return axis._replace(dim=axis.dim - sum(dim < axis.dim for dim in dims))

    def _reshaped(self, node: fx.Node) -> Axis | None:
        """A reshape keeps the number of elements that follow one step along the samples."""
        axis, shape = self.axis(operand(node)), shape_of(node)
        varying = [dim for dim, size in enumerate(shape) if not isinstance(size, int)]
        if axis is None or len(varying) != 1:
            return None
        step = axis.inner * math.prod(shape_of(operand(node))[axis.dim + 1 :])
        after = math.prod(shape[varying[0] + 1 :])
        return Axis(axis.samples, varying[0], step // after) if after and step and step % after == 0 else None
