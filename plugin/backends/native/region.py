"""A region of the graph, lowered to one plan."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from recexport.backends.native.arguments import Arguments
from recexport.backends.native.emitter import Emitter
from recexport.backends.native.registry import LOWERINGS
from recexport.backends.native.views import View
from recexport.ir.nodes import RESHAPES, cat_dim, is_call, parts_of, shape_of, value
from recexport.ir.rows import Rowwise, sample_shape
from recexport.ops.native.library import Plan

aten = torch.ops.aten


@dataclass(eq=False)
class Region:
    """Nodes over the same samples that run as one native call."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]


class Builder:
    """Lowers a region's nodes in order, and keeps track of where each value is."""

    def __init__(self, region: Region, rows: Rowwise, constants: dict[fx.Node, Tensor], emit: Emitter) -> None:
        self.emit, self.arguments, self.constants = emit, Arguments(region.inputs), constants
        self._region, self._rows, self._members = region, rows, set(region.nodes)
        self._views: dict[fx.Node, View] = {}
        self._destinations = {
            node: self.arguments.result(self.shape(node), value(node).dtype, rows.axes[node]) for node in region.outputs
        }

    def build(self) -> Callable[..., tuple[Tensor, ...]]:
        for node in self._region.nodes:
            view = self._views[node] = LOWERINGS[node.target].lower(self, node)
            if node in self._region.outputs:
                self.copy_into(view, self._destinations[node])
        text = self.emit.text(self.arguments.batches())
        return self.arguments.function(Plan(self.emit.library, text, self.emit.held))

    def shape(self, node: fx.Node) -> list[int]:
        """The shape of one sample's part of a node's value."""
        axis = self._rows.axis(node)
        return list(shape_of(node)) if axis is None else sample_shape(node, axis)

    def view(self, operand: fx.Node | float) -> View:
        """Where to read a node's value, or a number."""
        if not isinstance(operand, fx.Node):
            return self.emit.constant(float(operand))
        if operand not in self._views:
            if operand in self.constants:
                self._views[operand] = self.emit.constant(self.constants[operand])
            else:
                self._views[operand] = self.arguments.values(operand, self._rows.axis(operand))
        return self._views[operand]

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
        for user in node.users:
            if user not in self._members:
                continue
            if is_call(user, aten.cat.default):
                return self.part_of(self.out(user), user, parts_of(user).index(node))
            if is_call(user, *RESHAPES):
                destination = self._destinations.get(user) or self._place_in_user(user)
                if destination and (viewed := destination.viewed(self.shape(node))):
                    return viewed
        return None

    def part_of(self, whole: View, cat: fx.Node, index: int) -> View:
        dim = cat_dim(cat)
        widths = [value(part).shape[dim] for part in parts_of(cat)[: index + 1]]
        return whole.transformed(lambda meta: meta.narrow(dim, sum(widths[:-1]), widths[-1]))
