"""The best of a linear layer's results are found without storing them, and a few of a few need no indices."""

import operator

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.loops import product
from recexport.ir.nodes import argument, dtype_of, is_call, is_tensor, operand, outputs_of, rank_of, shape_of, tensor_of
from recexport.ir.patterns import Call, Miss, Replacement, Rules
from recexport.ir.views import squeezed, symbolic_dims
from recexport.ops import fused

aten = torch.ops.aten
top_k = Rules("top_k", "Fused a top-k into the product before it, or into a region.")
_LEAST_ITEMS, _MOST_DEPTH = 4096, 1 << 14
_RISING = (aten.sigmoid.default, aten.tanh.default, aten.exp.default)
_MOST_KEPT, _MOST_COMPARISONS = 64, 2048


def _scales_every_item(node: fx.Node) -> bool:
    """As a temperature does."""
    if not is_call(node, aten.mul.Tensor, aten.div.Tensor) or not is_tensor(node.args[0]):
        return False
    by = node.args[1]
    return isinstance(by, int | float) or (is_tensor(by) and not squeezed(shape_of(by)) and rank_of(by) < 2)


@top_k.rule(Call(aten.topk.default, "scores", "k", "dim", True))
def _of_a_layer(build: Builder, node: fx.Node, scores: fx.Node, k: object, dim: int) -> Replacement:
    between, layer = [], scores
    while is_call(layer, aten.reshape.default, *_RISING) or _scales_every_item(layer):
        between.append(layer)
        layer = operand(layer)
    rising = [each for each in between if is_call(each, *_RISING)]
    scalings = list(filter(_scales_every_item, between))
    if dtype_of(scores) != torch.float32 or (rising and scalings and max(scalings) > min(rising)):
        return None
    if not is_call(layer, aten.linear.default) or dtype_of(layer) != torch.float32 or not tensor_of(layer).is_cpu:
        return None
    x, weight, bias = (argument(layer, name) for name in ("input", "weight", "bias"))
    if (
        dim % rank_of(scores) != rank_of(scores) - 1
        or shape_of(scores)[-1:] != shape_of(weight)[:1]
        or x in build.constants
    ):
        return None
    if not build.constants.issuperset(filter(None, (weight, bias))) or (
        bias and shape_of(bias) != shape_of(weight)[:1]
    ):
        return None
    items, depth = shape_of(weight)
    if not isinstance(k, int) or not 0 < 16 * k <= items or items < _LEAST_ITEMS or not 0 < depth <= _MOST_DEPTH:
        return None
    if bias and not all(build.constants.issuperset(each.all_input_nodes[1:]) for each in scalings):
        return None
    if any(len(each.users) > 1 for each in (*between, layer)):
        raise Miss("its scores are used elsewhere too")
    for each in scalings:
        x, bias = (part and build.call(each.target, part, each.args[1]) for part in (x, bias))
    rows, shape = build.reshape(x, (product(shape_of(x)[:-1]), depth)), (*shape_of(scores)[:-1], k)

    def results() -> list[torch.Tensor]:
        return [build.graph.fake(tensor_of(x), (shape_of(rows)[0], k), each) for each in (torch.float32, torch.int64)]

    best = build.define_several(fused.retrieval, (rows, weight, bias, k), results)
    values, indices = (build.reshape(build.call(operator.getitem, best, at), shape) for at in range(2))
    for each in reversed(rising):
        values = build.call(each.target, values)
    return [values, indices]


@top_k.rule(Call(aten.topk.default, "x", "k", "dim", True, True))
def _values_alone(build: Builder, node: fx.Node, x: fx.Node, k: object, dim: int) -> Replacement:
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
