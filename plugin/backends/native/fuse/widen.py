"""Computes a model that has 16-bit matrix products in float32, and rounds once, at its results.

Regions and packed products exist only for float32. Any other 16-bit operator is a whole-tensor call, which rounds as
eager does.
"""

import operator

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from recexport.ir.axes.table import MATMULS
from recexport.ir.formulas import COMPARISONS
from recexport.ir.graph import Graph
from recexport.ir.nodes import (
    argument,
    arguments,
    aten_name,
    dtype_of,
    is_call,
    is_tensor,
    operand,
    tensor_of,
    value,
)
from recexport.ir.patterns import note_miss
from recexport.ops.lookup import LOOKUPS

aten = torch.ops.aten
_NARROW = (torch.bfloat16, torch.float16)
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_PRODUCTS = (aten.linear.default, aten.scaled_dot_product_attention.default, *MATMULS)
_READ_THE_BITS = (aten.view.dtype, aten.nextafter.default)


def _is_narrow(node: fx.Node) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.dtype in _NARROW for leaf in pytree.tree_leaves(value(node)))


def _only_rounds(node: fx.Node) -> bool:
    """Whether it is the first cast of `x.half().float()`. The model asks for that rounding, so it stays."""
    return is_call(node, aten._to_copy.default) and all(is_call(user, aten._to_copy.default) for user in node.users)


def _keep_exact_steps(graph: Graph, node: fx.Node, dtype: torch.dtype) -> None:
    """Round to `dtype` before a step function, such as `x == 0.1` or `x.long()`, where the last bit decides."""
    if is_call(node, aten.nan_to_num.default):
        x, nan, most, least = arguments(node).values()
        limits = torch.finfo(dtype)
        node.args, node.kwargs = (
            (x, nan, limits.max if most is None else most, limits.min if least is None else least),
            {},
        )
    is_stepped = is_call(node, aten._to_copy.default) and dtype_of(node) in _INTEGERS
    if aten_name(node) in COMPARISONS and isinstance(number := node.args[1], int | float):
        node.update_arg(1, rounded := torch.tensor(float(number), device="cpu").to(dtype).item())
        is_stepped = rounded != number
    if is_stepped:
        narrow = graph.call(node, aten._to_copy.default, operand(node), dtype=dtype)
        node.update_arg(0, graph.call(node, aten._to_copy.default, narrow, dtype=torch.float32))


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
    readers = {
        node: dtype_of(x) for x in filter(is_tensor, narrow) for node in x.users if node.args and node.args[0] is x
    }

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
    for node, dtype in readers.items():
        _keep_exact_steps(graph, node, dtype)
    results = zip(graph.results, types)
    graph.output.args = (
        tuple(
            graph.call(graph.output, aten._to_copy.default, x, dtype=dtype) if dtype in _NARROW else x
            for x, dtype in results
        ),
    )
    return len(narrow)
