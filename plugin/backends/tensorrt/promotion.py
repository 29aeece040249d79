"""torch's type promotion, as explicit casts. The converters follow other rules, and say nothing."""

import functools

import torch
from torch import Tensor, fx

from recexport.backends.tensorrt.operators import TYPES_OF
from recexport.ir.axes.table import is_pointwise_operator
from recexport.ir.graph import Graph
from recexport.ir.nodes import INDEX_TYPES, aten_name, dtype_of, is_call, is_number, is_tensor, value

aten = torch.ops.aten
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_LOGICAL = ("logical_and", "logical_or", "logical_xor", "logical_not")
# Each converts its operands to the type of its result first.
_BY_RESULT = ("cat", "sum", "prod", "mean", "floor_divide")
_KEEP_THEIR_OPERANDS = ("_to_copy", "clone", "isnan", "isinf")


def _computing_type(node: fx.Node) -> torch.dtype | None:
    name = aten_name(node)
    if name not in (*TYPES_OF, "remainder") or name in _KEEP_THEIR_OPERANDS or not is_tensor(node):
        return None  # torch runs any other, and promotes by itself
    if name in _COMPARISONS:
        left, right = (_stand_in(value(each)) for each in node.args)
        return torch.int32 if (common := torch.result_type(left, right)) == torch.bool else common
    if name in (*_LOGICAL, "any"):
        return torch.bool
    return dtype_of(node) if name in _BY_RESULT or is_pointwise_operator(node.target) else None


def _stand_in(operand: object) -> Tensor | int | float:
    if isinstance(operand, Tensor):
        return torch.empty([1] * min(operand.dim(), 1), dtype=operand.dtype)
    return 0.0 if isinstance(operand, float | torch.SymFloat) else operand if isinstance(operand, bool) else 0


def _cast(graph: Graph, user: fx.Node, dtype: torch.dtype, node: fx.Node) -> fx.Node:
    if is_number(node) or dtype_of(node) == dtype:
        return node
    if dtype == torch.bool:
        return graph.call(user, aten.ne.Scalar, node, 0)
    return graph.call(user, aten._to_copy.default, node, dtype=dtype)


def _chosen(graph: Graph, where: fx.Node) -> fx.Node:
    """An int64 `where` as arithmetic. The converter would choose in int32, which wraps a timestamp."""
    mask, yes, no = where.args
    call = functools.partial(graph.call, where)
    taken = call(aten._to_copy.default, mask, dtype=torch.int64)
    return call(aten.add.Tensor, no, call(aten.mul.Tensor, call(aten.sub.Tensor, yes, no), taken))


def _by_floor_division(graph: Graph, node: fx.Node) -> fx.Node | None:
    """A rounded division or a remainder of integers by `floor_divide`, whose converter alone avoids floats."""
    call = functools.partial(graph.call, node)
    if node.kwargs.get("rounding_mode") == "floor":
        return call(aten.floor_divide.default, *node.args)
    if not is_call(node, aten.remainder.Tensor, aten.remainder.Scalar):
        return None
    a, b = node.args
    return call(aten.sub.Tensor, a, call(aten.mul.Tensor, call(aten.floor_divide.default, a, b), b))


def promote_types(graph: Graph) -> None:
    for node in graph.nodes:
        if (dtype := _computing_type(node)) is None:
            continue
        kept = 1 if is_call(node, aten.where.self) else 0  # its mask
        cast = functools.cache(functools.partial(_cast, graph, node, dtype))
        node.args = (*node.args[:kept], *fx.node.map_arg(node.args[kept:], cast))
        if dtype == torch.int64 and is_call(node, aten.where.self):
            node.replace_all_uses_with(_chosen(graph, node))
        elif dtype in INDEX_TYPES and (exact := _by_floor_division(graph, node)):
            node.replace_all_uses_with(exact)
    graph.prune()
