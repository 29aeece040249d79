"""Writing the Python function of a program that is not wholly native."""

import operator
from collections.abc import Sequence

import torch
from torch import fx

from recexport.backends.native.lower.segments import Segment
from recexport.backends.native.plan.residual import Residual, call_native
from recexport.ir.graph import Graph
from recexport.ir.limits import SizeChecks
from recexport.ir.nodes import is_tensor, weight_name

aten = torch.ops.aten


def _folding(graph: Graph, results: Sequence[fx.Node]) -> tuple[list[str], fx.GraphModule]:
    """The names of some weights, and the code that computes these constants from them."""
    needed, code, names = set(results), fx.Graph(), list[str]()
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    copies: dict[fx.Node, fx.Node] = {}
    for node in filter(needed.__contains__, graph.placeholders):
        copies[node] = code.placeholder(f"weight_{len(names)}")
        names.append(str(weight_name(node)))
    for node in graph.nodes:
        if node in needed and node not in copies:
            copies[node] = code.node_copy(node, copies.__getitem__)
    code.output(tuple(copies[node] for node in results))
    return names, fx.GraphModule(graph.module, code)


def residual_of(graph: Graph, order: Sequence[Segment | fx.Node], folded: set[fx.Node]) -> Residual:
    """The segments of `order` are the plan's functions, and torch runs its nodes. `folded` has the constants."""
    code, constants = fx.Graph(), list[fx.Node]()
    functions = code.placeholder("functions")
    new = {node: code.placeholder(f"input_{index}") for index, node in enumerate(graph.inputs)}
    first, numbers = next(iter(new.values())), iter(range(len(order)))

    def read(node: fx.Node) -> fx.Node:
        if node not in new:
            with code.inserting_before(first):
                new[node] = code.placeholder(f"constant_{len(constants)}")
            constants.append(node)
        return new[node]

    def as_tensor(node: fx.Node) -> fx.Node:
        if is_tensor(node):
            return read(node)
        return code.call_function(
            aten.scalar_tensor.default, (read(node),), {"dtype": torch.int64, "device": torch.device("cpu")}
        )

    checks = SizeChecks(code)
    for node in graph.inputs:
        checks.learn(node, new[node])
    for step in order:
        if isinstance(step, Segment):
            results = code.call_function(call_native, (functions, next(numbers), *map(as_tensor, step.inputs)))
            new |= {node: code.call_function(operator.getitem, (results, at)) for at, node in enumerate(step.outputs)}
        else:
            checks.check(step, read)
            new[step] = code.node_copy(step, read)
        for node in step.outputs if isinstance(step, Segment) else [step]:
            checks.learn(node, new[node])
    # The caller may write to a result, so a constant goes out as a copy.
    code.output(
        tuple(code.call_function(aten.clone.default, (read(at),)) if at in folded else read(at) for at in graph.results)
    )
    # Sizes that only the regions' reshapes took.
    code.eliminate_dead_code(lambda node: node.target not in (aten.sym_size.int, operator.mul))
    return Residual(*_folding(graph, constants), fx.GraphModule(graph.module, code))
