"""AOTAutograd's graph as a `Graph`: weights separated from inputs, with tensors in and fresh tensors out."""

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from recexport.batch.schema import Port, Schema, dtype_name, identifiers
from recexport.batch.sharing import keys_sharing_rows
from recexport.batch.tree import Tree
from recexport.capture.sizes.names import SizeNames
from recexport.dynamo.symbols import guarded_to_one_value, name_batch_sizes
from recexport.internals import computing_fakes, expression_of
from recexport.ir.graph import Graph
from recexport.ir.lookups import Batch
from recexport.ir.nodes import argument, is_call, is_tensor, is_view, operand, parts_of, value, weight_name
from recexport.ir.size_rules import Bounds
from recexport.ops.lookup import LOOKUPS

aten = torch.ops.aten
_CHECK = torch.ops.recexport.checked_lengths.default
_SMALL = 2**16  # elements
_GATHERS = (aten.embedding.default, aten.embedding_bag.padding_idx, aten.index.Tensor, aten.index_select.default)


def _is_weight(node: fx.Node, is_state: bool) -> bool:
    """Whether to bind a placeholder as a weight.

    Each call compares the weights with a snapshot, so a large tensor that gains nothing from packing stays an input.
    """
    if any(is_call(user, *LOOKUPS) and node in argument(user, "storage") for user in node.users):
        return True
    found = value(node)
    is_fixed = isinstance(found, Tensor) and all(isinstance(expression_of(size), int) for size in found.shape)
    if not (is_state and is_fixed):
        return False
    is_packed = found.is_floating_point() and not all(is_call(user, *_GATHERS) for user in node.users)
    return is_packed or found.numel() <= _SMALL


def _stays_in_torch(result: fx.node.Argument) -> bool:
    """Whether torch must compute a result: it is no tensor, or AOTAutograd expects it to alias an argument."""
    if not is_tensor(result):
        return True
    while is_view(result) or (is_call(result, operator.getitem) and is_view(operand(result))):
        result = operand(result)
    return result.op == "placeholder"


def _computing(module: fx.GraphModule, results: Sequence[fx.node.Argument]) -> fx.GraphModule:
    """A copy of the module that returns `results`. It keeps every placeholder, and drops other dead nodes."""
    nodes = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    nodes.graph_copy(module.graph, copies)
    nodes.output(fx.node.map_arg(tuple(results), copies.__getitem__))
    nodes.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return fx.GraphModule(module, nodes)


def _is_reordered_input(node: fx.Node) -> bool:
    """Whether `node` is an argument's inverse indices, put in the order of the keys by `take`."""
    if not is_call(node, aten.view.default) or not is_call(picked := operand(node), aten.index_select.default):
        return False
    return is_call(padded := operand(picked), aten.cat.default) and parts_of(padded)[0].op == "placeholder"


class Lifted:
    """How the arguments and results of a functional graph map to those of its `Graph`."""

    def __init__(self, module: fx.GraphModule, state: set[int], only_tensors: bool = False) -> None:
        """With `only_tensors`, as stages need, an integer that varies is passed as the size of an empty tensor."""
        self._module, self._only_tensors = module, only_tensors
        placeholders = module.graph.find_nodes(op="placeholder")
        self._given = len(placeholders)
        for place, node in enumerate(placeholders):
            node.meta["place"] = place
            if _is_weight(node, place in state):
                node.meta["weight"] = node.name
                for size in value(node).shape:
                    int(size)  # Dynamo guards a table's size, even if it is neither a parameter nor a buffer
            elif only_tensors and isinstance(value(node), torch.SymInt) and value(node) < 0:
                int(value(node))  # it can be no size, so Dynamo compiles again for another
        results = Graph(module, {}).results
        self._in_torch = [_stays_in_torch(result) for result in results]
        others = [result for result, in_torch in zip(results, self._in_torch) if in_torch]
        self._torch_results = _computing(module, others).forward if others else None
        self._input_places: list[int] = []
        # The passes share rows by inverse indices that are an input, as they are after `export`.
        inverses = dict.fromkeys(Batch.of(check).inverse for check in Graph(module, {}).calls(_CHECK))
        reordered = [inverse for inverse in inverses if inverse and _is_reordered_input(inverse)]
        self._extra_inputs = _computing(module, reordered).forward if reordered else None
        for place, inverse in enumerate(reordered, len(placeholders)):
            with module.graph.inserting_after(placeholders[-1]):
                node = module.graph.placeholder(f"inverse_{place}")
            node.meta.update(val=value(inverse), place=place)
            inverse.replace_all_uses_with(node)

    def extended(self, arguments: list[Any]) -> list[Any]:
        """Append the inputs that are computed before the graph runs. The other methods take the longer list."""
        return arguments if self._extra_inputs is None else [*arguments, *self._extra_inputs(*arguments)]

    def graph(self, arguments: list[Any]) -> Graph:
        graph = Graph(self._module, {}).copy()
        name_batch_sizes(value(check).shape[-1] for check in graph.calls(_CHECK))
        results = graph.results
        graph.output.args = (tuple(result for result, in_torch in zip(results, self._in_torch) if not in_torch),)
        for node in reversed(graph.placeholders):
            if (name := weight_name(node)) is not None:
                graph.weights[name] = arguments[node.meta["place"]].detach()
                if node is not graph.placeholders[0]:
                    graph.placeholders[0].prepend(node)
        for node in graph.module.graph.find_nodes(op="get_attr"):
            if isinstance(constant := operator.attrgetter(node.target)(graph.module), Tensor):
                node.replace_all_uses_with(graph.add_weight(node.name, constant))
        graph.prune()
        _read_sizes_from_tensors(graph)
        for node in graph.inputs:
            if not node.users:
                graph.module.graph.erase_node(node)
            elif self._only_tensors and isinstance(value(node), torch.SymInt):
                _pass_as_a_size(graph, node)
        self._input_places = [node.meta["place"] for node in graph.inputs]
        return graph

    def weight_positions(self, graph: Graph) -> dict[str, int]:
        weights = [node for node in graph.placeholders if weight_name(node) is not None and "place" in node.meta]
        return {node.meta["weight"]: node.meta["place"] for node in weights}

    def inputs(self, arguments: list[Any]) -> list[Any]:
        inputs = [arguments[place] for place in self._input_places]
        if self._only_tensors:
            return [torch.empty(each, 0, device="cpu") if type(each) is int else each for each in inputs]
        return inputs

    def outputs(self, arguments: list[Any], results: Sequence[Tensor]) -> Sequence[object]:
        if self._torch_results is None:
            return results
        own, others = iter(results), iter(self._torch_results(*arguments[: self._given]))
        return [next(others if in_torch else own) for in_torch in self._in_torch]


def _roles(graph: Graph) -> dict[fx.Node, str]:
    """The schema's role for the inputs that are inverse indices, or whose size counts ids or bags."""
    batches = [Batch.of(check) for check in graph.calls(_CHECK)]
    ragged = [batch.ids for batch in batches] + [batch.lengths for batch in batches if batch.lengths and batch.strides]
    counts = {symbol for node in ragged for symbol in _symbols(value(node).shape[0])}
    inputs = [node for node in graph.inputs if isinstance(value(node), Tensor) and value(node).dim()]
    roles = {node: "values" for node in inputs if counts & _symbols(value(node).shape[0])}
    return roles | {batch.inverse: "inverse" for batch in batches if batch.inverse and batch.inverse in inputs}


def _symbols(size: int | torch.SymInt) -> set[sympy.Symbol]:
    return getattr(expression_of(size), "free_symbols", set())


def schema_of(graph: Graph, inputs: list[Any]) -> Schema:
    """The flat inputs and outputs, and which rows `inputs` repeat. Dynamo deals with the structure of a call."""
    symbols, roles, names = SizeNames(), _roles(graph), [node.name for node in graph.inputs]
    sizes = [(node, *each) for node in graph.inputs for each in enumerate(getattr(value(node), "shape", ()))]
    fixed = next((guarded_to_one_value(size) for _, _, size in sizes if _symbols(size)), {})
    for node, dim, size in sizes:
        for symbol in _symbols(size):
            symbols.add(symbol, f"{node.name}_size{dim or ''}", Bounds(fixed.get(symbol, 0), fixed.get(symbol)))

    def port(name: str, node: fx.Node) -> Port:
        if not isinstance(found := value(node), Tensor):
            return Port(name, "int64", [])
        return Port(name, dtype_name(found.dtype), symbols.shape(found), roles.get(node, "tensor"))

    results = graph.results
    outputs = list(map(port, identifiers([["output"]] * len(results), names), results))
    given = zip(graph.inputs, inputs)
    shared = {node.name: keys_sharing_rows(tensor) for node, tensor in given if roles.get(node) == "inverse"}
    flat = Tree("constant")
    return Schema(list(map(port, names, graph.inputs)), outputs, symbols.bounds, flat, names, flat, shared_rows=shared)


def _pass_as_a_size(graph: Graph, node: fx.Node) -> None:
    users, body = list(node.users), next(each for each in graph.nodes if each.op != "placeholder")
    with computing_fakes(graph.fake_mode):
        node.meta["val"] = torch.empty(value(node), 0, device="cpu")
    number = graph.call(body, aten.sym_size.int, node, 0)
    for user in users:
        user.replace_input_with(node, number)


def _read_sizes_from_tensors(graph: Graph) -> None:
    """Replace the symbolic sizes that Dynamo passes as arguments with reads of a tensor's size."""
    body = next(node for node in graph.nodes if node.op != "placeholder")
    tensors = [node for node in graph.inputs if isinstance(value(node), Tensor)]
    tensors.sort(key=lambda node: bool(node.users))  # the last holder of a size is the one that is read
    holders = {expression_of(size): (node, dim) for node in tensors for dim, size in enumerate(value(node).shape)}
    for node in graph.inputs:
        if not isinstance(value(node), torch.SymInt) or not node.users:
            continue
        if isinstance(size := expression_of(value(node)), int):
            for user in list(node.users):
                given = (user.args, user.kwargs)
                user.args, user.kwargs = fx.node.map_arg(
                    given, {**{n: n for n in user.all_input_nodes}, node: size}.get
                )
        elif size in holders:
            node.replace_all_uses_with(graph.call(body, aten.sym_size.int, *holders[size]))
