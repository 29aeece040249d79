"""A product that is only summed is never stored. A matrix times a vector is such a sum."""

import torch
from torch import fx

from recexport.ir.axes.table import reduced_dims
from recexport.ir.builder import Builder
from recexport.ir.nodes import cat_dim, dtype_of, is_tensor, rank_of, shape_of
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.views import symbolic_dims, with_rank
from recexport.ops import fused
from recexport.passes.canonicalize.products import MATMUL

aten = torch.ops.aten
sum_products = Rules("sum_products", "Fused a product into the sum that follows it.")


@sum_products.rule(
    Call(aten.sum.dim_IntList, Call(aten.mul.Tensor, "a", "b", name="terms", alone=True), "_", "keepdim")
)
def _summed(
    build: Builder, node: fx.Node, a: object, b: object, terms: fx.Node, _: object, keepdim: bool
) -> Replacement:
    """(a * b).sum(dims) -> sum_product(a, b, dims)"""
    if not is_tensor(a) or not is_tensor(b) or not rank_of(terms) or not dtype_of(a) == dtype_of(b) == dtype_of(node):
        return None
    return build.call(fused.sum_product, a, b, reduced_dims(node), keepdim)


@sum_products.rule(MATMUL)
def _by_a_vector(build: Builder, node: fx.Node, a: fx.Node, b: fx.Node) -> Replacement:
    """a @ b -> sum_product(a, b.mT), where one factor is a vector for each sample"""
    rank, (rows, columns) = rank_of(node), shape_of(node)[-2:]
    # Only a region avoids storing the product, and it needs each sample to have matrices of a fixed shape.
    if 1 not in (rows, columns) or rank < 3 or symbolic_dims(shape_of(a)[-2:] + shape_of(b)[-2:]):
        return None
    # A matrix that many vectors share, such as one user's keys, takes them as the rows of one product.
    if rows != columns and with_rank(shape_of(b if rows == 1 else a), rank)[:-2] != shape_of(node)[:-2]:
        swapped = rows != 1 and build.call(aten.matmul.default, build.transpose(b), build.transpose(a))
        return build.transpose(swapped) if swapped else None
    a, b, dim = (build.transpose(a), b, rank - 2) if rows == 1 else (a, build.transpose(b), rank - 1)
    return build.reshape(build.call(fused.sum_product, a, b, [dim], False), shape_of(node))


@sum_products.rule(
    Call(fused.sum_product, Call(aten.cat.default, "parts", name="stack", alone=True), "b", "dims", False)
)
def _of_a_stack(
    build: Builder, node: fx.Node, stack: fx.Node, parts: list[fx.Node], b: fx.Node, dims: list[int]
) -> Replacement:
    """Vectors that are stacked along the last dimension, only to be summed there, are stored one after the other."""
    last = rank_of(stack) - 1
    if dims != [cat_dim(stack)] or dims != [last] or last < 2 or rank_of(b) != last + 1:
        return None
    if any(shape_of(part) != (*shape_of(stack)[:-1], 1) for part in parts):
        return None
    rows = build.cat(list(map(build.transpose, parts)), last - 1)
    return build.call(fused.sum_product, rows, build.transpose(b), [last - 1], False)


@sum_products.rule(Call(aten.reshape.default, Call(aten.reshape.default, Call(fused.sum_product, name="total"))))
def _reshaped_twice(build: Builder, node: fx.Node, total: fx.Node) -> Replacement:
    return build.reshape(total, shape_of(node))
