"""The partitioner: which nodes a back end runs, and in which stage.

Stages run in turn. The even ones (0, 2, ...) are the fallback's, and the odd ones are delegated to the back end.

| User | Delegated | Fallback |
| --- | --- | --- |
| The native engine | Its regions | torch |
| `split` and staged programs | The dense side | The sparse side |
| TensorRT, within a dense stage | Engines | torch |
"""

import enum
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from recexport.internals import expression_of
from recexport.ir.graph import Graph
from recexport.ir.nodes import is_call, is_number, operand, shape_of, value, weight_name

aten = torch.ops.aten
Run = Callable[..., Sequence[Tensor]]


class Assignment(enum.Enum):
    """Where a node must run. A node without one is delegated if it can be, and runs as late as it can."""

    FALLBACK = enum.auto()
    DELEGATE = enum.auto()
    EARLIEST = enum.auto()  # on either side, as soon as its operands exist


@dataclass
class Subgraph:
    """One stage as a graph of its own."""

    number: int  # of its stage
    graph: Graph
    inputs: list[fx.Node]  # the nodes of the whole graph that its inputs stand for
    outputs: list[fx.Node]

    @property
    def is_delegated(self) -> bool:
        return self.number % 2 == 1


@dataclass(eq=False)
class Region:
    """Nodes over the same samples, which the native engine runs together, one tile of rows at a time."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]


class Partition:
    """Puts each node in a stage, with as few stages as the assignments allow.

    `must_separate(operand, user)` keeps a delegated node out of its operand's stage. Saved files hold compiled stages
    by number and pass their tensors by position, so a given graph's stages, inputs and outputs must keep their order.
    """

    def __init__(
        self,
        graph: Graph,
        assignments: dict[fx.Node, Assignment],
        must_separate: Callable[[fx.Node, fx.Node], bool] = lambda operand, user: False,
    ) -> None:
        self._graph, self._assignments, self._must_separate = graph, assignments, must_separate
        self._recomputable = self._sizes_and_constants()
        earliest = self._earliest()
        self._last = max(earliest.values()) | 1
        self.stages = self._latest(earliest)
        self._join_before_crossing()

    def _sizes_and_constants(self) -> set[fx.Node]:
        """The nodes that each subgraph computes for itself, so that only tensors cross between stages."""
        found: set[fx.Node] = set()
        for node in self._graph.nodes[:-1]:
            if node.op == "placeholder":
                is_recomputable = weight_name(node) is not None
            else:
                is_free = node not in self._assignments
                is_recomputable = is_number(node) or (is_free and found.issuperset(node.all_input_nodes))
            if is_recomputable:
                found.add(node)
        return found

    def _gap(self, operand: fx.Node, user: fx.Node) -> int:
        return int(self._assignments.get(user) is Assignment.DELEGATE and self._must_separate(operand, user))

    def _earliest(self) -> dict[fx.Node, int]:
        stages: dict[fx.Node, int] = {}
        for node in self._graph.nodes:
            stage = max((stages[each] + self._gap(each, node) for each in node.all_input_nodes), default=0)
            if self._assignments.get(node) is Assignment.FALLBACK:
                stage += stage % 2
            elif self._assignments.get(node) is Assignment.DELEGATE:
                stage |= 1
            stages[node] = stage
        return stages

    def _latest(self, earliest: dict[fx.Node, int]) -> dict[fx.Node, int]:
        """Move each node that may move to the stage of its first user, so that its value need not cross."""
        stages = {self._graph.output: self._last}
        for node in reversed(self._graph.nodes[:-1]):
            stage = min((stages[user] - self._gap(node, user) for user in node.users), default=earliest[node])
            if self._assignments.get(node) in (Assignment.FALLBACK, Assignment.EARLIEST):
                stage = earliest[node]
            stages[node] = stage - 1 if stage % 2 == 0 and stage > earliest[node] else stage
        for node in self._graph.calls(operator.getitem):
            stages[node] = stages[operand(node)]
        return stages

    def _join_before_crossing(self) -> None:
        """Tensors that cross only to be concatenated cross as one."""
        for node in self._graph.calls(aten.cat.default):
            parts = node.all_input_nodes
            stages = {self.stages[part] for part in parts}
            readers = {user for part in parts for user in part.users if not is_call(user, aten.sym_size.int)}
            made_for_it = readers == {node} and all(map(self._is_computed, parts))
            if node not in self._assignments and made_for_it and len(parts) > 1 and len(stages) == 1:
                self.stages[node] = stages.pop()

    def _is_computed(self, node: fx.Node) -> bool:
        return node.op == "call_function" and node not in self._recomputable

    def subgraph(self, stage: int, outputs: list[fx.Node], inputs: Iterable[fx.Node] = ()) -> Subgraph:
        """Extract one stage. It takes `inputs`, and whatever else it needs from earlier stages."""
        own = {node for node in self._graph.nodes if self._is_computed(node) and self.stages[node] == stage}
        taken, measured = set(inputs), {}
        wanted = [*outputs, *(each for node in own for each in node.all_input_nodes)]
        sizes: list[fx.Node] = []
        while wanted or sizes:
            # Sizes come last, when it is known which tensors cross anyway.
            sizes.sort(key=lambda size: size.name)
            is_size, node = not wanted, (wanted or sizes).pop()
            if node in own or node in taken or node in measured:
                continue
            if node not in self._recomputable:
                taken.add(node)
            elif not is_size and self._was_read_earlier(node, stage, own):
                sizes.append(node)
            elif is_size and operand(node) not in taken and (place := self._dimension_with(node, taken)):
                measured[node] = place
            else:
                own.add(node)
                wanted += node.all_input_nodes
        ordered = [node for node in self._graph.nodes if node in taken]
        return Subgraph(stage, self._copied(own, ordered, measured, outputs), ordered, outputs)

    def _was_read_earlier(self, node: fx.Node, stage: int, own: set[fx.Node]) -> bool:
        """Whether an earlier stage has read this size, and has checked any equality that the trace assumes of it."""
        if is_call(node, aten.sym_size.int):
            return operand(node) not in own and operand(node) not in self._recomputable
        return isinstance(value(node), torch.SymInt) and node in self._assignments and self.stages[node] < stage

    def _dimension_with(self, size: fx.Node, tensors: set[fx.Node]) -> tuple[fx.Node, int] | None:
        """A tensor and one of its dimensions from which this size can be read."""
        wanted = expression_of(value(size))
        shapes = ((node, shape_of(node)) for node in self._graph.nodes if node in tensors)
        return next(((node, shape.index(wanted)) for node, shape in shapes if wanted in shape), None)

    def _copied(
        self,
        own: set[fx.Node],
        inputs: list[fx.Node],
        measured: dict[fx.Node, tuple[fx.Node, int]],
        outputs: list[fx.Node],
    ) -> Graph:
        nodes, copies, weights = fx.Graph(), {}, {}
        for node in self._graph.placeholders:
            if node in own and (name := weight_name(node)) is not None:
                copies[node], weights[name] = nodes.node_copy(node), self._graph.weights[name]
        for node in inputs:
            copies[node] = nodes.placeholder(node.name)
            copies[node].meta["val"] = value(node)
        for node in self._graph.nodes:
            if node in measured:
                tensor, dim = measured[node]
                copies[node] = nodes.call_function(aten.sym_size.int, (copies[tensor], dim))
                copies[node].meta["val"] = value(node)
            elif node in own and node not in copies:
                copies[node] = nodes.node_copy(node, copies.__getitem__)
        nodes.output(tuple(copies[node] for node in outputs))
        return Graph(fx.GraphModule(self._graph.module, nodes), weights, dict(self._graph.ranges))

    def subgraphs(self) -> list[Subgraph]:
        """Extract each stage that has work to do, in order."""
        subgraphs: list[Subgraph] = []
        wanted = dict.fromkeys(self._graph.results)
        for stage in reversed(range(self._last + 1)):
            outputs = [node for node in wanted if self._producing_stage(node) == stage]
            subgraph = self.subgraph(stage, outputs)
            if outputs or any(node.op == "call_function" for node in subgraph.graph.nodes):
                subgraphs.insert(0, subgraph)
                wanted |= dict.fromkeys(subgraph.inputs)
        return subgraphs

    def _producing_stage(self, node: fx.Node) -> int | None:
        return self._last if node in self._recomputable else self.stages[node] if self._is_computed(node) else None


def chained(graph: Graph, subgraphs: Sequence[Subgraph], runs: Sequence[Run]) -> Run:
    """Compose a function for each subgraph into the function of the whole graph."""
    slots = {
        node: at
        for at, node in enumerate([*graph.inputs, *(node for subgraph in subgraphs for node in subgraph.outputs)])
    }
    steps = [(run, [slots[node] for node in subgraph.inputs]) for subgraph, run in zip(subgraphs, runs, strict=True)]
    results = [slots[node] for node in graph.results]

    def run_all(*inputs: Tensor) -> Sequence[Tensor]:
        held = list(inputs)
        for run, reads in steps:
            held += run(*[held[slot] for slot in reads])
        return [held[slot] for slot in results]

    return run_all
