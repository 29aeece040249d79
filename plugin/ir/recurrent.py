"""torch's recurrent layers: their steps and shapes. torch finds those by running each step, at a fixed length."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from recexport.internals import fake_kernel

aten = torch.ops.aten
RECURRENT = (aten.gru.input, aten.lstm.input, aten.rnn_tanh.input, aten.rnn_relu.input)
# The next states, from the input's gates, the hidden state's gates and the states.
Cell = Callable[..., list[Tensor]]


def _gru(given: Tensor, own: Tensor, hidden: Tensor) -> list[Tensor]:
    (reset, update, new), (own_reset, own_update, own_new) = given.chunk(3, 1), own.chunk(3, 1)
    new = (new + (reset + own_reset).sigmoid() * own_new).tanh()
    return [new + (update + own_update).sigmoid() * (hidden - new)]


def _lstm(given: Tensor, own: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
    admit, forget, new, emit = (given + own).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return [emit.sigmoid() * cell.tanh(), cell]


# In the order of RECURRENT.
CELLS: list[Cell] = [_gru, _lstm, lambda a, b, _: [(a + b).tanh()], lambda a, b, _: [(a + b).relu()]]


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
