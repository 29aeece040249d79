"""A product that is only summed is never stored."""

from typing import Any

import torch

from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, is_call, retarget, value
from recexport.ir.rows import reduced_dims
from recexport.ops import fused

aten = torch.ops.aten


def sum_products(graph: Graph) -> int:
    """Fused a product into the sum that follows it."""
    count = 0
    for node in graph.calls(aten.sum.dim_IntList):
        product: Any = node.args[0]
        if not is_call(product, aten.mul.Tensor) or len(product.users) != 1 or not value(product).dim():
            continue
        if all(getattr(value(factor), "dtype", None) == value(node).dtype for factor in product.args):
            retarget(node, fused.sum_product, *product.args, reduced_dims(node), argument(node, "keepdim"))
            count += 1
    return count
