"""The sizes that a compiler tunes its kernels for. The code that it makes holds for all others too."""

import itertools
from collections.abc import Collection, Iterator

import sympy
from torch import Tensor
from torch.utils import _pytree as pytree

from recexport.backends.split.internals import HintingCopier, guards_in, hints_in
from recexport.backends.split.sizes import BATCH, LENGTH, Sizes, symbols_of
from recexport.batch.schema import Schema
from recexport.ir.graph import Graph, copied
from recexport.ir.nodes import shape_of, value
from recexport.ir.size_rules import Term, size_rules

Hints = dict[sympy.Symbol, int]
_LEAST = 11  # what is left of a smaller size after a slice or a stride may be 0 or 1, which operators treat apart
_PRIMES_TRIED = 8


def _primes_near(wanted: int) -> Iterator[int]:
    """Those below it first, since kernels are chosen by the next power of two."""
    below = filter(sympy.isprime, range(wanted, max(wanted // 2, _LEAST - 1), -1))
    return itertools.chain(below, filter(sympy.isprime, itertools.count(max(wanted + 1, _LEAST))))


def _fixed_sizes(graph: Graph) -> set[int]:
    tensors = (leaf for leaf in pytree.tree_leaves(list(map(value, graph.nodes))) if isinstance(leaf, Tensor))
    return {size for tensor in tensors for size in tensor.shape if isinstance(size, int)}


def _conditions(graph: Graph, schema: Schema) -> Iterator[sympy.Basic]:
    """What the sizes of a valid batch meet, and what the graph's traces have assumed of them."""
    shapes = {port.name: shape_of(node) for port, node in zip(schema.inputs, graph.inputs)}

    def product(term: Term) -> sympy.Expr:
        return sympy.Mul(term.factor, *(shapes[name][dim] for name, dim in term.dimensions))

    for rule in size_rules(schema):
        total = sympy.Add(*map(product, rule.terms))
        yield sympy.Rel(total if rule.modulus is None else total % product(rule.modulus), rule.number, rule.relation)
    yield from map(graph.fake_mode.shape_env.replace, guards_in(graph.fake_mode))


def _wanted(
    graph: Graph, symbols: Collection[sympy.Symbol], sizes: Sizes, max_batch: int | None, max_length: int | None
) -> Hints:
    """The size to aim each hint at: the given bound, or else the example's. Counts of ids grow with the batch."""
    example = {symbol: hint for symbol, hint in hints_in(graph.fake_mode).items() if symbol in symbols}
    # A batch that the model takes in groups of 8 is 8 times its symbol.
    dimensions = [sympy.sympify(size).as_coeff_Mul() for node in graph.inputs for size in shape_of(node)]
    scales = {symbol: min((int(n) for n, own in dimensions if own == symbol), default=1) for symbol in symbols}

    def largest(kind: str | None) -> int:
        own = (size * scales[symbol] for symbol, size in example.items() if sizes.kinds.get(symbol) == kind)
        return max(own, default=1) or 1

    samples, ids = largest(BATCH), largest(None)
    growth = (max_batch or samples) / samples
    given = {BATCH: max_batch, LENGTH: max_length, None: None}
    # The example's values are gone, and with them the sizes that were read from those.
    guessed = {BATCH: samples, LENGTH: max(largest(LENGTH), ids // samples), None: max(ids, samples)}
    wanted = {}
    for symbol in symbols:
        if bound := given[kind := sizes.kinds.get(symbol)]:
            wanted[symbol] = bound // scales[symbol]
        else:
            wanted[symbol] = round(example.get(symbol, guessed[kind]) * (1 if kind else growth))
    return wanted


def _chosen(graph: Graph, schema: Schema, sizes: Sizes, max_batch: int | None, max_length: int | None) -> Hints:
    """A number for each size, near the one that is wanted, such that together they make a valid batch.

    Where they can be, they are distinct primes: a trace takes sizes that happen to be equal, or to divide, to be so
    always.
    """
    if not (symbols := sorted({symbol for node in graph.nodes for symbol in symbols_of(node)}, key=str)):
        return {}
    hints = {symbol: hint for symbol, hint in hints_in(graph.fake_mode).items() if symbol in symbols}
    wanted, taken = _wanted(graph, symbols, sizes, max_batch, max_length), _fixed_sizes(graph)
    conditions = {each: each.free_symbols for each in _conditions(graph, schema)}

    def fits(symbol: sympy.Symbol, size: int) -> bool:
        numbers = {each: sympy.Integer(hint) for each, hint in (hints | {symbol: size}).items()}
        return all(each.xreplace(numbers) != sympy.false for each, own in conditions.items() if symbol in own)

    for symbol in sorted(symbols, key=lambda each: -wanted[each]):  # so that one which bounds another makes room
        low, high = sizes.range_of(symbol)
        near = max(low, wanted[symbol] if high is None else min(wanted[symbol], high))
        primes = (prime for prime in _primes_near(near) if prime not in taken and prime >= low)
        tried = [size for size in itertools.islice(primes, _PRIMES_TRIED) if high is None or size <= high]
        tried += [size for size in range(near if high is None else high, max(low, 2) - 1, -1)[:64] if size not in taken]
        hints[symbol] = next((size for size in tried if fits(symbol, size)), hints.get(symbol, near))
        taken.add(hints[symbol])
    return hints


def tuned(graph: Graph, schema: Schema, max_batch: int | None, max_length: int | None) -> tuple[Graph, Sizes, Hints]:
    """A copy of the graph whose sizes have hints near these bounds, with the kinds of its sizes and those hints."""
    sizes = Sizes(graph, schema)
    if not (hints := _chosen(graph, schema, sizes, max_batch, max_length)):
        return graph.copy(), sizes, hints
    module = copied(graph.module, HintingCopier(graph.fake_mode, hints))
    return Graph(module, dict(graph.weights), dict(graph.ranges)), sizes, hints
