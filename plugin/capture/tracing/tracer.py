"""One run of torch.export over a function of the inputs, at given shapes."""

import contextlib
import functools
import logging
import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from recexport.batch.tree import Leaf, Tree
from recexport.capture.errors import refusals
from recexport.capture.errors.diagnosis import explained, locate, paths_of
from recexport.capture.python.conversions import torchs_builtins_in_this_thread
from recexport.capture.python.frames import stack_at
from recexport.capture.python.state import Attributes
from recexport.capture.python.watch import Retrace, current_watch
from recexport.capture.sizes.guards import Guard, Kind, guard_here, is_asked_by_an_operator, required_answer
from recexport.capture.sizes.shapes import InputShapes, Substitution, holds_at, symbols_in
from recexport.capture.tracing.interception import Interception
from recexport.capture.tracing.scope import prepared_for_export
from recexport.capture.tracing.substitution import patched
from recexport.decomps import for_capture
from recexport.internals import (
    at_general_sizes,
    check_on_each_call,
    composite_of,
    computed,
    expression_of,
    is_fake,
    is_from_data,
    on_each_guard,
    on_unknown_claim,
    partial_graphs_unprinted,
    redecomposed,
    sizes_in,
    sizes_may_be_0,
    value_range,
)
from recexport.ir.graph import Graph
from recexport.ir.nodes import operand, shape_of, value
from recexport.ops.shortcuts import bounds_from, choosing, clamps_in

aten = torch.ops.aten
# It takes the inputs and the weights that were asked for, and appends its results to the list.
Function = Callable[[list[Tensor], list[Leaf]], Tree]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence torch.export, which prints the partial graph on an error, and warns of what our errors say better."""
    logs = [
        logging.getLogger(name)
        for name in (
            "torch.fx.experimental.symbolic_shapes",
            "torch._subclasses.fake_tensor",
            "torch.fx._symbolic_trace",
        )
    ]
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning)
        warnings.filterwarnings("ignore", "Raw SymInt value")  # about a node for a layout, which nothing then uses
        for log in logs:
            undo.enter_context(patched(log, "disabled", True))
        undo.enter_context(partial_graphs_unprinted())
        yield


def _drop_failed_calls(program: ExportedProgram) -> None:
    """An operator that raised, where the model caught the error, has left a node with no value."""
    calls = [node for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    if failed := [node for node in calls if node.target._schema.returns and value(node) is None and not node.users]:
        for node in failed:
            program.graph.erase_node(node)
        program.graph_module.recompile()


def _foreign_composites(program: ExportedProgram) -> dict[Any, Callable[..., Any]]:
    """Other libraries' operators that are written in torch's. They are inlined, since they may branch on sizes."""
    operators = {node.target for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload)}
    foreign = (each for each in operators if each.namespace not in ("aten", "recexport", "fbgemm"))
    composites = list(filter(composite_of, foreign))
    table = torch.export.default_decompositions() if composites else {}
    return {each: table[each] for each in composites if each in table}


@dataclass
class Trace:
    """One trace of `model` at the hints of `shapes`. `run` fills in the other fields, also if it then fails."""

    model: Callable[..., object]
    shapes: InputShapes
    guards: list[Guard] = field(default_factory=list)  # on the inputs' sizes, in the symbols of `shapes.dims`
    checks: list[Guard] = field(default_factory=list)  # on sizes that come from the data
    stopped_at: Guard | None = None  # the last question about data that had no answer
    symbols: Substitution = field(default_factory=dict)  # the dimension that each of torch's symbols stands for
    sliced: dict[sympy.Expr, str | None] = field(default_factory=dict)  # the slices' lengths that were 1, and where
    changed: list[str] = field(default_factory=list)  # the state that the call changed
    results: list[Leaf] = field(default_factory=list)
    result: Tree = field(default_factory=lambda: Tree("constant"))
    attributes: Attributes = field(init=False)  # as they were before the call
    program: ExportedProgram = field(init=False)
    functional: Graph | None = None

    @functools.cached_property
    def _paths(self) -> dict[nn.Module, str]:
        return paths_of(self.model)

    @property
    def _quotients(self) -> list[sympy.Symbol]:
        """The free symbols that are no dimension. Each gets an input of its own while the trace is made."""
        return [symbol for symbol in self.shapes.hints if symbol in self.shapes.quotients]

    def _assume_shapes(self, tensors: Sequence[Tensor], extra: Sequence[Tensor]) -> None:
        dims = [pair for shape, tensor in zip(self.shapes.dims, tensors) for pair in zip(shape, tensor.shape)]
        sizes = {dim: size for dim, size in dims if isinstance(size, torch.SymInt)}
        sizes |= {symbol: tensor.shape[0] for symbol, tensor in zip(self._quotients, extra)}
        self.symbols = {expression_of(size): self.shapes.in_dims(symbol) for symbol, size in sizes.items()}
        for symbol in self.shapes.hints:
            least, most = self.shapes.bounds_of(symbol)
            torch._check(sizes[symbol] >= least)
            torch._check(most is None or sizes[symbol] <= most)
        for dim, size in sizes.items():
            if dim not in self.shapes.hints:
                torch._check(size == computed(self.shapes.sizes[dim], sizes))

    def _record(self, guard: Guard) -> None:
        if guard.condition.free_symbols <= self.symbols.keys():
            guard.condition = guard.condition.xreplace(self.symbols)
            self.guards.append(guard)
        else:
            self.checks.append(guard)

    @contextlib.contextmanager
    def _listening(self, fake: Tensor) -> Iterator[None]:
        made: list[tuple[int, Guard]] = []  # the guards made in calls of torch's functions, by call number

        def here(condition: sympy.Basic) -> Guard:
            guard = guard_here(condition, calls.function, self._paths)
            made.extend([(calls.count, guard)] if calls.function else [])
            return guard

        def on_squeeze(condition: sympy.Basic) -> None:
            (guard := here(condition)).kind = Kind.SQUEEZE
            self._record(guard)

        def answer(claim: sympy.Basic) -> bool | None:
            is_question = isinstance(claim, sympy.logic.boolalg.Boolean) and not claim.is_Symbol
            if is_question and (required := required_answer(claim, calls.function)) is not None:
                check_on_each_call(fake, claim if required else sympy.Not(claim))
                return required
            if is_question and is_asked_by_an_operator(calls.function):
                return at_general_sizes(fake, claim)
            self.stopped_at = here(claim)
            return None

        def where() -> str | None:
            return locate(stack_at(sys._getframe()), self._paths)

        def on_slice(length: sympy.Basic) -> None:
            self.sliced.setdefault(length.xreplace(self.symbols), where())

        calls = Interception(on_squeeze, on_slice, where)
        with on_each_guard(fake, lambda found: self._record(here(found))), on_unknown_claim(fake, answer), calls:
            yield
            calls.squeezes.require_harmless()
        # torch learns a range only from a bound. With it, the second trace gives `positions[:n]` n rows.
        for bound in [bound for check in self.checks for bound in bounds_from(check.condition)]:
            check_on_each_call(fake, bound)
        for call, guard in made:
            # The model caught the error, so at other sizes it goes another way.
            if call in calls.failed and guard.kind is Kind.OPERATOR:
                guard.kind = Kind.BRANCH

    def run(self, function: Function, like: Sequence[Tensor], weights: Sequence[Tensor] = ()) -> "Trace":
        """Trace `function` on tensors of the types of `like`, and put back the state that it changes."""
        while True:
            try:
                return self._run_once(function, like, weights)
            except Retrace:
                self.guards, self.checks, self.sliced, self.results, self.stopped_at = [], [], {}, [], None

    def _run_once(self, function: Function, like: Sequence[Tensor], weights: Sequence[Tensor]) -> "Trace":
        shapes = self.shapes
        inputs = [tensor.new_empty(list(map(shapes.hint, shape))) for tensor, shape in zip(like, shapes.dims)]
        varying = [[dim for dim, size in enumerate(own) if symbols_in(shapes.simplified(size))] for own in shapes.dims]
        extra = [torch.empty(shapes.hints[symbol], 0) for symbol in self._quotients]
        dims = [dict.fromkeys(own, Dim.AUTO) for own in (*varying, *[[]] * len(weights), *[[0]] * len(extra))]

        def call_model(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
            given = len(inputs) + len(weights)
            self._assume_shapes(tensors[: len(inputs)], tensors[given:])
            attributes = self.attributes = Attributes(self.model)
            try:
                with torchs_builtins_in_this_thread(), current_watch().tracing(attributes), self._listening(tensors[0]):
                    self.result = function(list(tensors[:given]), self.results)
            finally:
                self.changed = list(dict.fromkeys(self.changed + attributes.changed()))
                attributes.restore()
            return tuple(leaf.tensor for leaf in self.results)

        class Flat(nn.Module):
            def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
                return call_model(tensors)

        flat = Flat()
        flat.model = self.model  # type: ignore[assignment]
        with prepared_for_export(flat), explained(self._paths), _quiet(), sizes_may_be_0():
            example = (*inputs, *weights, *extra)
            self.program = torch.export.export(flat, example, dynamic_shapes=(tuple(dims),), strict=False)
        _drop_failed_calls(self.program)
        return self

    def size(self, traced: int | sympy.Expr, shapes: InputShapes) -> sympy.Expr:
        """A size of the graph in the free symbols of `shapes`. One that comes from the data keeps its own."""
        return shapes.simplified(sympy.sympify(traced).xreplace(self.symbols))

    def sizes(self, shapes: InputShapes) -> Iterator[sympy.Expr]:
        """The sizes of the graph's tensors, in the free symbols of `shapes`."""
        yield from (self.size(size, shapes) for size in sizes_in(list(map(value, self.program.graph.nodes))))

    def has_settled_clamps(self, shapes: InputShapes) -> bool:
        """Whether new bounds decide a slice's length, as `n <= 512` does `Min(512, n)`. A new trace is then simpler."""
        if shapes.bounds == self.shapes.bounds:
            return False
        clamps = {clamp for size in self.sizes(shapes) for clamp in clamps_in(size) if not is_from_data(clamp)}
        cases = (shapes.in_dims(choosing(clamp, chosen)) for clamp in clamps for chosen in clamp.args)
        return any(shapes.implies(case) and not self.shapes.implies(case) for case in cases)

    def has_shapes(self, shapes: InputShapes) -> bool:
        """Whether torch has related the inputs' sizes exactly as `shapes` does."""
        names = self.program.graph_signature.user_inputs[: len(shapes.dims)]
        nodes = [node for node in self.program.graph.find_nodes(op="placeholder") if node.name in names]
        own = [self.size(symbol, shapes) for symbol in symbols_in(*(size for node in nodes for size in shape_of(node)))]
        return len(own) == len(shapes.hints) and set(own) == shapes.hints.keys()

    def make_functional(self) -> None:
        """The second half of tracing. Decompositions may tie sizes too, and add to the guards."""

        def notice(condition: sympy.Basic) -> None:
            if isinstance(condition, sympy.Eq) and condition.free_symbols <= self.symbols.keys():
                self._record(Guard(condition, Kind.OPERATOR, None, None, "", None))

        fake = next(filter(is_fake, map(value, self.program.graph.nodes)))
        with explained(self._paths), _quiet(), sizes_may_be_0(), on_each_guard(fake, notice):
            refusals.refuse_dropout(self.program)
            refusals.refuse_seeded_draws(self.program, current_watch().seeds_torch_at)
            refusals.refuse_unusual_tensors(self.program)
            program = redecomposed(self.program, for_capture() | _foreign_composites(self.program))
            refusals.refuse_mutation(program)
            self.functional = Graph.from_exported(program)

    def graph(self, shapes: InputShapes) -> Graph:
        """The functional graph. `shapes` are those for which it holds. Call this once."""
        if self.functional is None:
            self.make_functional()
        graph, count = self.functional, len(self._quotients)
        assert graph is not None
        for extra, symbol in zip(graph.inputs[len(graph.inputs) - count :], self._quotients):
            self._read_from_inputs(graph, extra, self.shapes.quotients[symbol])
        self.bound(graph, shapes)
        for node in graph.calls(aten._assert_scalar.default):
            self._locate(node)
        return graph

    def bound(self, graph: Graph, shapes: InputShapes) -> None:
        """Give the graph the bounds of `shapes`, and not those that an operator's shortcut left."""
        for symbol in symbols_in(*(size for node in graph.inputs for size in shape_of(node))):
            graph.ranges[symbol] = value_range(*shapes.bounds_of(self.size(symbol, shapes)))

    def _read_from_inputs(self, graph: Graph, extra: fx.Node, quotient: sympy.Expr) -> None:
        first = next(node for node in graph.nodes if node.op != "placeholder")
        places = {dim: (node, at) for node, own in zip(graph.inputs, self.shapes.dims) for at, dim in enumerate(own)}

        def node_of(size: sympy.Expr) -> fx.Node | int:
            if size.is_Integer:
                return int(size)
            if size.is_Symbol:
                return graph.call(first, aten.sym_size.int, *places[size])
            combine = operator.add if size.is_Add else operator.mul if size.is_Mul else operator.floordiv
            return functools.reduce(lambda a, b: graph.call(first, combine, a, b), map(node_of, size.args))

        sizes = list(extra.users)
        for size in sizes:
            size.replace_all_uses_with(node_of(quotient))  # type: ignore[arg-type]
        for node in (*sizes, extra):
            graph.module.graph.erase_node(node)

    def _locate(self, assertion: fx.Node) -> None:
        """torch adds these after the trace, with the line that made the size. Give them the line that checks it."""
        condition = expression_of(value(operand(assertion)))
        same_sizes = [check for check in self.checks if symbols_in(check.condition) == symbols_in(condition)]

        def agreement(check: Guard) -> int:
            trials = [dict.fromkeys(symbols_in(condition), number) for number in (-1, 0, 1, 2, 2**30)]
            is_alike = isinstance(check.condition, sympy.Eq) == isinstance(condition, sympy.Eq)
            return is_alike + sum(holds_at(check.condition, at) == holds_at(condition, at) for at in trials)

        if (check := max(same_sizes, key=agreement, default=None)) and check.stack_trace:
            assertion.meta["stack_trace"] = check.stack_trace
