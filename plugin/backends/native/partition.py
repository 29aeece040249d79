"""Cutting a graph into native regions, with torch running whatever lies between them."""

from typing import Any

import torch
from torch import fx

from recexport.backends.native.region import Region
from recexport.backends.native.registry import LOWERINGS
from recexport.backends.native.support import operands_read, why_not
from recexport.ir.graph import Graph
from recexport.ir.nodes import is_call
from recexport.ir.rows import SOURCES, Rowwise

aten = torch.ops.aten
_LIGHT_NODES_WORTH_A_CALL = 4
_READ_BY_STRIDES = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


class Partition:
    """`order` has the regions and the other nodes, each after what it reads. Constants are in neither."""

    def __init__(self, graph: Graph) -> None:
        self.reasons: dict[fx.Node, str] = {}
        self._strided: set[fx.Node] = set()
        for node in reversed(graph.nodes):
            if node in self._strided or is_call(node, *_READ_BY_STRIDES):
                self._strided.update(node.all_input_nodes)
        self.rows = Rowwise(graph, self._accept)
        self._native = dict(self.rows.axes)
        nodes = [node for node in graph.nodes if node not in self.rows.constants and node.op != "placeholder"]
        stages = self._stages(nodes)
        groups: dict[Any, list[fx.Node]] = {}
        for node in self._native:
            groups.setdefault((stages[node], self._native[node].samples), []).append(node)
        for group, members in list(groups.items()):
            if not self._is_worthwhile(members):
                self.reasons.update(dict.fromkeys(groups.pop(group), "too little would share its native call"))
                for node in members:
                    del self._native[node]
        self.regions = [self._region(members) for members in groups.values()]
        steps: list[Any] = [*self.regions, *(node for node in nodes if node not in self._native)]
        self.order = sorted(
            steps, key=lambda step: (stages[step.nodes[0]], 0) if isinstance(step, Region) else (stages[step], 1)
        )

    def _accept(self, node: fx.Node, rows: Rowwise) -> bool:
        if reason := "as_strided depends on its strides" if node in self._strided else why_not(node, rows):
            self.reasons[node] = reason
        return reason is None

    def _gap(self, operand: fx.Node, user: fx.Node) -> int:
        """How many stages after `operand` its `user` must come. In a stage, the regions run before torch."""
        if user not in self._native:
            return 0
        same_samples = operand in self._native and self._native[operand].samples == self._native[user].samples
        return 0 if same_samples and user.target not in SOURCES else 1

    def _stages(self, nodes: list[fx.Node]) -> dict[fx.Node, int]:
        stages: dict[fx.Node, int] = {}
        for node in nodes:
            stages[node] = max(
                (stages[at] + self._gap(at, node) for at in node.all_input_nodes if at in stages), default=0
            )
        stages[nodes[-1]] = max(stages.values())
        # As late as its users allow, a native node joins their region, and its value never leaves the cache.
        for node in reversed(nodes):
            if node in self._native and node.users:
                stages[node] = min(stages[user] - self._gap(node, user) for user in node.users)
        return stages

    def _is_worthwhile(self, members: list[fx.Node]) -> bool:
        inside = set(members)
        counts_rows = any(
            node.target in SOURCES or any(at not in inside and self.rows.axis(at) for at in operands_read(node))
            for node in members
        )
        costly = [node for node in members if not getattr(node.target, "is_view", False)]
        return counts_rows and (
            len(costly) >= _LIGHT_NODES_WORTH_A_CALL or any(LOWERINGS[node.target].is_heavy for node in members)
        )

    def _region(self, members: list[fx.Node]) -> Region:
        inside = set(members)
        read = dict.fromkeys(operand for node in members for operand in operands_read(node))
        inputs = [node for node in read if node not in inside and node not in self.rows.constants]
        return Region(members, inputs, [node for node in members if not inside.issuperset(node.users)])
