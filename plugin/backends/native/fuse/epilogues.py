"""A linear layer adds and rectifies while its result is still in registers."""

from typing import Any

import torch

from recexport.ir.graph import Graph
from recexport.ir.nodes import is_call, retarget, shape_of, value
from recexport.ops import fused

aten = torch.ops.aten


def _is_open(layer: Any, user: Any) -> bool:
    """Whether `user` alone reads a layer that has not rectified, and keeps its shape and type."""
    if not is_call(layer, fused.linear) or list(layer.users) != [user] or layer.args[4]:
        return False
    return shape_of(layer) == shape_of(user) and value(layer).dtype == value(user).dtype


def _fuse(node: Any) -> bool:
    if node.target is aten.relu.default and _is_open(node.args[0], node):
        retarget(node, fused.linear, *node.args[0].args[:4], True, node.args[0].args[5])
        return True
    if node.target is aten.add.Tensor and not node.kwargs and len(node.all_input_nodes) == 2:
        for layer, other in (node.args, node.args[::-1]):
            if _is_open(layer, node) and layer.args[3] is None and isinstance(value(other), torch.Tensor):
                retarget(node, fused.linear, *layer.args[:3], other, *layer.args[4:])
                return True
    return False


def fuse_epilogues(graph: Graph) -> int:
    """Fused a ReLU or an addition into the linear layer before it."""
    return sum(map(_fuse, graph.calls(aten.relu.default, aten.add.Tensor)))
