"""`x @ weights[chosen]` copies a matrix for each sample. It becomes a choice among the products with all weights.

`skip_gated` then computes only the chosen ones, each expert's rows together.
"""

import math
from typing import TypeVar

import torch
from torch import fx

from recexport.backends.native.fuse.gates import LEAST_WEIGHTS, MOST_EXPERTS
from recexport.backends.native.fuse.grouped import is_layer
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.loops import (
    Loop,
    from_front,
    is_varying,
    iterations,
    loops_over,
    pieces_of,
    product,
    rest_of,
    through,
)
from recexport.ir.nodes import INDEX_TYPES, dtype_of, is_call, operand, rank_of, shape_of
from recexport.ir.parts import VIEWS, loop_in_result, viewed
from recexport.ir.patterns import Call, Replacement, Rules, match
from recexport.ir.tokens import numbered
from recexport.ir.views import symbolic_dims
from recexport.ops import fused
from recexport.passes.canonicalize.products import MATMUL
from recexport.passes.sequences.masks.pairs import laid_out
from recexport.passes.sequences.masks.terms import PairOperand

aten = torch.ops.aten
choose_products = Rules("choose_products", "Multiplied by chosen weights where they are, without copying them.")
_Found = TypeVar("_Found")


def _known(found: _Found | None) -> _Found:
    if found is None:
        raise CannotBuild
    return found


@choose_products.rule(MATMUL)
def _chosen_weights(build: Builder, node: fx.Node, a: fx.Node, b: fx.Node) -> Replacement:
    for x, y, summed in ((a, b, -2), (b, a, -1)):
        found = match(Call(aten.index.Tensor, "weights", ["chosen"]), viewed(y))
        if found and is_layer(build, x, found["weights"]) and dtype_of(found["chosen"]) in INDEX_TYPES:
            return _picked_products(build, node, x, y, summed, found["weights"], found["chosen"])
    return None


def _in_a_view(view: fx.Node, loop: Loop) -> Loop:
    """A loop over `viewed(view)`, as a loop over the view."""
    if not is_call(view, *VIEWS):
        return loop
    return _known(loop_in_result(view, operand(view), _in_a_view(operand(view), loop)))


def _picked_products(
    build: Builder, node: fx.Node, x: fx.Node, y: fx.Node, summed: int, weights: fx.Node, chosen: fx.Node
) -> Replacement:
    """`y` is a view of `weights[chosen]`, whose dimension `summed` the product sums."""
    (count, *sizes), rank, picked = shape_of(weights), rank_of(chosen), viewed(y)
    in_y = {dim: _in_a_view(y, loop) for dim in range(rank_of(picked)) for loop in loops_over(picked, [dim])}
    inner = [dim for dim in in_y if dim >= rank and (in_y[dim],) == loops_over(y, [rank_of(y) + summed])]
    if len(inner) != 1 or count > MOST_EXPERTS or math.prod(sizes) < LEAST_WEIGHTS or chosen in build.constants:
        return None
    in_node = {dim: _known(loop_in_result(node, y, in_y[dim])) for dim in in_y if dim not in inner}
    choices, outputs = (tuple(in_node[dim] for dim in in_node if (dim < rank) == first) for first in (True, False))
    rows, depth = loops_over(node, [rank_of(node) + summed]), sizes[inner[0] - rank]
    pieces = _known(pieces_of(shape_of(node), (*choices, *rows, *outputs)))
    # With many rows for each choice, a copy of its matrix costs less than room for all the products.
    if symbolic_dims((iterations(rows),)) or count * iterations(rows) > depth:
        return None
    in_x = [_known(through(node, x, loops)) for loops in (choices, rows, outputs)]
    if is_varying(in_x[2]) or product(rest_of(shape_of(node), pieces)) != 1:
        return None
    leading, width = (*shape_of(chosen), iterations(rows)), math.prod(sizes) // depth
    x = build.reshape(laid_out(build, PairOperand(x, tuple(in_x[:2])), (True, True)), (*leading, 1, depth))
    order = sorted(range(rank_of(weights)), key=lambda dim: dim == 1 + inner[0] - rank)
    weights = build.reshape(build.permute(weights, order), (count, width, depth))
    every = build.expand(x, (*leading, count, depth)), weights
    products = build.define(fused.grouped_linear, every, x, (*leading, count, width))
    # Indexing wraps negative numbers, and refuses wrong ones.
    index = build.reshape(
        build.call(aten.index.Tensor, numbered(build, [count], x), [chosen]), (*leading[:-1], 1, 1, 1)
    )
    found = build.call(aten.gather.default, products, len(leading), build.expand(index, (*leading, 1, width)))
    return from_front(build, found, pieces, shape_of(node))
