"""Which sizes the dense side can take: the batch and padded lengths, but no count of ids."""

import itertools

import sympy
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from recexport.batch.schema import Schema, Size
from recexport.internals import expression_of, is_from_data
from recexport.ir.builder import binds_a_size
from recexport.ir.graph import Graph
from recexport.ir.nodes import is_number, is_view, shape_of, value

BATCH, LENGTH = "max_batch", "max_length"  # each kind goes by the setting that bounds it


def symbols_in(size: int | torch.SymInt | sympy.Expr) -> set[sympy.Symbol]:
    return getattr(expression_of(size), "free_symbols", set())


def symbols_of(node: fx.Node) -> set[sympy.Symbol]:
    """The symbols in the shapes of a node's tensors, or in its value if that is a number."""
    if is_number(node):
        return symbols_in(value(node))
    tensors = [leaf for leaf in pytree.tree_leaves(value(node)) if isinstance(leaf, Tensor)]
    return {symbol for tensor in tensors for size in tensor.shape for symbol in symbols_in(size)}


def reads_a_size(node: fx.Node) -> bool:
    """Whether a size or a number that this node gives comes from a tensor's values."""
    is_item = is_number(node) and torch.Tag.data_dependent_output in getattr(node.target, "tags", ())
    return is_item or (binds_a_size(node) and not is_view(node))


class Sizes:
    """Classifies a graph's symbolic sizes as batch sizes, padded lengths or neither, and keeps their ranges."""

    def __init__(self, graph: Graph, schema: Schema) -> None:
        self.kinds: dict[sympy.Symbol, str] = {}
        self._ranges: dict[sympy.Symbol, tuple[int, int | None]] = {
            symbol: (max(int(span.lower), 0) if span.lower.is_Integer else 0, _finite(span.upper))
            for symbol, span in graph.ranges.items()
        }
        self._equal = _asserted_equal(graph)
        of_inputs = self._add_inputs(graph, schema)
        for node in graph.calls(torch.ops.recexport.distinct_samples.default):
            count = expression_of(value(node)[0].shape[1])  # at most the batch
            self.kinds[count], self._ranges[count] = BATCH, (1, None)
        for node in graph.nodes:
            shape = shape_of(node) if isinstance(value(node), Tensor) else ()
            if shape and self.kinds.get(shape[0]) == BATCH:
                padded = {size for size in shape[1:] if isinstance(size, sympy.Symbol)} - of_inputs
                self.kinds = dict.fromkeys(padded, LENGTH) | self.kinds
        for node in graph.nodes:
            # The trace gives a slice of a padded length a symbol of its own.
            if is_view(node) and all(symbols_of(operand) <= self.kinds.keys() for operand in node.all_input_nodes):
                self.kinds = dict.fromkeys(node.meta.get("unbacked_bindings") or (), LENGTH) | self.kinds

    def _add_inputs(self, graph: Graph, schema: Schema) -> set[sympy.Symbol]:
        batches, counts = set(), set()
        for node, port in zip(graph.inputs, schema.inputs):
            for dim, (size, named) in enumerate(zip(shape_of(node), port.shape)):
                for symbol in symbols_in(size):
                    assert isinstance(named, Size)
                    if named.name not in schema.derived:
                        least, most = schema.sizes[named.name]
                        self._ranges[symbol] = (least or 0, most)
                    self.kinds.setdefault(symbol, LENGTH if dim else BATCH)
                    if port.role == "inverse" or (port.role == "lengths" and (dim or not port.keys)):
                        batches.add(symbol)
                    elif port.role != "tensor" and not dim and not (port.role == "values" and named.scale > 1):
                        counts.add(symbol)  # a scale means that the model takes as many ids from each sample
        found = set(self.kinds)
        self.kinds = {symbol: self.kinds[symbol] for symbol in found - counts} | dict.fromkeys(batches, BATCH)
        return found

    def is_ragged(self, node: fx.Node) -> bool:
        """Whether it takes or gives something whose size is neither the batch nor a padded length."""
        return any(symbols_of(each) - self.kinds.keys() for each in (node, *node.all_input_nodes))

    def unified(self, size: int | sympy.Expr) -> int | sympy.Expr:
        """A size, with one symbol for those that the graph asserts to be equal."""
        return size if isinstance(size, int) else size.xreplace(self._equal)

    def range_of(self, symbol: sympy.Symbol) -> tuple[int, int | None]:
        return self._ranges.get(symbol, (0, None))


def _asserted_equal(graph: Graph) -> dict[sympy.Expr, sympy.Expr]:
    """The sizes from the data that equal others. torch keeps a symbol for each, and asserts that on each call."""
    found: dict[sympy.Expr, sympy.Expr] = {}
    claims = [
        sympy.sympify(expression_of(value(node.args[0]))) for node in graph.calls(torch.ops.aten._assert_scalar.default)
    ]
    for claim in [claim for claim in claims if isinstance(claim, sympy.Eq)] * 2:  # a later one may simplify an earlier
        sides = [side.xreplace(found) for side in claim.args]
        for size, other in (sides, sides[::-1]):
            is_plain = not (size.is_Add or size.is_Mul) and size.free_symbols.isdisjoint(other.free_symbols)
            if is_plain and is_from_data(size) and other.free_symbols:
                found = {old: known.xreplace({size: other}) for old, known in found.items()} | {size: other}
                break
    return found


def _finite(bound: sympy.Basic) -> int | None:
    return int(bound) if isinstance(bound, sympy.Integer) and bound < 2**31 else None


def evaluated(size: int | torch.SymInt | sympy.Expr, numbers: dict[sympy.Symbol, int]) -> int:
    return int(sympy.sympify(expression_of(size)).subs(numbers))


def span_of(
    size: int | torch.SymInt | sympy.Expr, least: dict[sympy.Symbol, int], most: dict[sympy.Symbol, int]
) -> tuple[int, int]:
    """The least and the most of a size that rises or falls with each of its symbols."""
    symbols = list(symbols_in(size))
    corners = itertools.product(*((least[symbol], most[symbol]) for symbol in symbols))
    found = [max(evaluated(size, dict(zip(symbols, corner))), 0) for corner in corners]
    return min(found), max(found)
