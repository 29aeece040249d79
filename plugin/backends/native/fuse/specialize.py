"""Sizes that depend on the values of weights alone become fixed, as in `x[:, self.mask]` or `self.ids.unique()`.

What is computed from them is then a constant, or has a shape that regions take. The graph suits only these values of
the weights behind them.
"""

from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves, tree_map

from recexport.internals import computing_fakes, expression_of, is_fake
from recexport.ir.builder import binds_a_size
from recexport.ir.constants import is_pure, value_of, weights_behind
from recexport.ir.graph import ASSERTIONS, Graph
from recexport.ir.nodes import argument, dtype_of, is_call, is_number, is_tensor, rank_of, value, weight_name

aten = torch.ops.aten


def _symbols(node: fx.Node) -> set[sympy.Symbol]:
    """The data-dependent numbers in a node's value."""
    leaves = (leaf for leaf in tree_leaves(value(node)) if isinstance(leaf, Tensor | torch.SymInt | torch.SymFloat))
    return {symbol for leaf in leaves for symbol in free_unbacked_symbols(leaf)}


def _sizes(result: Any) -> list[Any]:
    sizes = (leaf.shape if isinstance(leaf, Tensor) else [leaf] for leaf in tree_leaves(result))
    return [expression_of(size) for each in sizes for size in each]


def _of_weights_alone(graph: Graph) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_computable = is_pure(node) or (node.op == "call_function" and is_number(node) and not binds_a_size(node))
        if weight_name(node) is not None or (is_computable and found.issuperset(node.all_input_nodes)):
            found.add(node)
    return found


def _masks_of(node: fx.Node, known: set[fx.Node]) -> list[fx.Node]:
    """The masks of an `x[mask]`, if the weights decide them all."""
    indices = argument(node, "indices") if is_call(node, aten.index.Tensor) and node not in known else ()
    masks = [each for each in indices if each is not None and dtype_of(each) == torch.bool]
    return masks if known.issuperset(masks) and all(map(rank_of, masks)) else []


def _has_its_own_symbols(node: fx.Node, shared: set[sympy.Symbol]) -> bool:
    bound = set(node.meta["unbacked_bindings"])
    return shared.isdisjoint(bound) and (_symbols(node) >= bound or isinstance(value(node), torch.SymBool))


def _chosen(graph: Graph, known: set[fx.Node]) -> set[fx.Node]:
    """The nodes whose sizes to fix.

    A number that only meets the request, as in `x * self.scale.item()`, costs nothing to read on each call, and its
    weight then stays free to change.
    """
    feeds_a_constant: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in known and (not is_number(node) or not feeds_a_constant.isdisjoint(node.users)):
            feeds_a_constant.add(node)
    found = {node for node in filter(binds_a_size, graph.nodes) if node in feeds_a_constant or _masks_of(node, known)}
    # Where the model asserts that two sizes are equal, the trace gives both one name. Fixing it would drop the check.
    others = (node for node in graph.nodes if node not in found and (binds_a_size(node) or node in graph.inputs))
    shared = set().union(*(_symbols(node).difference(*map(_symbols, node.all_input_nodes)) for node in others))
    return {node for node in found if _has_its_own_symbols(node, shared)}


class _Specializer:
    def __init__(self, graph: Graph, fixed: set[str]) -> None:
        self._graph, self._fixed = graph, fixed
        self._values: dict[fx.Node, Any] = {}
        self._sizes: dict[sympy.Symbol, Any] = {}
        self.changed: set[fx.Node] = set()  # the nodes whose operands have changed

    def _real(self, node: fx.Node) -> Any:
        self._fixed |= weights_behind(node)
        return value_of(node, self._graph.weights, self._values)

    def fix(self, node: fx.Node) -> None:
        """Give a node of the weights alone the sizes, or the number, that it really has."""
        self._become(node, self._real(node))

    def index_by_positions(self, node: fx.Node) -> None:
        """x[mask] -> x[mask.nonzero().unbind(1)]"""
        indices: list[fx.Node | None] = []
        for index in argument(node, "indices"):
            if index is None or dtype_of(index) != torch.bool:
                indices.append(index)
                continue
            places = self._graph.call(node, aten.nonzero_static.default, index, size=int(self._real(index).sum()))
            indices += (self._graph.call(node, aten.select.int, places, 1, dim) for dim in range(rank_of(index)))
        node.update_arg(1, indices)
        self.refresh(node)

    def refresh(self, node: fx.Node) -> None:
        """Bring a node's fake value up to date with its operands."""
        if is_call(node, *ASSERTIONS) and not node.all_input_nodes:
            value_of(node, {})  # raises if the weights fail it
            self._graph.module.graph.erase_node(node)
        elif is_number(node) or binds_a_size(node):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), value)
            mode, known = self._graph.fake_mode, set().union(*map(_symbols, node.all_input_nodes))
            with computing_fakes(mode), mode.shape_env.ignore_fresh_unbacked_symbols():
                result = node.target(*args, **kwargs)  # type: ignore[operator]
            if not binds_a_size(node) or (not is_number(node) and free_unbacked_symbols(result) <= known):
                return self._become(node, result)
        if not node._erased:
            self._set(node, tree_map(self._resized, value(node)))

    def _become(self, node: fx.Node, result: Any) -> None:
        if bound := node.meta.pop("unbacked_bindings", None):
            self._sizes |= {old: new for old, new in zip(_sizes(value(node)), _sizes(result)) if old in bound}
        self._set(node, result if is_number(node) else tree_map(self._resized, value(node)))

    def _resized(self, fake: Any) -> Any:
        if not isinstance(fake, Tensor) or self._sizes.keys().isdisjoint(free_unbacked_symbols(fake)):
            return fake
        sizes = (sympy.sympify(sympy.sympify(size).xreplace(self._sizes)) for size in _sizes(fake))
        return self._graph.fake(fake, [int(size) if size.is_Integer else size for size in sizes])

    def _set(self, node: fx.Node, result: Any) -> None:
        users, node.meta["val"] = list(node.users), result
        self.changed.update(users)
        if isinstance(result, int | float):
            for user in users:
                user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda x: result if x is node else x)


def specialize_on_weights(graph: Graph, fixed: set[str]) -> int:
    """Fixed the sizes that depend on the weights alone."""
    if not any(map(binds_a_size, graph.nodes)) or any(map(is_fake, graph.weights.values())):
        return 0
    known, specializer = _of_weights_alone(graph), _Specializer(graph, fixed)
    chosen = _chosen(graph, known)
    for node in graph.nodes[:-1]:
        if node in chosen:
            (specializer.fix if node in known else specializer.index_by_positions)(node)
        elif node in specializer.changed:
            specializer.refresh(node)
    if chosen:  # rows of a table that have just become a constant must not be updated in place
        fixed.update(*(weights_behind(node) for node in graph.lookups() if node in known and is_tensor(node)))
    return len(chosen)
