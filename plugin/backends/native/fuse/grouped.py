"""A product with a stack of constant matrices becomes a linear layer, whatever the rank and layout of its factors.

Each dimension of the two factors has one of four roles:

| Role | Which factors have it | In `einsum("btd,tedk->btek", x, weight)` |
| --- | --- | --- |
| Row | The input | b |
| Group | Both, and the result | t |
| Output | The weight | e, k |
| Summed | Both | d |
"""

import math
from collections.abc import Sequence

import torch
from torch import fx

from recexport.ir.axes.table import reduced_dims
from recexport.ir.builder import Builder
from recexport.ir.nodes import dtype_of, is_tensor, rank_of, shape_of, tensor_of
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.views import inverse_of, symbolic_dims, with_rank
from recexport.ops import fused
from recexport.passes.canonicalize.products import MATMUL

aten = torch.ops.aten
group_layers = Rules("group_layers", "Wrote products with weights for each token or expert as linear layers.")
_LEAST_OUTPUTS = 4  # fewer would leave most of a vector's lanes empty


def is_layer(build: Builder, x: fx.Node, weight: fx.Node) -> bool:
    is_plain = dtype_of(x) == dtype_of(weight) == torch.float32 and tensor_of(x).is_cpu
    return is_plain and weight in build.constants and x not in build.constants and 0 not in shape_of(weight)


def _layer(build: Builder, x: fx.Node, weight: fx.Node, summed: Sequence[int], needs_groups: bool) -> fx.Node | None:
    """`(x * weight).sum(summed, keepdim=True)`, for factors of one rank."""
    of_x, of_weight = shape_of(x), shape_of(weight)
    kept = [dim for dim in range(len(of_x)) if dim not in summed]
    rows = sorted((dim for dim in kept if of_weight[dim] == 1), key=lambda dim: isinstance(of_x[dim], int))
    groups = [dim for dim in kept if dim not in rows and of_x[dim] != 1]
    outputs = [dim for dim in kept if dim not in rows and of_x[dim] == 1]
    count, width, depth = (math.prod(of_weight[dim] for dim in dims) for dims in (groups, outputs, summed))
    if any(of_x[dim] != of_weight[dim] for dim in (*groups, *summed)) or width < _LEAST_OUTPUTS:
        return None
    if needs_groups and not groups:
        return None
    order, stack = [*rows, *groups, *outputs, *summed], [count] * bool(groups)
    leading = [of_x[dim] for dim in rows if of_x[dim] != 1] or [1]
    x = build.reshape(build.permute(x, order), (*leading, *stack, depth))
    weight = build.reshape(build.permute(weight, order), (*stack, width, depth))
    if groups:
        layer = build.define(fused.grouped_linear, (x, weight), x, (*leading, count, width))
    else:
        layer = build.call(aten.linear.default, x, weight, None)
    sizes = [1 if dim in summed else of_x[dim] if dim in rows else of_weight[dim] for dim in order]
    return build.permute(build.reshape(layer, sizes), inverse_of(order))


@group_layers.rule(MATMUL)
def _matmul(build: Builder, node: fx.Node, a: fx.Node, b: fx.Node) -> Replacement:
    """a[..., m, k] @ b[..., k, n] is (a[..., m, k, None] * b[..., None, k, n]).sum(-2)"""
    if not is_layer(build, a, b) and not is_layer(build, b, a):
        return None
    (*of_a, m, k), (*of_b, _, n) = (with_rank(shape_of(each), rank_of(node)) for each in (a, b))
    left, right = build.reshape(a, (*of_a, m, k, 1)), build.reshape(b, (*of_b, 1, k, n))
    found = _layer(build, *((left, right) if b in build.constants else (right, left)), [rank_of(node) - 1], False)
    return found and build.reshape(found, shape_of(node))


@group_layers.rule(Call(aten.sum.dim_IntList, Call(aten.mul.Tensor, "x", "weight", name="terms", alone=True)))
def _summed_product(build: Builder, node: fx.Node, x: object, weight: object, terms: fx.Node) -> Replacement:
    if not is_tensor(x) or not is_tensor(weight) or not is_layer(build, x, weight) or not rank_of(terms):
        return None
    if symbolic_dims(shape_of(terms)) > 1 or not build.unranked.isdisjoint((x, weight)):
        return None
    x, weight = (build.reshape(each, with_rank(shape_of(each), rank_of(terms))) for each in (x, weight))
    found = _layer(build, x, weight, reduced_dims(node), needs_groups=True)
    return found and build.reshape(found, shape_of(node))
