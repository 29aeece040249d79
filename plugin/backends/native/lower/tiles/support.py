"""Which nodes a region takes, and why it refuses the others. An operator's own rules are with its lowering."""

import torch
from torch import fx

from recexport.backends.native.lower.tiles.dtypes import KERNEL_TYPES
from recexport.backends.native.lower.tiles.registry import LOWERINGS
from recexport.ir.axes.table import MATMULS, SOFTMAXES, is_pointwise
from recexport.ir.constants import is_static
from recexport.ir.nodes import RESHAPES, dtype_of, is_call, is_tensor, operand, rank_of, shape_of, tensor_of, value
from recexport.ir.rows import SOURCES, Rowwise
from recexport.ops import fused

aten = torch.ops.aten
_MOST_DIMENSIONS = 7


def why_not(node: fx.Node, rows: Rowwise) -> str | None:
    """Why no region takes a node that works sample by sample, or None."""
    if node.target not in LOWERINGS:
        return "it has no kernel"
    if dtype_of(node) not in KERNEL_TYPES:
        return f"it gives {dtype_of(node)}"
    for each in filter(is_tensor, (node, *node.all_input_nodes)):
        if not tensor_of(each).is_cpu or rank_of(each) > _MOST_DIMENSIONS or 0 in shape_of(each):
            return "a tensor is empty, of too many dimensions, or not on the CPU"
    return LOWERINGS[node.target].why_not(node, rows)


def why_not_one_row(node: fx.Node, rows: Rowwise) -> str | None:
    """The same for a node of a fixed shape, which a region of one row would compute."""
    operands = data_operands(node)
    if not all(is_tensor(each) and is_static(value(each)) for each in operands) or node.target in SOURCES:
        return "it reads a size that varies"
    ranks = set(map(rank_of, operands))
    takes_scalars = is_pointwise(node) or is_call(node, *RESHAPES, *SOFTMAXES, aten.expand.default)
    if (0 in ranks and not takes_scalars) or (1 in ranks and is_call(node, *MATMULS)) or is_call(node, fused.dot_pairs):
        return "it has too few dimensions"
    return why_not(node, rows)


def data_operands(node: fx.Node) -> list[fx.Node]:
    """The inputs of a node, without the indices of an `index` or an `index_select`."""
    return [operand(node)] if is_call(node, aten.index.Tensor, aten.index_select.default) else node.all_input_nodes


def operands_read(node: fx.Node) -> list[fx.Node]:
    """The inputs whose values a native node needs when it runs."""
    return [operand(node)] if LOWERINGS[node.target].ignores_sizes else node.all_input_nodes
