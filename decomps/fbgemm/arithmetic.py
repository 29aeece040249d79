"""FBGEMM's arithmetic on jagged tensors. Rows of a run beyond `width` take no part, and come out as zeros."""

from collections.abc import Sequence

import torch
from torch import Tensor

from recexport.decomps.fbgemm.padding import padded, padded_once, unpadded
from recexport.decomps.registry import decomposes
from recexport.ops.fbgemm.fakes import heads_of


@decomposes("fbgemm.jagged_dense_elementwise_add")
def add_to_dense(values: Tensor, offsets: Sequence[Tensor], dense: Tensor) -> Tensor:
    torch._check(dense.shape[0] == offsets[0].shape[0] - 1)
    return padded(values, offsets, dense.shape[1:-1]) + dense


@decomposes("fbgemm.jagged_dense_dense_elementwise_add_jagged_output_forward")
def add_to_jagged(values: Tensor, offsets: Sequence[Tensor], *dense: Tensor) -> Tensor:
    for term in dense:
        values = values + unpadded(term, offsets, values.shape[0])
    return values


@decomposes(
    "fbgemm.jagged_dense_elementwise_add_jagged_output", "fbgemm.jagged_dense_dense_elementwise_add_jagged_output"
)
def add_with_offsets(values: Tensor, offsets: Sequence[Tensor], *dense: Tensor) -> tuple[Tensor, list[Tensor]]:
    return add_to_jagged(values, offsets, *dense), [level.clone() for level in offsets]


@decomposes("fbgemm.jagged_dense_elementwise_mul_forward")
def mul(values: Tensor, offsets: Sequence[Tensor], dense: Tensor) -> Tensor:
    return values * unpadded(dense, offsets, values.shape[0])


@decomposes("fbgemm.jagged_dense_elementwise_mul")
def mul_with_offsets(values: Tensor, offsets: Sequence[Tensor], dense: Tensor) -> tuple[Tensor, list[Tensor]]:
    return mul(values, offsets, dense), [level.clone() for level in offsets]


@decomposes("fbgemm.jagged_softmax_forward")
def softmax(values: Tensor, offsets: Tensor, width: int) -> Tensor:
    return unpadded(padded_once(values, offsets, width, -torch.inf).softmax(1), [offsets], values.shape[0])


@decomposes("fbgemm.jagged_softmax")
def softmax_with_offsets(values: Tensor, offsets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return softmax(values, offsets, width), offsets.clone()


@decomposes("fbgemm.jagged_dense_bmm_forward")
def dense_bmm(values: Tensor, offsets: Tensor, dense: Tensor, width: int) -> Tensor:
    return unpadded(padded_once(values, offsets, width).bmm(dense), [offsets], values.shape[0])


@decomposes("fbgemm.jagged_dense_bmm")
def dense_bmm_with_offsets(values: Tensor, offsets: Tensor, dense: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return dense_bmm(values, offsets, dense, width), offsets.clone()


@decomposes("fbgemm.jagged_jagged_bmm", "fbgemm.jagged_jagged_bmm_forward")
def jagged_bmm(left: Tensor, right: Tensor, offsets: Tensor, width: int) -> Tensor:
    return padded_once(left, offsets, width).transpose(1, 2).bmm(padded_once(right, offsets, width))


@decomposes("fbgemm.batched_dense_vec_jagged_2d_mul", "fbgemm.batched_dense_vec_jagged_2d_mul_forward")
def vector_mul(vectors: Tensor, values: Tensor, offsets: Tensor) -> Tensor:
    runs, heads, width = offsets.shape[0] - 1, heads_of(vectors, offsets), vectors.shape[1]
    torch._check(vectors.shape[0] == runs * heads)
    # What a vector holds beyond its run's length is never read, so it may be NaN.
    inside = padded_once(torch.ones_like(values[:, :1]), offsets, width).transpose(1, 2) > 0
    weights = torch.where(inside, vectors.reshape(runs, heads, width), 0.0)
    matrices = padded_once(values, offsets, width).unflatten(2, (heads, values.shape[1] // heads))
    return (weights.transpose(1, 2)[..., None] * matrices).sum(1).flatten(0, 1)
