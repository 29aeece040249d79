"""Dividing a graph into pieces that run in turn, on two sides: levels 0, 2, ... outside, and 1, 3, ... inside."""

import enum
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from recexport.internals import expression_of
from recexport.ir.graph import Graph
from recexport.ir.nodes import is_call, is_number, shape_of, value, weight_name

aten = torch.ops.aten
Run = Callable[..., Sequence[Tensor]]


class Need(enum.Enum):
    """Where a node must run. One without a need runs inside if it can, and as late as it can."""

    OUTSIDE = enum.auto()
    INSIDE = enum.auto()
    EARLY = enum.auto()  # on either side, as soon as its operands exist


@dataclass
class Piece:
    level: int
    graph: Graph
    takes: list[fx.Node]  # the nodes of the whole graph that its inputs stand for
    gives: list[fx.Node]

    @property
    def is_inside(self) -> bool:
        return self.level % 2 == 1


class Division:
    """The fewest levels that meet every need. Only tensors cross: a piece computes its own sizes and constants."""

    def __init__(self, graph: Graph, needs: dict[fx.Node, Need]) -> None:
        self._graph, self._needs = graph, needs
        self._repeatable: set[fx.Node] = set()
        for node in graph.nodes[:-1]:
            if node.op == "placeholder":
                repeatable = weight_name(node) is not None
            else:
                repeatable = is_number(node) or (node not in needs and self._repeatable >= {*node.all_input_nodes})
            if repeatable:
                self._repeatable.add(node)
        earliest = self._earliest()
        self.last = max(earliest.values()) | 1
        self.levels = self._latest(earliest)
        self._join_before_crossing()

    def _earliest(self) -> dict[fx.Node, int]:
        levels: dict[fx.Node, int] = {}
        for node in self._graph.nodes:
            level, need = max(map(levels.__getitem__, node.all_input_nodes), default=0), self._needs.get(node)
            levels[node] = level + level % 2 if need is Need.OUTSIDE else level | (need is Need.INSIDE)
        return levels

    def _latest(self, earliest: dict[fx.Node, int]) -> dict[fx.Node, int]:
        levels = {self._graph.output: self.last}
        for node in reversed(self._graph.nodes[:-1]):
            level = min(map(levels.__getitem__, node.users), default=earliest[node])
            if self._needs.get(node) in (Need.OUTSIDE, Need.EARLY):
                level = earliest[node]
            levels[node] = level - 1 if level % 2 == 0 and level > earliest[node] else level
        for node in self._graph.calls(operator.getitem):
            levels[node] = levels[node.all_input_nodes[0]]
        return levels

    def _join_before_crossing(self) -> None:
        """Tensors that cross only to be concatenated cross as one."""
        for node in self._graph.calls(aten.cat.default):
            parts = node.all_input_nodes
            levels = {self.levels[part] for part in parts}
            readers = {user for part in parts for user in part.users if not is_call(user, aten.sym_size.int)}
            made_for_it = readers == {node} and all(map(self._is_computed, parts))
            if node not in self._needs and made_for_it and len(parts) > 1 and len(levels) == 1:
                self.levels[node] = levels.pop()

    def _is_computed(self, node: fx.Node) -> bool:
        return node.op == "call_function" and node not in self._repeatable

    def piece(self, level: int, gives: list[fx.Node], takes: Iterable[fx.Node] = ()) -> Piece:
        """The nodes of one level. It takes `takes`, and whatever else it needs from earlier levels."""
        own = {node for node in self._graph.nodes if self._is_computed(node) and self.levels[node] == level}
        taken, measured = set(takes), {}
        wanted = [*gives, *(operand for node in own for operand in node.all_input_nodes)]
        sizes: list[fx.Node] = []
        while wanted or sizes:
            # Sizes come last, when it is known which tensors cross anyway.
            sizes.sort(key=lambda size: size.name)
            is_size, node = not wanted, (wanted or sizes).pop()
            if node in own or node in taken or node in measured:
                continue
            if node not in self._repeatable:
                taken.add(node)
            elif not is_size and self._was_read_earlier(node, level, own):
                sizes.append(node)
            elif is_size and node.args[0] not in taken and (place := self._place_of(node, taken)):
                measured[node] = place
            else:
                own.add(node)
                wanted += node.all_input_nodes
        inputs = [node for node in self._graph.nodes if node in taken]
        return Piece(level, self._copied(own, inputs, measured, gives), inputs, gives)

    def _was_read_earlier(self, node: fx.Node, level: int, own: set[fx.Node]) -> bool:
        """Whether this size comes from an earlier level, which has checked what the trace says that it equals."""
        if is_call(node, aten.sym_size.int):
            return node.args[0] not in own and node.args[0] not in self._repeatable
        return isinstance(value(node), torch.SymInt) and node in self._needs and self.levels[node] < level

    def _place_of(self, size: fx.Node, tensors: set[fx.Node]) -> tuple[fx.Node, int] | None:
        wanted = expression_of(value(size))
        shapes = ((node, shape_of(node)) for node in self._graph.nodes if node in tensors)
        return next(((node, shape.index(wanted)) for node, shape in shapes if wanted in shape), None)

    def _copied(
        self, own: set[fx.Node], inputs: list[fx.Node], measured: dict[fx.Node, Any], gives: list[fx.Node]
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
        nodes.output(tuple(copies[node] for node in gives))
        return Graph(fx.GraphModule(self._graph.module, nodes), weights, dict(self._graph.ranges))

    def pieces(self) -> list[Piece]:
        """One for each level that has work to do, in order."""
        pieces: list[Piece] = []
        wanted = dict.fromkeys(self._graph.results)
        for level in reversed(range(self.last + 1)):
            gives = [node for node in wanted if self._home(node) == level]
            piece = self.piece(level, gives)
            if gives or any(node.op == "call_function" for node in piece.graph.nodes):
                pieces.insert(0, piece)
                wanted |= dict.fromkeys(piece.takes)
        return pieces

    def _home(self, node: fx.Node) -> int | None:
        return self.last if node in self._repeatable else self.levels[node] if self._is_computed(node) else None


def chained(graph: Graph, pieces: Sequence[Piece], runs: Sequence[Run]) -> Run:
    """The function of the whole graph, from a function for each of its pieces."""
    slots = {node: at for at, node in enumerate([*graph.inputs, *(node for piece in pieces for node in piece.gives)])}
    steps = [(run, [slots[node] for node in piece.takes]) for piece, run in zip(pieces, runs, strict=True)]
    results = [slots[node] for node in graph.results]

    def run_all(*inputs: Tensor) -> Sequence[Tensor]:
        held = list(inputs)
        for run, takes in steps:
            held += run(*[held[slot] for slot in takes])
        return [held[slot] for slot in results]

    return run_all
