"""Fuses `f(softmax(g(query @ key.T))) @ values`, for pointwise f and g, with or without the softmax."""

import functools
import math
from typing import Any

import sympy
import torch
from torch import fx

from recexport.ir.axes.equations import Rule, rule_from
from recexport.ir.axes.table import ATTENTION, SOFTMAXES, is_pointwise, rule_of
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.loops import (
    LoopPiece,
    carried,
    from_front,
    iterations,
    loops_of,
    loops_over,
    pieces_of,
    product,
    through,
)
from recexport.ir.nodes import argument, dtype_of, is_call, is_tensor, operand, rank_of, shape_of, tensor_of
from recexport.ir.patterns import Call, Miss, Replacement, Rules
from recexport.ir.tokens import places_of
from recexport.ir.views import Size, symbolic_dims, with_rank
from recexport.ops import fused
from recexport.ops.formulas import PairFormulas
from recexport.passes.canonicalize.products import MATMUL
from recexport.passes.sequences.attention.skipping import AttentionParts, FormulaInputs, skipping
from recexport.passes.sequences.attention.triangles import compared_positions
from recexport.passes.sequences.masks import terms
from recexport.passes.sequences.masks.pairs import VIEWS, PairReader, is_computable, laid_out
from recexport.passes.sequences.masks.terms import HEAD, KEY, QUERY, SAMPLE, SCORE, PairOperand, Roles, apply, number

aten = torch.ops.aten
fuse_attention = Rules(
    "fuse_attention", "Made attention one call, which stores no scores and skips masked ones.", is_final=True
)
_LEAST_QUERIES = 8  # fewer would leave most of a vector's lanes empty
_MOST_HEADS, _MOST_DEPTH = 1 << 12, 1 << 14


def _samples_in(values: fx.Node, dim: int) -> list[LoopPiece]:
    """Split a batch dimension into samples and heads, if the model has folded both into it for a `bmm`."""
    size = shape_of(values)[dim]
    heads, samples = sympy.sympify(size).as_coeff_Mul()
    if heads == 1 or not heads.is_Integer:
        return [LoopPiece(size, dim)]
    for own, others in (
        (LoopPiece(samples, dim, int(heads)), LoopPiece(int(heads), dim)),
        (LoopPiece(samples, dim), LoopPiece(int(heads), dim, samples)),
    ):
        x, loops = values, loops_of(shape_of(values), [own])
        while samples not in shape_of(x) and is_call(x, *VIEWS) and (inner := through(x, operand(x), loops)):
            x, loops = operand(x), inner
        if samples in shape_of(x) and loops == loops_over(x, [shape_of(x).index(samples)]):
            return [own, others]
    return [LoopPiece(size, dim)]


def _roles_of(node: fx.Node, values: fx.Node) -> Roles:
    """Where the samples, heads and queries lie in attention's result `node`, which has no keys."""
    samples, heads, shape = list[LoopPiece](), list[LoopPiece](), shape_of(node)
    for dim, size in enumerate(shape[:-2]):
        if isinstance(size, int):
            heads.append(LoopPiece(size, dim))
        else:
            own, *folded = _samples_in(values, dim) if shape_of(values)[:-2] == shape[:-2] else [LoopPiece(size, dim)]
            samples.append(own)
            heads += folded
    return loops_of(shape, samples), loops_of(shape, heads), (), loops_over(node, [len(shape) - 2])


def _factor(rule: Rule | None, parameter: str, roles: Roles, keys: str | None = None) -> PairOperand:
    """An operand of a product whose result has these roles. `keys` is the label of its keys, if those are reduced."""
    if rule is None:
        raise CannotBuild
    x = rule.operand(parameter)
    found = [carried(rule.result, x, loops) for loops in roles]
    if keys is not None:
        found[KEY] = loops_over(x.node, [x.labels.index(keys)])
    if None in found:
        raise CannotBuild
    return PairOperand(x.node, tuple(loops for loops in found if loops is not None))


def _chain(weights: fx.Node) -> tuple[fx.Node, set[fx.Node]] | None:
    """The product that gives the scores behind `weights`, and the nodes from that to those."""
    count = product(shape_of(weights))

    @functools.cache
    def products_behind(node: fx.Node) -> frozenset[fx.Node]:
        if not is_tensor(node) or node.op != "call_function" or product(shape_of(node)) != count:
            return frozenset()
        if is_call(node, aten.matmul.default):
            return frozenset([node])
        is_between = is_pointwise(node) or is_call(node, *VIEWS, *SOFTMAXES)
        return frozenset().union(*map(products_behind, node.all_input_nodes if is_between else ()))

    if not (found := products_behind(weights)):
        return None
    scores, chain, waiting = min(found), set[fx.Node](), [weights]
    while waiting:
        if scores in products_behind(node := waiting.pop()) and node not in chain:
            chain.add(node)
            waiting += node.all_input_nodes * (node is not scores)
    return scores, chain


@fuse_attention.rule(MATMUL)
def _spelled_out(build: Builder, node: fx.Node, a: fx.Node, b: fx.Node) -> Replacement:
    if not _is_worthwhile(build, node, b) or (found := _chain(a)) is None:
        return None
    scores, chain = found
    softmaxes = [each for each in chain if is_call(each, *SOFTMAXES)]
    if len(softmaxes) > 1 or a is b or min(map(rank_of, scores.all_input_nodes)) < 2:
        return None
    if any(user not in chain and user is not node for each in chain for user in each.users):
        raise Miss("its scores or weights are used elsewhere too")
    if strange := [each for each in chain if is_pointwise(each) and not is_computable(each)]:
        raise Miss(f"{strange[0].target} comes between its products")
    own = _roles_of(node, b)
    roles = _factor(rule_of(node), "self", own, "k").loops
    values = _factor(rule_of(node), "other", own, "k")
    softmax, after, last = "none", SCORE, a
    if softmaxes:
        (start,), reader = softmaxes, PairReader(build, chain, softmaxes[0])
        after, roles, last = reader.term(a, roles), reader.start_roles or (), operand(start)
        if roles[KEY] != loops_over(start, [argument(start, "dim") % rank_of(start)]):
            raise Miss("its softmax is not over the keys")
        softmax = "safe" if start.target is aten._safe_softmax.default else "plain"
    logits = (reader := PairReader(build, chain, scores)).term(last, roles)
    if (in_scores := reader.start_roles) is None:
        return None
    factors = [_factor(rule_of(scores), name, in_scores) for name in ("self", "other")]
    rows, columns = (loops_over(scores, [rank_of(scores) - at]) for at in (2, 1))
    if (in_scores[QUERY], in_scores[KEY]) not in ((rows, columns), (columns, rows)):
        return None
    query, key = factors if in_scores[QUERY] == rows else factors[::-1]
    return _fused(build, node, AttentionParts(query, key, values, logits, softmax, after, chain))


@fuse_attention.rule(Call(aten.scaled_dot_product_attention.default, "query", "key", "values", "mask", 0))
def _scaled_dot_product_attention(
    build: Builder, node: fx.Node, query: fx.Node, key: fx.Node, values: fx.Node, mask: fx.Node | None
) -> Replacement:
    if not _is_worthwhile(build, node, values):
        return None
    if argument(node, "enable_gqa"):
        key, values = (for_each_head(build, x, shape_of(query)[-3]) for x in (key, values))
    own, scale, depth = _roles_of(node, values), argument(node, "scale"), shape_of(query)[-1]
    if isinstance(scale, fx.Node) or not isinstance(depth, int) or not depth:
        return None
    logits = apply("mul", SCORE, number(depth**-0.5 if scale is None else scale))
    if argument(node, "is_causal"):  # torch refuses a mask beside it
        mask = compared_positions(build, (shape_of(query)[-2], shape_of(key)[-2]), query, aten.le.Tensor)
    mask = mask and build.reshape(mask, with_rank(shape_of(mask), 2))
    rule = rule_from(ATTENTION, {"query": query, "key": key, "value": values, "attn_mask": mask}, node)
    if mask is not None:
        term = PairReader(build).term(*_factor(rule, "attn_mask", own, "k"))
        if term.dtype == torch.bool:
            term = apply("where", terms.cast(term, torch.float32), number(0), number(-math.inf))
        logits = apply("add", logits, term)
    of_key, of_values = (_factor(rule, name, own, "k") for name in ("key", "value"))
    return _fused(build, node, AttentionParts(_factor(rule, "query", own), of_key, of_values, logits, "safe"))


def for_each_head(build: Builder, x: fx.Node, heads: Size) -> fx.Node:
    """Repeat the keys or values of grouped-query attention, so that each head has its own."""
    *stack, groups, length, depth = shape_of(x)
    repeated = build.expand(
        build.reshape(x, (*stack, groups, 1, length, depth)), (*stack, groups, heads // groups, length, depth)
    )
    return build.reshape(repeated, (*stack, heads, length, depth))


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
    samples, heads, _, queries = map(iterations, own := _roles_of(node, found.values.node))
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
