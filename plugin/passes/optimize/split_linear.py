"""A linear layer over a concatenation is a sum of layers over its parts, and some parts need far fewer rows."""

from typing import Any

import torch
from torch import fx

from recexport.ir.graph import Graph
from recexport.ir.nodes import cat_dim, is_call, retarget, shape_of, value
from recexport.ir.rows import Rowwise
from recexport.ops import fused
from recexport.passes.optimize.expand_late import repeated

aten = torch.ops.aten


def _unexpanded(node: Any) -> Any:
    """`node` before it was broadcast along any dimensions but the last."""
    while is_call(node, aten.expand.default) and shape_of(node.args[0])[-1:] == shape_of(node)[-1:]:
        node = node.args[0]
    return node


def _fold_sums(graph: Graph, before: fx.Node, parts: list[list[Any]]) -> list[list[Any]]:
    """A part that is the sum or difference of two other parts only changes their weights."""
    for entry in list(parts):
        part, weight = entry
        if not is_call(part, aten.add.Tensor, aten.sub.Tensor) or part.kwargs:
            continue
        terms = [
            next((other for other in parts if _unexpanded(other[0]) is _unexpanded(term)), None) for term in part.args
        ]
        if all(term and shape_of(term[0]) == shape_of(part) for term in terms):
            for term, target in zip(terms, (aten.add.Tensor, part.target)):
                term[1] = graph.call(before, target, term[1], weight)  # type: ignore[index]
            parts = [other for other in parts if other is not entry]
    return parts


def _joined(graph: Graph, before: fx.Node, parts: list[Any]) -> fx.Node:
    if len(parts) == 1:
        return parts[0]
    shape = (*value(parts[0]).shape[:-1], sum(value(part).shape[-1] for part in parts))
    return graph.insert(before, aten.cat.default, (parts, len(shape) - 1), {}, graph.fake(value(parts[0]), shape))


def _split(graph: Graph, node: Any, repeats: dict[fx.Node, fx.Node]) -> bool:
    joined, weight, bias, addend, relu, live = node.args
    if not is_call(joined, aten.cat.default) or cat_dim(joined) != value(joined).dim() - 1 or addend is not None:
        return False
    given = joined.args[0]
    if any(value(part).dtype != value(joined).dtype or value(part).dim() != value(joined).dim() for part in given):
        return False

    def kind(part: Any) -> tuple[Any, ...]:
        return repeats.get(part), shape_of(_unexpanded(part))[:-1]

    full = (None, shape_of(joined)[:-1])
    if len(set(map(kind, given))) == 1 and not any(is_call(part, aten.add.Tensor, aten.sub.Tensor) for part in given):
        return False
    parts, start = [], 0
    for part in given:
        parts.append([part, graph.call(node, aten.slice.Tensor, weight, 1, start, start := start + shape_of(part)[-1])])
    parts = _fold_sums(graph, node, parts)
    groups: dict[tuple[Any, ...], list[list[Any]]] = {}
    for entry in parts:
        groups.setdefault(kind(entry[0]), []).append(entry)
    # The last layer has the full shape, and adds the others up.
    last = full if full in groups else next((own for own in groups if own[1] == full[1]), None)
    if last is None or (len(groups) == 1 and len(parts) == len(given)):
        return False
    groups[last] = groups.pop(last)
    for own, members in groups.items():
        x = _joined(graph, node, [_unexpanded(part) for part, _ in members])
        columns = _joined(graph, node, [columns for _, columns in members])
        if own == last:
            retarget(node, fused.linear, x, columns, bias, addend, relu, live)
        else:
            fake = graph.fake(value(node), (*value(x).shape[:-1], value(node).shape[-1]))
            partial = graph.insert(node, fused.linear, (x, columns, None, None, False, None), {}, fake)
            addend = partial if addend is None else graph.call(node, aten.add.Tensor, addend, partial)
    return True


def split_linear(graph: Graph) -> int:
    """Split a linear layer over a concatenation, so that broadcast or repeated parts are multiplied once."""
    repeats = repeated(graph, Rowwise(graph))
    count = sum(_split(graph, node, repeats) for node in graph.calls(fused.linear))
    graph.prune()
    return count
