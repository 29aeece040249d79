"""The Python function of a program that is not wholly native: it calls the plan's functions, and torch for the rest."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from recexport.backends.native.lower.tiles.region import Region
from recexport.backends.native.plan.views import Fields
from recexport.backends.native.schedule.order import Schedule
from recexport.files.code import dump_code, parse_code
from recexport.ir.graph import Graph
from recexport.ir.limits import SIZE_CHECKS, SizeChecks
from recexport.ir.nodes import Target, argument, is_call, is_tensor, operand, weight_name
from recexport.ir.partition import Run
from recexport.ops import fused

aten = torch.ops.aten


def call_native(functions: Sequence[Run], number: int, *inputs: Tensor) -> Sequence[Tensor]:
    return functions[number](*inputs)


def _check(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


# A region's result has its own strides, which a view might not allow. The others spare the dispatcher.
_REPLACEMENTS: dict[Target | str, Target] = {
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
    aten._assert_scalar.default: _check,
}
# Saved plans hold these names.
_OURS: dict[str, Callable[..., Any]] = {
    "call_native": call_native,
    "linear": fused.linear,
    "dot_pairs": fused.dot_pairs,
    "sum_product": fused.sum_product,
    "take_rows": fused.take_rows,
    "expand_rows": fused.take_rows,  # only read, from older files
    **{each.__name__: each for each in (fused.largest, fused.first_sorted, fused.run_mask, fused.mark, fused.compact)},
    **{each.__name__: each for each in SIZE_CHECKS},
    **{
        each.__name__: each
        for each in (fused.regrouped, fused.column_lookup, fused.row_lookup_at, fused.padded_lookup_at)
    },
}


def _executable(module: fx.GraphModule) -> Callable[..., Any]:
    code = fx.Graph()
    code.output(code.graph_copy(module.graph, {}))
    for node in code.nodes:
        if is_call(node, aten.sym_size.int):
            node.args, node.kwargs = (operand(node), argument(node, "dim")), {}
            node.op, node.target = "call_method", "size"
        elif node.op == "call_function":
            node.target = _REPLACEMENTS.get(node.target, node.target)
    return fx.GraphModule(module, code).forward


class Residual:
    """`fold` takes the `weights`, and gives constants. `body` takes the plan's functions, those, and the inputs."""

    def __init__(self, weights: list[str], fold: fx.GraphModule, body: fx.GraphModule) -> None:
        self._weights, self._code = weights, {"fold": fold, "body": body}
        self._fold, self._body = _executable(fold), _executable(body)

    def bind(self, functions: Sequence[Run], weights: dict[str, Tensor]) -> Run:
        return functools.partial(self._body, functions, *self._fold(*(weights[name] for name in self._weights)))

    def fields(self) -> Fields:
        return {"weights": self._weights, **{name: dump_code(code, _OURS) for name, code in self._code.items()}}

    @staticmethod
    def from_fields(fields: Fields) -> "Residual":
        return Residual(fields["weights"], parse_code(fields["fold"], _OURS), parse_code(fields["body"], _OURS))


def _folding(graph: Graph, results: Sequence[fx.Node]) -> tuple[list[str], fx.GraphModule]:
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


def residual_of(graph: Graph, schedule: Schedule) -> Residual:
    """The plan's functions are the schedule's regions, in order."""
    code, constants = fx.Graph(), list[fx.Node]()
    functions = code.placeholder("functions")
    new = {node: code.placeholder(f"input_{index}") for index, node in enumerate(graph.inputs)}
    first, numbers = next(iter(new.values())), iter(range(len(schedule.order)))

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
    for step in schedule.order:
        if isinstance(step, Region):
            results = code.call_function(call_native, (functions, next(numbers), *map(as_tensor, step.inputs)))
            new |= {node: code.call_function(operator.getitem, (results, at)) for at, node in enumerate(step.outputs)}
        else:
            checks.check(step, read)
            new[step] = code.node_copy(step, read)
        for node in step.outputs if isinstance(step, Region) else [step]:
            checks.learn(node, new[node])
    # The caller may write to a result, so a constant goes out as a copy.
    folded = schedule.rows.constants
    code.output(
        tuple(code.call_function(aten.clone.default, (read(at),)) if at in folded else read(at) for at in graph.results)
    )
    # Sizes that only the regions' reshapes took.
    code.eliminate_dead_code(lambda node: node.target not in (aten.sym_size.int, operator.mul))
    return Residual(*_folding(graph, constants), fx.GraphModule(graph.module, code))
