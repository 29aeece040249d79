"""Which nodes the kernels take, and for any other, why not."""

from typing import Any

import torch
from torch import Tensor, fx

from recexport.backends.native.lower import (
    lookups,  # noqa: F401
    products,  # noqa: F401
    reductions,
    shapes,  # noqa: F401
)
from recexport.backends.native.lower.pointwise import LOGIC, POWERS
from recexport.backends.native.region import LOWERINGS
from recexport.backends.native.tables import INDEX_TYPES, why_not_native
from recexport.ir.nodes import RESHAPES, argument, is_call, shape_of, value
from recexport.ir.rows import SOURCES, Rowwise, is_pointwise
from recexport.ops import fused
from recexport.ops.tables.layout import parse

aten = torch.ops.aten
_MOST_DIMENSIONS = 7
_TYPES = (torch.float32, torch.bool, *INDEX_TYPES)
# Of integers under 2**22, these give integers that a float still holds exactly.
_KEEP_INTEGERS_SMALL = {
    "clamp",
    "clamp_min",
    "clamp_max",
    "maximum",
    "minimum",
    "where",
    "masked_fill",
    "clone",
    "alias",
    "_to_copy",
}
_GIVE_BOOLEANS = {"eq", "ne", "lt", "le", "gt", "ge", "logical_not", *LOGIC, *_KEEP_INTEGERS_SMALL}


def why_not_lookup(node: Any, rows: Rowwise) -> str | None:
    if not rows.constants.issuperset(node.args[0]):
        return "its table is computed from the inputs"
    integers = [
        operand for operand in node.args[2:] if isinstance(operand, fx.Node) and not value(operand).is_floating_point()
    ]
    if any(value(operand).dtype not in INDEX_TYPES or operand in rows.constants for operand in integers):
        return "its ids or lengths are constants, or neither int32 nor int64"
    return why_not_native(parse(node.args[1]))


def _why_not_types(node: Any, rows: Rowwise) -> str | None:
    """The kernels compute in float32, which holds booleans, and lengths, but not ids."""
    is_index = is_call(node, aten.index.Tensor, aten.index_select.default, fused.dot_pairs)
    operands = [
        operand
        for operand in (node.args[:1] if is_index else node.all_input_nodes)
        if isinstance(value(operand), Tensor)
    ]
    for operand in operands:
        dtype = value(operand).dtype
        if operand in rows.constants:
            is_exact = dtype in _TYPES and (value(node).dtype not in INDEX_TYPES or dtype == torch.bool)
        else:
            is_exact = dtype in (torch.float32, torch.bool) or (dtype in INDEX_TYPES and operand in rows.axes)
        if not is_exact:
            return f"it reads {dtype}"
    name, dtype = getattr(node.target, "overloadpacket", node.target).__name__, value(node).dtype
    types = {value(operand).dtype for operand in operands}
    if name in LOGIC and (types != {torch.bool} or len(operands) < len(node.args)):
        return "it works on the bits of integers"
    if dtype == torch.bool and is_pointwise(node) and name not in _GIVE_BOOLEANS:
        return "it is arithmetic on booleans"
    if dtype != torch.float32 and node.target in (*reductions.REDUCTIONS, fused.sum_product):
        return None if types == {torch.bool} and dtype in INDEX_TYPES else f"it gives {dtype}"
    if dtype in INDEX_TYPES and (is_pointwise(node) or name in ("matmul", "bmm", "linear", "dot_pairs")):
        small = all(
            abs(number) < 2**22 for number in (*node.args, *node.kwargs.values()) if isinstance(number, int | float)
        )
        return None if name in _KEEP_INTEGERS_SMALL and small and torch.float32 not in types else f"it gives {dtype}"
    return None


def _why_not_options(node: Any, rows: Rowwise) -> str | None:
    if is_call(node, aten.pow.Tensor_Scalar) and node.args[1] not in POWERS:
        return f"its exponent is {node.args[1]}"
    if is_call(node, aten.scaled_dot_product_attention.default) and (
        argument(node, "dropout_p") or node.kwargs.get("enable_gqa")
    ):
        return "it has dropout or grouped queries"
    if is_call(node, aten.index.Tensor, aten.index_select.default, fused.dot_pairs):
        return None if rows.constants.issuperset(node.all_input_nodes[1:]) else "its indices vary"
    if is_call(node, aten.cat.default) and any(value(part).dim() != value(node).dim() for part in node.args[0]):
        return "a part is empty"
    if is_call(node, fused.linear) and (
        rows.axis(node.args[0]) is None or (node.args[5] and not rows.is_plain(node.args[0]))
    ):
        return "its input has no samples of its own"
    return None


def why_not(node: Any, rows: Rowwise) -> str | None:
    """For a node that works sample by sample."""
    if node.target not in LOWERINGS:
        return "it has no kernel"
    tensors = [each for each in (node, *node.all_input_nodes) if isinstance(value(each), Tensor)]
    if value(node).dtype not in _TYPES:
        return f"it gives {value(node).dtype}"
    if any(not value(each).is_cpu or value(each).dim() > _MOST_DIMENSIONS or 0 in shape_of(each) for each in tensors):
        return "a tensor is empty, of too many dimensions, or not on the CPU"
    if node.target is fused.expand_rows:
        is_exact = value(node).dtype not in INDEX_TYPES or node.args[0] in rows.axes
        return None if is_exact else "it repeats integers"
    if node.target is torch.ops.recexport.key_lengths.default:
        return (
            None
            if all(value(each).dtype in INDEX_TYPES for each in tensors)
            else "its batch is neither int32 nor int64"
        )
    if node.target in SOURCES:
        return why_not_lookup(node, rows)
    return _why_not_options(node, rows) or _why_not_types(node, rows)


def operands_read(node: Any) -> list[fx.Node]:
    """All but the sizes of a reshape or an expansion, which the plan knows."""
    return [node.args[0]] if is_call(node, *RESHAPES, aten.expand.default) else node.all_input_nodes
