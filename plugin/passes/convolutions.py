"""Convolutions that keep clear of cuDNN's TF32. torch allows that by default, by a flag of the whole process."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.graph import Graph
from recexport.ir.inlining import Vocabulary, inlined
from recexport.ir.nodes import argument, aten_name, dtype_of, operand, shape_of
from recexport.passes.narrow_matmuls import compute_in

aten = torch.ops.aten
_TRANSPOSED = {f"conv_transpose{rank}d" for rank in (1, 2, 3)}
_CONVOLUTIONS = {"convolution", "conv1d", "conv2d", "conv3d", *_TRANSPOSED}
_ANY_OPERATOR = Vocabulary(lambda target: True, most_calls=100)


def is_convolution(node: fx.Node) -> bool:
    return aten_name(node) in _CONVOLUTIONS


def _windows(
    x: Tensor, taps: Sequence[int], strides: list[int], padding: list[int] | str, dilations: list[int]
) -> Tensor:
    """[..., channels, *places, *taps]: the values under the filter at each of its places."""
    rank = len(taps)
    strides, dilations = (each * rank if len(each) == 1 else each for each in (strides, dilations))
    reaches = [(count - 1) * dilation for count, dilation in zip(taps, dilations)]
    margins = [0] * 2 * rank  # before and after, from the last dimension on
    if padding == "same":
        margins = [margin for reach in reaches[::-1] for margin in (reach // 2, reach - reach // 2)]
    elif not isinstance(padding, str):
        margins = [margin for margin in padding[::-1] for _ in range(2 * rank // len(padding))]
    x = torch.constant_pad_nd(x, margins) if any(margins) else x

    def along(dim: int, count: int, step: int) -> Tensor:
        return (torch.arange(count, device=x.device) * step).reshape(count, *[1] * (2 * rank - dim - 1))

    indices = [
        along(dim, (length - reach - 1) // stride + 1, stride) + along(rank + dim, taps[dim], dilation)
        for dim, (length, stride, reach, dilation) in enumerate(zip(x.shape[-rank:], strides, reaches, dilations))
    ]
    return aten.index.Tensor(x, [*[None] * (x.dim() - rank), *indices])


def _as_product(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, *steps: Any) -> Tensor:
    """im2col: each window is a row, by which the filters are multiplied."""
    rank, filters = weight.dim() - 2, weight.flatten(1)
    rows = _windows(x, weight.shape[2:], *steps).movedim(-2 * rank - 1, -rank - 1)
    rows = rows.clone(memory_format=torch.contiguous_format).flatten(-rank - 1)
    if groups == 1:
        result = torch.nn.functional.linear(rows, filters, bias)
    else:
        outputs, depth = filters.shape
        terms = rows.unflatten(-1, [groups, 1, depth]) * filters.unflatten(0, [groups, outputs // groups])
        result = terms.sum(-1).flatten(-2) if bias is None else terms.sum(-1).flatten(-2) + bias
    return result.movedim(-1, -rank - 1).clone(memory_format=torch.contiguous_format)


def convolutions_as_products(graph: Graph) -> int:
    """Wrote fp32 convolutions as matrix products. A transposed one, or one whose filter varies in size, is in fp64."""
    found = [node for node in graph.nodes if is_convolution(node) and dtype_of(node) == torch.float32]
    for node in found:
        is_fixed = all(isinstance(size, int) for size in shape_of(operand(node, "weight")))
        if is_fixed and aten_name(node) not in _TRANSPOSED and not argument(node, "transposed"):
            (build := Builder(graph)).visit(node)
            given = [
                argument(node, name) for name in ("input", "weight", "bias", "groups", "stride", "padding", "dilation")
            ]
            with contextlib.suppress(CannotBuild):
                product = inlined(build, _as_product, node, _ANY_OPERATOR, given)
                assert isinstance(product, fx.Node)
                node.replace_all_uses_with(product)
                graph.module.graph.erase_node(node)
                continue
        compute_in(graph, node, torch.float64)
    count = len(found)
    for branch in graph.module.children():  # of torch.cond
        if isinstance(branch, fx.GraphModule):
            count += convolutions_as_products(Graph(branch, {}))
            branch.recompile()
    return count
