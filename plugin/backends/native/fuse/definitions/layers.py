"""Layers of torch.nn whose own definitions write in place, or would miss a kernel."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from recexport.backends.native.fuse.definitions.registry import defines, in_float32, last_resort
from recexport.ir.builder import CannotBuild
from recexport.ir.inlining import Definition
from recexport.ir.recurrent import CELLS, Cell

aten = torch.ops.aten


@last_resort(aten.linear.default)
@in_float32
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    found = (x.unsqueeze(0) @ weight.t()).squeeze(0) if x.dim() == 1 else x @ weight.t()
    return found if bias is None else found + bias


@last_resort(aten.scaled_dot_product_attention.default)
@in_float32
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    scores = query @ key.mT * (query.new_full((), query.shape[-1]).rsqrt() if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(torch.arange(query.shape[-2])[:, None] < torch.arange(key.shape[-2]), -math.inf)
    if attn_mask is not None:
        scores = torch.where(attn_mask, scores, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return torch.dropout(aten._safe_softmax(scores, -1), dropout_p, train=True) @ value


@defines(aten.rrelu.default, when=lambda x, lower, upper, training, *_: not training)
def _rrelu(x: Tensor, lower: float, upper: float, *_: object) -> Tensor:
    return aten.leaky_relu.default(x, (lower + upper) / 2)


@defines(aten.bilinear.default)
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    found = (linear(b, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2]) * a.unsqueeze(-2)).sum(-1)
    return found if bias is None else found + bias


@defines(aten.scaled_dot_product_attention.default, when=lambda *arguments: arguments[-1])
def _grouped_queries(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    def for_each_head(x: Tensor) -> Tensor:
        *stack, groups, length, depth = x.shape
        return x.unsqueeze(-3).expand(*stack, groups, query.shape[-3] // groups, length, depth).flatten(-4, -3)

    key, value = for_each_head(key), for_each_head(value)
    return aten.scaled_dot_product_attention.default(query, key, value, *options[:3], scale=options[3])


@defines(aten.lstm.input, when=lambda x, states, *_: states[0].shape[2] != states[1].shape[2])
def _projected_lstm(x: Tensor, states: list[Tensor], params: list[Tensor], has_biases: bool, *options: Any) -> Any:
    """The kernel's state is the value before its projection, which is folded into the recurrent weights.

    The first hidden state is no such projection, so it enters as an extra input of the first step.
    """
    layers, _, train, bidirectional, batch_first = options
    if train:
        raise CannotBuild
    x, each, finals = x if batch_first else x.transpose(0, 1), 3 + 2 * has_biases, list[tuple[Tensor, Tensor]]()
    is_first = (torch.arange(x.shape[1]) == 0).unsqueeze(1)
    for _ in range(layers):
        outputs = []
        for backwards in range(1 + bidirectional):
            at = len(finals)
            hidden, cell = states[0][at], states[1][at]
            from_input, from_state, *biases, projection = params[at * each : (at + 1) * each]
            steps = torch.cat([x.flip(1) if backwards else x, torch.where(is_first, hidden.unsqueeze(1), 0)], 2)
            weights = [torch.cat([from_input, from_state], 1), from_state @ projection, *biases]
            firsts = [torch.zeros_like(cell[None]), cell[None]]
            found, _, cells = aten.lstm.input(steps, firsts, weights, has_biases, 1, 0.0, False, False, True)
            found = linear(found, projection)
            finals.append((found[:, -1], cells[0]))
            outputs.append(found.flip(1) if backwards else found)
        x = torch.cat(outputs, 2)
    return x if batch_first else x.transpose(0, 1), *map(torch.stack, zip(*finals))


def _one_step(cell: Cell) -> Definition:
    def step(
        x: Tensor, state: Tensor | list[Tensor], weight: Tensor, own: Tensor, bias: Tensor, own_bias: Tensor
    ) -> Tensor | list[Tensor]:
        states = [state] if isinstance(state, Tensor) else state
        found = cell(linear(x, weight, bias), linear(states[0], own, own_bias), *states)
        return found[0] if isinstance(state, Tensor) else found

    return step


for _target, _cell in zip((aten.gru_cell, aten.lstm_cell, aten.rnn_tanh_cell, aten.rnn_relu_cell), CELLS):
    defines(_target.default)(_one_step(_cell))
