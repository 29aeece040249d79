"""Which nodes depend on the weights alone, so that they can be computed once."""

import contextlib
import operator
from collections.abc import Iterator, Mapping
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


class UnfitWeights(InputError, RuntimeError):
    """Weights on which the model itself would raise, such as a matrix that an update has made singular."""


def _unfit(how: str, node: fx.Node) -> UnfitWeights:
    return UnfitWeights(f"the model fails on its weights: {how}{where_line(node)}")


@contextlib.contextmanager
def blaming_weights(node: fx.Node) -> Iterator[None]:
    """For code that applies the values of constants on behalf of `node`."""
    try:
        yield
    except (RuntimeError, IndexError) as error:
        raise _unfit(str(error).partition("\n")[0], node) from error


def _require_traced_shapes(node: fx.Node, result: Any) -> None:
    """The trace may have fixed a size that depends on values, as a layer after `w[mask]` fixes the mask's count."""
    for fake, real in zip(tree_leaves(value(node)), tree_leaves(result)):
        if isinstance(fake, Tensor) and isinstance(real, Tensor) and is_static(fake) and fake.numel() != real.numel():
            raise _unfit(f"they give a tensor of shape {list(real.shape)}, not {list(fake.shape)}", node)


def value_of(node: fx.Node, weights: Mapping[str, Tensor], known: dict[fx.Node, Any] | None = None) -> Any:
    """A constant's value. `known` keeps those that have been computed."""
    if (name := weight_name(node)) is not None:
        return weights[name]
    known = {} if known is None else known
    if node not in known:
        assert callable(node.target)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: value_of(each, weights, known))
        with blaming_weights(node):
            known[node] = node.target(*args, **kwargs)
        _require_traced_shapes(node, known[node])
    return known[node]


def constants(graph: Graph) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if weight_name(node) is not None or is_constant_call(node, found):
            found.add(node)
    return found
