"""`linear(cat([a, b]))` -> `linear(a) + linear(b)`, where a part is broadcast or repeated and so has fewer rows."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.graph import Graph
from recexport.ir.nodes import (
    Shape,
    cat_dim,
    dtype_of,
    has_uniform_parts,
    is_call,
    is_tensor,
    operand,
    parts_of,
    rank_of,
    shape_of,
)
from recexport.ir.patterns import Call, Miss, Replacement, Rules, match
from recexport.ir.printing import operator_name
from recexport.ir.rows import Rowwise
from recexport.ir.views import reshaped_part, spans_of, with_rank
from recexport.passes.canonicalize.sink_views import is_elementwise
from recexport.passes.optimize.expand_late import repeated

aten = torch.ops.aten
_SUM = Call((aten.add.Tensor, aten.sub.Tensor), "a", "b", 1)


class _Rows(NamedTuple):
    """How many different rows a part has. Parts that are alike in this share a layer."""

    repeated_by: fx.Node | None  # an index
    shape: Shape | None  # before they are broadcast


class _Parts:
    """Finds the parts of a layer's input, and which of them repeat their rows."""

    def __init__(self, build: Builder, repeats: Mapping[fx.Node, fx.Node]) -> None:
        self._build, self._repeats = build, repeats
        self._alike: dict[fx.Node, _Rows] = {}

    def rows_of(self, part: fx.Node) -> _Rows:
        if part in self._alike:
            return self._alike[part]
        wide = operand(part) if is_call(part, aten.reshape.default) else part
        is_broadcast = is_call(wide, aten.expand.default) and shape_of(operand(wide))[-1:] == shape_of(part)[-1:]
        return _Rows(self._repeats.get(part), shape_of(operand(wide))[:-1] if is_broadcast else None)

    def differ(self, parts: list[fx.Node]) -> bool:
        return len(set(map(self.rows_of, parts))) > 1

    def of(self, x: fx.Node) -> list[fx.Node]:
        """The parts of `x` along its last dimension. An inner one is opened only if its own parts differ."""
        if x in self._build.unranked:
            return [x]
        if not is_call(x, aten.cat.default):
            return self._of_elementwise(x) if is_elementwise(x) and len(x.users) == 1 else [x]
        has_fixed_widths = all(isinstance(shape_of(part)[-1], int) for part in parts_of(x))
        if not has_uniform_parts(x) or cat_dim(x) != rank_of(x) - 1 or not has_fixed_widths:
            return [x]
        opened = {part: self.of(part) for part in parts_of(x)}
        return [inner for part in parts_of(x) for inner in (opened[part] if self.differ(opened[part]) else [part])]

    def _of_elementwise(self, node: fx.Node) -> list[fx.Node]:
        """An activation or a batch norm of a concatenation is that of each part."""
        build = self._build
        varying = [x for x in node.all_input_nodes if x not in build.constants]
        if len(varying) != 1 or not is_tensor(varying[0]) or shape_of(varying[0]) != shape_of(node):
            return [node]
        fixed = [x for x in node.all_input_nodes if x in build.constants]
        if any(rank_of(x) > 1 for x in fixed) or not self.differ(parts := self.of(varying[0])):
            return [node]
        vectors = [x for x in fixed if shape_of(x) not in ((), (1,))]
        found = []
        for part, span in zip(parts, _spans(parts)):
            own = build.call_like(node, {varying[0]: part} | {x: build.slice(x, 0, *span) for x in vectors})
            self._alike[own] = self.rows_of(part)
            found.append(own)
        return found


def _spans(parts: list[fx.Node]) -> list[tuple[int, int]]:
    return spans_of(shape_of(part)[-1] for part in parts)


def _terms(build: Builder, part: fx.Node) -> tuple[fx.Node, list[fx.Node]] | None:
    """The sum or difference that `part` is, and its two terms in the shape of `part`."""
    total = operand(part) if is_call(part, aten.reshape.default) else part
    if (found := match(_SUM, total)) is None or total in build.unranked:
        return None
    terms = []
    for term in (found["a"], found["b"]):
        if not is_tensor(term) or (shape := reshaped_part(shape_of(term), shape_of(total), shape_of(part))) is None:
            return None
        terms.append(build.expand(build.reshape(term, with_rank(shape, rank_of(part))), shape_of(part)))
    return total, terms


def _columns(build: Builder, parts: list[fx.Node], weight: fx.Node) -> dict[fx.Node, fx.Node]:
    """The weights of each part. One that comes twice, or is the sum or difference of two others, adds to theirs."""
    columns: dict[fx.Node, fx.Node] = {}
    for part, span in zip(parts, _spans(parts)):
        own = build.slice(weight, 1, *span)
        columns[part] = build.call(aten.add.Tensor, columns[part], own) if part in columns else own
    for part in list(columns):
        total, terms = _terms(build, part) or (part, [])
        if terms and all(term in columns for term in terms):
            own = columns.pop(part)
            for term, target in zip(terms, (aten.add.Tensor, total.target)):
                assert callable(target)
                columns[term] = build.call(target, columns[term], own)
    return columns


def _split(
    repeats: Mapping[fx.Node, fx.Node], build: Builder, node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None
) -> Replacement:
    finder = _Parts(build, repeats)
    if len(parts := finder.of(x)) == 1:
        if not is_call(x, aten.cat.default) and any(
            finder.differ(finder.of(each)) for each in x.all_input_nodes if is_tensor(each)
        ):
            raise Miss(f"{operator_name(x.target)} comes between the concatenation and the layer")
        return None
    if weight not in build.constants or rank_of(weight) != 2:
        return None
    # Sums of weights in a narrow type would round more than the layer does.
    columns = _columns(build, parts, weight) if dtype_of(weight).itemsize >= 4 or finder.differ(parts) else {}
    groups: dict[_Rows, list[fx.Node]] = {}
    for part in columns:
        groups.setdefault(finder.rows_of(part), []).append(part)
    if not groups or (len(groups) == 1 and len(columns) == len(parts)):
        return None
    # The layers with few rows come first, so the bias and the first sums are added to those.
    total = None
    for _, members in sorted(groups.items(), key=lambda group: (group[0].shape is None, group[0].repeated_by is None)):
        own = build.cat([columns[part] for part in members], 1)
        layer = build.call(aten.linear.default, build.cat(members, -1), own, bias if total is None else None)
        total = layer if total is None else build.call(aten.add.Tensor, layer, total)
    return total


def split_linear(graph: Graph) -> int:
    """Split a linear layer over a concatenation, so that broadcast or repeated parts are multiplied once."""
    rules = Rules(split_linear.__name__)
    rules.rule(Call(aten.linear.default, "x", "weight", "bias"))(
        functools.partial(_split, repeated(graph, Rowwise(graph)))
    )
    return rules(graph)
