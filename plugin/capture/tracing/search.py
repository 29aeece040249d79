"""Finding the shapes for which a model's graph is right, with one trace for each way that its sizes lead it.

`sizes/policy.py` says which guards become rules of the schema, and which are open. The other side of an open one is
traced too: if the model raises there the guard is a bound, and else `branches.py` joins the two graphs.

The first trace is the plain one. It is made again with symbolic builtins if it converted a size, with views of the
batch if it wrote to a part, without guards on contiguity if one may be open, and over several calls if it set an
attribute.
"""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

import sympy

from recexport.capture.errors.diagnosis import ModelRaised, code_that_converted
from recexport.capture.python.branches import Captured, Merger, computes_the_same, fit_results
from recexport.capture.python.conversions import StandIns
from recexport.capture.python.later_calls import refuse_state
from recexport.capture.sizes import policy
from recexport.capture.sizes.counts import with_counts_of_ids
from recexport.capture.sizes.guards import Guard, Kind
from recexport.capture.sizes.narrowing import BY_A_PLAIN_NUMBER, with_broadcast_rows, with_losses, with_narrowings
from recexport.capture.sizes.shapes import InputShapes, Symbols, symbols_in
from recexport.capture.tracing.call import ModelCall
from recexport.capture.tracing.substitution import with_views
from recexport.capture.tracing.tracer import Trace
from recexport.capture.tracing.writes import writes_to_a_part
from recexport.ops.derived_sizes import layouts_ignored
from recexport.ops.errors import ExportError
from recexport.passes.canonicalize.simplify import simplify

MOST_BRANCHES = 8
_MOST_TRIES = 4  # of sizes for the other side of a branch, and of inputs that may be broadcast
_RESHAPES, _JOINS = re.compile("view|reshape|unflatten"), re.compile("cat|stack|lookup")
_HINT = (
    "use x.size(0) as it is, with no loop over it; "
    "or, for a size that never varies, pass dynamic_shapes with Dim.STATIC"
)


class Specialised(ExportError):
    """A size that must vary has only one value."""


class _NotBroadcast(ModelRaised):
    """A size of 1 in the example was tried as a larger one, but the model treats those otherwise."""


def _on_branch(shapes: InputShapes, condition: sympy.Basic, where: str | None) -> InputShapes:
    return with_losses(shapes.on_branch(condition, where), shapes, condition, (), where)


def _ties(shapes: InputShapes, guards: Sequence[Guard]) -> Iterator[tuple[Guard, Symbols, Symbols]]:
    """Each guard that makes two sizes one, with those that were tied to either before."""
    groups = {symbol: frozenset([symbol]) for symbol in shapes.hints}
    for guard in guards:
        symbols = sorted(symbols_in(shapes.simplified(guard.condition)), key=str)
        if guard.kind is Kind.OPERATOR and isinstance(guard.condition, sympy.Eq | sympy.Or) and len(symbols) == 2:
            one, two = groups[symbols[0]], groups[symbols[1]]
            if one != two:
                yield guard, one, two
                groups |= dict.fromkeys(one | two, one | two)


class Search:
    """The traces of one call of a model, and what they have shown about how it must be traced."""

    def __init__(self, call: ModelCall) -> None:
        self._call, self._stand_ins = call, StandIns()
        self._like = [leaf.tensor for leaf in call.leaves]
        self._needs_views, self._ignores_layouts, self._branches = False, False, 0
        self._first: Trace | None = None
        self._sliced: dict[sympy.Expr, str | None] = {}  # those of every trace

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        views = with_views() if self._needs_views else contextlib.nullcontext()
        with self._stand_ins.installed(), views, layouts_ignored(self._ignores_layouts):
            yield

    def _trace(self, shapes: InputShapes) -> Trace:
        """Trace the model. It is traced again if it turns out to convert sizes, or to write to a part of its batch."""
        trace, failure = Trace(self._call.model, shapes), None
        self._first = self._first or trace
        try:
            with self._scope():
                trace.run(self._call, self._like)
        except ExportError as error:
            failure = error
        self._sliced |= trace.sliced
        if not failure and not self._needs_views and writes_to_a_part(trace.program.graph):
            self._needs_views = True
            return self._trace(shapes)
        codes = [guard.code for guard in (*trace.guards, trace.stopped_at) if guard and guard.kind is Kind.CONVERSION]
        before = self._stand_ins
        self._stand_ins = before.extended(filter(None, [*codes, code_that_converted(failure) if failure else None]))
        if len(self._stand_ins) > len(before):
            self._first = None if self._first is trace else self._first
            try:
                return self._trace(shapes)
            except ExportError as error:
                if failure and not isinstance(error.__context__, TypeError):  # which only a stand-in may have caused
                    raise
                self._stand_ins = before  # what was converted may be a size that need not vary
        if failure:
            raise failure
        return trace

    def _refuse_specialised(self, start: InputShapes, shapes: InputShapes) -> None:
        for dim in sorted(start.must_vary, key=list(start.sizes).index):
            if symbols_in(start.sizes[dim]) and not symbols_in(shapes.sizes[dim]):
                fixing = (where for fact, where in shapes.facts.items() if len(symbols_in(start.simplified(fact))) == 1)
                where = next((where for where in reversed(list(fixing)) if where), None)
                raise Specialised(f"the model specialises {dim} to one number", where=where, hint=_HINT)

    def _at(self, shapes: InputShapes, tried: Symbols = frozenset(), trace: Trace | None = None) -> Captured:
        """Capture the model at the hints of `shapes`. The dimensions in `tried` are 1 in the example, and not here."""
        trace = trace or self._trace(shapes)
        if smaller := policy.below_the_bound(shapes, trace.guards):
            with contextlib.suppress(ExportError):
                if (captured := self._at(smaller, tried)).shapes.admits(shapes):
                    return captured
        required = policy.required(shapes, trace.guards)
        for position, guard in enumerate(trace.guards):
            if not policy.is_open(guard, shapes, required, trace.sizes):
                continue
            base = policy.required(shapes, trace.guards[:position])
            if policy.has_a_new_small_size(base, shapes) or (
                guard.kind is Kind.OPERATOR and policy.has_a_new_small_size(required, shapes)
            ):
                break  # what was assumed there says little of other sizes
            if policy.is_open(guard, base, required, trace.sizes):
                if symbols_in(base.simplified(guard.condition)) <= symbols_in(*map(base.simplified, tried)):
                    raise _NotBroadcast("the model's way depends on a size that is 1 in the example", where=guard.where)
                if guard.kind is Kind.OPERATOR and isinstance(guard.condition, sympy.Ne) and not self._ignores_layouts:
                    self._ignores_layouts = True  # the guard may compare a stride with a size
                    return self._at(shapes, tried)
                self._refuse_specialised(shapes, base)
                return self._both_sides(base, guard, required, tried, trace)
        self._refuse_specialised(shapes, required)
        leaves = zip(self._call.leaves, shapes.dims)
        plain = symbols_in(*(size for leaf, dims in leaves if leaf.role == "tensor" for size in dims))
        found = with_counts_of_ids(trace, required, plain)
        if found is required and trace.has_shapes(found) and not trace.has_settled_clamps(found):
            if trace.functional is None:
                trace.make_functional()
                return self._at(shapes, tried, trace)
            captured = Captured(trace, found, trace.graph(found))
            if trace.changed:
                with self._scope():
                    refuse_state(self._call, captured)
            return captured
        if found == trace.shapes:
            raise ExportError("torch relates the inputs' sizes in a way that a schema cannot express", hint=_HINT)
        return self.captured(found, tried)

    def _both_sides(
        self, base: InputShapes, guard: Guard, likely: InputShapes, tried: Symbols, trace: Trace
    ) -> Captured:
        """Follow the side of `guard` that `trace` took, and then the other, unless the model raises there."""
        self._branches += guard.kind is not Kind.SQUEEZE
        if self._branches > MOST_BRANCHES:
            hint = "keep requests to fewer cases with a Dim's bounds, or use torch.where"
            raise ExportError(
                f"the model branches on sizes more than {MOST_BRANCHES} times", where=guard.where, hint=hint
            )
        opposite, other = sympy.Not(guard.condition), None
        taken = _on_branch(base, guard.condition, guard.where)
        # Unless the model is seen to raise on the other side, to keep to this one is a narrowing.
        why: str | None = f"no sizes were found at which to trace the model where {opposite}"
        own = self._at(taken, tried, trace)
        choices = {tuple(hints.items()): hints for hints in policy.hints_where(opposite, base, own.shapes, likely)}
        for hints in itertools.islice(choices.values(), _MOST_TRIES):
            shapes = _on_branch(dataclasses.replace(base, hints=hints), opposite, guard.where)
            # A size that is 0 or 1 here may stay so on this side, since it varies on the example's.
            large = {symbol for symbol, hint in shapes.hints.items() if hint >= 2}
            varying = frozenset(dim for dim in shapes.must_vary if symbols_in(shapes.sizes[dim]) & large)
            try:
                other = self.captured(
                    dataclasses.replace(shapes, must_vary=varying, declared=shapes.declared & varying)
                )
                break
            except ModelRaised:
                why = None
            except ExportError:
                # An equality can be required, unless it fixes a size that must vary.
                if not isinstance(guard.condition, sympy.Eq) or guard.kind is Kind.SQUEEZE:
                    raise
                self._refuse_specialised(base, taken)
                why = f"the model cannot be traced where {opposite}"
        if other is None and guard.kind is not Kind.SQUEEZE:
            self._refuse_specialised(base, taken)
            dims = symbols_in(guard.condition) if why else ()
            return dataclasses.replace(own, shapes=with_narrowings(own.shapes, base, dims, why or "", guard.where))
        if other is None:
            return self._widened(own, base, guard)
        if len(other.shapes.hints) > len(own.shapes.hints) and len(taken.hints) < len(base.hints):
            return self._merged(base, guard.condition, other, own, guard)
        return self._merged(base, opposite, own, other, guard)

    def _widened(self, general: Captured, base: InputShapes, guard: Guard) -> Captured:
        """`general`, without the assumption that a squeezed size is not 1. Its graph is right there too."""
        shapes = dataclasses.replace(base, hints={s: general.shapes.hint(base.in_dims(s)) for s in base.hints})
        for fact, where in general.shapes.facts.items():
            shapes = shapes if fact == guard.condition else shapes.assuming(fact, where)
        shapes = dataclasses.replace(
            general.shapes, facts=shapes.facts, conditions=shapes.conditions, bounds=shapes.bounds
        )
        general.trace.bound(general.graph, shapes)
        return dataclasses.replace(general, shapes=shapes)

    def _merged(
        self, base: InputShapes, condition: sympy.Basic, general: Captured, special: Captured, guard: Guard
    ) -> Captured:
        is_squeeze = guard.kind is Kind.SQUEEZE
        fit_results(general, special, guard.where, is_squeeze=is_squeeze)
        if is_squeeze and computes_the_same(general, special):
            return self._widened(general, base, guard)
        for side in (general, special):
            simplify(side.graph)
            side.graph.prune()
        hint = "keep requests to one side with a Dim's bounds, or use torch.where"
        what = f"the trace holds only while {guard.condition}, and the other side cannot be joined to it"
        for shares_data_sizes in (True, False):
            try:
                with layouts_ignored(self._ignores_layouts):
                    if joined := Merger(base, condition, general, special, shares_data_sizes).traced(self._like):
                        return joined
            except ExportError as error:
                raise ExportError(what, where=guard.where, hint=hint) from error
        raise ExportError(what, where=guard.where, hint=hint)

    def _attempts(self, shapes: InputShapes, errors: list[ExportError]) -> Iterator[tuple[InputShapes, Symbols]]:
        """Ways to trace at sizes of 2 or more, where the hints have 0 or 1. `errors` are those of the earlier ways."""

        def held_at_1(symbols: Symbols) -> InputShapes:
            cause = next(iter(errors), None)
            found = shapes.fixed(symbols, cause._where if cause else None)
            dims = symbols_in(*map(shapes.in_dims, symbols))
            if cause is None or type(cause) is ModelRaised:  # the model takes no other size beside these
                return with_broadcast_rows(found, dims & shapes.declared, cause._where if cause else None)
            why = BY_A_PLAIN_NUMBER if isinstance(cause, Specialised) else "the model treats a size of 1 otherwise"
            return with_narrowings(found, shapes, dims, why, cause._where)

        varying = symbols_in(*map(shapes.simplified, shapes.must_vary))
        ones = frozenset(symbol for symbol in shapes.small() - varying if shapes.hints[symbol] == 1)
        yield shapes.enlarged(in_proportion=True), frozenset(map(shapes.in_dims, ones))
        guards = self._first.guards if self._first else []
        if ones:
            yield held_at_1(ones).enlarged(in_proportion=False), frozenset()
        # Proportions miss such relations as offsets being one longer, which a trace of the example itself shows.
        with contextlib.suppress(ModelRaised, Specialised):
            found = policy.required(shapes, self._trace(shapes).guards)
            self._refuse_specialised(shapes, found)
            yield found.enlarged(in_proportion=False), frozenset()
        groups = {symbol: frozenset([symbol]) for symbol in shapes.hints}
        for _, one, two in _ties(shapes, guards) if self._first and self._first.shapes.dims == shapes.dims else ():
            groups |= dict.fromkeys(one | two, one | two)
        for group in itertools.islice(dict.fromkeys(groups.values()), _MOST_TRIES):
            if group < shapes.hints.keys() and all(shapes.hints[symbol] == 1 for symbol in group):
                yield held_at_1(group).enlarged(in_proportion=True), frozenset()

    def captured(self, shapes: InputShapes, tried: Symbols = frozenset()) -> Captured:
        """Capture the model for `shapes`. Hints of 0 or 1 are enlarged, since operators take shortcuts there."""
        if not shapes.small():
            return self._at(shapes, tried)
        errors: list[ExportError] = []
        partial: list[Captured] = []
        for attempt, ones in self._attempts(shapes, errors):
            try:
                captured = self._at(attempt, tried | ones)
            except (ModelRaised, Specialised) as error:
                errors.append(error)
                continue
            if captured.shapes.admits(shapes):
                return captured
            # The enlarged size has been fixed or bounded, which leaves out the small one.
            partial.append(captured)
            errors += [Specialised(each.why, where=each.where) for each in captured.shapes.narrowed]
        if partial:
            return partial[0]
        raise min(errors, key=lambda error: (not isinstance(error, Specialised), isinstance(error, _NotBroadcast)))

    def for_example(self, shapes: InputShapes) -> Captured:
        """As `captured`. Sizes that are tied at 1 in the example are also tried as a multiple, and as broadcast."""
        captured = self.captured(shapes)
        ties = [
            (guard, groups)
            for guard, *groups in _ties(shapes, self._first.guards if self._first else [])
            if all(shapes.hints[s] == 1 and symbols_in(captured.shapes.sizes[s]) for group in groups for s in group)
        ]
        enlarged = shapes.enlarged(in_proportion=True)
        for _, groups in [tie for tie in ties if _RESHAPES.search(tie[0].function or "")][-1:]:
            for group in groups:
                with contextlib.suppress(ExportError):
                    several = self._at(dataclasses.replace(enlarged, hints=enlarged.hints | dict.fromkeys(group, 6)))
                    if several.shapes.admits(shapes):
                        return several
        broadcasts = [
            tie
            for tie in ties
            if not _JOINS.search(tie[0].function or "cat") and not _RESHAPES.search(tie[0].function or "")
        ]
        for guard, groups in broadcasts[-1:] if len(broadcasts) < _MOST_TRIES else ():
            for group in groups:
                with contextlib.suppress(ExportError):
                    one_row = self._at(shapes.fixed(group).enlarged(in_proportion=True))
                    captured = self._merged(enlarged, sympy.Eq(min(group, key=str), 1), captured, one_row, guard)
        return captured

    def fallbacks(self, shapes: InputShapes) -> Iterator[InputShapes]:
        """Narrower shapes to try if the capture fails, since the model may broadcast a slice of one element.

        `x[:, -1:]` has one unless the dimension is empty. `x[:, : n // 2]` has one only where `n` is 2 or 3.
        """
        narrower = shapes
        for size in sorted(symbols_in(*self._sliced), key=str):
            narrower = narrower.assuming(size >= 1) if shapes.hint(size) else narrower
        if narrower != shapes:
            yield narrower
        for length, where in self._sliced.items():
            if shapes.hint(length) == 1:
                found = narrower.assuming(sympy.Eq(length, 1), where)
                why = "the model takes a slice that has one element in the example, and cannot be traced with more"
                narrower = with_narrowings(found, narrower, symbols_in(length), why, where)
        if narrower.narrowed and all(symbols_in(narrower.sizes[dim]) for dim in shapes.must_vary):
            yield narrower
