"""Which nodes the kernels take, and for any other, why not. An operator's own rules are with its lowering."""

from torch import fx

from recexport.backends.native import lower  # noqa: F401
from recexport.backends.native.lower.dtypes import KERNEL_TYPES
from recexport.backends.native.registry import LOWERINGS
from recexport.ir.nodes import dtype_of, is_tensor, operand, rank_of, shape_of, tensor_of
from recexport.ir.rows import Rowwise

_MOST_DIMENSIONS = 7


def why_not(node: fx.Node, rows: Rowwise) -> str | None:
    """The reason to leave in torch a node that works sample by sample, or None."""
    if node.target not in LOWERINGS:
        return "it has no kernel"
    if dtype_of(node) not in KERNEL_TYPES:
        return f"it gives {dtype_of(node)}"
    for each in filter(is_tensor, (node, *node.all_input_nodes)):
        if not tensor_of(each).is_cpu or rank_of(each) > _MOST_DIMENSIONS or 0 in shape_of(each):
            return "a tensor is empty, of too many dimensions, or not on the CPU"
    return LOWERINGS[node.target].why_not(node, rows)


def operands_read(node: fx.Node) -> list[fx.Node]:
    """The inputs whose values a native node needs when it runs."""
    return [operand(node)] if LOWERINGS[node.target].ignores_sizes else node.all_input_nodes
