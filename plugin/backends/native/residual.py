"""The Python function of a compiled program: it calls the native regions, and torch for the rest."""

import operator
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import fx

from recexport.backends.native.lower.lookups import why_not_lookup
from recexport.backends.native.region import Region
from recexport.backends.native.schedule import Schedule
from recexport.backends.native.sequences import batch_nodes
from recexport.ir.graph import ASSERTIONS, Graph
from recexport.ir.lookups import Lookup
from recexport.ir.nodes import Target, argument, is_call, operand, value

aten = torch.ops.aten


def _check(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


# A region's result has its own strides, which a view might not allow. The others spare the dispatcher.
_REPLACEMENTS: dict[Target | str, Target] = {
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
    aten._assert_scalar.default: _check,
}


class Residual:
    """`forward` takes a value for each of `bound`, and then the graph's inputs.

    `bound` has the regions, the nodes that are native calls on their own, and the constants that torch reads.
    """

    def __init__(self, graph: Graph, schedule: Schedule) -> None:
        self._code, self._schedule = fx.Graph(), schedule
        self.bound: list[Region | fx.Node] = []
        self.in_torch: list[fx.Node] = []
        self._new = {node: self._code.placeholder(f"input_{index}") for index, node in enumerate(graph.inputs)}
        self._results = graph.results
        self._first = next(iter(self._new.values()))
        for step in schedule.order:
            self._add_region(step) if isinstance(step, Region) else self._add_node(step)
        # Sizes that only the regions' reshapes took.
        self._code.eliminate_dead_code(lambda node: node.target not in ("size", operator.mul))
        self.forward: Callable[..., Sequence[torch.Tensor]] = fx.GraphModule(graph.module, self._code).forward

    def _bind(self, step: Region | fx.Node) -> fx.Node:
        self.bound.append(step)
        with self._code.inserting_before(self._first):
            return self._code.placeholder(f"bound_{len(self.bound)}")

    def _read(self, node: fx.Node) -> fx.Node:
        if node not in self._new:
            self._new[node] = self._bind(node)
        return self._new[node]

    def _call(self, step: Region | fx.Node, operands: Iterable[fx.node.Argument]) -> fx.Node:
        return self._code.call_method("__call__", (self._bind(step), *fx.node.map_arg(tuple(operands), self._read)))

    def _add_region(self, region: Region) -> None:
        results = self._call(region, region.inputs)
        for index, node in enumerate(region.outputs):
            self._new[node] = self._code.call_function(operator.getitem, (results, index))

    def _is_native_sequence(self, node: fx.Node) -> bool:
        if not is_call(node, torch.ops.recexport.sequence_lookup.default) or len(set(Lookup.of(node).layout.dims)) > 1:
            return False
        if reason := why_not_lookup(node, self._schedule.rows):
            self._schedule.reasons[node] = reason
        return reason is None

    def _add_node(self, node: fx.Node) -> None:
        if node.op == "output":
            constants = self._schedule.rows.constants
            # The caller may write to a result, so a constant goes out as a copy.
            copies = [
                self._code.call_method("clone", (self._read(at),)) if at in constants else self._read(at)
                for at in self._results
            ]
            self._code.output(tuple(copies))
        elif self._is_native_sequence(node):
            self._new[node] = self._call(node, batch_nodes(node))
        elif is_call(node, torch.ops.recexport.distinct_samples.default):
            self._new[node] = self._call(node, node.args)
        elif is_call(node, aten.sym_size.int):
            self._new[node] = self._code.call_method("size", (self._read(operand(node)), argument(node, "dim")))
        else:
            copy = self._new[node] = self._code.node_copy(node, self._read)
            copy.target = _REPLACEMENTS.get(node.target, node.target)
            is_number = isinstance(value(node), torch.SymInt | torch.SymBool | int)
            if node.op == "call_function" and not is_number and not is_call(node, operator.getitem, *ASSERTIONS):
                self.in_torch.append(node)
