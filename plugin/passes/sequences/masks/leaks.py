"""The samples in which a masked value may reach the result all the same. Nothing is skipped in those.

A `where` drops a value for good. A product with zero lets NaN and infinity through, and so does a sum with a mask,
which a huge score can also outweigh. Such values are followed from where a batch can bring them about:

| Source | Leaks in a sample where |
| --- | --- |
| A softmax, or attention with one | A query's logits are all -inf, which gives NaN |
| A division or a logarithm with no epsilon | Its operand is zero, as an empty history's length is |
| A logarithm, a root or the like, of the request's own values | Its result is not finite |
| Vectors that the request holds for each position | One is huge or not finite |
"""

import functools
import math
from collections.abc import Collection, Iterable

import torch
from torch import fx

from recexport.ir.axes.table import REDUCTIONS, SOFTMAXES, is_pointwise, rule_of
from recexport.ir.builder import Builder
from recexport.ir.constants import value_of
from recexport.ir.loops import product
from recexport.ir.nodes import (
    argument,
    aten_name,
    is_call,
    is_float,
    is_number,
    is_tensor,
    operand,
    rank_of,
    shape_of,
    value,
)
from recexport.ir.views import Size
from recexport.ops import fused
from recexport.ops.formulas import PairFormulas
from recexport.passes.canonicalize.arithmetic import fill_of
from recexport.passes.sequences.masks.bounds import LARGEST_SCORE
from recexport.passes.sequences.masks.pairs import VIEWS

aten = torch.ops.aten
_LARGEST_SQUARE = LARGEST_SCORE / 10  # of a vector's norm, since a score is a product of two vectors
_NEAR_OVERFLOW = 1e38
_PARTIAL = ("log", "log1p", "log2", "log10", "logit", "sqrt", "rsqrt", "exp", "expm1", "acos", "asin", "atanh")
_SATURATING = (aten.sigmoid.default, aten.tanh.default)


def _moves_or_maps(node: fx.Node) -> bool:
    return bool((rule := rule_of(node)) and rule.moved) or is_pointwise(node) or is_call(node, *VIEWS)


def _back_to_the_layers(x: fx.Node) -> set[fx.Node]:
    """`x`, and the floats that reach it through pointwise calls, copies and reductions, but through no layer."""
    seen, waiting = {x}, [x]
    while waiting:
        node = waiting.pop()
        if (_moves_or_maps(node) or is_call(node, *REDUCTIONS)) and not is_call(node, *_SATURATING):
            waiting += (new := set(filter(is_float, node.all_input_nodes)) - seen)
            seen |= new
    return seen


def _largest_literal(nodes: Iterable[fx.Node]) -> float:
    numbers = (fill_of(each) for node in nodes for each in (node, *node.args * is_pointwise(node)))
    return max(map(abs, filter(None, numbers)), default=0)


def is_masked_by_infinity(x: fx.Node) -> bool:
    """Whether a product of `x` with zero would be NaN wherever an earlier mask has covered it."""
    return _largest_literal(_back_to_the_layers(x)) >= _NEAR_OVERFLOW


def strongest_mask(build: Builder, scores: fx.Node) -> float:
    """The largest magnitude that a mask or a bias may have put into some scores."""
    nodes = _back_to_the_layers(scores)
    if any(node.op == "placeholder" for node in nodes - build.constants):
        return math.inf
    constants = (value_of(node, build.graph.weights) for node in nodes & build.constants)
    return max([_largest_literal(nodes), *(each.abs().max().item() for each in constants if each.numel())])


def _singular_operand(node: fx.Node) -> fx.Node | None:
    """The operand whose zeros make this call's result infinite or NaN, such as a divisor."""
    if is_call(node, aten.div.Tensor):
        return node.args[1] if is_tensor(node.args[1]) else None
    return operand(node) if is_call(node, aten.rsqrt.default, aten.reciprocal.default, aten.log.default) else None


def _has_an_epsilon(build: Builder, x: fx.Node) -> bool:
    """Whether the model keeps `x` from zero, by adding or clamping to a constant."""
    while is_call(x, *VIEWS, *REDUCTIONS, aten._to_copy.default, aten.sqrt.default, aten.pow.Tensor_Scalar):
        x = operand(x)
    if not is_call(x, aten.clamp.default, aten.clamp_min.default, aten.maximum.default, aten.add.Tensor):
        return False
    return any(each in build.constants if (n := fill_of(each)) is None else n > 0 for each in x.args[:2])


class Leaks:
    """For each value of a graph, the nodes from which it may get NaN, infinity or a huge number."""

    def __init__(self, build: Builder) -> None:
        self._build = build
        self._sources: dict[fx.Node, frozenset[fx.Node]] = {}
        self._from_data = set(build.graph.inputs)  # and not from sizes and weights alone
        self._features = set(build.graph.inputs)  # the request's own values, and pointwise functions of them
        for node in build.graph.nodes:
            if not is_number(node) and (operands := self._from_data.intersection(node.all_input_nodes)):
                self._from_data.add(node)
                if operands <= self._features and _moves_or_maps(node):
                    self._features.add(node)
            holds_floats = is_float(node) or isinstance(value(node), list | tuple)
            if holds_floats and node not in build.constants:
                self._sources[node] = self.sources(self._passed_on(node)).union([node] * self._is_source(node))

    def _passed_on(self, node: fx.Node) -> list[fx.Node]:
        """The operands whose leaks reach the node. Masks and a softmax's logits are huge by design, and do not."""
        if is_call(node, fused.attention):
            return [operand(node, name) for name in ("query", "key", "values")]
        return [] if is_call(node, *SOFTMAXES) else node.all_input_nodes

    def _is_source(self, node: fx.Node) -> bool:
        if node.op == "placeholder":
            return rank_of(node) > 2 and isinstance(width := shape_of(node)[-1], int) and width > 1
        if is_call(node, fused.attention):
            return "sees" in PairFormulas.parse(argument(node, "formulas")).programs
        if is_call(node, aten.softmax.int, aten._softmax.default):
            scores = operand(node)
            is_infinite = strongest_mask(self._build, scores) >= _NEAR_OVERFLOW
            return is_infinite or any(each.op != "placeholder" for each in self.sources([scores]))
        return self._may_leave_its_domain(node) or self.may_divide_by_zero(node)

    def _may_leave_its_domain(self, node: fx.Node) -> bool:
        is_root = aten_name(node) == "pow" and node.args[1] not in (1, 2, 3, 4)
        return node in self._features and is_float(node) and (is_root or aten_name(node) in _PARTIAL)

    def may_divide_by_zero(self, node: fx.Node) -> bool:
        x = _singular_operand(node)
        return x is not None and x in self._from_data and not _has_an_epsilon(self._build, x)

    def sources(self, values: Iterable[fx.Node]) -> frozenset[fx.Node]:
        """The nodes from which any of these values may get a number that leaks."""
        return frozenset().union(*(self._sources.get(each, ()) for each in values))

    def reads(self, sources: Collection[fx.Node]) -> list[fx.Node]:
        """The nodes that `samples` computes its result from."""
        found = []
        for node in sources:
            if is_call(node, fused.attention):
                found += argument(node, "tensors")
            else:
                found.append(node if self._may_leave_its_domain(node) else _singular_operand(node) or node)
        return found

    def samples(self, sources: Collection[fx.Node], count: Size) -> fx.Node | None:
        """[count, 1]: the samples in which one of these sources leaks. None if there are no sources."""
        flags = dict.fromkeys(any_by_sample(self._build, self._places(each), count) for each in sorted(sources))
        return functools.reduce(functools.partial(self._build.call, aten.logical_or.default), flags) if flags else None

    def _places(self, source: fx.Node) -> fx.Node:
        build = self._build
        if self._may_leave_its_domain(source):
            return build.call(aten.ne.Scalar, build.call(aten.sub.Tensor, source, source), 0)
        if divisor := _singular_operand(source):
            return build.call(aten.eq.Scalar, divisor, 0)
        if is_call(source, *SOFTMAXES):
            return build.call(aten.ne.Tensor, source, source)
        if is_call(source, fused.attention):
            return build.call(aten.logical_not.default, _finite_queries(build, source))
        squares = build.call(aten.sum.dim_IntList, build.call(aten.mul.Tensor, source, source), [-1])
        return build.call(aten.logical_not.default, build.call(aten.le.Scalar, squares, _LARGEST_SQUARE))


def _finite_queries(build: Builder, attention: fx.Node) -> fx.Node:
    """[samples, queries]: those with a logit above -inf, by `fused.reach` with keys and queries swapped."""
    (samples, queries, keys), given = argument(attention, "grid"), argument(attention, "tensors")
    sees, tensors = PairFormulas.parse(argument(attention, "formulas")).programs["sees"], list[fx.Node]()
    for each in sees["instructions"]:
        if "tensor" in each:
            x, each["tensor"] = given[each["tensor"]], len(tensors)
            tensors.append(build.permute(x, [0, 1, 3, 2, *range(4, rank_of(x))]))
    arguments = None, [samples, keys, queries], tensors, PairFormulas("none", {"keeps": sees}).dumps()
    return build.define(fused.reach, arguments, attention, list(map(build.size_of, (samples, queries))), torch.bool)


def any_by_sample(build: Builder, mask: fx.Node, count: Size) -> fx.Node:
    """[count, 1]: whether a mask is true anywhere in each sample, or at all if none of its dimensions counts those."""
    shape = shape_of(mask)
    dim = next((dim for dim, size in enumerate(shape) if product([size]) == product([count])), None)
    if dim is None:
        return build.expand(build.call(aten.any.dim, build.reshape(mask, (1, product(shape))), 1, True), (count, 1))
    others = [each for each in range(len(shape)) if each != dim]
    rows = build.reshape(build.permute(mask, [dim, *others]), (count, product(shape[each] for each in others)))
    if (width := shape_of(rows)[1]) == 1:
        return rows
    if not isinstance(width, int) or not width:
        return build.call(aten.any.dim, rows, 1, True)
    # A region can compute this, and not `any`.
    return build.call(aten.gt.Scalar, build.call(aten.amax.default, build.cast(rows, torch.float32), [1], True), 0)
