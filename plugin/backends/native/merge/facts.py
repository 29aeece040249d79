"""What the proof has established so far about each value of a merged call."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

import torch
from torch import fx

from recexport.backends.native.merge.domains import Domains, KeyIds
from recexport.backends.native.merge.joins import JaggedInput, Joins, Unproven, multiple_of
from recexport.backends.native.merge.rules import MergedAxes
from recexport.ir.axes.table import reduced_dims
from recexport.ir.constants import constants
from recexport.ir.graph import Graph
from recexport.ir.nodes import INDEX_TYPES, RESHAPES, argument, dtype_of, is_call, is_tensor, operand, shape_of
from recexport.ir.rows import Axis

aten = torch.ops.aten
Kind = Literal[
    "row numbers",  # arange(samples)
    "starts",  # where each bag starts among all the ids
    "ends",  # where each one ends
    "offsets",  # the starts, and the last end
    "total",  # the sum of all lengths
    "key totals",  # that sum for each key
    "key positions",  # of one key's ids among all
    "groups",  # each sample's number among the distinct ones
    "variable batch",  # its strides or inverse indices
    "every row",  # whether a mask is true throughout
]


class BatchRelative(NamedTuple):
    """A value whose numbers depend on the other requests, since they count or index the rows of `domain`."""

    kind: Kind
    domain: Hashable = None
    axis: Axis | None = None  # of its own entries


def is_integer_cast(node: fx.Node) -> bool:
    return is_call(node, aten._to_copy.default) and {dtype_of(node), dtype_of(operand(node))}.issubset(INDEX_TYPES)


class Facts:
    """Starts with what `joins` says of the inputs. The proof adds to it node by node."""

    def __init__(self, graph: Graph, joins: Joins) -> None:
        self.joins, self.domains, self.weights = joins, Domains(graph, joins), graph.weights
        self.constants = constants(graph)
        self.rules = MergedAxes(self.constants, self.domains.equal_sizes)
        self.axes = self.rules.axes  # of the values that are concatenations of the requests' own
        self.axes |= joins.axes
        self.relative: dict[fx.Node, BatchRelative] = {}
        self.lengths: dict[fx.Node, Hashable] = {}  # for lengths, the domain whose rows they add up to in each request
        self.fills: dict[fx.Node, int] = {}  # for a value that is one number throughout, that number
        # A request must have one id in each bag of these.
        self.single_keys = {KeyIds(at, key) for at in joins.of_single_ids for key in range(joins.bags[at].keys)}
        for bags in joins.bags:
            self.lengths[bags.lengths] = joins.axes[bags.values].samples
            for node in filter(None, (bags.strides, bags.inverse)):
                self.relative[node] = BatchRelative("variable batch", bags, self.axes.pop(node, None))
        for node, (ids, samples, has_end) in joins.offsets.items():
            is_sized = multiple_of(samples) == (1, samples) and shape_of(node)[0] == samples + int(has_end)
            if not is_sized or (axis := self.plain(ids)) is None:
                raise Unproven(f"{node.name} has no offset for each sample")
            self.relative[node] = BatchRelative("offsets" if has_end else "starts", axis.samples, Axis(samples, 0))

    def plain(self, node: object) -> Axis | None:
        """The axis of a value whose first dimension has one entry for each row."""
        if not is_tensor(node) or (axis := self.axes.get(node)) is None:
            return None
        return axis if axis.dim == 0 and shape_of(node)[0] == axis.samples else None

    def of_kind(self, node: object, *kinds: Kind) -> BatchRelative | None:
        found = self.relative.get(node) if isinstance(node, fx.Node) else None
        return found if found is not None and found.kind in kinds else None

    def domain_of(self, axis: Axis) -> Hashable:
        return self.domains.of(axis.samples)

    def bags_of(self, ids: Hashable) -> JaggedInput | None:
        """The jagged input whose ids make up this domain."""
        return next((bags for bags in self.joins.bags if self.joins.axes[bags.values].samples == ids), None)

    def ids_of(self, ids: Hashable, key: int) -> Hashable:
        """The domain of one key's part of these ids."""
        bags = self.bags_of(ids)
        return ids if bags is None or bags.keys == 1 else KeyIds(self.joins.bags.index(bags), key % bags.keys)

    def total_of(self, lengths: fx.Node) -> Hashable:
        """The domain that some lengths add up to. Lengths that the model computes define a new one."""
        while lengths not in self.lengths and is_integer_cast(lengths):
            lengths = operand(lengths)
        return self.lengths.get(lengths, lengths)

    def set_axis(self, node: fx.Node, axis: Axis | None) -> bool:
        """Record that a value is a concatenation of the requests' own along `axis`. False if that is not proven."""
        if axis is None or self.domain_of(axis) is None:
            return False
        self.axes[node] = axis
        if not node.args or not is_tensor(source := node.args[0]):
            return True
        if is_call(node, aten.ones_like.default):
            self.fills[node] = 1
        elif source in self.fills and is_call(node, aten.sum.dim_IntList):
            self.fills[node] = self.fills[source]
            for dim in reduced_dims(node):
                self.fills[node] *= int(shape_of(source)[dim])
        elif is_call(node, *RESHAPES) or is_integer_cast(node):
            if source in self.fills:
                self.fills[node] = self.fills[source]
            if source in self.lengths:
                self.lengths[node] = self.lengths[source]
        elif source in self.lengths and is_call(node, aten.select.int) and self.axes[source].dim == 1:
            self.lengths[node] = self.ids_of(self.lengths[source], argument(node, "index"))
        return True
