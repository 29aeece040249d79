"""Which nodes the kernels run, grouped into regions, and the order in which those and torch's nodes run."""

import operator

import sympy
from torch import fx

from recexport.backends.native.region import Region
from recexport.backends.native.registry import LOWERINGS
from recexport.backends.native.support import operands_read, why_not
from recexport.ir.graph import Graph
from recexport.ir.layouts import read_by_strides
from recexport.ir.nodes import is_view
from recexport.ir.partition import Assignment, Partition
from recexport.ir.rows import SOURCES, Rowwise

_LIGHT_NODES_WORTH_A_CALL = 4


class Schedule:
    """`order` has the regions and the other nodes, each after what it reads. Constants are in neither."""

    def __init__(self, graph: Graph) -> None:
        self.reasons: dict[fx.Node, str] = {}
        self._strided = read_by_strides(graph)
        self.rows = Rowwise(graph, self._accept)
        self._native = dict(self.rows.axes)
        nodes = [node for node in graph.nodes if node not in self.rows.constants and node.op != "placeholder"]
        assignments = dict.fromkeys(graph.nodes[:-1], Assignment.FALLBACK)
        assignments |= dict.fromkeys(self._native, Assignment.DELEGATE)
        stages = Partition(graph, assignments, self._must_separate).stages
        groups: dict[tuple[int, sympy.Expr], list[fx.Node]] = {}
        for node in self._native:
            groups.setdefault((stages[node], self._native[node].samples), []).append(node)
        for group, members in list(groups.items()):
            if not self._is_worthwhile(members):
                self.reasons.update(dict.fromkeys(groups.pop(group), "too little would share its native call"))
                for node in members:
                    del self._native[node]
        steps: list[tuple[int, Region | fx.Node]] = [
            *((stage, self._region(members)) for (stage, _), members in groups.items()),
            *((stages[node], node) for node in nodes if node not in self._native),
        ]
        self.order = [step for _, step in sorted(steps, key=operator.itemgetter(0))]

    def _accept(self, node: fx.Node, rows: Rowwise) -> bool:
        if reason := "as_strided depends on its strides" if node in self._strided else why_not(node, rows):
            self.reasons[node] = reason
        return reason is None

    def _must_separate(self, operand: fx.Node, user: fx.Node) -> bool:
        """A region runs tile by tile over one set of samples, and a lookup reads the whole of its operands."""
        if operand not in self._native:
            return False
        return user.target in SOURCES or self._native[operand].samples != self._native[user].samples

    def _is_worthwhile(self, members: list[fx.Node]) -> bool:
        inside = set(members)
        counts_rows = any(
            node.target in SOURCES or any(at not in inside and self.rows.axis(at) for at in operands_read(node))
            for node in members
        )
        costly = [node for node in members if not is_view(node)]
        return counts_rows and (
            len(costly) >= _LIGHT_NODES_WORTH_A_CALL or any(LOWERINGS[node.target].is_heavy for node in members)
        )

    def _region(self, members: list[fx.Node]) -> Region:
        inside = set(members)
        read = dict.fromkeys(operand for node in members for operand in operands_read(node))
        inputs = [node for node in read if node not in inside and node not in self.rows.constants]
        return Region(members, inputs, [node for node in members if not inside.issuperset(node.users)])
