"""Recurrent layers as scans. Inductor would unroll them, which it cannot do where the length varies."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, operand, shape_of
from recexport.ir.recurrent import CELLS, RECURRENT, Cell


def _one_way(
    cell: Cell, steps: Tensor, states: list[Tensor], weights: Sequence[Tensor], has_biases: bool
) -> Sequence[Tensor]:
    """The final states and the outputs of one layer in one direction."""
    count = len(states)
    # Inductor allocates the outputs by these.
    sizes = [size for size in steps.shape[:2] if isinstance(size, torch.SymInt)]

    def step(*given: Tensor) -> list[Tensor]:
        hidden, gates, (own, *rest) = given[0], given[count], given[count + 1 + len(sizes) :]
        hidden, *others = cell(gates, linear(hidden, own, rest.pop(0) if has_biases else None), *given[:count])
        hidden = linear(hidden, *rest) if rest else hidden  # an LSTM's projection
        return [hidden, *others, hidden.clone()]

    gates = linear(steps, weights[0], weights[2] if has_biases else None)
    return torch.ops.higher_order.scan(step, states, [gates], (*sizes, weights[1], *weights[2 + has_biases :]))


def _layers(
    cell: Cell,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    steps, states = input.transpose(0, int(batch_first)), [hx] if isinstance(hx, Tensor) else hx
    finals: list[list[Tensor]] = []
    each = len(params) // (num_layers * (1 + bidirectional))
    for _ in range(num_layers):
        outputs = []
        for backwards in range(1 + bidirectional):
            at, read = len(finals), steps.flip(0) if backwards else steps
            first = [state[at].clone(memory_format=torch.contiguous_format) for state in states]
            *final, output = _one_way(cell, read, first, params[at * each : (at + 1) * each], has_biases)
            outputs.append(output.flip(0) if backwards else output)
            finals.append(final)
        steps = torch.cat(outputs, 2)
    return steps.transpose(0, int(batch_first)), *(torch.stack(parts) for parts in zip(*finals))


def with_scans(graph: Graph) -> Graph:
    lengths = [shape_of(operand(node))[argument(node, "batch_first")] for node in graph.calls(*RECURRENT)]
    if all(isinstance(length, int) for length in lengths):
        return graph
    return graph.decomposed({target: functools.partial(_layers, cell) for target, cell in zip(RECURRENT, CELLS)})
