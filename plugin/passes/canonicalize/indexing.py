"""Picking by fixed indices is one `index_select`, on the picked dimensions flattened."""

import math

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.nodes import dtype_of, rank_of, shape_of, tensor_of
from recexport.ir.patterns import Call, Replacement, Rules

aten = torch.ops.aten
indexing = Rules("indexing", "Wrote indexing by fixed indices as one selection.")
_MOST_PLACES = 1 << 20


def _places(build: Builder, x: fx.Node, shape: tuple[int, ...]) -> fx.Node:
    """The number of each place in a block of `x`. Indexing it wraps negative indices, and refuses wrong ones."""
    return build.reshape(build.call(aten.arange.default, math.prod(shape), device=tensor_of(x).device), shape)


@indexing.rule(Call(aten.index.Tensor, "x", "indices"))
def _fixed_indices(build: Builder, node: fx.Node, x: fx.Node, indices: list[fx.Node | None]) -> Replacement:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if x in build.constants or not build.constants.issuperset(given) or dims[-1] - dims[0] >= len(dims):
        return None
    before, block, after = shape_of(x)[: dims[0]], shape_of(x)[dims[0] : dims[-1] + 1], shape_of(x)[dims[-1] + 1 :]
    if not all(isinstance(size, int) for size in block) or not 0 < math.prod(block) <= _MOST_PLACES:
        return None
    if any(dtype_of(index) not in (torch.int32, torch.int64) for index in given):
        return None
    places = build.call(aten.index.Tensor, _places(build, x, block), given)
    flat, places = (
        build.reshape(x, (*before, math.prod(block), *after)),
        build.reshape(places, [math.prod(shape_of(places))]),
    )
    return build.reshape(build.call(aten.index_select.default, flat, len(before), places), shape_of(node))


@indexing.rule(Call(aten.gather.default, "x", "dim", Call(aten.expand.default, "index")))
def _gather_by_a_vector(build: Builder, node: fx.Node, x: fx.Node, dim: int, index: fx.Node) -> Replacement:
    count = math.prod(shape_of(index))
    if index not in build.constants or rank_of(index) != rank_of(x) or count != shape_of(index)[dim]:
        return None
    return build.call(aten.index_select.default, x, dim % rank_of(x), build.reshape(index, [count]))


@indexing.rule(Call(aten.index_select.default, "x", "dim", "index"))
def _dimension(build: Builder, node: fx.Node, x: fx.Node, dim: int, index: fx.Node) -> Replacement:
    return build.call(aten.index_select.default, x, dim % rank_of(x), index) if rank_of(x) else None


_PAIRS = Call(
    aten.mul.Tensor,
    Call(aten.index_select.default, "x", 1, "firsts", alone=True),
    Call(aten.index_select.default, "x", 1, "seconds", alone=True),
    alone=True,
)


@indexing.rule(Call(aten.sum.dim_IntList, _PAIRS, [2]))
def _dot_products_of_pairs(build: Builder, node: fx.Node, x: fx.Node, firsts: fx.Node, seconds: fx.Node) -> Replacement:
    """They are entries of the Gram matrix, which costs less than copying the vectors once there are many pairs."""
    if rank_of(x) != 3 or dtype_of(x) != torch.float32 or not build.constants.issuperset((firsts, seconds)):
        return None
    if not isinstance(count := shape_of(x)[1], int) or 8 * math.prod(shape_of(firsts)) < count * count:
        return None
    gram = build.call(aten.matmul.default, x, build.transpose(x))
    return build.reshape(build.call(aten.index.Tensor, gram, [None, firsts, seconds]), shape_of(node))
