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


def dot_pairs(x: Tensor, firsts: Tensor, seconds: Tensor) -> Tensor:
    """[batch, pairs]: the dot products of these pairs of each sample's vectors."""
    return (x @ x.transpose(1, 2))[:, firsts, seconds]


def sum_product(a: Tensor, b: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return (a * b).sum(dims, keepdim)


def expand_rows(rows: Tensor, index: Tensor) -> Tensor:
    """What was computed for each class of samples, for each sample."""
    return rows.index_select(0, index)
