"""From a dense stage to the subgraphs that become engines, and those that stay in torch. All of it runs on the CPU."""

import operator
from collections.abc import Callable, Container
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from recexport.backends.devices import CPU, on_device
from recexport.backends.split.indices import indices_of, replace_index, size_along
from recexport.backends.split.sizes import symbols_of
from recexport.backends.tensorrt.decompositions import corrected
from recexport.backends.tensorrt.library import Library
from recexport.backends.tensorrt.operators import why_not_exact
from recexport.backends.tensorrt.promotion import promote_types
from recexport.internals import general_sizes, is_from_data
from recexport.ir.graph import Graph
from recexport.ir.matmuls import is_matmul
from recexport.ir.nodes import is_number, weight_name
from recexport.ir.partition import Assignment, Partition, Subgraph
from recexport.ir.printing import operator_counts
from recexport.ir.source import failures_explained
from recexport.passes.convolutions import is_convolution
from recexport.passes.narrow_matmuls import NARROW_TYPES, narrow_matmuls

aten = torch.ops.aten


@dataclass
class LoweredStage:
    """A dense stage, partitioned into engines and what torch runs between them."""

    graph: Graph
    subgraphs: list[Subgraph]
    reasons: dict[str, str]  # why a node runs in torch, by its name

    @property
    def engines(self) -> list[Subgraph]:
        return list(filter(is_engine, self.subgraphs))

    def in_torch(self) -> list[str]:
        """Which operators no engine runs, and why."""
        groups: dict[str, list[object]] = {}
        for subgraph in self.subgraphs:
            usual = "it needs no input" if subgraph.is_delegated else "it adjoins an operator that runs in torch"
            for node in [] if is_engine(subgraph) else subgraph.graph.nodes:
                if node.op == "call_function" and not is_number(node) and node.target is not operator.getitem:
                    groups.setdefault(self.reasons.get(node.name, usual), []).append(node.target)
        return [f"In torch: {operator_counts(targets)}, since {why}" for why, targets in groups.items()]


def is_engine(subgraph: Subgraph) -> bool:
    """Whether TensorRT runs this subgraph. A network needs an input, and holds no table."""
    return subgraph.is_delegated and bool(subgraph.inputs) and not subgraph.graph.weights


def _wrap_negative_indices(graph: Graph) -> None:
    """Make indices non-negative: the converter folds several into one number, which is wrong for negative ones."""
    for gather in graph.calls(aten.index.Tensor):
        for dim, index in list(indices_of(gather)):
            wrapped = graph.call(gather, aten.add.Tensor, index, size_along(graph, gather, dim))
            negative = graph.call(gather, aten.lt.Scalar, index, 0)
            replace_index(gather, dim, graph.call(gather, aten.where.self, negative, wrapped, index))


def decomposed(library: Library, graph: Graph, precision: str, tables: Container[str] = ()) -> Graph:
    """Lower a stage as far as is possible without the weights' values."""
    program = library.before_decomposing(on_device(graph, CPU).to_exported())
    with failures_explained("lowering for TensorRT", 'use dense="inductor"'), general_sizes():
        graph = Graph.from_exported(program.run_decompositions(corrected(library.decompositions())))
    _wrap_negative_indices(graph)
    promote_types(graph)
    if precision in NARROW_TYPES:
        # Only an engine's matrix products can be told to sum in fp32: neither its convolutions, nor torch's products.
        spared = {*_reasons(graph, tables, why_not_exact), *filter(is_convolution, graph.nodes)}
        narrow_matmuls(graph, NARROW_TYPES[precision], spared)
    return graph


def _with_constants(graph: Graph, weights: dict[str, Tensor], tables: set[str]) -> Graph:
    """Weights become attributes, which an engine takes in. Tables stay weights."""
    graph = graph.copy()
    graph.weights |= {name: weights[name] for name in graph.weights.keys() & weights.keys()}
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node in graph.placeholders:
        if (name := weight_name(node)) is not None and name not in tables:
            graph.module.register_buffer(node.name, graph.weights.pop(name).detach().to(CPU).contiguous())
            with graph.module.graph.inserting_before(first_call):
                constant = graph.module.graph.get_attr(node.name)
            constant.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(constant)
            graph.module.graph.erase_node(node)
    graph.module.recompile()
    return graph


def _reasons(graph: Graph, names: Container[str], why_not: Callable[[fx.Node], str | None]) -> dict[fx.Node, str]:
    """The calls that must run in torch, and why. `names` are those of the tables."""
    found: dict[fx.Node, str] = {}
    tables = {node for node in graph.placeholders if weight_name(node) in names}
    for node in (node for node in graph.nodes if node.op == "call_function"):
        # A subgraph computes its own numbers, so one that TensorRT cannot compute keeps its users out too.
        inherited = (found[operand] for operand in node.all_input_nodes if operand in found and is_number(operand))
        if not tables.isdisjoint(node.all_input_nodes):
            found[node] = "it reads a table, and tables stay out of engines"
            if tables.issuperset(node.all_input_nodes):  # transposed, say
                tables.add(node)
        elif any(is_from_data(symbol) for each in (node, *node.all_input_nodes) for symbol in symbols_of(each)):
            found[node] = "its size is read from a tensor within this stage, and has no bound"
        elif reason := next(inherited, None) or why_not(node):
            found[node] = reason
    return found


def partitioned(library: Library, graph: Graph, weights: dict[str, Tensor], tables: set[str]) -> LoweredStage:
    """Finish lowering a graph from `decomposed` with these weights, and partition it."""
    graph = _with_constants(graph, weights, tables)
    graph.module = library.after_decomposing(graph.module)
    reasons = _reasons(graph, tables, library.why_not)
    assignments = {node: Assignment.DELEGATE for node in graph.nodes if is_matmul(node)}
    assignments |= {node: Assignment.FALLBACK for node in reasons if not is_number(node)}
    return LoweredStage(
        graph, Partition(graph, assignments).subgraphs(), {node.name: why for node, why in reasons.items()}
    )
