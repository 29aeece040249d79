"""Fusing a top-k, or the first k of a sort, into the linear layer that scores the items, or into a region.

A sort's ties come out in eager's order. torch leaves the order of a `topk`'s ties open, and once it is fused into its
layer they go to the earlier item.
"""

import math
import operator

import torch
from torch import Tensor, fx

from recexport.backends.native.fuse.decompose import VOCABULARY
from recexport.ir.builder import Builder
from recexport.ir.graph import Graph
from recexport.ir.inlining import inlined
from recexport.ir.loops import product
from recexport.ir.nodes import argument, dtype_of, is_call, is_tensor, operand, outputs_of, rank_of, shape_of, tensor_of
from recexport.ir.patterns import Call, Miss, Replacement, Rules
from recexport.ir.views import squeezed, symbolic_dims
from recexport.ops import fused
from recexport.ops.checks import BAD_BATCH

aten = torch.ops.aten
_sorts, _selections = Rules("top_k"), Rules("top_k")
_SORTS = (aten.sort.default, aten.sort.stable, aten.argsort.default, aten.argsort.stable)
_SELECTIONS = (aten.topk.default, fused.first_sorted)
_LEAST_ITEMS, _MOST_DEPTH, _MOST_LEFT_OUT = 4096, 1 << 14, 512
_RISING = (aten.sigmoid.default, aten.tanh.default, aten.exp.default)
_MOST_KEPT, _MOST_COMPARISONS = 64, 2048


def _scales_every_item(node: fx.Node) -> bool:
    """Whether it multiplies or divides all scores by one number, as a temperature does."""
    if not is_call(node, aten.mul.Tensor, aten.div.Tensor) or not is_tensor(node.args[0]):
        return False
    by = node.args[1]
    return isinstance(by, int | float) or (is_tensor(by) and not squeezed(shape_of(by)) and rank_of(by) < 2)


def _scores_items(build: Builder, layer: fx.Node) -> bool:
    if not is_call(layer, aten.linear.default) or dtype_of(layer) != torch.float32 or not tensor_of(layer).is_cpu:
        return False
    weight, bias = argument(layer, "weight"), argument(layer, "bias")
    if layer in build.constants or not build.constants.issuperset(filter(None, (weight, bias))) or rank_of(weight) != 2:
        return False
    items, depth = shape_of(weight)
    return items >= _LEAST_ITEMS and 0 < depth <= _MOST_DEPTH and (not bias or shape_of(bias) == (items,))


def _path_to_a_layer(build: Builder, node: fx.Node, scores: fx.Node, k: object, dim: int) -> list[fx.Node] | None:
    """The nodes from the scores back to their layer, if `node` can find the best k without them."""
    # A rising function makes ties where it saturates, which the order of its operand would break.
    path, rising = [scores], _RISING if node.target is aten.topk.default else ()
    while is_call(path[-1], aten.reshape.default, *rising) or _scales_every_item(path[-1]):
        path.append(operand(path[-1]))
    if dtype_of(scores) != torch.float32 or not _scores_items(build, path[-1]):
        return None
    items, scalings = shape_of(path[-1])[-1], list(filter(_scales_every_item, path))
    if dim % rank_of(scores) != rank_of(scores) - 1 or shape_of(scores)[-1] != items:
        return None
    if not isinstance(k, int) or not 0 < 16 * k <= items:
        return None
    # A scale goes into the layer, since it may be negative, and a rising function after the choice.
    if any(is_call(each, *_RISING) and each < scaling for each in path for scaling in scalings):
        return None
    if argument(path[-1], "bias") and not all(build.constants.issuperset(x.all_input_nodes[1:]) for x in scalings):
        return None
    if any(len(each.users) > 1 for each in path):
        raise Miss("its scores are used elsewhere too")
    if argument(node, "stable") is False and 1 in outputs_of(node):
        raise Miss("without stable=True, the order of its ties depends on every score")
    return path


def _retrieved(build: Builder, path: list[fx.Node], k: int) -> list[fx.Node]:
    """The best k scores of `path`, and their indices, by one `retrieval`."""
    x, weight, bias = (argument(path[-1], name) for name in ("input", "weight", "bias"))
    for each in filter(_scales_every_item, path):
        x, bias = (part and build.call_like(each, {operand(each): part}) for part in (x, bias))
    rows, shape = build.reshape(x, (product(shape_of(x)[:-1]), shape_of(x)[-1])), (*shape_of(path[0])[:-1], k)

    def results() -> list[torch.Tensor]:
        return [build.graph.fake(tensor_of(x), (shape_of(rows)[0], k), each) for each in (torch.float32, torch.int64)]

    best = build.define_several(fused.retrieval, (rows, weight, bias, k), results)
    values, indices = (build.reshape(build.call(operator.getitem, best, at), shape) for at in range(2))
    for each in reversed(path):
        values = build.call_like(each, {operand(each): values}) if is_call(each, *_RISING) else values
    return [values, indices]


@_selections.rule(Call(_SELECTIONS, "scores", "k", "dim", True))
def _of_a_layer(build: Builder, node: fx.Node, scores: fx.Node, k: int, dim: int) -> Replacement:
    return _retrieved(build, path, k) if (path := _path_to_a_layer(build, node, scores, k, dim)) else None


def _with_filled(values: Tensor, items: Tensor, seen: Tensor, filler: float, k: int, total: int) -> list[Tensor]:
    """The best k of `items` and `seen` together, where each of `seen` scores `filler`. Ties go to the earlier item."""
    torch._assert_async(((seen >= 0) & (seen < total)).all(), f"{BAD_BATCH}an item to leave out is out of range")
    scores = torch.cat([torch.full_like(seen, filler, dtype=values.dtype), values], -1)
    items, order = torch.cat([seen.long(), items], -1).sort(stable=True)
    # An item counts once, and its first entry is that of `seen`. The others go last, with the lowest score.
    repeats = items == torch.cat([torch.full_like(items[..., :1], -1), items[..., :-1]], -1)
    scores = scores.gather(-1, order).masked_fill(repeats, -math.inf)
    order = repeats.sort(stable=True)[1]
    scores, best = scores.gather(-1, order).sort(stable=True, descending=True)
    return [scores[..., :k], items.gather(-1, order.gather(-1, best[..., :k]))]


@_selections.rule(Call(_SELECTIONS, Call(aten.scatter.value, "scores", "along", "seen", "filler"), "k", "dim", True))
def _without_some_items(
    build: Builder, node: fx.Node, scores: fx.Node, along: int, seen: fx.Node, filler: object, k: int, dim: int
) -> Replacement:
    """`scores.scatter(dim, seen, filler).topk(k)`: with n items seen, the result is among the best k + n of all."""
    count, rank = shape_of(seen)[-1] if rank_of(seen) else 0, rank_of(scores)
    if not isinstance(filler, int | float) or len(operand(node).users) > 1:
        return None
    if not isinstance(count, int) or not isinstance(k, int) or not 0 < count <= _MOST_LEFT_OUT:
        return None
    if (along - dim) % rank or shape_of(seen)[:-1] != shape_of(scores)[:-1]:
        return None
    if (path := _path_to_a_layer(build, node, scores, k + count, dim)) is None:
        return None
    best = _retrieved(build, path, k + count)
    return inlined(build, _with_filled, node, VOCABULARY, (*best, seen, filler, k, shape_of(scores)[-1]))


@_selections.rule(Call(aten.slice.Tensor, "layer", "dim", "start", "end", 1))
def _some_items(build: Builder, node: fx.Node, layer: fx.Node, dim: int, start: object, end: object) -> Replacement:
    """linear(x, w, b)[..., i:j] -> linear(x, w[i:j], b[i:j])"""
    if not _scores_items(build, layer) or len(layer.users) > 1 or dim % rank_of(layer) != rank_of(layer) - 1:
        return None
    if not isinstance(start, int) or not isinstance(end, int):
        return None
    parts = (each and build.slice(each, 0, start, end) for each in (argument(layer, "weight"), argument(layer, "bias")))
    return build.call(aten.linear.default, operand(layer, "input"), *parts)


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
    return _sorts(graph) + _selections(graph)
