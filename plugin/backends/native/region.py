"""A region of the graph, lowered to one plan."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from recexport.backends.native.arguments import Arguments
from recexport.backends.native.emitter import Emitter, View
from recexport.ir.nodes import RESHAPES, cat_dim, is_call, shape_of, value
from recexport.ir.rows import Rowwise, sample_shape
from recexport.ops.native.library import Plan

aten = torch.ops.aten
Lowering = Callable[["Builder", Any], View]
LOWERINGS: dict[Any, Lowering] = {}


def lowers(*targets: Any) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(targets, lowering))
        return lowering

    return register


@dataclass(eq=False)
class Region:
    """Nodes over the same samples that run as one native call."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]


class Builder:
    def __init__(self, region: Region, rows: Rowwise, constants: dict[fx.Node, Any], emit: Emitter) -> None:
        self.emit, self.arguments, self.constants = emit, Arguments(region.inputs), constants
        self._region, self._rows, self._members = region, rows, set(region.nodes)
        self._views: dict[fx.Node, View] = {}
        self._homes = {
            node: self.arguments.result(self.shape(node), value(node).dtype, rows.axes[node]) for node in region.outputs
        }

    def build(self) -> Callable[..., tuple[Tensor, ...]]:
        for node in self._region.nodes:
            view = self._views[node] = LOWERINGS[node.target](self, node)
            if node in self._region.outputs:
                self.settle(view, self._homes[node])
        text = self.emit.text(self.arguments.batches())
        return self.arguments.function(Plan(self.emit.library, text, self.emit.held))

    def shape(self, node: fx.Node) -> list[int]:
        """For one sample."""
        axis = self._rows.axis(node)
        return list(shape_of(node)) if axis is None else sample_shape(node, axis)

    def view(self, operand: Any) -> View:
        if not isinstance(operand, fx.Node):
            return self.emit.constant(float(operand))
        if operand not in self._views:
            if operand in self.constants:
                self._views[operand] = self.emit.constant(self.constants[operand])
            else:
                self._views[operand] = self.arguments.values(operand, self._rows.axis(operand))
        return self._views[operand]

    def settle(self, view: View, home: View) -> None:
        if not view.is_same(home):
            self.emit.map("copy", view, out=home)

    def out(self, node: fx.Node, contiguous: bool = False) -> View:
        """Where to write a node's value: straight into the result or the concatenation that wants it, if any."""
        if node not in self._homes:
            self._homes[node] = self._wanted_at(node) or self.emit.scratch(self.shape(node))
        home = self._homes[node]
        is_usable = home.meta.is_contiguous() if contiguous else not home.shape or home.is_dense_along(-1)
        return home if is_usable else self.emit.scratch(home.shape)

    def _wanted_at(self, node: fx.Node) -> View | None:
        user: Any
        for user in node.users:
            if user not in self._members:
                continue
            if is_call(user, aten.cat.default):
                return self.part_of(self.out(user), user, user.args[0].index(node))
            if is_call(user, *RESHAPES):
                home = self._homes.get(user) or self._wanted_at(user)
                if home and (viewed := home.viewed(self.shape(node))):
                    return viewed
        return None

    def part_of(self, whole: View, cat: Any, index: int) -> View:
        dim = cat_dim(cat)
        widths = [value(part).shape[dim] for part in cat.args[0][: index + 1]]
        return whole.seen(lambda meta: meta.narrow(dim, sum(widths[:-1]), widths[-1]))
