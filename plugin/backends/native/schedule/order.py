"""Which nodes the kernels run, grouped into regions, and the order in which those and torch's nodes run."""

import operator

import torch
from torch import fx

from recexport.backends.native.lower.sequences import DISTINCT_SAMPLES, SEQUENCE_LOOKUP
from recexport.backends.native.lower.tensors.writer import OPERATORS
from recexport.backends.native.lower.tiles.lookups import why_not_lookup
from recexport.backends.native.lower.tiles.registry import LOWERINGS
from recexport.backends.native.lower.tiles.support import operands_read, why_not, why_not_one_row
from recexport.backends.native.plan.checks import SIZE_ASSERTIONS, left_to_torch
from recexport.ir.constants import is_static
from recexport.ir.graph import ASSERTIONS, Graph
from recexport.ir.layouts import read_by_strides
from recexport.ir.lookups import BY_SAMPLE, Batch
from recexport.ir.nodes import INDEX_TYPES, dtype_of, is_call, is_tensor, is_view, operand, shape_of, tensor_of, value
from recexport.ir.partition import Assignment, Partition, Region
from recexport.ir.rows import SOURCES, Rowwise
from recexport.ir.views import Size
from recexport.ops import fused
from recexport.ops.native.tensors import is_describable

ops = torch.ops.recexport
_LIGHT_NODES_WORTH_A_CALL = 4
_MOST_IN_ONE_ROW = 1 << 20  # elements. Threads share no work within a row.
_SLOW_IN_TORCH = (fused.attention, fused.reach, fused.recurrent, fused.retrieval)


def _is_bookkeeping(node: fx.Node) -> bool:
    is_number = isinstance(value(node), torch.SymInt | torch.SymBool | int)
    return node.op != "call_function" or is_number or is_call(node, operator.getitem, *ASSERTIONS)


def _is_tensorwise(node: fx.Node) -> bool:
    return is_call(node, *OPERATORS) or (is_call(node, operator.getitem) and is_call(operand(node), *OPERATORS))


class Schedule:
    """`order` has the regions and the other nodes, each after what it reads. Constants are in neither.

    A program `is_whole` if it may be, and all that is outside its regions is checks on sizes or, with `tensorwise`,
    operators on whole tensors. With `is_branch`, the types of the inputs and results are no obstacle.
    """

    def __init__(
        self, graph: Graph, may_be_whole: bool = False, tensorwise: bool = False, is_branch: bool = False
    ) -> None:
        self.reasons: dict[fx.Node, str] = {}
        self._strided = read_by_strides(graph)
        self.rows = Rowwise(graph, self._accept)
        # The number of rows that each native node has. What has none, such as one user's part, counts as one row.
        self._native: dict[fx.Node, Size] = {}
        for node in graph.nodes:
            if node in self.rows.axes or self._is_one_row(node):
                self._native[node] = self.rows.axes[node].samples if node in self.rows.axes else 1
        assignments = dict.fromkeys(graph.nodes[:-1], Assignment.FALLBACK)
        assignments |= dict.fromkeys(self._native, Assignment.DELEGATE)
        stages = Partition(graph, assignments, self._must_separate).stages
        groups: dict[tuple[int, Size], list[fx.Node]] = {}
        for node in self._native:
            groups.setdefault((stages[node], self._native[node]), []).append(node)
        regions = [self._region(members) for members in groups.values() if self._counts_rows(members)]
        regions += filter(None, map(self._call_of_its_own, graph.calls(SEQUENCE_LOOKUP, DISTINCT_SAMPLES)))

        obstacles = self._obstacles(graph, self._outside(graph, regions), is_branch)
        self.is_whole = may_be_whole and all(tensorwise and _is_tensorwise(node) for node in obstacles)
        self.without_kernels = [node for node in obstacles if may_be_whole and not _is_tensorwise(node)]
        if not self.is_whole:
            regions = list(filter(self._is_worthwhile, regions))
            regions += [self._alone(node) for node in graph.calls(*_SLOW_IN_TORCH)]
        elif obstacles:  # a region would copy what these leave as views
            regions = [
                each for each in regions if not all(is_view(node) and _is_tensorwise(node) for node in each.nodes)
            ]
        others = self._outside(graph, regions)
        self.reasons |= {node: "too little would share its native call" for node in others if node in self._native}
        outside = [node for node in others if not _is_bookkeeping(node)]
        if may_be_whole and not outside:
            outside = list(obstacles)
        if may_be_whole and tensorwise:  # arithmetic on sizes may be what keeps the rest in torch
            outside += [node for node in obstacles if not _is_tensorwise(node) and node not in outside]
        self.tensorwise, self.in_torch = (outside, []) if self.is_whole else ([], outside)
        position = {node: at for at, node in enumerate(graph.nodes)}

        def place(step: Region | fx.Node) -> tuple[int, int]:
            first = step.nodes[0] if isinstance(step, Region) else step
            return stages[first], -1 if isinstance(step, Region) and first in self._native else position[first]

        self.order: list[Region | fx.Node] = sorted([*regions, *others], key=place)
        self.regions = [step for step in self.order if isinstance(step, Region)]

    def _outside(self, graph: Graph, regions: list[Region]) -> list[fx.Node]:
        inside = self.rows.constants.union(*(region.nodes for region in regions), *(each.outputs for each in regions))
        return [node for node in graph.nodes if node not in inside and node.op not in ("placeholder", "output")]

    def _obstacles(self, graph: Graph, others: list[fx.Node], is_branch: bool) -> list[fx.Node]:
        """The nodes that keep a program from being whole."""
        found = [node for node in others if not _is_bookkeeping(node) or is_tensor(node)]
        for node in others:
            if is_call(node, *ASSERTIONS):
                found += left_to_torch(node) if is_call(node, *SIZE_ASSERTIONS) else [node]
        for node in () if is_branch else (*graph.inputs, *graph.results):
            if node not in found and not (is_tensor(node) and is_describable(tensor_of(node))):
                self.reasons[node] = "the library has no such type or rank"
                found.append(node)
        return list(dict.fromkeys(found))

    def _call_of_its_own(self, node: fx.Node) -> Region | None:
        if is_call(node, SEQUENCE_LOOKUP):
            inputs, reason = list(dict.fromkeys(filter(None, Batch.of(node)))), why_not_lookup(node, self.rows)
        else:
            inputs, reason = [operand(node)], None if dtype_of(operand(node)) in INDEX_TYPES else "it has no kernel"
        if reason:
            self.reasons[node] = reason
        return None if reason or node in self.rows.constants else Region([node], inputs, list(node.users))

    def _alone(self, node: fx.Node) -> Region:
        inputs = [each for each in node.all_input_nodes if each not in self.rows.constants]
        return Region([node], inputs, [node] if is_tensor(node) else list(node.users))

    def _is_one_row(self, node: fx.Node) -> bool:
        if node.op != "call_function" or not is_tensor(node) or node in self.rows.constants or node in self._strided:
            return False
        if not is_static(value(node)) or dtype_of(node) != torch.float32 or tensor_of(node).numel() > _MOST_IN_ONE_ROW:
            return False
        if is_call(node, *BY_SAMPLE, ops.row_lookup.default):
            return (node.target not in BY_SAMPLE or shape_of(node)[0] == 1) and why_not(node, self.rows) is None
        return why_not_one_row(node, self.rows) is None

    def _accept(self, node: fx.Node, rows: Rowwise) -> bool:
        if reason := "as_strided depends on its strides" if node in self._strided else why_not(node, rows):
            self.reasons[node] = reason
        return reason is None

    def _must_separate(self, source: fx.Node, user: fx.Node) -> bool:
        """A region runs tile by tile over one set of samples, and a lookup reads the whole of its operands."""
        if source not in self._native:
            return False
        return user.target in SOURCES or self._native[source] != self._native[user]

    def _counts_rows(self, members: list[fx.Node]) -> bool:
        inside = set(members)
        return self._native[members[0]] == 1 or any(
            node.target in SOURCES or any(at not in inside and self.rows.axis(at) for at in operands_read(node))
            for node in members
        )

    def _is_worthwhile(self, region: Region) -> bool:
        is_heavy = any(node not in self._native or LOWERINGS[node.target].is_heavy for node in region.nodes)
        return is_heavy or sum(not is_view(node) for node in region.nodes) >= _LIGHT_NODES_WORTH_A_CALL

    def _region(self, members: list[fx.Node]) -> Region:
        inside = set(members)
        read = dict.fromkeys(each for node in members for each in operands_read(node))
        inputs = [node for node in read if node not in inside and node not in self.rows.constants]
        return Region(members, inputs, [node for node in members if not inside.issuperset(node.users)])
