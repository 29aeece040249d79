"""The layers whose rounding can tip a choice, such as a gate's top-k, and so make a float output jump.

That befalls a rare sample, and moves its score by any amount. A few calibration batches cannot measure it.
"""

import operator

import torch
from torch import fx

from recexport.ir.graph import Graph
from recexport.ir.nodes import ancestors, argument, aten_name, dtype_of, is_call, is_float, is_tensor, operand
from recexport.ops import fused
from recexport.passes.canonicalize.arithmetic import fill_of

_ROUNDINGS = ("round", "floor", "ceil", "trunc", "frac", "sign", "floor_divide", "remainder", "fmod")
_THRESHOLDS = ("lt", "le", "gt", "ge")


def _is_an_activation(test: fx.Node, user: fx.Node) -> bool:
    """Whether `user` is `where(x > c, x, f(x))` or `where(x > 0, x, 0)`, whose two sides meet."""
    x, sides = operand(test), user.args[1:]
    if aten_name(user) != "where" or x not in sides:
        return False
    return all(x in ancestors(side) or fill_of(side) == fill_of(test.args[1]) == 0 for side in filter(is_tensor, sides))


def _jumps(node: fx.Node) -> bool:
    source = operand(node) if is_call(node, operator.getitem) else node
    if not is_tensor(node) or not (floats := list(filter(is_float, source.all_input_nodes))):
        return False
    if is_float(node):
        return aten_name(node) in _ROUNDINGS or (aten_name(node) == "div" and bool(argument(node, "rounding_mode")))
    if dtype_of(node) != torch.bool:  # an index, or a float that is cut to an integer
        return not is_call(source, fused.compact)
    # A test for 0 or NaN does not tip.
    is_a_threshold = aten_name(node) in _THRESHOLDS and not all(_is_an_activation(node, user) for user in node.users)
    return is_a_threshold or len(floats) > 1


def before_a_jump(graph: Graph) -> set[str]:
    """The names of those layers of a fused graph."""
    reaching = set().union(*map(ancestors, filter(is_float, graph.results)))
    behind = set().union(*map(ancestors, filter(_jumps, reaching)))
    return {node.meta["layer"] for node in behind if "layer" in node.meta}
