"""Layers of torch.nn whose own definitions write in place, or would miss a kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from recexport.backends.native.fuse.definitions.registry import defines
from recexport.ir.inlining import Definition
from recexport.ir.recurrent import CELLS, Cell

aten = torch.ops.aten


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
