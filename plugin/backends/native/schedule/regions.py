"""Finding regions: the nodes that the tile kernels take, grouped by stage and by their number of rows."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import fx

from recexport.backends.native.lower.tiles.support import operands_read, why_not, why_not_one_row
from recexport.ir.constants import is_static
from recexport.ir.faults import recover
from recexport.ir.graph import Graph
from recexport.ir.layouts import read_by_strides
from recexport.ir.lookups import BY_SAMPLE
from recexport.ir.nodes import dtype_of, is_call, is_tensor, shape_of, tensor_of, value
from recexport.ir.partition import Assignment, Partition, Region
from recexport.ir.printing import label_of
from recexport.ir.rows import SOURCES, Rowwise
from recexport.ir.views import Size

_MOST_IN_ONE_ROW = 1 << 20  # elements. Threads share no work within a row.


def _why_not_a_row(node: fx.Node, rows: Rowwise) -> str | None:
    """A value of a fixed shape, such as one user's part of a request, can be computed as a region of one row."""
    if dtype_of(node) != torch.float32 or tensor_of(node).numel() > _MOST_IN_ONE_ROW:
        return "it has no samples, and is too large for one row or not float32"
    if is_call(node, *BY_SAMPLE) and shape_of(node)[0] != 1:
        return "its batch has a fixed size"
    is_lookup = is_call(node, *BY_SAMPLE, torch.ops.recexport.row_lookup.default)
    return (why_not if is_lookup else why_not_one_row)(node, rows)


class RegionFinder:
    """`regions` has every region that the graph allows. `excluded` has nodes to keep out of them, with reasons."""

    def __init__(self, graph: Graph, excluded: Mapping[fx.Node, str]) -> None:
        self._reasons = dict.fromkeys(read_by_strides(graph), "as_strided depends on its strides") | dict(excluded)
        self.rows = Rowwise(graph, lambda node, rows: self._passes(why_not, node, rows))
        self._row_counts: dict[fx.Node, Size] = {}
        for node in graph.nodes:
            if node in self.rows.axes:
                self._row_counts[node] = self.rows.axes[node].samples
            elif self._has_a_fixed_shape(node) and self._passes(_why_not_a_row, node, self.rows):
                self._row_counts[node] = 1
        assignments = dict.fromkeys(graph.nodes[:-1], Assignment.FALLBACK)
        assignments |= dict.fromkeys(self._row_counts, Assignment.DELEGATE)
        self._stages = Partition(graph, assignments, self._must_separate).stages
        self._positions = {node: at for at, node in enumerate(graph.nodes)}
        groups: dict[tuple[int, Size], list[fx.Node]] = {}
        for node, count in self._row_counts.items():
            groups.setdefault((self._stages[node], count), []).append(node)
        self.regions = [self._region(members) for members in groups.values()]
        self.drop(lambda region: not self._knows_its_rows(region), "no operand gives its number of samples")

    def why_outside(self, node: fx.Node) -> str:
        return self._reasons.get(node, "it is not known to work sample by sample on fixed shapes")

    def drop(self, is_unwanted: Callable[[Region], bool], reason: str) -> None:
        for region in list(filter(is_unwanted, self.regions)):
            self.regions.remove(region)
            self._reasons |= dict.fromkeys(region.nodes, reason)

    def in_order(self, others: Iterable[fx.Node]) -> list[Region | fx.Node]:
        """The regions and these other nodes, each after what it reads."""

        def rank(step: Region | fx.Node) -> tuple[int, int]:
            if isinstance(step, Region):
                return self._stages[step.nodes[0]], -1
            return self._stages[step], self._positions[step]

        return sorted([*self.regions, *others], key=rank)

    def _has_a_fixed_shape(self, node: fx.Node) -> bool:
        is_computed = node.op == "call_function" and node not in self.rows.constants
        return is_computed and is_tensor(node) and is_static(value(node))

    def _passes(self, test: Callable[[fx.Node, Rowwise], str | None], node: fx.Node, rows: Rowwise) -> bool:
        try:
            reason = self._reasons.get(node) or test(node, rows)
        except Exception as error:
            reason = recover(error, f"lowering {label_of(node)}, which was kept out of regions")
        if reason:
            self._reasons[node] = reason
        return not reason

    def _must_separate(self, source: fx.Node, user: fx.Node) -> bool:
        """A region runs tile by tile over one set of samples, and a lookup reads the whole of its operands."""
        if source not in self._row_counts:
            return False
        return user.target in SOURCES or self._row_counts[source] != self._row_counts[user]

    def _knows_its_rows(self, region: Region) -> bool:
        """Whether the library can tell from a lookup or from an input how many rows a request gives the region."""
        has_a_source = any(node.target in SOURCES for node in region.nodes)
        return self._row_counts[region.nodes[0]] == 1 or has_a_source or any(map(self.rows.axis, region.inputs))

    def _region(self, members: list[fx.Node]) -> Region:
        inside = set(members)
        read = dict.fromkeys(each for node in members for each in operands_read(node))
        inputs = [node for node in read if node not in inside and node not in self.rows.constants]
        return Region(members, inputs, [node for node in members if not inside.issuperset(node.users)])
