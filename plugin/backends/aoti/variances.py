"""Variances in float64, as eager sums them on a CPU. Inductor's float32 squares overflow for values such as 1e18."""

import functools
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from recexport.ir.graph import Graph
from recexport.ir.nodes import operand, tensor_of

aten = torch.ops.aten
_VARIANCES = {
    getattr(packet, overload)
    for packet in (aten.var, aten.std, aten.var_mean, aten.std_mean)
    for overload in ("default", "dim", "correction")
}


def _is_widened(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in (torch.float32, torch.bfloat16)


def _in_float64(target: OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not _is_widened(x):
        return NotImplemented
    return tree_map(lambda result: result.to(x.dtype), target(x.double(), *args, **kwargs))


def with_wide_variances(graph: Graph) -> Graph:
    parts = (part for part in graph.module.modules() if isinstance(part, fx.GraphModule))
    variances = (node for part in parts for node in part.graph.nodes if node.target in _VARIANCES)
    if not any(_is_widened(tensor_of(operand(node))) for node in variances):
        return graph
    return graph.decomposed({target: functools.partial(_in_float64, target) for target in _VARIANCES})
