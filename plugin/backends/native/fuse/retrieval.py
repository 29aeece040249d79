"""Fusing a top-k into the linear layer that scores the items, so that the scores are never stored.

These may come between the two:

| Call | Becomes |
| --- | --- |
| A scale for all items, such as a temperature | A scale of the layer's input and bias |
| A constant for each item, such as a prior | Part of the bias |
| A constant mask of banned items | Vectors of zeros, with the mask's number for their bias |
| A maximum over a user's interests | The best k for each interest, and then the best k of those |
| A rising function | The same function of the best k |
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx

from recexport.backends.native.fuse.decompose import VOCABULARY
from recexport.ir.axes.table import reduced_dims
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.inlining import inlined
from recexport.ir.loops import Loops, iterations, loops_over, pieces_of, through, to_front
from recexport.ir.matmuls import is_plain_layer
from recexport.ir.nodes import (
    INDEX_TYPES,
    argument,
    cat_dim,
    dtype_of,
    is_call,
    is_tensor,
    operand,
    outputs_of,
    rank_of,
    shape_of,
    tensor_of,
)
from recexport.ir.parts import viewed
from recexport.ir.patterns import Call, Miss, Replacement, Rules, match
from recexport.ir.views import squeezed, symbolic_dims
from recexport.ops import fused
from recexport.ops.checks import BAD_BATCH
from recexport.passes.canonicalize.arithmetic import fill_of
from recexport.passes.canonicalize.indexing import counts_along

aten = torch.ops.aten
retrievals = Rules("top_k")
_SELECTIONS = (aten.topk.default, fused.first_sorted)
_LEAST_ITEMS, _MOST_DEPTH, _MOST_LEFT_OUT = 4096, 1 << 14, 512
_RISING = (aten.sigmoid.default, aten.tanh.default, aten.exp.default)
_PRIORS = (aten.add.Tensor, aten.sub.Tensor, aten.where.self)
_PASSED = (aten.reshape.default, aten.permute.default, aten.amax.default)


def _scales_every_item(node: fx.Node) -> bool:
    """Whether it multiplies or divides all scores by one number, as a temperature does."""
    if not is_call(node, aten.mul.Tensor, aten.div.Tensor) or not is_tensor(node.args[0]):
        return False
    by = node.args[1]
    return isinstance(by, int | float) or (is_tensor(by) and not squeezed(shape_of(by)) and rank_of(by) < 2)


def _scores_items(build: Builder, layer: fx.Node) -> bool:
    if not is_plain_layer(layer, build.constants) or not tensor_of(layer).is_cpu:
        return False
    items, depth = shape_of(operand(layer, "weight"))
    return items >= _LEAST_ITEMS and 0 < depth <= _MOST_DEPTH


def _is_by_item(build: Builder, node: fx.Node, scores: fx.Node, x: fx.Node) -> bool:
    """Whether `node` combines the scores with `x`, a constant for each item."""
    is_a_vector = squeezed(shape_of(x)) == shape_of(x)[-1:] == shape_of(node)[-1:]
    return x in build.constants and is_a_vector and shape_of(scores) == shape_of(node)


def _scores_in(build: Builder, node: fx.Node) -> fx.Node | None:
    """The operand of a call that may come between a layer and its top-k."""
    if is_call(node, *_PASSED, *_RISING) or _scales_every_item(node):
        return operand(node)
    if not is_call(node, *_PRIORS) or not all(map(is_tensor, node.args)):
        return None
    if is_call(node, aten.where.self):
        mask, *sides = node.all_input_nodes
        kept = [x for x in sides if fill_of(x) is None]
        return kept[0] if (len(sides), len(kept)) == (2, 1) and _is_by_item(build, node, kept[0], mask) else None
    scores, prior = sorted((operand(node), operand(node, "other")), key=build.constants.__contains__)
    is_plain = _is_by_item(build, node, scores, prior) and dtype_of(prior) == torch.float32
    is_added = node.target is aten.add.Tensor and argument(node, "alpha") == 1
    return scores if is_plain and (scores is node.args[0] or is_added) else None


def _path_to_a_layer(build: Builder, node: fx.Node, scores: fx.Node, k: object, dim: int) -> list[fx.Node] | None:
    """The nodes from the scores back to their layer, if `node` can find the best k without them."""
    path = [scores]
    while inner := _scores_in(build, path[-1]):
        path.append(inner)
    if dtype_of(scores) != torch.float32 or not _scores_items(build, path[-1]):
        return None
    items, scalings = shape_of(path[-1])[-1], list(filter(_scales_every_item, path))
    if dim % rank_of(scores) != rank_of(scores) - 1 or shape_of(scores)[-1] != items:
        return None
    if not isinstance(k, int) or not 0 < 16 * k <= items:
        return None
    priors = [each for each in path if is_call(each, *_PRIORS)]
    for each in path:
        # A rising function makes ties where it saturates, which the order of its operand would break.
        if is_call(each, *_RISING) and (node.target is not aten.topk.default or each < max([each, *scalings, *priors])):
            return None
        # A negative scale would turn a maximum into a minimum.
        later = [scaling.args[1] for scaling in scalings if each < scaling]
        if is_call(each, aten.amax.default) and not all(isinstance(by, int | float) and by > 0 for by in later):
            return None
    has_a_bias = priors or argument(path[-1], "bias")
    if has_a_bias and not all(build.constants.issuperset(x.all_input_nodes[1:]) for x in scalings):
        return None
    if any(len(each.users) > 1 for each in path):
        raise Miss("its scores are used elsewhere too")
    if argument(node, "stable") is False and 1 in outputs_of(node):
        raise Miss("without stable=True, the order of its ties depends on every score")
    return path


def _queries(build: Builder, x: fx.Node, path: list[fx.Node]) -> fx.Node:
    """[rows of the scores, interests, depth]: the layer's input `x`, in the order of the scores."""
    last = rank_of(path[0]) - 1
    roles: list[Loops | None] = [loops_over(path[0], range(last)), (), loops_over(path[0], [last])]
    for node, source in itertools.pairwise(path):
        rows, interests, items = (None if loops is None else through(node, source, loops) for loops in roles)
        if is_call(node, aten.amax.default) and interests is not None:
            interests += loops_over(source, reduced_dims(node))
        is_a_prior = is_call(node, *_PRIORS)
        roles = [rows, interests, None if is_a_prior and items != loops_over(source, [rank_of(source) - 1]) else items]
    rows, interests, items = roles
    if rows is None or interests is None or items != loops_over(path[-1], [rank_of(path[-1]) - 1]):
        raise CannotBuild
    if (pieces := pieces_of(shape_of(path[-1]), rows + interests)) is None or symbolic_dims((iterations(interests),)):
        raise CannotBuild
    return to_front(build, x, pieces, (iterations(rows), iterations(interests), shape_of(x)[-1]))


def _best_of(scores: Tensor, items: Tensor, k: int) -> list[Tensor]:
    """The best k of these items, each of which counts at its first entry alone. Ties go to the earlier item."""
    items, order = items.sort(stable=True)
    # The other entries go last, with the lowest score.
    repeats = items == torch.cat([torch.full_like(items[..., :1], -1), items[..., :-1]], -1)
    scores = scores.gather(-1, order).masked_fill(repeats, -math.inf)
    order = repeats.sort(stable=True)[1]
    scores, best = scores.gather(-1, order).sort(stable=True, descending=True)
    return [scores[..., :k], items.gather(-1, order.gather(-1, best[..., :k]))]


def _best_of_interests(scores: Tensor, items: Tensor, k: int) -> list[Tensor]:
    scores, order = scores.sort(stable=True, descending=True)
    return _best_of(scores, items.gather(-1, order), k)


def _retrieved(build: Builder, node: fx.Node, path: list[fx.Node], k: int) -> list[fx.Node]:
    """The best k scores of `path`, and their indices, by one `retrieval`."""
    x, weight, bias = (argument(path[-1], name) for name in ("input", "weight", "bias"))
    for source, each in itertools.pairwise(reversed(path)):
        if _scales_every_item(each):
            x, bias = (part and build.call_like(each, {source: part}) for part in (x, bias))
        elif is_call(each, *_PRIORS):
            bias = build.reshape(build.call_like(each, {source: bias or build.scalar(0, x)}), shape_of(weight)[:1])
        if is_call(each, aten.where.self):  # a banned item's vector must not count, even if it is NaN
            sides = (weight if side is source else build.scalar(0, x) for side in each.args[1:])
            weight = build.call(aten.where.self, build.reshape(operand(each), (shape_of(weight)[0], 1)), *sides)
    rows, interests, depth = shape_of(queries := _queries(build, x, path))
    queries = build.reshape(queries, (count := rows * interests, depth))

    def results() -> list[torch.Tensor]:
        return [build.graph.fake(tensor_of(x), (count, k), each) for each in (torch.float32, torch.int64)]

    found, leading = build.define_several(fused.retrieval, (queries, weight, bias, k), results), shape_of(path[0])[:-1]
    best = [build.reshape(build.call(operator.getitem, found, at), (*leading, interests * k)) for at in range(2)]
    if interests != 1:
        best = list(cast(Sequence[fx.Node], inlined(build, _best_of_interests, node, VOCABULARY, (*best, k))))
    for each in reversed(path):
        best[0] = build.call_like(each, {operand(each): best[0]}) if is_call(each, *_RISING) else best[0]
    return best


@retrievals.rule(Call(_SELECTIONS, "scores", "k", "dim", True))
def _of_a_layer(build: Builder, node: fx.Node, scores: fx.Node, k: int, dim: int) -> Replacement:
    return _retrieved(build, node, path, k) if (path := _path_to_a_layer(build, node, scores, k, dim)) else None


def _with_filled(values: Tensor, items: Tensor, seen: Tensor, fillers: Tensor, k: int, total: int) -> list[Tensor]:
    """The best k of `items` and `seen` together, where each of `seen` scores its first filler."""
    torch._assert_async(((seen >= 0) & (seen < total)).all(), f"{BAD_BATCH}an item to leave out is out of range")
    return _best_of(torch.cat([fillers, values], -1), torch.cat([seen, items], -1), k)


class _Overwrite(NamedTuple):
    """`scores.scatter(-1, seen, filler)`"""

    scores: fx.Node
    seen: fx.Node
    filler: fx.Node


def _items_written(build: Builder, node: fx.Node) -> fx.Node | None:
    """Of `scores[..., i] = ...`, `scores[:, items] = ...` or `scores[arange(n)[:, None], items] = ...`"""
    rows = shape_of(node)[:-1]
    if is_call(node, aten.select_scatter.default):
        if argument(node, "dim") not in (-1, len(rows)) or not isinstance(at := argument(node, "index"), int):
            return None
        return build.call(aten.full.default, [1], at, dtype=torch.int64, device=tensor_of(node).device)
    found = match(Call(aten.index_put.default, "scores", ["samples", "items"], "filler", False), node)
    if not found or len(rows) != 1 or not (items := found["items"]) or dtype_of(items) not in INDEX_TYPES:
        return None
    if (samples := found["samples"]) is None:
        return items if rank_of(items) == 1 else None
    is_by_row = shape_of(samples) == (*rows, 1) and counts_along(samples, rows[0], 2) == 0
    return items if is_by_row and shape_of(items)[:-1] in ((1,), rows) else None


def _overwrite(build: Builder, node: fx.Node) -> _Overwrite | None:
    """The node as a write of one number over a few scores in each row, however it is spelled."""
    if found := match(Call(aten.scatter.value, "scores", "dim", "seen", "filler"), node):
        fits = found["dim"] in (-1, rank_of(node) - 1) and isinstance(found["filler"], int | float)
        return _Overwrite(found["scores"], found["seen"], build.scalar(found["filler"], node)) if fits else None
    if (items := _items_written(build, node)) is None:
        return None
    if squeezed(shape_of(filler := viewed(argument(node, "src") or argument(node, "values")))):
        return None
    *rows, total = shape_of(node)
    from_the_end = build.call(aten.lt.Scalar, items, 0), build.call(aten.add.Tensor, items, total)
    seen = build.expand(build.call(aten.where.self, *from_the_end, items), (*rows, shape_of(items)[-1]))
    return _Overwrite(operand(node), seen, build.cast(build.reshape(filler, ()), dtype_of(node)))


@retrievals.rule(Call(_SELECTIONS, "scores", "k", "dim", True))
def _without_some_items(build: Builder, node: fx.Node, scores: fx.Node, k: int, dim: int) -> Replacement:
    """With n scores of a row overwritten, its best k are among those and the best k + n of all."""
    writes = list[_Overwrite]()
    while len(scores.users) == 1 and (write := _overwrite(build, scores)):
        writes.append(write)
        scores = write.scores
    if not writes or any(
        shape_of(each.seen)[:-1] != shape_of(scores)[:-1] or not rank_of(each.seen) for each in writes
    ):
        return None
    count = sum(shape_of(each.seen)[-1] for each in writes)
    if not isinstance(count, int) or not isinstance(k, int) or not 0 < count <= _MOST_LEFT_OUT:
        return None
    if (path := _path_to_a_layer(build, node, scores, k + count, dim)) is None:
        return None
    seen = build.cat([build.cast(each.seen, torch.int64) for each in writes], -1)
    fillers = build.cat([build.expand(each.filler, shape_of(each.seen)) for each in writes], -1)
    best = _retrieved(build, node, path, k + count)
    return inlined(build, _with_filled, node, VOCABULARY, (*best, seen, fillers, k, shape_of(scores)[-1]))


@retrievals.rule(Call(aten.slice.Tensor, "layer", "dim", "start", "end", 1))
def _some_items(build: Builder, node: fx.Node, layer: fx.Node, dim: int, start: object, end: object) -> Replacement:
    """linear(x, w, b)[..., i:j] -> linear(x, w[i:j], b[i:j])"""
    if not _scores_items(build, layer) or len(layer.users) > 1 or dim % rank_of(layer) != rank_of(layer) - 1:
        return None
    if not isinstance(start, int) or not isinstance(end, int):
        return None
    parts = (each and build.slice(each, 0, start, end) for each in (argument(layer, "weight"), argument(layer, "bias")))
    return build.call(aten.linear.default, operand(layer, "input"), *parts)


def _stacked_scores(build: Builder, parts: list[fx.Node]) -> fx.Node | None:
    """`stack(parts)` from one layer, if each is a reshape of the same layer's scores for other queries."""
    layers = [operand(part) if is_call(part, aten.reshape.default) else part for part in parts]
    if not all(_scores_items(build, each) and len(each.users) == 1 for each in layers):
        return None
    alike = {(argument(a, "weight"), argument(a, "bias"), shape_of(a), shape_of(b)) for a, b in zip(layers, parts)}
    if len(alike) > 1:
        return None
    queries = [build.reshape(x, (*shape_of(x)[:-1], 1, shape_of(x)[-1])) for x in map(operand, layers)]
    scores = build.call_like(layers[0], {operand(layers[0]): build.cat(queries, -2)})
    *rows, interests, items = range(rank_of(scores))
    return build.reshape(build.permute(scores, [interests, *rows, items]), (len(parts), *shape_of(parts[0])))


@retrievals.rule(Call(aten.cat.default, "parts"))
def _one_layer_for_all_interests(build: Builder, node: fx.Node, parts: list[fx.Node]) -> Replacement:
    if (stack := _stacked_scores(build, parts)) is None:
        return None
    order = range(1, rank_of(stack))
    return build.reshape(build.permute(stack, [*order[: cat_dim(node)], 0, *order[cat_dim(node) :]]), shape_of(node))


def _maximised(node: fx.Node) -> list[fx.Node]:
    """The operands of a tree of `maximum`s."""
    inner = (
        _maximised(x) if is_call(x, aten.maximum.default) and len(x.users) == 1 else [x] for x in node.all_input_nodes
    )
    return list(itertools.chain(*inner))


@retrievals.rule(Call(aten.maximum.default, when=lambda node: not any(x.target is node.target for x in node.users)))
def _chain_of_maxima(build: Builder, node: fx.Node) -> Replacement:
    return (stack := _stacked_scores(build, _maximised(node))) and build.call(aten.amax.default, stack, [0], False)
