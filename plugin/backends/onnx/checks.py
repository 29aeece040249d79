"""Assertions in ONNX, which has none: a Gather whose index is out of range unless the condition holds."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from recexport.batch.schema import Schema
from recexport.ir.size_rules import size_rules

_COMPARISONS = {"==": "Equal", ">=": "GreaterOrEqual", "<=": "LessOrEqual"}


def _call(graph: ir.Graph, operator: str, *inputs: ir.Value, name: str | None = None, **attributes: Any) -> ir.Value:
    graph.append(node := ir.node(operator, inputs, attributes, name=name))
    return node.outputs[0]


def _size_conditions(graph: ir.Graph, schema: Schema) -> list[tuple[ir.Value, str]]:
    """A runtime checks the sizes that are numbers, and not that those of one name agree."""
    inputs, conditions = {port.name: given for port, given in zip(schema.inputs, graph.inputs, strict=True)}, []
    for rule in size_rules(schema):
        if len(rule.terms) == 1 and rule.relation == "==":
            continue
        terms = [
            _call(graph, "Mul", _call(graph, "Shape", inputs[name], start=dim, end=dim + 1), _number(graph, factor))
            for factor, name, dim in rule.terms
        ]
        total = _call(graph, "Squeeze", terms[0] if len(terms) == 1 else _call(graph, "Add", *terms))
        conditions.append(
            (_call(graph, _COMPARISONS[rule.relation], total, _number(graph, rule.number)), rule.otherwise)
        )
    return conditions


def _number(graph: ir.Graph, number: int) -> ir.Value:
    return _call(graph, "Constant", value_int=number)


def enforce(graph: ir.Graph, schema: Schema, messages: Sequence[str]) -> None:
    """Make the run fail unless the last outputs, one for each message, are true. The other outputs depend on that.

    The node that fails has the message for its name, which ONNX Runtime quotes.
    """
    results, flags = list(graph.outputs[: len(schema.outputs)]), graph.outputs[len(schema.outputs) :]
    holds: dict[str, ir.Value] = {}
    for condition, message in [*zip(flags, messages, strict=True), *_size_conditions(graph, schema)]:
        holds[message] = _call(graph, "And", holds[message], condition) if message in holds else condition
    zero, only_zero = _number(graph, 0), _call(graph, "Constant", value_ints=[0])
    for message, condition in holds.items():
        index = _call(graph, "Cast", _call(graph, "Not", condition), to=ir.DataType.INT64)
        zero = _call(graph, "Add", zero, _call(graph, "Gather", only_zero, index, name=message))
    graph.outputs.clear()
    for result in results:
        shape = _call(graph, "Add", _call(graph, "Shape", result), zero)
        graph.outputs.append(checked := _call(graph, "Reshape", result, shape, allowzero=1))
        checked.type = result.type
