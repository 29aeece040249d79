"""torch's recurrent layers as single nodes. Its own way to find their shapes runs each step, and fixes the length."""

from collections.abc import Sequence

import torch
from torch import Tensor

from recexport.internals import fake_kernel

aten = torch.ops.aten
RECURRENT = (aten.gru.input, aten.lstm.input, aten.rnn_tanh.input, aten.rnn_relu.input)


def _results(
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
    states, (steps, batch) = [hx] if isinstance(hx, Tensor) else hx, input.shape[:2][:: -1 if batch_first else 1]
    torch._check(states[0].shape[1] == batch)
    output = input.new_empty(steps, batch, states[0].shape[2] * (1 + bidirectional))
    return output.transpose(0, int(batch_first)), *(state.new_empty(state.shape) for state in states)


for _operator in RECURRENT:
    fake_kernel(_operator, _results)
