"""Makes attention one call of its own kernel."""

from typing import Any

import torch
from torch import fx

from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.loops import (
    from_front,
    iterations,
    pieces_of,
    product,
)
from recexport.ir.nodes import argument, dtype_of, operand, rank_of, shape_of, tensor_of
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.tokens import places_of
from recexport.ir.views import symbolic_dims
from recexport.ops import fused
from recexport.ops.formulas import PairFormulas
from recexport.passes.sequences.attention.find import ATTENTIONS, attention_at, roles_of
from recexport.passes.sequences.attention.skipping import AttentionParts, FormulaInputs, skipping
from recexport.passes.sequences.masks import terms
from recexport.passes.sequences.masks.pairs import laid_out
from recexport.passes.sequences.masks.terms import HEAD, KEY, QUERY, SAMPLE, SCORE, PairOperand

aten = torch.ops.aten
fuse_attention = Rules(
    "fuse_attention", "Made attention one call, which stores no scores and skips masked ones.", is_final=True
)
_LEAST_QUERIES = 8  # fewer would leave most of a vector's lanes empty
_MOST_HEADS, _MOST_DEPTH = 1 << 12, 1 << 14


@fuse_attention.rule(Call(ATTENTIONS))
def _attention(build: Builder, node: fx.Node) -> Replacement:
    values = argument(node, "value") or operand(node, "other")
    is_worthwhile = min(rank_of(node), rank_of(values)) > 1 and _is_worthwhile(build, node, values)
    return _fused(build, node, found) if is_worthwhile and (found := attention_at(build, node)) else None


def _is_worthwhile(build: Builder, node: fx.Node, values: fx.Node) -> bool:
    """Whether to fuse. With a few queries and a fixed number of keys, a region is faster."""
    queries, depth = shape_of(node)[-2:]
    is_plain = dtype_of(node) == torch.float32 and tensor_of(node).is_cpu and node not in build.constants
    return (
        is_plain
        and isinstance(depth, int)
        and (symbolic_dims((queries, shape_of(values)[-2])) > 0 or queries >= _LEAST_QUERIES)
    )


def _fused(build: Builder, node: fx.Node, found: AttentionParts) -> Replacement:
    samples, heads, _, queries = map(iterations, own := roles_of(node, found.values.node))
    keys = iterations(found.values.loops[KEY])
    needed, formulas, masking = skipping(build, found, (samples, keys))
    places, tensors = needed and places_of(build, needed), FormulaInputs(build, tensor_of(node).device)
    programs = {name: terms.program(term, tensors.number) for name, term in formulas.items() if term != SCORE}

    def rows(x: PairOperand, role: int) -> fx.Node:
        laid = laid_out(build, PairOperand(x.node, (x.loops[SAMPLE], x.loops[role], x.loops[HEAD])), (True,) * 3)
        if (
            not isinstance(depth := shape_of(laid)[-1], int)
            or not 0 < depth <= _MOST_DEPTH
            or not 0 < heads <= _MOST_HEADS
        ):
            raise CannotBuild
        return build.reshape(laid, (product(shape_of(laid)[:2]), heads, depth))

    query, key, values = rows(found.query, QUERY), rows(found.key, KEY), rows(found.values, KEY)
    grid: Any = [build.size(size) for size in (samples, queries, keys)]
    given = query, None, key, places, values, places, None, places, grid, list(tensors.nodes)
    result = build.define(
        fused.attention,
        (*given, PairFormulas(found.softmax, programs, masking.floor, not masking.is_proven).dumps()),
        node,
        (*shape_of(query)[:2], shape_of(values)[2]),
    )
    pieces = pieces_of(shape_of(node), own[SAMPLE] + own[QUERY] + own[HEAD])
    return None if pieces is None else from_front(build, result, pieces, shape_of(node))
