"""A GRU, an LSTM or a plain RNN: for each layer and direction, one product over all positions, and one scan."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.graph import Graph
from recexport.ir.loops import product
from recexport.ir.nodes import arguments, dtype_of, is_tensor, outputs_of, shape_of, tensor_of
from recexport.ir.recurrent import RECURRENT
from recexport.ops import fused

aten = torch.ops.aten
_CELLS: dict[Any, str] = dict(zip(RECURRENT, ("gru", "lstm", "tanh", "relu"), strict=True))


def _scan(
    build: Builder, cell: str, steps: fx.Node, state: fx.Node, weights: Sequence[fx.Node], backwards: int
) -> fx.Node:
    from_input, from_state, input_bias, state_bias = (*weights, None, None)[:4]
    samples, width, _ = shape_of(steps)
    gates = build.call(aten.linear.default, steps, from_input, input_bias)
    gates = build.reshape(gates, (product((samples, width)), shape_of(gates)[2]))
    given = gates, None, None, build.size(width), state, from_state, state_bias, cell, bool(backwards)
    scanned = build.define(fused.recurrent, given, gates, (shape_of(gates)[0], shape_of(state)[1]))
    return build.reshape(scanned, (samples, width, shape_of(state)[1]))


def _results(build: Builder, node: fx.Node) -> list[fx.Node]:
    input, hx, params, has_biases, layers, _, train, bidirectional, batch_first = arguments(node).values()
    states, each, directions = [hx] if is_tensor(hx) else hx, 2 + 2 * has_biases, 1 + bidirectional
    is_plain = len(params) == each * layers * directions and build.constants.issuperset(params) and not train
    if not is_plain or dtype_of(input) != torch.float32 or not tensor_of(input).is_cpu or node in build.constants:
        raise CannotBuild
    order, width = [0, 1, 2] if batch_first else [1, 0, 2], shape_of(states[0])[2]
    steps, finals = build.permute(input, order), list[fx.Node]()
    for _ in range(layers):
        outputs = []
        for backwards in range(directions):
            at = len(finals)
            first = build.cat([build.call(aten.select.int, state, 0, at) for state in states], 1)
            scanned = _scan(build, _CELLS[node.target], steps, first, params[at * each : (at + 1) * each], backwards)
            outputs.append(build.slice(scanned, 2, 0, width))
            last = build.call(aten.select.int, scanned, 1, 0 if backwards else -1)
            finals.append(build.reshape(last, (1, *shape_of(last))))
        steps = build.cat(outputs, 2)
    stacked = build.cat(finals, 0)
    return [
        build.permute(steps, order),
        *(build.slice(stacked, 2, at * width, (at + 1) * width) for at in range(len(states))),
    ]


def recurrent_layers(graph: Graph) -> int:
    """Gave recurrent layers their own kernel."""
    count = 0
    for node in graph.calls(*_CELLS):
        (build := Builder(graph)).visit(node)
        try:
            results = _results(build, node)
        except CannotBuild:
            graph.prune()
            continue
        for index, user in outputs_of(node).items():
            user.replace_all_uses_with(results[index])
        count += 1
    return count
