"""Matrix products of 16-bit factors. All else stays fp32, so masks of -1e9, sums and normalisation keep their range."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, fx

from recexport.ir.graph import Graph
from recexport.ir.matmuls import PRODUCTS
from recexport.ir.nodes import argument, arguments, aten_name, is_call, operand, rank_of, shape_of, tensor_of, value

aten = torch.ops.aten
NARROW_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def _is_fp32(node: Any) -> bool:
    return isinstance(value(node), Tensor) and value(node).dtype == torch.float32


def compute_in(graph: Graph, node: fx.Node, dtype: torch.dtype) -> None:
    """Cast an fp32 call's operands to `dtype`, and its result back."""
    cast = {
        each: graph.call(node, aten._to_copy.default, each, dtype=dtype)
        for each in filter(_is_fp32, node.all_input_nodes)
    }
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: cast.get(arg, arg))  # type: ignore[misc]
    result = graph.call(node, node.target, *args, **kwargs)
    node.replace_all_uses_with(graph.call(node, aten._to_copy.default, result, dtype=torch.float32))
    graph.module.graph.erase_node(node)


def _narrow_for_cublas(graph: Graph, node: fx.Node, dtype: torch.dtype) -> bool:
    """Ask cuBLAS for an fp32 result. It may round partial sums to the result's type, and by default does.

    AOTInductor can ask that only of a product with one matrix, so a batched product stays in fp32.
    """
    if is_call(node, aten.linear.default, aten.matmul.default, aten.mm.default):
        x, matrix, addend = operand(node), list(arguments(node).values())[1], argument(node, "bias")
    elif is_call(node, aten.addmm.default) and argument(node, "alpha") == argument(node, "beta") == 1:
        x, matrix, addend = operand(node, "mat1"), operand(node, "mat2"), operand(node)
    else:
        return False
    if rank_of(matrix) != 2 or not isinstance(depth := shape_of(x)[-1], int) or not depth:
        return False
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability(tensor_of(node).device) < (8, 0):
        return False  # such a GPU has no bf16
    rows, matrix = (graph.call(node, aten._to_copy.default, each, dtype=dtype) for each in (x, matrix))
    matrix = graph.call(node, aten.t.default, matrix) if is_call(node, aten.linear.default) else matrix
    rows = rows if rank_of(x) == 2 else graph.call(node, aten.reshape.default, rows, [-1, depth])
    result = graph.call(node, aten.mm.dtype, rows, matrix, torch.float32)
    if rank_of(x) != 2:
        sizes = [*((x, dim) for dim in range(rank_of(x) - 1)), (matrix, 1)]
        result = graph.call(node, aten.view.default, result, [graph.call(node, aten.sym_size.int, *at) for at in sizes])
    node.replace_all_uses_with(result if addend is None else graph.call(node, aten.add.Tensor, result, addend))
    graph.module.graph.erase_node(node)
    return True


def narrow_matmuls(graph: Graph, dtype: torch.dtype, spared: Container[fx.Node] = ()) -> int:
    """Ran matrix products in a 16-bit type."""
    count = 0
    for node in [node for node in graph.nodes if aten_name(node) in PRODUCTS and _is_fp32(node) and node not in spared]:
        if tensor_of(node).is_cuda:
            count += _narrow_for_cublas(graph, node, dtype)
        else:
            compute_in(graph, node, dtype)
            count += 1
    return count
