"""Work that depends on the weights alone is done once, when a back end binds them, and not on each call."""

import operator
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from recexport.ir.constants import constants
from recexport.ir.graph import Graph
from recexport.ir.nodes import is_call, is_view, operand, tensor_of, value, weight_name

aten = torch.ops.aten
_SMALL_BYTES = 1 << 16  # a result of this size is folded whatever it comes from
_LARGE_BYTES = 1 << 25  # a weight of this size counts as a table however it is read
_MOST_GROWTH = 8  # leaves room for padding and for widening a type, and none for a broadcast
_GATHERS = (
    aten.index_select.default,
    aten.index.Tensor,
    aten.embedding.default,
    aten._embedding_bag.default,
    aten._embedding_bag_forward_only.default,
    torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default,
)


class Derivation(NamedTuple):
    """How to compute the weights `names`: `graph` returns them, and its inputs are the weights `sources`."""

    graph: Graph
    sources: list[str]
    names: list[str]

    def __call__(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        given = [weights[name].to(tensor_of(node).device) for name, node in zip(self.sources, self.graph.inputs)]
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = self.graph.bound()(*(tensor.contiguous() for tensor in given))
        return {name: result.contiguous() for name, result in zip(self.names, results, strict=True)}


def _is_alias(node: fx.Node) -> bool:
    """Whether `node` shares the memory of its first argument, and so costs nothing to leave in the graph."""
    if is_call(node, operator.getitem):
        return is_view(operand(node))
    if is_call(node, aten.reshape.default, aten.flatten.using_ints, aten.contiguous.default):
        return tensor_of(operand(node)).is_contiguous()
    if is_call(node, aten.to.dtype):
        return tensor_of(node).dtype == tensor_of(operand(node)).dtype
    return is_view(node) or is_call(node, aten._unsafe_view.default)


def base_of(node: fx.Node) -> fx.Node:
    """The node whose memory `node` is a view of."""
    while _is_alias(node):
        node = operand(node)
    return node


def _bytes(node: fx.Node) -> int:
    return sum(leaf.numel() * leaf.element_size() for leaf in tree_leaves(value(node)) if isinstance(leaf, Tensor))


def gathered_weights(graph: Graph) -> set[str]:
    """The weights that a request reads rows of."""
    constant = constants(graph)
    gathered = {weight_name(base_of(operand(node))) for node in graph.calls(*_GATHERS) if node not in constant}
    return graph.tables() | {name for name in gathered if name}


def table_weights(graph: Graph) -> set[fx.Node]:
    """The weights that must never be held twice: those that a request reads rows of, and very large ones."""
    gathered = gathered_weights(graph)
    return {
        node
        for node in graph.placeholders
        if (name := weight_name(node)) and (name in gathered or _bytes(node) > _LARGE_BYTES)
    }


def foldable(graph: Graph) -> set[fx.Node]:
    """The weights, and the nodes that can be computed from them without copying a table or filling in a broadcast."""
    constant, tables = constants(graph), table_weights(graph)
    returned = {base_of(node) for node in graph.results}  # the caller may write to these
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node not in constant or not found.issuperset(node.all_input_nodes):
            continue
        if node.op == "placeholder" or _is_alias(node):
            found.add(node)
            continue
        sources = {base_of(source) for source in node.all_input_nodes}
        modest = sources.isdisjoint(tables) and _bytes(node) <= _MOST_GROWTH * sum(map(_bytes, sources))
        if node not in returned and (modest or _bytes(node) <= _SMALL_BYTES):
            found.add(node)
    return found


def copyable(graph: Graph) -> set[fx.Node]:
    """The constants that a pass may store again in another arrangement: the foldable ones, but for tables."""
    tables = table_weights(graph)
    return {node for node in foldable(graph) if base_of(node) not in tables}


def _stored(graph: Graph, node: fx.Node) -> fx.Node:
    """A contiguous form of `node`, from which its users then get it with the strides that they expect."""
    if tensor_of(node).is_contiguous():
        return node
    order, users, after = list(tensor_of(node).dim_order()), list(node.users), node.next
    stored = graph.call(after, aten.permute.default, node, order)
    restored = graph.call(after, aten.permute.default, stored, [order.index(dim) for dim in range(len(order))])
    for user in users:
        user.replace_input_with(node, restored)
    return stored


def _extracted(graph: Graph, results: list[fx.Node]) -> tuple[Graph, list[str]]:
    """The part of `graph` that computes `results`, and the names of the weights that are now its inputs."""
    needed = set(results)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    nodes = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in filter(needed.__contains__, graph.nodes):
        copies[node] = nodes.node_copy(node, copies.__getitem__)
    nodes.output(tuple(copies[node] for node in results))
    sources = [copy.meta.pop("weight") for copy in copies.values() if copy.op == "placeholder"]
    return Graph(fx.GraphModule({}, nodes), {}), sources


def split_constants(graph: Graph) -> Derivation:
    """Replace what depends on the weights alone by new weights. Returns the way to compute those from other weights."""
    known = foldable(graph)
    needed = {base_of(node) for node in known if not known.issuperset(node.users)}
    # A range or a fill is cheaper to generate than to read.
    computed = [node for node in graph.nodes if node in needed and node.all_input_nodes]
    stored = [_stored(graph, node) for node in computed if isinstance(value(node), Tensor)]
    part, sources = _extracted(graph, stored)
    values = Derivation(part, sources, [node.name for node in stored])(graph.weights)
    names: list[str] = []
    for node in stored:
        weight = graph.add_weight(f"folded_{len(names)}", values[node.name])
        node.replace_all_uses_with(weight)
        names.append(weight.meta["weight"])
    graph.prune()
    return Derivation(part, sources, names)


def fold_constants(graph: Graph) -> int:
    """Computed once what depends on the weights alone."""
    return len(split_constants(graph).names)
