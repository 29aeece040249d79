"""Which values are computed sample by sample, and where in each the samples lie.

Such a value is the same function of each sample's own inputs, so samples may be computed in any grouping:
tile by tile, or once for all that are equal. The table of axes says which operators keep samples apart.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.axes.equations import Labelled
from recexport.ir.axes.table import is_reshape, permutation, rule_of
from recexport.ir.constants import constants, is_static
from recexport.ir.graph import Graph
from recexport.ir.lookups import BY_SAMPLE
from recexport.ir.nodes import is_call, is_tensor, operand, rank_of, shape_of, value
from recexport.ir.views import Size
from recexport.ops import fused

aten, ops = torch.ops.aten, torch.ops.recexport


class Axis(NamedTuple):
    """Dimension `dim` runs over (outer, sample, inner), as when attention folds heads into the batch."""

    samples: Size  # their number
    dim: int
    inner: int = 1


# These read whole tensors by index, so their rows are new samples, whatever their operands' are.
SOURCES = (
    *BY_SAMPLE,
    ops.row_lookup.default,
    *(record.reference for record in fused.RECORDS.values() if record.gathers_rows),
)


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


class Rowwise:
    """Finds the nodes that work sample by sample, among those that `accept` takes. `axes` has each one's samples."""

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

    def _derived(self, node: fx.Node) -> Axis | None:
        """The node's axis, if it maps the samples of each operand that has any. A static one is the same for all."""
        if is_reshape(node):
            return self._reshaped(node)
        if (rule := rule_of(node)) is None or rule.numbers:
            return None
        if varying := [each for each in rule.operands if not is_static(value(each.node))]:
            return self.mapped(varying, rule.result)
        axis = self._of_a_broadcast(node)
        return axis if axis and rule.result.is_named(axis.dim) else None

    def mapped(self, operands: Iterable[Labelled], result: Labelled) -> Axis | None:
        """The one place in a call's result to which it maps the samples of all these operands."""
        found = set()
        for each in operands:
            if (axis := self.axis(each.node)) is None or (dim := result.dim_of(each.labels[axis.dim])) is None:
                return None
            found.add(axis._replace(dim=dim))
        return found.pop() if len(found) == 1 else None

    def _of_a_broadcast(self, node: fx.Node) -> Axis | None:
        """The axis of a value that is the same for each sample."""
        return _leading(node)

    def _reshaped(self, node: fx.Node) -> Axis | None:
        """A reshape keeps the number of elements that follow one step along the samples."""
        axis, shape = self.axis(operand(node)), shape_of(node)
        varying = [dim for dim, size in enumerate(shape) if not isinstance(size, int)]
        if axis is None or len(varying) != 1:
            return None
        step = axis.inner * math.prod(shape_of(operand(node))[axis.dim + 1 :])
        after = math.prod(shape[varying[0] + 1 :])
        return Axis(axis.samples, varying[0], step // after) if after and step and step % after == 0 else None
