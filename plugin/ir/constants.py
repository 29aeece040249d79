"""Which nodes depend on the weights alone, so that they can be computed once."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from recexport.ir.graph import CHECKS, Graph
from recexport.ir.nodes import ancestors, value, weight_name
from recexport.ops import fused

# A constant stays one when a pass fuses it.
_FUNCTIONS = (operator.getitem, fused.linear, fused.sum_product, fused.dot_pairs)
# A user's own operator may draw numbers or keep state, and need not say so.
_KNOWN_OPERATORS = ("aten", "prims", "quantized", "_quantized", "fbgemm", "recexport")


def is_static(result: Any) -> bool:
    leaves = tree_leaves(result)
    return all(isinstance(leaf, Tensor) and all(isinstance(size, int) for size in leaf.shape) for leaf in leaves)


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_constant_call(node: fx.Node, known: set[fx.Node]) -> bool:
    """Whether `node` is a constant, given the constants before it."""
    is_operator = getattr(node.target, "namespace", None) in _KNOWN_OPERATORS or node.target in _FUNCTIONS
    if not is_operator or not known.issuperset(node.all_input_nodes):
        return False
    return node.target not in CHECKS and not is_random(node) and is_static(value(node))


def weights_behind(node: fx.Node) -> set[str]:
    """The weights that a constant is computed from."""
    return {name for name in map(weight_name, ancestors(node)) if name is not None}


def value_of(node: fx.Node, weights: Mapping[str, Tensor], known: dict[fx.Node, Any] | None = None) -> Any:
    """A constant's value. `known` keeps those that have been computed."""
    if (name := weight_name(node)) is not None:
        return weights[name]
    known = {} if known is None else known
    if node not in known:
        assert callable(node.target)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: value_of(each, weights, known))
        known[node] = node.target(*args, **kwargs)
    return known[node]


def constants(graph: Graph) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if weight_name(node) is not None or is_constant_call(node, found):
            found.add(node)
    return found
