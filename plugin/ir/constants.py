"""Which nodes depend on the weights alone, so that they can be computed once."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from recexport.ir.graph import CHECKS, Graph
from recexport.ir.nodes import ancestors, value, weight_name
from recexport.ir.source import where_line
from recexport.ops import fused
from recexport.ops.errors import InputError

# A user's own operator may draw numbers or keep state, and need not say so.
_KNOWN_OPERATORS = ("aten", "prims", "quantized", "_quantized", "fbgemm", "recexport")


def is_static(result: Any) -> bool:
    leaves = tree_leaves(result)
    return all(isinstance(leaf, Tensor) and all(isinstance(size, int) for size in leaf.shape) for leaf in leaves)


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_pure(node: fx.Node) -> bool:
    """Whether a call is known to give the same result for the same operands, and to do nothing else."""
    is_operator = getattr(node.target, "namespace", None) in _KNOWN_OPERATORS
    is_known = is_operator or node.target is operator.getitem or node.target in fused.RECORDS
    return is_known and node.target not in CHECKS and not is_random(node)


def is_constant_call(node: fx.Node, known: set[fx.Node]) -> bool:
    """Whether `node` is a constant, given the constants before it."""
    return known.issuperset(node.all_input_nodes) and is_pure(node) and is_static(value(node))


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
        try:
            known[node] = node.target(*args, **kwargs)
        except (RuntimeError, IndexError) as error:  # such as the inverse of a matrix that an update has made singular
            said = str(error).partition("\n")[0]
            raise InputError(f"the model fails on its weights: {said}{where_line(node)}") from error
    return known[node]


def constants(graph: Graph) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if weight_name(node) is not None or is_constant_call(node, found):
            found.add(node)
    return found
