"""Picking by fixed indices is one `index_select`, on the picked dimensions flattened."""

import itertools
import math

import torch
from torch import fx

from recexport.ir.axes.table import permutation
from recexport.ir.builder import Builder
from recexport.ir.nodes import INDEX_TYPES, dtype_of, is_call, operand, rank_of, shape_of, tensor_of
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.tokens import numbered
from recexport.ir.views import Size, squeezed, symbolic_dims, with_rank

aten = torch.ops.aten
indexing = Rules("indexing", "Wrote indexing by fixed indices as one selection.")
_MOST_PLACES, _LEAST_FIELDS = 1 << 20, 4


def counts_along(index: fx.Node | None, size: Size, rank: int) -> int | None:
    """The dimension, of `rank`, along which an index is `arange(size)`, if it is."""
    numbers = operand(index) if index and is_call(index, aten.reshape.default) else index
    if not index or not numbers or not is_call(numbers, aten.arange.default) or dtype_of(index) not in INDEX_TYPES:
        return None
    is_alone = shape_of(numbers) == squeezed(shape_of(index)) == (size,)
    return with_rank(shape_of(index), rank).index(size) if is_alone else None


@indexing.rule(Call(aten.index.Tensor, "x", "indices"))
def _every_element(build: Builder, node: fx.Node, x: fx.Node, indices: list[fx.Node | None]) -> Replacement:
    """x[arange(m)[:, None], arange(n)] -> x"""
    dims = [counts_along(index, size, rank_of(node)) for index, size in zip(indices, shape_of(x))]
    found = sorted({dim for dim in dims if dim is not None})
    return build.reshape(x, shape_of(node)) if dims == found and len(dims) == rank_of(x) else None


@indexing.rule(Call(aten.index.Tensor, "x", "indices"))
def _fixed_mask(build: Builder, node: fx.Node, x: fx.Node, indices: list[fx.Node | None]) -> Replacement:
    """Indexing by a constant mask is a selection, once a later layer has fixed how many places the mask keeps."""
    *skipped, mask = indices
    if (
        any(skipped)
        or mask is None
        or dtype_of(mask) != torch.bool
        or mask not in build.constants
        or x in build.constants
    ):
        return None
    dim, size = len(skipped), math.prod(shape_of(mask))
    if not isinstance(count := shape_of(node)[dim], int):
        return None
    places = build.call(aten.nonzero_static.default, build.reshape(mask, [size]), size=count)
    # A new mask that keeps another number of places must fail, as it would in the model.
    is_wrong = build.call(aten.ne.Scalar, build.call(aten.sum.default, mask), count)
    places = build.call(aten.masked_fill.Scalar, build.reshape(places, [count]), is_wrong, size)
    flat = build.reshape(x, (*shape_of(x)[:dim], size, *shape_of(x)[dim + rank_of(mask) :]))
    return build.call(aten.index_select.default, flat, dim, places)


@indexing.rule(Call(aten.index.Tensor, "x", "indices"))
def _fixed_indices(build: Builder, node: fx.Node, x: fx.Node, indices: list[fx.Node | None]) -> Replacement:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if x in build.constants or not build.constants.issuperset(given) or dims[-1] - dims[0] >= len(dims):
        return None
    before, block, after = shape_of(x)[: dims[0]], shape_of(x)[dims[0] : dims[-1] + 1], shape_of(x)[dims[-1] + 1 :]
    if not all(isinstance(size, int) for size in block) or not 0 < math.prod(block) <= _MOST_PLACES:
        return None
    if any(dtype_of(index) not in INDEX_TYPES for index in given):
        return None
    # Indexing the block's numbers wraps negative indices, and refuses wrong ones.
    places = build.call(aten.index.Tensor, numbered(build, block, x), given)
    flat = build.reshape(x, (*before, math.prod(block), *after))
    places = build.reshape(places, [math.prod(shape_of(places))])
    return build.reshape(build.call(aten.index_select.default, flat, len(before), places), shape_of(node))


@indexing.rule(
    Call(
        aten.index_select.default,
        Call(aten.reshape.default, Call(aten.permute.default, "x", name="moved"), name="flat"),
        "dim",
        "index",
    )
)
def _before_a_permutation(
    build: Builder, node: fx.Node, x: fx.Node, moved: fx.Node, flat: fx.Node, dim: int, index: fx.Node
) -> Replacement:
    """Neighbouring dimensions that were moved, flattened and picked from are picked from where they were."""
    count, dim, order = rank_of(x) - rank_of(flat) + 1, dim % rank_of(flat), permutation(moved)
    block, sizes = order[dim : dim + count], shape_of(moved)
    if (
        count < 1
        or x in build.unranked
        or index not in build.constants
        or sorted(block) != list(range(min(block), min(block) + count))
    ):
        return None
    first, own = min(block), shape_of(x)
    flattened = (*sizes[:dim], math.prod(sizes[dim : dim + count]), *sizes[dim + count :])
    if shape_of(flat) != flattened or symbolic_dims(own[first : first + count]):
        return None
    places = build.permute(numbered(build, own[first : first + count], x), [each - first for each in block])
    places = build.call(aten.index_select.default, build.reshape(places, [shape_of(flat)[dim]]), 0, index)
    picked = build.reshape(x, (*own[:first], shape_of(flat)[dim], *own[first + count :]))
    rest = [each if each < first else each - count + 1 for each in order[:dim] + order[dim + count :]]
    return build.permute(
        build.call(aten.index_select.default, picked, first, places), [*rest[:dim], first, *rest[dim:]]
    )


@indexing.rule(Call(aten.gather.default, "x", "dim", Call(aten.expand.default, "index")))
def _gather_by_a_vector(build: Builder, node: fx.Node, x: fx.Node, dim: int, index: fx.Node) -> Replacement:
    count = math.prod(shape_of(index))
    if index not in build.constants or rank_of(index) != rank_of(x) or count != shape_of(index)[dim]:
        return None
    return build.call(aten.index_select.default, x, dim % rank_of(x), build.reshape(index, [count]))


@indexing.rule(Call(aten.index_select.default, "x", "dim", "index"))
def _dimension(build: Builder, node: fx.Node, x: fx.Node, dim: int, index: fx.Node) -> Replacement:
    return build.call(aten.index_select.default, x, dim % rank_of(x), index) if rank_of(x) else None


@indexing.rule(Call(aten.mul.Tensor, *(Call(aten.cat.default, side, 1, alone=True) for side in ("firsts", "seconds"))))
def _listed_pairs(build: Builder, node: fx.Node, firsts: list[fx.Node], seconds: list[fx.Node]) -> Replacement:
    """A loop that lists each pair of fields picks them from one stack of the fields."""
    fields = list(dict.fromkeys([firsts[0], *seconds]))
    if len(fields) < _LEAST_FIELDS or list(zip(firsts, seconds)) != list(itertools.combinations(fields, 2)):
        return None
    if {(shape_of(x), dtype_of(x)) for x in fields} != {((shape_of(node)[0], 1, *shape_of(node)[2:]), dtype_of(node))}:
        return None
    pairs = build.call(aten.triu_indices.default, len(fields), len(fields), 1, device=tensor_of(node).device)
    sides = (build.call(aten.select.int, pairs, 0, side) for side in range(2))
    return build.call(
        aten.mul.Tensor, *(build.call(aten.index_select.default, build.cat(fields, 1), 1, x) for x in sides)
    )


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
