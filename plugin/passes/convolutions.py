"""Convolutions that keep clear of cuDNN's TF32. torch allows that by default, by a flag of the whole process."""

import operator

import torch
from torch import fx

from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, aten_name, dtype_of, operand, rank_of, shape_of, tensor_of
from recexport.passes.narrow_matmuls import compute_in

aten = torch.ops.aten
_TRANSPOSED = {f"conv_transpose{rank}d" for rank in (1, 2, 3)}
_CONVOLUTIONS = {"convolution", "conv1d", "conv2d", "conv3d", *_TRANSPOSED}


def is_convolution(node: fx.Node) -> bool:
    return aten_name(node) in _CONVOLUTIONS


def _windows(graph: Graph, node: fx.Node) -> fx.Node:
    """[..., channels, *places, *taps]: the values under the filter at each of its places."""
    x, taps = operand(node), shape_of(operand(node, "weight"))[2:]
    rank, device = len(taps), tensor_of(x).device
    given = (argument(node, name) for name in ("stride", "padding", "dilation"))
    strides, padding, dilations = (each * rank if len(each) == 1 else each for each in given)
    reaches = [(count - 1) * dilation for count, dilation in zip(taps, dilations)]
    margins = [0] * 2 * rank  # before and after, from the last dimension on
    if padding == "same":
        margins = [margin for reach in reaches[::-1] for margin in (reach // 2, reach - reach // 2)]
    elif padding != "valid":
        margins = [margin for margin in padding[::-1] for _ in range(2)]
    x = graph.call(node, aten.constant_pad_nd.default, x, margins) if any(margins) else x

    def along(dim: int, count: fx.Node | int, step: int) -> fx.Node:
        numbers = graph.call(node, aten.mul.Tensor, graph.call(node, aten.arange.default, count, device=device), step)
        return graph.call(node, aten.view.default, numbers, [count, *[1] * (2 * rank - dim - 1)])

    indices: list[fx.Node | None] = [None] * (rank_of(x) - rank)
    for dim, (stride, reach, dilation) in enumerate(zip(strides, reaches, dilations)):
        if not isinstance(places := shape_of(node)[dim - rank], int):
            places = graph.call(node, aten.sym_size.int, x, len(indices))
            for function, number in ((operator.sub, reach + 1), (operator.floordiv, stride), (operator.add, 1)):
                places = graph.call(node, function, places, number)
        both = along(dim, places, stride), along(rank + dim, taps[dim], dilation)
        indices.append(graph.call(node, aten.add.Tensor, *both))
    return graph.call(node, aten.index.Tensor, x, indices)


def _as_product(graph: Graph, node: fx.Node) -> fx.Node:
    """im2col: each window is a row, by which the filters are multiplied."""
    weight, bias, groups = operand(node, "weight"), argument(node, "bias"), argument(node, "groups")
    rank, filters = rank_of(weight) - 2, graph.call(node, aten.flatten.using_ints, weight, 1)
    rows = graph.call(node, aten.movedim.int, _windows(graph, node), -2 * rank - 1, -rank - 1)
    rows = graph.call(node, aten.clone.default, rows, memory_format=torch.contiguous_format)
    rows = graph.call(node, aten.flatten.using_ints, rows, -rank - 1)
    if groups == 1:
        result = graph.call(node, aten.linear.default, rows, filters, bias)
    else:
        outputs, depth = shape_of(filters)
        rows = graph.call(node, aten.unflatten.int, rows, -1, [groups, 1, depth])
        filters = graph.call(node, aten.unflatten.int, filters, 0, [groups, outputs // groups])
        sums = graph.call(node, aten.sum.dim_IntList, graph.call(node, aten.mul.Tensor, rows, filters), [-1])
        result = graph.call(node, aten.flatten.using_ints, sums, -2)
        result = result if bias is None else graph.call(node, aten.add.Tensor, result, bias)
    result = graph.call(node, aten.movedim.int, result, -1, -rank - 1)
    return graph.call(node, aten.clone.default, result, memory_format=torch.contiguous_format)


def convolutions_as_products(graph: Graph) -> int:
    """Wrote fp32 convolutions as matrix products. A transposed one, or one whose filter varies in size, is in fp64."""
    found = [node for node in graph.nodes if is_convolution(node) and dtype_of(node) == torch.float32]
    for node in found:
        is_fixed = all(isinstance(size, int) for size in shape_of(operand(node, "weight")))
        if aten_name(node) in _TRANSPOSED or argument(node, "transposed") or not is_fixed:
            compute_in(graph, node, torch.float64)
        else:
            node.replace_all_uses_with(_as_product(graph, node))
            graph.module.graph.erase_node(node)
    count = len(found)
    for branch in graph.module.children():  # of torch.cond
        if isinstance(branch, fx.GraphModule):
            count += convolutions_as_products(Graph(branch, {}))
            branch.recompile()
    return count
