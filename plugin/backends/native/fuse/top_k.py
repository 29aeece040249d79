"""Fusing a top-k, or the first k of a sort, into the linear layer that scores the items, or into a region.

A sort's ties come out in eager's order. torch leaves the order of a `topk`'s ties open, and once it is fused into its
layer they go to the earlier item.
"""

import operator

import torch
from torch import fx

from recexport.backends.native.fuse.retrieval import retrievals
from recexport.ir.builder import Builder
from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, dtype_of, is_call, operand, outputs_of, rank_of, shape_of
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.views import symbolic_dims
from recexport.ops import fused

aten = torch.ops.aten
_sorts, _selections = Rules("top_k"), Rules("top_k")
_SORTS = (aten.sort.default, aten.sort.stable, aten.argsort.default, aten.argsort.stable)
_MOST_KEPT, _MOST_COMPARISONS = 64, 2048


@_sorts.rule(Call(aten.slice.Tensor, "x", "dim", 0, "k", 1))
def _first_of_a_sort(build: Builder, node: fx.Node, x: fx.Node, dim: int, k: object) -> Replacement:
    """sort(x)[..., :k] -> first_sorted(x, k), if nothing reads the rest"""
    sort, at = (operand(x), x.args[1]) if is_call(x, operator.getitem) else (x, 1)
    if not is_call(sort, *_SORTS) or not isinstance(k, int):
        return None
    size, ends = shape_of(x)[dim], [x] if sort is x else sort.users
    if (argument(sort, "dim") - dim) % rank_of(x) or not isinstance(size, int) or not 0 < k < size:
        return None
    if any(user.target is not node.target or user.args[1:] != node.args[1:] for end in ends for user in end.users):
        return None
    descending, stable = (bool(argument(sort, name)) for name in ("descending", "stable"))
    best = build.call(fused.first_sorted, operand(sort), k, dim, descending, stable)
    return build.call(operator.getitem, best, at)


@_selections.rule(Call(fused.first_sorted, "x", "k", "dim", True))
@_selections.rule(Call(aten.topk.default, "x", "k", "dim", True, True))
def _values_alone(build: Builder, node: fx.Node, x: fx.Node, k: object, dim: int) -> Replacement:
    """topk(x, k).values -> largest(x, k), which a region takes"""
    if (
        list(outputs_of(node)) != [0]
        or dtype_of(x) != torch.float32
        or not isinstance(k, int)
        or not 0 < k <= _MOST_KEPT
    ):
        return None
    dim, shape = dim % rank_of(x), shape_of(x)
    if symbolic_dims(shape) != 1 or isinstance(shape[0], int) or dim == 0 or k * shape[dim] > _MOST_COMPARISONS:
        return None
    return [build.call(fused.largest, x, k, dim)]


def top_k(graph: Graph) -> int:
    """Fused a top-k, or the start of a sort, into the product before it or into a region."""
    return _sorts(graph) + retrievals(graph) + _selections(graph)
