"""What the fusing passes write into a graph for the native kernels. These plain forms define them.

They are functions, not operators, since such a graph is never traced again or saved.
"""

import torch
from torch import Tensor


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None, relu: bool, live: Tensor | None
) -> Tensor:
    """`x @ weight.T + bias + addend`. With `live`, only that many positions of each sample are defined."""
    result = torch.nn.functional.linear(x, weight, bias)
    result = result if addend is None else result + addend
    return result.relu() if relu else result


def recurrent(
    gates: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, cell: str, is_reversed: bool
) -> Tensor:
    """[batch, positions, state]: a "gru" or "lstm" state after each position, given the inputs' share of its gates.

    An LSTM's state is its hidden values, and then its cell's.
    """
    width, states, order = weight.shape[1], [], -1 if is_reversed else 1
    for given in gates.unbind(1)[::order]:
        own = torch.nn.functional.linear(state[:, :width], weight, bias)
        if cell == "gru":
            reset, update = (given + own)[:, : 2 * width].sigmoid().chunk(2, 1)
            new = (given[:, 2 * width :] + reset * own[:, 2 * width :]).tanh()
            state = new + update * (state - new)
        else:
            admit, forget, new, emit = (given + own).chunk(4, 1)
            kept = forget.sigmoid() * state[:, width:] + admit.sigmoid() * new.tanh()
            state = torch.cat([emit.sigmoid() * kept.tanh(), kept], 1)
        states.append(state)
    return torch.stack(states[::order], 1)


def dot_pairs(x: Tensor, firsts: Tensor, seconds: Tensor) -> Tensor:
    """[batch, pairs]: the dot products of these pairs of each sample's vectors."""
    return (x @ x.transpose(1, 2))[:, firsts, seconds]


def sum_product(a: Tensor, b: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return (a * b).sum(dims, keepdim)


def expand_rows(rows: Tensor, index: Tensor) -> Tensor:
    """What was computed for each class of samples, for each sample."""
    return rows.index_select(0, index)
