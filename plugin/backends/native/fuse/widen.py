"""A model in bfloat16 or float16 is computed in float32, which the kernels have, and rounded once at its results."""

import operator

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, dtype_of, is_call, is_tensor, tensor_of, value
from recexport.ir.patterns import note_miss
from recexport.ir.rows import MATMULS
from recexport.ops.lookup import LOOKUPS

aten = torch.ops.aten
_NARROW = (torch.bfloat16, torch.float16)
_PRODUCTS = (aten.linear.default, aten.scaled_dot_product_attention.default, *MATMULS)
_READ_THE_BITS = (aten.view.dtype, aten.nextafter.default)


def _is_narrow(node: fx.Node) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.dtype in _NARROW for leaf in pytree.tree_leaves(value(node)))


def _only_rounds(node: fx.Node) -> bool:
    """Whether it is a cast that is only cast again, which the model must want for its rounding."""
    return is_call(node, aten._to_copy.default) and all(is_call(user, aten._to_copy.default) for user in node.users)


def widen(graph: Graph) -> int:
    """Computed 16-bit layers in float32."""
    if not any(_is_narrow(node) and tensor_of(node).is_cpu for node in graph.calls(*_PRODUCTS)):
        return 0
    narrow = {node: None for node in graph.nodes[:-1] if _is_narrow(node) and not _only_rounds(node)}
    for node in graph.nodes[:-1]:
        is_known = getattr(node.target, "namespace", None) in ("aten", "recexport") or node.target is operator.getitem
        is_opaque = node.op == "call_function" and (not is_known or is_call(node, *_READ_THE_BITS))
        if is_opaque and not narrow.keys().isdisjoint([node, *node.all_input_nodes]):
            note_miss(node, widen.__name__, "it may depend on the type")
            return 0
    types = [dtype_of(result) if is_tensor(result) else None for result in graph.results]
    first = next(node for node in graph.nodes if node.op != "placeholder")

    def wide(given: object) -> object:
        if isinstance(given, Tensor) and given.dtype in _NARROW:
            return graph.fake(given, given.shape, torch.float32)
        return torch.float32 if isinstance(given, torch.dtype) and given in _NARROW else given

    for node in narrow:
        if node.op == "placeholder":
            users = [user for user in node.users if not (is_call(user, *LOOKUPS) and node in argument(user, "storage"))]
            cast = graph.call(first, aten._to_copy.default, node, dtype=torch.float32)
            for user in users:
                user.replace_input_with(node, cast)
        else:
            node.args, node.kwargs = pytree.tree_map(wide, (node.args, dict(node.kwargs)))
            node.meta["val"] = pytree.tree_map(wide, value(node))
    results = zip(graph.results, types)
    graph.output.args = (
        tuple(
            graph.call(graph.output, aten._to_copy.default, x, dtype=dtype) if dtype in _NARROW else x
            for x, dtype in results
        ),
    )
    return len(narrow)
