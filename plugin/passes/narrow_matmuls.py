"""Matrix products in a 16-bit type. All else stays fp32, so masks of -1e9, sums and normalisation keep their range."""

from typing import Any

import torch
from torch import Tensor, fx

from recexport.ir.graph import Graph
from recexport.ir.matmuls import PRODUCTS
from recexport.ir.nodes import aten_name, value

aten = torch.ops.aten
NARROW_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def _is_fp32(node: Any) -> bool:
    return isinstance(value(node), Tensor) and value(node).dtype == torch.float32


def narrow_matmuls(graph: Graph, dtype: torch.dtype) -> int:
    """Ran matrix products in a 16-bit type."""
    products = [node for node in graph.nodes if aten_name(node) in PRODUCTS and _is_fp32(node)]
    for node in products:
        narrow = {
            operand: graph.call(node, aten._to_copy.default, operand, dtype=dtype)
            for operand in filter(_is_fp32, node.all_input_nodes)
        }
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg, narrow=narrow: narrow.get(arg, arg))  # type: ignore[misc]
        product = graph.call(node, node.target, *args, **kwargs)
        node.replace_all_uses_with(graph.call(node, aten._to_copy.default, product, dtype=torch.float32))
        graph.module.graph.erase_node(node)
    return len(products)
