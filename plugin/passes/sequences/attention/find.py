"""Finds `f(softmax(g(query @ key.T))) @ values`, for pointwise f and g, with or without the softmax."""

import functools
import math
from typing import NamedTuple

import sympy
import torch
from torch import fx

from recexport.ir.axes.equations import Rule, rule_from
from recexport.ir.axes.table import ATTENTION, SOFTMAXES, is_pointwise, rule_of
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.loops import (
    LoopPiece,
    carried,
    loops_of,
    loops_over,
    product,
    through,
)
from recexport.ir.nodes import argument, dtype_of, is_call, is_tensor, operand, rank_of, shape_of
from recexport.ir.patterns import Miss
from recexport.ir.views import Size, with_rank
from recexport.passes.sequences.attention.skipping import AttentionParts
from recexport.passes.sequences.attention.triangles import compared_positions
from recexport.passes.sequences.masks import terms
from recexport.passes.sequences.masks.pairs import VIEWS, PairReader, is_computable
from recexport.passes.sequences.masks.terms import KEY, QUERY, SCORE, PairOperand, Roles, apply, number

aten = torch.ops.aten
_SDPA = aten.scaled_dot_product_attention.default
ATTENTIONS = (aten.matmul.default, _SDPA)  # the calls that may end one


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


def roles_of(node: fx.Node, values: fx.Node) -> Roles:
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


def _of_products(build: Builder, node: fx.Node) -> AttentionParts | None:
    a, b = operand(node, "self"), operand(node, "other")
    if min(rank_of(a), rank_of(b)) < 2 or (found := _chain(a)) is None:
        return None
    scores, chain = found
    softmaxes = [each for each in chain if is_call(each, *SOFTMAXES)]
    if len(softmaxes) > 1 or a is b or min(map(rank_of, scores.all_input_nodes)) < 2:
        return None
    if any(user not in chain and user is not node for each in chain for user in each.users):
        raise Miss("its scores or weights are used elsewhere too")
    if strange := [each for each in chain if is_pointwise(each) and not is_computable(each)]:
        raise Miss(f"{strange[0].target} comes between its products")
    own = roles_of(node, b)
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
    return AttentionParts(query, key, values, logits, softmax, after, chain)


class _Arguments(NamedTuple):
    """Those of `scaled_dot_product_attention`, with its options worked in."""

    query: fx.Node
    key: fx.Node
    value: fx.Node
    attn_mask: fx.Node | None


def _arguments(build: Builder, node: fx.Node) -> tuple[_Arguments, float]:
    """The call's tensors, and its scale."""
    query, key, values, mask = (argument(node, name) for name in _Arguments._fields)
    scale, depth = argument(node, "scale"), shape_of(query)[-1]
    if argument(node, "dropout_p") or isinstance(scale, fx.Node) or not isinstance(depth, int) or not depth:
        raise CannotBuild
    if argument(node, "enable_gqa"):
        key, values = (for_each_head(build, x, shape_of(query)[-3]) for x in (key, values))
    if argument(node, "is_causal"):  # torch refuses a mask beside it
        mask = compared_positions(build, (shape_of(query)[-2], shape_of(key)[-2]), query, aten.le.Tensor)
    mask = mask and build.reshape(mask, with_rank(shape_of(mask), 2))
    return _Arguments(query, key, values, mask), depth**-0.5 if scale is None else scale


def _of_one_call(build: Builder, node: fx.Node) -> AttentionParts:
    given, scale = _arguments(build, node)
    own, logits = roles_of(node, given.value), apply("mul", SCORE, number(scale))
    rule = rule_from(ATTENTION, given._asdict(), node)
    if given.attn_mask is not None:
        term = PairReader(build).term(*_factor(rule, "attn_mask", own, "k"))
        if term.dtype == torch.bool:
            term = apply("where", terms.cast(term, torch.float32), number(0), number(-math.inf))
        logits = apply("add", logits, term)
    of_key, of_values = (_factor(rule, name, own, "k") for name in ("key", "value"))
    return AttentionParts(_factor(rule, "query", own), of_key, of_values, logits, "safe")


def attention_at(build: Builder, node: fx.Node) -> AttentionParts | None:
    """The attention that ends at a call of one of `ATTENTIONS`, if any. Raises `Miss` for what is nearly one."""
    return _of_one_call(build, node) if is_call(node, _SDPA) else _of_products(build, node)


def spelled_out(build: Builder, node: fx.Node) -> fx.Node:
    """The same attention as two products, with a softmax between them."""
    if not is_call(node, _SDPA):
        return node
    (query, key, values, mask), scale = _arguments(build, node)
    logits = build.call(aten.mul.Tensor, build.call(aten.matmul.default, query, build.transpose(key)), scale)
    if mask and dtype_of(mask) == torch.bool:
        mask = build.call(aten.where.self, mask, build.scalar(0, logits), build.scalar(-math.inf, logits))
    logits = build.call(aten.add.Tensor, logits, mask) if mask else logits
    return build.call(aten.matmul.default, build.call(aten._safe_softmax.default, logits, rank_of(logits) - 1), values)


def for_each_head(build: Builder, x: fx.Node, heads: Size) -> fx.Node:
    """Repeat the keys or values of grouped-query attention, so that each head has its own."""
    *stack, groups, length, depth = shape_of(x)
    repeated = build.expand(
        build.reshape(x, (*stack, groups, 1, length, depth)), (*stack, groups, heads // groups, length, depth)
    )
    return build.reshape(repeated, (*stack, heads, length, depth))
