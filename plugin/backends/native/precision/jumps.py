"""The layers whose rounding can tip a choice, such as a gate's top-k, and so make a float output jump.

That befalls a rare sample, and moves its score by any amount. A few calibration batches cannot measure it.
"""

import operator

from torch import fx

from recexport.ir.graph import Graph
from recexport.ir.nodes import ancestors, aten_name, dtype_of, is_call, is_tensor, operand
from recexport.ops import fused

_ROUNDINGS = ("round", "floor", "ceil", "trunc", "sign")
_THRESHOLDS = ("lt", "le", "gt", "ge")


def _is_float(node: fx.Node) -> bool:
    return is_tensor(node) and dtype_of(node).is_floating_point


def _jumps(node: fx.Node) -> bool:
    if not is_tensor(node):
        return False
    source = operand(node) if is_call(node, operator.getitem) else node
    floats = list(filter(_is_float, source.all_input_nodes))
    if _is_float(node) or not floats:
        return bool(floats) and aten_name(node) in _ROUNDINGS
    if dtype_of(node).itemsize > 1:  # an index, or a float that is cut to an integer
        return not is_call(source, fused.compact)
    # A test for 0 or NaN does not tip, and `where(x > 0, x, f(x))` is an activation, whose two sides meet.
    is_activation = all(aten_name(user) == "where" and floats[0] in user.args[1:] for user in node.users)
    return len(floats) > 1 or (aten_name(node) in _THRESHOLDS and not is_activation)


def before_a_jump(graph: Graph) -> set[str]:
    """The names of those layers of a fused graph."""
    reaching = set().union(*map(ancestors, filter(_is_float, graph.results)))
    behind = set().union(*map(ancestors, filter(_jumps, reaching)))
    return {node.meta["layer"] for node in behind if "layer" in node.meta}
