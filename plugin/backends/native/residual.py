"""The Python that is left: it calls the native regions, and torch for the rest."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from recexport.backends.native.lower.lookups import why_not_lookup
from recexport.backends.native.partition import Partition
from recexport.backends.native.region import Region
from recexport.backends.native.sequences import batch_nodes
from recexport.ir.graph import ASSERTIONS, Graph
from recexport.ir.nodes import is_call, value
from recexport.ops.tables.layout import parse

aten = torch.ops.aten


def _check(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


# A region's result has its own strides, which a view might not allow. The others spare the dispatcher.
_INSTEAD: dict[Any, Any] = {
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
    aten._assert_scalar.default: _check,
}


class Residual:
    """`forward` takes a value for each of `bound`, and then the graph's inputs.

    `bound` has the regions, the nodes that are native calls on their own, and the constants that torch reads.
    """

    def __init__(self, graph: Graph, partition: Partition) -> None:
        self._code, self._partition = fx.Graph(), partition
        self.bound: list[Region | fx.Node] = []
        self.in_torch: list[fx.Node] = []
        self._new = {node: self._code.placeholder(f"input_{index}") for index, node in enumerate(graph.inputs)}
        self._first = next(iter(self._new.values()))
        for step in partition.order:
            self._add_region(step) if isinstance(step, Region) else self._add_node(step)
        # Sizes that only the regions' reshapes took.
        self._code.eliminate_dead_code(lambda node: node.target not in ("size", operator.mul))
        self.forward: Callable[..., Any] = fx.GraphModule(graph.module, self._code).forward

    def _bind(self, thing: Region | fx.Node) -> fx.Node:
        self.bound.append(thing)
        with self._code.inserting_before(self._first):
            return self._code.placeholder(f"bound_{len(self.bound)}")

    def _read(self, node: fx.Node) -> fx.Node:
        if node not in self._new:
            self._new[node] = self._bind(node)
        return self._new[node]

    def _call(self, thing: Region | fx.Node, operands: Any) -> fx.Node:
        return self._code.call_method("__call__", (self._bind(thing), *fx.node.map_arg(tuple(operands), self._read)))

    def _add_region(self, region: Region) -> None:
        results = self._call(region, region.inputs)
        for index, node in enumerate(region.outputs):
            self._new[node] = self._code.call_function(operator.getitem, (results, index))

    def _is_native_sequence(self, node: Any) -> bool:
        if not is_call(node, torch.ops.recexport.sequence_lookup.default) or len(set(parse(node.args[1]).dims)) > 1:
            return False
        if reason := why_not_lookup(node, self._partition.rows):
            self._partition.reasons[node] = reason
        return reason is None

    def _add_node(self, node: Any) -> None:
        if node.op == "output":
            constants = self._partition.rows.constants
            # The caller may write to a result, so a constant goes out as a copy.
            copies = [
                self._code.call_method("clone", (self._read(at),)) if at in constants else self._read(at)
                for at in node.args[0]
            ]
            self._code.output(tuple(copies))
        elif self._is_native_sequence(node):
            self._new[node] = self._call(node, batch_nodes(node))
        elif is_call(node, torch.ops.recexport.distinct_samples.default):
            self._new[node] = self._call(node, node.args)
        elif is_call(node, aten.sym_size.int):
            self._new[node] = self._code.call_method("size", (self._read(node.args[0]), node.args[1]))
        else:
            copy = self._new[node] = self._code.node_copy(node, self._read)
            copy.target = _INSTEAD.get(node.target, node.target)
            is_number = isinstance(value(node), torch.SymInt | torch.SymBool | int)
            if node.op == "call_function" and not is_number and not is_call(node, operator.getitem, *ASSERTIONS):
                self.in_torch.append(node)
