"""Two traces of a model, one for each side of a branch on sizes, as one graph.

What both sides compute alike stays outside the `cond`, before it and after it, where the passes can reach it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from recexport.batch.tree import Leaf, Tree
from recexport.capture.sizes import policy
from recexport.capture.sizes.guards import Guard, Kind
from recexport.capture.sizes.shapes import InputShapes, Symbols, symbols_in
from recexport.capture.tracing.tracer import Trace
from recexport.internals import computed, expression_of, is_from_data, sizes_in
from recexport.ir.equivalence import Comparison, is_input_size, is_same_weight, paired_arguments
from recexport.ir.graph import CHECKS, Graph
from recexport.ir.layouts import read_by_strides
from recexport.ir.nodes import dtype_of, is_call, is_tensor, rank_of, shape_of, value, weight_name
from recexport.ir.source import where_line
from recexport.ops.checks import require
from recexport.ops.errors import ExportError
from recexport.ops.lookup import LOOKUPS

aten, ops = torch.ops.aten, torch.ops.recexport
Pair = tuple[fx.Node, fx.Node]  # of the general side, and of the special one
Numbers = dict[sympy.Symbol, Any]


@dataclass
class Captured:
    """A graph, and the shapes for which it is right."""

    trace: Trace
    shapes: InputShapes
    graph: Graph

    def size(self, traced: Any) -> sympy.Expr:
        return self.trace.size(traced, self.shapes)


def _common_shapes(base: InputShapes, sides: tuple[Captured, Captured]) -> InputShapes:
    """`base`, with what both sides require."""
    general, special = (side.shapes for side in sides)
    shapes = dataclasses.replace(base, hints={s: general.hint(base.in_dims(s)) for s in base.hints})
    first: dict[object, sympy.Symbol] = {}
    for dim in base.sizes:
        shapes = shapes.assuming(sympy.Eq(dim, first.setdefault((general.sizes[dim], special.sizes[dim]), dim)))
    for fact, where in (general.facts | special.facts).items():
        if general.implies(fact) and special.implies(fact):
            shapes = shapes.assuming(fact, where)
    return dataclasses.replace(shapes, narrowed=(*general.narrowed, *special.narrowed))


def _with_unrelated_ties(special: InputShapes, general: InputShapes, condition: sympy.Basic) -> InputShapes:
    """`special`, with the general side's ties between sizes that `condition` does not read.

    A side that ignores an input would otherwise leave its size unrelated.
    """
    choosing, first = symbols_in(*map(special.simplified, condition.free_symbols)), dict[object, sympy.Symbol]()
    for dim, size in general.sizes.items():
        if size.is_Symbol and special.sizes[dim].is_Symbol and special.sizes[dim] not in choosing:
            special = special.assuming(sympy.Eq(dim, first.setdefault(size, dim)))
    return special


class _Alignment:
    """Which nodes of the two sides are one node of the whole, and which pairs are the results of the `cond`."""

    def __init__(self, shapes: InputShapes, general: Captured, special: Captured, shares_data_sizes: bool) -> None:
        self._shapes, self._sides, self._shares_data_sizes = shapes, (general, special), shares_data_sizes
        self._images = {s: [side.shapes.simplified(shapes.in_dims(s)) for side in self._sides] for s in shapes.hints}
        self._by_strides = read_by_strides(general.graph) | read_by_strides(special.graph)
        self.before = self._placeholders()  # the general node, for each special one
        self.arguments: dict[Pair, list[Any]] = {}  # of each node of the whole: pairs, sizes and constants
        self.after: list[Pair] = []
        self.differing: list[Pair] = []
        self._align_before()
        self._align_after()

    def _placeholders(self) -> dict[fx.Node, fx.Node]:
        general, special = (side.graph for side in self._sides)
        found = dict(zip(special.inputs, general.inputs))
        named = {weight_name(node): node for node in general.placeholders}
        for node in special.placeholders:
            name = weight_name(node)
            if name in general.weights and is_same_weight(general.weights[name], special.weights[name]):
                found[node] = named[name]
        return found

    @functools.cache  # noqa: B019
    def size(self, ours: Any, theirs: Any) -> sympy.Expr | None:
        """The size of the whole that is `ours` on the general side, and `theirs` on the special one."""
        wanted = [side.size(size) for side, size in zip(self._sides, (ours, theirs))]
        for at, size in enumerate([] if any(map(is_from_data, wanted)) else wanted):
            symbols = list(size.free_symbols)
            choices = [[own for own, images in self._images.items() if images[at] == symbol] for symbol in symbols]
            for choice in itertools.islice(itertools.product(*choices), 64):
                found = size.xreplace(dict(zip(symbols, choice)))
                if [side.shapes.simplified(self._shapes.in_dims(found)) for side in self._sides] == wanted:
                    return found
        return None

    def shape(self, pair: Pair) -> list[sympy.Expr | None] | None:
        """None if the two are no tensors of one type and rank."""
        if not all(map(is_tensor, pair)) or len({(dtype_of(node), rank_of(node)) for node in pair}) > 1:
            return None
        return list(map(self.size, *map(shape_of, pair)))

    def has_common_shapes(self) -> bool:
        """Whether each tensor that the sides share has one shape that does for both."""
        shapes = [
            self.shape(pair) for pair in self.arguments if is_tensor(pair[0]) and not _data_sizes(map(value, pair))
        ]
        return all(shape is not None and None not in shape for shape in shapes)

    def _would_tie(self, arguments: list[Any]) -> bool:
        """Whether a call meets two sizes that are related on one side only."""
        shapes = [self.shape(each) or [] if isinstance(each, tuple) else [each] for each in arguments]
        images = [self._images[symbol] for symbol in symbols_in(*itertools.chain(*shapes))]
        return any(
            symbols_in(a) & symbols_in(b) for one, two in itertools.combinations(images, 2) for a, b in zip(one, two)
        )

    def _arguments(self, pair: Pair, is_known: Callable[[Pair], bool]) -> list[Any] | None:
        """The arguments of a single call that can replace both nodes, if there is one."""
        if (pairs := paired_arguments(*pair)) is None or not self._by_strides.isdisjoint(pair):
            return None
        found: list[Any] = []
        for a, b in pairs:
            if is_input_size(a) and is_input_size(b):
                if (size := self.size(expression_of(value(a)), expression_of(value(b)))) is None:
                    return None
                found.append(size)
            elif isinstance(a, fx.Node) or isinstance(b, fx.Node):
                if not (isinstance(a, fx.Node) and isinstance(b, fx.Node) and is_known((a, b))):
                    return None
                found.append((a, b))
            else:
                found.append(a)
        return None if self._would_tie(found) else found

    def _is_before(self, pair: Pair) -> bool:
        return self.before.get(pair[1]) is pair[0]

    def _align_before(self) -> None:
        general, special = (side.graph for side in self._sides)
        unmatched: dict[object, list[fx.Node]] = {}
        for node in general.nodes:
            unmatched.setdefault(node.target, []).append(node)
        for node in special.nodes:
            sources = [each for each in node.all_input_nodes if not is_input_size(each)]
            if node.op != "call_function" or is_input_size(node) or not all(each in self.before for each in sources):
                continue
            if not self._shares_data_sizes and node.meta.get("unbacked_bindings"):
                continue
            for other in unmatched.get(node.target, []):
                is_near = not sources or other in self.before[sources[0]].users
                if is_near and (arguments := self._arguments((other, node), self._is_before)) is not None:
                    self.before[node], self.arguments[other, node] = other, arguments
                    unmatched[node.target].remove(other)
                    break

    def _can_follow(self, pair: Pair) -> bool:
        """Whether a call after the `cond` may take this pair."""
        if self._is_before(pair) or ((shape := self.shape(pair)) is not None and None not in shape):
            return True
        return isinstance(value(pair[0]), list | tuple) and self._arguments(pair, self._can_follow) is not None

    def _align_after(self) -> None:
        waiting = list(zip(*(side.graph.results for side in self._sides)))
        while waiting:
            if self._is_before(pair := waiting.pop()) or pair in self.arguments or pair in self.differing:
                continue
            if self._can_follow(pair) and (arguments := self._arguments(pair, self._can_follow)) is not None:
                self.arguments[pair] = arguments
                self.after.append(pair)
                waiting += [each for each in arguments if isinstance(each, tuple)]
            else:
                self.differing.append(pair)
        self.after.sort()


def _call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    if is_call(node, aten._assert_scalar.default):
        return torch._check(args[0])
    is_view = is_call(node, aten.view.default, aten._unsafe_view.default)  # strides may be others now
    with fx.traceback.preserve_node_meta():
        fx.traceback.set_stack_trace([node.meta.get("stack_trace") or ""])
        assert callable(node.target)
        return aten.reshape.default(*args) if is_view else node.target(*args, **kwargs)


def _data_sizes(values: Iterable[Any]) -> Symbols:
    """The symbols that come from the data, in these numbers and in the shapes of these tensors."""
    leaves = pytree.tree_leaves(list(values))
    return frozenset(filter(is_from_data, symbols_in(*sizes_in(leaves), *map(expression_of, leaves))))


def _resized(tensor: Tensor, sizes: Iterable[Any]) -> Tensor:
    """`tensor`, with these expressions for its sizes. They equal its own whenever the branch runs."""
    for dim, size in enumerate(sizes):
        if size is not None and expression_of(size) != expression_of(tensor.shape[dim]):
            tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device))
    return tensor


class _Branch:
    """The nodes that only one side runs."""

    def __init__(self, side: Captured, results: list[fx.Node], outside: set[fx.Node]) -> None:
        self._side, self._results = side, results
        needed = {*results, *side.graph.calls(*CHECKS)}
        self.operands: list[fx.Node] = []
        self._nodes: list[fx.Node] = []
        for node in reversed(side.graph.nodes):
            if node not in needed or is_input_size(node):
                continue
            if node.op == "placeholder" or (
                node in outside and not isinstance(value(node), torch.SymBool | torch.SymFloat)
            ):
                self.operands += [node] * (node in results or not set(node.users).isdisjoint(self._nodes))
            else:
                needed.update(node.all_input_nodes)
                self._nodes.insert(0, node)

    def numbers(self, shapes: InputShapes, dims: Numbers) -> Numbers:
        """The side's free sizes, each held inside its bounds, so that no trace of the branch assumes them."""
        own, found = self._side.shapes, {}
        for symbol in own.hints:
            (least, most), size = own.bounds_of(symbol), computed(own.in_dims(symbol), dims)
            if least > 2 and not shapes.implies(own.in_dims(symbol) >= least):
                size = torch.sym_max(size, least)
            if most is not None and not shapes.implies(own.in_dims(symbol) <= most):
                size = torch.sym_min(size, most)
            found[symbol] = size
        return found

    def __call__(self, operands: Iterable[Any], numbers: Numbers) -> list[Tensor]:
        def size(traced: Any) -> Any:
            return None if is_from_data(found := self._side.size(traced)) else computed(found, numbers)

        values = {
            node: _resized(given, map(size, shape_of(node))) if is_tensor(node) else given
            for node, given in zip(self.operands, operands)
        }
        outer = _data_sizes(values.values())
        for node in self._nodes:
            if node.op == "get_attr":
                values[node] = getattr(self._side.graph.module, str(node.target))
            else:
                given: Any = fx.node.map_arg(
                    (node.args, node.kwargs), lambda x: size(expression_of(value(x))) if is_input_size(x) else values[x]
                )
                is_check = is_call(node, aten._assert_scalar.default)
                if is_check and (claimed := _data_sizes([given[0][0]])) and claimed <= outer:
                    # `torch._check` would assume it of the other side too.
                    require(torch.scalar_tensor(given[0][0], dtype=torch.bool), f"{node.args[1]}{where_line(node)}")
                else:
                    values[node] = _call(node, *given)
        return [values[node] for node in self._results]


class Merger:
    """The function of the inputs and of `weights` that takes the special side where `condition` holds.

    Without `shares_data_sizes`, an operator whose result's size depends on the data is run by each side for itself.
    """

    def __init__(
        self, base: InputShapes, condition: sympy.Basic, general: Captured, special: Captured, shares_data_sizes: bool
    ) -> None:
        special = dataclasses.replace(special, shapes=_with_unrelated_ties(special.shapes, general.shapes, condition))
        self.shapes = _common_shapes(base, (general, special))
        self._condition, self._sides = condition, (general, special)
        self._trace = Trace(self, self.shapes)
        self._has_leaked = False  # whether an operator in a branch has restricted a data size that both sides share
        self._alignment = _Alignment(self.shapes, general, special, shares_data_sizes)
        before = self._alignment.before
        self._hoisted = list(self._lookups_to_hoist())
        outside = {*before.values(), *self._hoisted}, set(before)
        self._branches = [
            _Branch(side, [pair[at] for pair in self._alignment.differing], outside[at])
            for at, side in enumerate(self._sides)
        ]
        self._held = [
            (node, side.graph.weights[name])
            for side in self._sides
            for node in side.graph.placeholders
            if (name := weight_name(node)) is not None and node not in before
        ]
        self.weights: dict[str, Tensor] = {}
        for node, tensor in self._held:
            names = (node.meta["weight"] + "_" * count for count in itertools.count())
            self.weights[next(name for name in names if name not in self.weights)] = tensor

    def _lookups_to_hoist(self) -> Iterator[fx.Node]:
        """Lookups that the special side only skips, as it may for a batch with no ids. They take any batch."""
        general, special = (side.graph for side in self._sides)
        shared = {*self._alignment.before.values(), *general.placeholders}
        if all(node in self._alignment.before for node in special.calls(*LOOKUPS)):
            for node in general.calls(ops.checked_lengths.default, ops.pooled_lookup.default):
                if node not in shared and shared.issuperset(node.all_input_nodes):
                    shared.add(node)
                    yield node

    def _cond(self, values: dict[Any, Any], dims: Numbers, numbers: Numbers) -> list[Tensor]:
        """Call `cond`, for the values in which the sides differ."""
        shapes = [self._alignment.shape(pair) or [] for pair in self._alignment.differing]
        before = self._alignment.before
        wanted = [[before.get(node, node) for node in branch.operands] for branch in self._branches]
        nodes = list(dict.fromkeys(itertools.chain(*wanted)))
        symbolic = {dim: size for dim, size in dims.items() if not isinstance(expression_of(size), int)}
        sizes = {expression_of(size): size for size in symbolic.values()}

        def function_of(branch: _Branch, own: list[fx.Node]) -> Callable[..., tuple[Tensor, ...]]:
            def run(*given: Any) -> tuple[Tensor, ...]:
                held = dict(zip([*nodes, *sizes], given))
                inner = {dim: held.get(expression_of(size), expression_of(size)) for dim, size in dims.items()}
                whole = {symbol: computed(self.shapes.in_dims(symbol), inner) for symbol in numbers}
                earlier, shared = len(self._trace.checks), _data_sizes(given) | symbols_in(*sizes)
                results = branch([held[node] for node in own], branch.numbers(self.shapes, inner))
                self._has_leaked |= any(symbols_in(each.condition) <= shared for each in self._trace.checks[earlier:])
                fitted = [
                    _resized(result, (None if size is None else computed(size, whole) for size in shape))
                    for result, shape in zip(results, shapes)
                ]
                return tuple(result.clone(memory_format=torch.contiguous_format) for result in fitted)

            return run

        general, special = map(function_of, self._branches, wanted)
        operands = (*(values[node] for node in nodes), *sizes.values())
        return list(torch.ops.higher_order.cond(computed(self._condition, dims), special, general, operands))

    def _require_each_sides_sizes(self, dims: Numbers) -> None:
        for side, taken in zip(self._sides, (sympy.Not(self._condition), self._condition)):
            for fact, where in side.shapes.facts.items():
                if fact != taken and not self.shapes.implies(fact):
                    holds = torch.scalar_tensor(computed(sympy.Not(taken) | fact, dims), dtype=torch.bool)
                    require(holds, f"where {taken}, the model needs {fact}" + (f", at {where}" if where else ""))

    def __call__(self, tensors: list[Tensor], results: list[Leaf]) -> Tree:
        general, alignment = self._sides[0], self._alignment
        values: dict[Any, Any] = dict(zip([*general.graph.inputs, *(node for node, _ in self._held)], tensors))
        dims = {
            dim: n
            for own, tensor in zip(self.shapes.dims, tensors)
            for dim, n in zip(own, tensor.shape)
            if symbols_in(dim)
        }
        numbers = {symbol: computed(self.shapes.in_dims(symbol), dims) for symbol in self.shapes.hints}

        def argument(given: Any) -> Any:
            if isinstance(given, tuple):
                return values[given] if given in values else values[given[0]]
            return computed(given, numbers) if isinstance(given, sympy.Basic) else given

        def run(pair: Pair) -> Any:
            spec = pytree.tree_structure((pair[0].args, dict(pair[0].kwargs)))
            return _call(pair[0], *pytree.tree_unflatten(map(argument, alignment.arguments[pair]), spec))

        self._require_each_sides_sizes(dims)
        for pair in sorted((ours, theirs) for theirs, ours in alignment.before.items() if ours.op != "placeholder"):
            values[pair[0]] = run(pair)
        for node in self._hoisted:
            values[node] = _call(node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
        if alignment.differing:
            values |= zip(alignment.differing, self._cond(values, dims, numbers))
        for pair in alignment.after:
            values[pair] = run(pair)
        pairs = zip(*(side.graph.results for side in self._sides))
        results += [leaf._replace(tensor=argument(pair)) for leaf, pair in zip(general.trace.results, pairs)]
        return general.trace.result

    def _is_met(self, guard: Guard) -> bool:
        """Whether a guard of the joined trace leaves both sides all their sizes."""
        shapes = self.shapes
        if guard.kind is Kind.BRANCH:  # in an operator's own Python, through which both sides have been traced
            if isinstance(guard.condition, sympy.Ne) and self._sides[0].shapes.implies(guard.condition):
                return self._alignment.has_common_shapes()
            guard = dataclasses.replace(guard, kind=Kind.OPERATOR)
        if policy.is_equation(guard):
            return shapes.implies(guard.condition)
        return not policy.is_open(guard, shapes, shapes, self._trace.sizes)

    def traced(self, like: list[Tensor]) -> Captured | None:
        """The joined graph, for inputs of the types of `like`. None if one side would restrict the other."""
        trace = self._trace.run(self, like, list(self.weights.values()))
        if self._has_leaked or not all(map(self._is_met, trace.guards)):
            return None
        if not trace.has_shapes(self.shapes):
            return None
        graph = trace.graph(self.shapes)
        graph.make_weights(dict(zip(graph.inputs[len(like) :], self.weights.items())))
        return Captured(trace, self.shapes, graph)


def computes_the_same(general: Captured, special: Captured) -> bool:
    """Whether the general graph gives the special one's values there too, in whatever shape."""

    def there(size: Any) -> sympy.Expr:
        return special.shapes.simplified(general.shapes.in_dims(general.size(size)))

    comparison = Comparison(general.graph, there, special.graph, special.size)
    return not comparison.first_difference(zip(general.graph.results, special.graph.results))


def fit_results(general: Captured, special: Captured, where: str | None, *, is_squeeze: bool) -> None:
    """Refuse results that one schema cannot describe. One that a `squeeze` made smaller gets the general rank."""
    pairs = list(zip(general.graph.results, special.graph.results))
    for index, (ours, theirs) in enumerate(pairs):
        shape = [special.shapes.simplified(general.shapes.in_dims(general.size(size))) for size in shape_of(ours)]
        ones = [dim for dim, size in enumerate(shape) if size == 1]
        if is_squeeze and len(shape) - len(ones) == sum(size != 1 for size in shape_of(theirs)) and ones:
            output = special.graph.output
            units = [dim for dim, size in enumerate(shape_of(theirs)) if size == 1]
            theirs = special.graph.call(output, aten.squeeze.dims, theirs, units)
            for dim in ones:
                theirs = special.graph.call(output, aten.unsqueeze.default, theirs, dim)
            pairs[index] = ours, theirs
    special.graph.output.args = (tuple(theirs for _, theirs in pairs),)
    kinds = [[(dtype_of(node), rank_of(node)) for node in nodes] for nodes in zip(*pairs)]
    if general.trace.result != special.trace.result or kinds[:1] != kinds[1:]:
        raise ExportError(
            "the model's result has another structure, type or rank on each side of a branch on a size",
            where=where,
            hint="return the same kind of result on both sides, or keep requests to one side with a Dim's bounds",
        )
