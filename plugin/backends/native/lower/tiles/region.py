"""A region of the graph, lowered to one call of a plan."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import fx

from recexport.backends.native.plan.emitter import Emitter
from recexport.backends.native.plan.function import Function
from recexport.backends.native.plan.views import Fields, View
from recexport.ir.constants import is_static
from recexport.ir.lookups import Batch
from recexport.ir.nodes import RESHAPES, cat_dim, dtype_of, is_call, parts_of, shape_of, value
from recexport.ir.partition import Region
from recexport.ir.printing import label_of
from recexport.ir.rows import Rowwise, sample_shape

aten = torch.ops.aten


class RegionWriter:
    """Lowers a region's nodes in order, and keeps track of where each value is."""

    def __init__(self, region: Region, rows: Rowwise, function: Function) -> None:
        self.function, self.constants, self.tables = function, function.constants, function.tables
        self.emit, self.precision = Emitter(function.constants), function.precision
        self._region, self._rows, self._members = region, rows, set(region.nodes)
        self._is_one_row = is_static(value(region.nodes[0]))
        self.current = region.nodes[0]  # the node that is being lowered
        self._views: dict[fx.Node, View] = {}
        self._destinations = {
            node: self.emit.argument("output", function.define(node), dtype_of(node), self.shape(node), rows.axis(node))
            for node in region.outputs
        }

    def write(self, lower: Callable[["RegionWriter", fx.Node], View]) -> Fields:
        """The region's call. `lower` adds the steps of one node, and returns the view of its result."""
        for node in self._region.nodes:
            self.current, self.emit.label = node, label_of(node)
            view = self._views[node] = lower(self, node)
            if node in self._region.outputs:
                self.copy_into(view, self._destinations[node])
        return self.emit.fields()

    def _count_rows(self, node: fx.Node, dim: int, per_row: int = 1) -> None:
        """Let the library count the region's rows along this dimension of a value, unless it already can."""
        if not self._is_one_row:
            self.emit.rows = self.emit.rows or {"value": self.function.value(node), "dim": dim, "per_row": per_row}

    def is_constant(self, node: fx.Node) -> bool:
        return node in self._rows.constants

    def integers(self, node: fx.Node) -> dict[str, int]:
        """The constant or the value that holds these ids or indices. Each sample has equally many."""
        if node in self._rows.constants:
            return {"constant": self.constants.of_node(node)}
        self._count_rows(node, 0)
        return {"value": self.function.value(node)}

    def batch(self, batch: Batch, keys: Sequence[str] | None = None, checked: Iterable[tuple[int, int]] = ()) -> int:
        """The function's number for a jagged batch, whose samples are the region's rows."""
        by_sample = batch.inverse or batch.lengths
        assert by_sample is not None
        self._count_rows(by_sample, 1)
        return self.function.batch(batch, keys, checked)

    def shape(self, node: fx.Node) -> list[int]:
        """The shape of one sample's part of a node's value."""
        axis = self._rows.axis(node)
        return list(shape_of(node)) if axis is None else sample_shape(node, axis)

    def view(self, operand: fx.Node | float) -> View:
        """Where to read a node's value, or a number."""
        if not isinstance(operand, fx.Node):
            return self.emit.constant(float(operand))
        if operand in self._views:
            return self._views[operand]
        shape, axis = self.shape(operand), self._rows.axis(operand)
        if operand in self._rows.constants:
            view = self.emit.numbered_constant(self.constants.of_node(operand), shape)
        else:
            view = self.emit.argument("input", self.function.value(operand), dtype_of(operand), shape, axis)
            if axis is not None:
                self._count_rows(operand, axis.dim, shape[axis.dim])
        return self._views.setdefault(operand, view)

    def copy_into(self, view: View, destination: View) -> None:
        if not view.is_same(destination):
            self.emit.map("copy", view, out=destination)

    def out(self, node: fx.Node, contiguous: bool = False) -> View:
        """Where to write a node's value: straight into the result or the concatenation that wants it, if any."""
        if node not in self._destinations:
            self._destinations[node] = self._place_in_user(node) or self.emit.scratch(self.shape(node))
        destination = self._destinations[node]
        is_usable = (
            destination.meta.is_contiguous() if contiguous else not destination.shape or destination.is_dense_along(-1)
        )
        return destination if is_usable else self.emit.scratch(destination.shape)

    def _place_in_user(self, node: fx.Node) -> View | None:
        """The part of a later concatenation or result that this value would be copied to."""
        for user in node.users:
            if user not in self._members:
                continue
            if is_call(user, aten.cat.default):
                return self.part_of(self.out(user), user, parts_of(user).index(node))
            if is_call(user, *RESHAPES, aten.clone.default):
                destination = self._destinations.get(user) or self._place_in_user(user)
                if destination and (viewed := destination.viewed(self.shape(node))):
                    return viewed
        return None

    def part_of(self, whole: View, cat: fx.Node, index: int) -> View:
        dim = cat_dim(cat)
        widths = [value(part).shape[dim] for part in parts_of(cat)[: index + 1]]
        return whole.transformed(lambda meta: meta.narrow(dim, sum(widths[:-1]), widths[-1]))
