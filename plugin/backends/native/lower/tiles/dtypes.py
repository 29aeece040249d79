"""Type rules that lowerings share. The kernels compute in float32, which holds booleans and lengths, but not ids."""

from collections.abc import Iterable

import torch
from torch import fx

from recexport.ir.nodes import INDEX_TYPES, dtype_of, is_tensor
from recexport.ir.rows import Rowwise

KERNEL_TYPES = (torch.float32, torch.bool, *INDEX_TYPES)


def operand_types(node: fx.Node) -> set[torch.dtype]:
    return {dtype_of(operand) for operand in node.all_input_nodes if is_tensor(operand)}


def why_not_readable(node: fx.Node, rows: Rowwise, operands: Iterable[fx.Node] | None = None) -> str | None:
    """Refuse a node if float32 might round one of `operands`, which are all of its inputs by default."""
    for operand in filter(is_tensor, node.all_input_nodes if operands is None else operands):
        dtype = dtype_of(operand)
        if operand in rows.constants:
            is_exact = dtype in KERNEL_TYPES and (dtype_of(node) not in INDEX_TYPES or dtype == torch.bool)
        else:  # integers that the kernels computed themselves are small
            is_exact = dtype in (torch.float32, torch.bool) or (dtype in INDEX_TYPES and operand in rows.axes)
        if not is_exact:
            return f"it reads {dtype}"
    return None


def why_not_float(node: fx.Node, rows: Rowwise) -> str | None:
    """The rule for arithmetic: the result must be float32."""
    if reason := why_not_readable(node, rows):
        return reason
    if dtype_of(node) == torch.bool:
        return "it is arithmetic on booleans"
    return None if dtype_of(node) == torch.float32 else f"it gives {dtype_of(node)}"


def why_not_selection(node: fx.Node, rows: Rowwise) -> str | None:
    """The rule for an operator whose result is one of its operands: integers stay small, so they are exact too."""
    if reason := why_not_readable(node, rows):
        return reason
    numbers = [each for each in (*node.args, *node.kwargs.values()) if isinstance(each, int | float)]
    stays_small = all(abs(number) < 2**22 for number in numbers) and torch.float32 not in operand_types(node)
    return None if stays_small or dtype_of(node) not in INDEX_TYPES else f"it gives {dtype_of(node)}"


def why_not_logic(node: fx.Node, rows: Rowwise) -> str | None:
    """The rule for `&`, `|` and `~`: every operand must be a boolean tensor."""
    is_boolean = all(is_tensor(operand) and dtype_of(operand) == torch.bool for operand in node.args)
    return why_not_readable(node, rows) or (None if is_boolean else "it works on the bits of integers")
