"""One spelling for each thing that the later passes and the kernels know."""

import operator
from typing import Any

import torch
from torch import fx

from recexport.ir.constants import constants
from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, is_call, retarget, shape_of, value
from recexport.ops import fused

aten = torch.ops.aten


def _piece(node: Any) -> bool:
    """One result of an operator with several."""
    whole, index = node.args
    source = whole.args[0]
    if is_call(whole, aten.split_with_sizes.default, aten.split.Tensor):
        dim, sizes = argument(whole, "dim"), whole.args[1]
        sizes = sizes if isinstance(sizes, list | tuple) else [sizes] * (index + 1)
        if not all(isinstance(size, int) for size in sizes):
            return False
        retarget(node, aten.slice.Tensor, source, dim, sum(sizes[:index]), sum(sizes[: index + 1]))
    elif is_call(whole, aten.unbind.int):
        retarget(node, aten.select.int, source, argument(whole, "dim"), index)
    elif is_call(whole, aten.native_layer_norm.default) and index == 0:
        retarget(node, aten.layer_norm.default, *whole.args)
    elif is_call(whole, aten._scaled_dot_product_flash_attention_for_cpu.default) and index == 0:
        options = (
            whole.kwargs.get("attn_mask"),
            argument(whole, "dropout_p"),
            argument(whole, "is_causal"),
        )
        retarget(node, aten.scaled_dot_product_attention.default, *whole.args[:3], *options)
        node.kwargs = {"scale": whole.kwargs.get("scale")}
    elif is_call(whole, aten.max.dim, aten.min.dim) and index == 0:
        target = aten.amax.default if whole.target is aten.max.dim else aten.amin.default
        retarget(node, target, source, [whole.args[1]], argument(whole, "keepdim"))
    else:
        return False
    return True


def _is_fp32(node: Any) -> bool:
    """torch normalises 16-bit values in fp32 inside one kernel, which separate steps would not."""
    return value(node).dtype == torch.float32


def _by_channel(graph: Graph, node: Any, vector: fx.Node) -> fx.Node:
    return graph.call(node, aten.reshape.default, vector, [-1] + [1] * (value(node).dim() - 2))


def _batch_norm(graph: Graph, node: Any) -> None:
    x, weight, bias, mean, variance, _, eps = node.args[0].args
    scale = graph.call(node, aten.rsqrt.default, graph.call(node, aten.add.Tensor, variance, eps))
    scale = scale if weight is None else graph.call(node, aten.mul.Tensor, scale, weight)
    centred = graph.call(node, aten.sub.Tensor, x, _by_channel(graph, node, mean))
    if bias is None:
        retarget(node, aten.mul.Tensor, centred, _by_channel(graph, node, scale))
    else:
        retarget(node, aten.addcmul.default, _by_channel(graph, node, bias), centred, _by_channel(graph, node, scale))


def _linear(graph: Graph, node: Any, fixed: set[fx.Node]) -> bool:
    if node.target is aten.linear.default:
        (x, weight), addend = node.args[:2], argument(node, "bias")
    else:
        (x, weight), addend = node.args[-2:], node.args[0] if node.target is aten.addmm.default else None
    if weight not in fixed or x in fixed or value(weight).dim() != 2 or value(x).dim() < 2:
        return False
    if node.target is aten.addmm.default and node.kwargs:
        return False
    if node.target is not aten.linear.default:
        weight = graph.call(node, aten.t.default, weight)
    is_bias = addend in fixed and shape_of(addend) == shape_of(weight)[:1]
    retarget(node, fused.linear, x, weight, addend if is_bias else None, None if is_bias else addend, False, None)
    return True


def _respelled(graph: Graph, node: Any, fixed: set[fx.Node]) -> bool:
    args = node.args
    if is_call(node, aten.linear.default, aten.addmm.default, aten.mm.default, aten.matmul.default):
        return _linear(graph, node, fixed)
    if node.target is operator.getitem and is_call(args[0], aten._native_batch_norm_legit_no_training.default):
        if fits := args[1] == 0 and _is_fp32(node):
            _batch_norm(graph, node)
        return fits
    if node.target is operator.getitem:
        return args[0].op == "call_function" and bool(args[0].args) and _piece(node)
    if node.target is aten.dropout.default and not (args[1] and args[2]):
        retarget(node, aten.alias.default, args[0])
    elif node.target is aten.t.default and value(node).dim() == 2:
        retarget(node, aten.transpose.int, args[0], 0, 1)
    elif node.target is aten.prelu.default and value(node).dim() >= 2:
        retarget(node, aten._prelu_kernel.default, args[0], _by_channel(graph, node, args[1]))
    elif node.target is aten.stack.default:
        dim = argument(node, "dim") % value(node).dim()
        retarget(node, aten.cat.default, [graph.call(node, aten.unsqueeze.default, part, dim) for part in args[0]], dim)
    elif is_call(node, aten.concat.default, aten.concatenate.default):
        retarget(node, aten.cat.default, args[0], argument(node, "dim"))
    elif (
        node.target is aten.linalg_vector_norm.default
        and _is_fp32(args[0])
        and argument(node, "ord") == 2
        and len(args) > 2
        and args[2]
    ):
        squares = graph.call(node, aten.mul.Tensor, args[0], args[0])
        total = graph.call(
            node,
            aten.sum.dim_IntList,
            squares,
            args[2],
            argument(node, "keepdim"),
            dtype=node.kwargs.get("dtype"),
        )
        retarget(node, aten.sqrt.default, total)
    else:
        return False
    return True


def canonical(graph: Graph) -> int:
    """Respelled linear layers, splits and normalisations in the forms that the kernels take."""
    fixed = constants(graph)
    return sum(
        _respelled(graph, node, fixed) for node in graph.nodes if node.op == "call_function" and node not in fixed
    )
