"""Watching the model's Python while it is traced, with this thread's trace and profile functions.

They show which code runs, which errors pass through it, and which builtins it calls. Where that code tests types or
reads the clock and has no hooks yet, the trace is made again with them.
"""

import contextlib
import cProfile
import functools
import gc
import itertools
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import nn

from recexport.capture.errors.diagnosis import locate, paths_of
from recexport.capture.python import readings
from recexport.capture.python.bytecode import (
    Hook,
    Instructions,
    Rule,
    hooked,
    is_call,
    lacks_hooks,
    nested,
    require_known_python,
)
from recexport.capture.python.constants import constants_readable
from recexport.capture.python.conversions import stand_in_rule
from recexport.capture.python.frames import Owner, acting_for, file_of, is_importing, owner_of, package_of, stack_at
from recexport.capture.python.handlers import Caught
from recexport.capture.python.reach import Reachable
from recexport.capture.python.readings import CLOCK, COUNT, RANDOM, Origin
from recexport.capture.python.state import Attributes
from recexport.capture.python.types import classes_as_in_eager, may_test_types, type_tests
from recexport.capture.tracing.substitution import is_tracing_python
from recexport.ops.errors import ExportError

_WATCHED = {*readings.NAMES, "seed", "manual_seed"}
_ITEM = "item"
_MOST_SEARCHES = 3  # code that `exec` makes anew in each call, as einx does, can never be hooked
_SEES_THROUGH_METHODS = sys.version_info[:2] not in ((3, 10), (3, 12))  # a profile function does, to their builtins


class Retrace(ExportError):
    """The model ran code without the hooks that it needs. They are now known, so the trace must be made again."""


class _Thread(threading.local):
    watch: "Watch | None" = None
    run: "_Run | None" = None


_thread = _Thread()


@contextlib.contextmanager
def _callbacks(trace: Any, profile: Any) -> Iterator[None]:
    tracer, profiler = sys.gettrace(), sys.getprofile()
    sys.settrace(trace)
    sys.setprofile(profile)
    try:
        yield
    finally:
        profiler.enable() if isinstance(profiler, cProfile.Profile) else sys.setprofile(profiler)
        sys.settrace(tracer)


def unwatched() -> contextlib.AbstractContextManager[None]:
    """Pause the watch during torch's own work, which is most of a trace's time."""
    return _callbacks(None, None) if _thread.run else contextlib.nullcontext()


def returned(value: Any, name: str) -> Any:
    """The hook for the result of a call, and for each item of a loop."""
    if not is_tracing_python() or _thread.run is None:
        return value
    return _thread.run.returned(value, sys._getframe(1), is_item=name == _ITEM)


def _calls(instructions: Instructions) -> Iterator[Hook]:
    """Hooks on the result of each call, and on each item of a loop, which is a call of `next`."""
    for index, each in enumerate(instructions):
        if is_call(each):
            yield Hook(index, returned)
        elif each.opname == "FOR_ITER":
            yield Hook(index, returned, _ITEM)


def _place_of(code: CodeType) -> tuple[str, int, str]:
    """What identifies code, with hooks or without."""
    return code.co_filename, code.co_firstlineno, code.co_name


def _functions_of(code: CodeType, namespace: dict[str, Any], likely: list[FunctionType]) -> list[FunctionType]:
    """The functions whose code is or holds `code`. They must be searched for, since a frame names no function."""

    def among(candidates: Iterable[object]) -> list[FunctionType]:
        functions = (each for each in candidates if type(each) is FunctionType and each.__globals__ is namespace)
        return [each for each in functions if _place_of(code) in map(_place_of, nested(each.__code__))]

    # The collector does not list what `gc.freeze` has put aside.
    return among(likely) or among(gc.get_referrers(namespace)) or among(Reachable(list(namespace.values())).functions)


class _Run:
    """What the user's code does in one run."""

    def __init__(self, attributes: Attributes, paths: dict[nn.Module, str]) -> None:
        self._attributes, self._paths = attributes, paths
        self._named = {_place_of(code) for function in attributes.found.functions for code in nested(function.__code__)}
        self.codes: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        self.caught: dict[int, Caught] = {}
        self.unfollowed: dict[FrameType, Origin] = {}  # readings that no hook has marked yet
        self.used: list[Origin] = []
        self.marked: list[Origin] = []
        self.seeds_torch_at: str | None = None
        self._seeded: list[object] = []  # generators whose numbers are the same in each call
        self.missing: ExportError | None = None

    def _origin(self, source: str, frame: FrameType) -> Origin:
        return Origin(source, locate(stack_at(frame), self._paths), _report)

    def is_models(self, frame: FrameType) -> bool:
        """Whether a frame runs the model's code, or the standard library's on its behalf."""
        return id(acting_for(frame)[0].f_code) in self.codes

    def _is_called_by_the_model(self, frame: FrameType) -> bool:
        """False for the other packages, and the generated code, that torch itself runs during a trace."""
        code = frame.f_code
        if code.co_filename != "<string>" and package_of(code.co_filename) is None:
            return True
        return _place_of(code) in self._named or (frame.f_back is not None and self.is_models(frame.f_back))

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if owner_of(file_of(code, frame.f_globals)) is not Owner.USER:
            if code is random.Random.gauss.__code__:  # it may give a number that it drew earlier
                self.read(RANDOM, frame, frame.f_locals["self"])
            return None
        if id(code) not in self.codes:
            if not self._is_called_by_the_model(frame) or is_importing(frame):
                return None
            self.codes[id(code)] = code, frame.f_globals
            self._attributes.include(code, frame.f_globals)
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        is_error = event == "exception" and isinstance(argument[1], Exception)
        if is_error and not isinstance(argument[1], StopIteration) and id(argument[1]) not in self.caught:
            self.caught[id(argument[1])] = Caught(argument[1].with_traceback(argument[2]), stack_at(frame))
        return self._on_event

    def on_builtin(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or function.__name__ not in _WATCHED:
            return
        owner = getattr(function, "__self__", None)
        if isinstance(owner, torch.Generator):
            self.seeds_torch_at = locate(stack_at(frame), self._paths)
        elif function.__name__ == "seed" and frame.f_code is random.Random.seed.__code__:
            self._seeded = [each for each in self._seeded if each is not owner]
            self._seeded += [owner] * (frame.f_locals["a"] is not None)
        elif source := readings.source_of(function):
            self.read(source, frame, owner)

    def on_missing(self, name: str, frame: FrameType) -> None:
        self.missing = ExportError(
            f"the model asks a number that varies for its `{name}`, which a trace cannot give",
            where=locate(stack_at(frame), self._paths),
            hint="test the number with isinstance, and compute with operators",
        )

    def read(self, source: str, frame: FrameType, generator: object) -> None:
        frame = acting_for(frame)[0]
        if self.is_models(frame) and generator not in self._seeded:
            self.unfollowed[frame] = self._origin(source, frame)

    def drawn_from(self) -> list[Any]:
        """The unseeded random generators and counters whose state has changed since this was last called."""
        known = self._attributes.found.generators
        moved = {each: now for each, before in known.items() if (now := readings.state_of(each)) != before}
        known |= moved
        return [generator for generator in moved if generator not in self._seeded]

    def returned(self, value: Any, frame: FrameType, *, is_item: bool) -> Any:
        origin, moved = self.unfollowed.pop(frame, None), self.drawn_from()
        if moved and not origin and value is None and readings.is_seeding(frame):
            self._seeded += moved
        elif moved:
            origin = self._origin(COUNT if isinstance(moved[0], itertools.count) else RANDOM, frame)
        elif not is_item and readings.is_date(value) and readings.may_ask_for_now(frame.f_code):
            origin = self._origin(CLOCK, frame)
        if origin is None or (value is None and origin.source is CLOCK):  # as from a wait with a timeout
            return value
        self.marked.append(origin)
        return readings.marked(value, origin)


@contextlib.contextmanager
def _running(attributes: Attributes, paths: dict[nn.Module, str]) -> Iterator[_Run]:
    run = _thread.run = _Run(attributes, paths)
    try:
        with _callbacks(run.on_call, run.on_builtin):
            yield run
    finally:
        _thread.run = None


@contextlib.contextmanager
def side_effects_undone(model: object) -> Iterator[_Run]:
    """Watch eager calls of `model`, and undo what they change, in globals and caches too. Other threads' work stays."""
    attributes = Attributes(model)
    try:
        with _running(attributes, paths_of(model)) as run:
            yield run
    finally:
        attributes.restore()


def _report(origin: Origin) -> None:
    if _thread.run:
        _thread.run.used.append(origin)


@contextlib.contextmanager
def _partials_shown(partials: list["functools.partial[Any]"]) -> Iterator[None]:
    """Route each partial of a clock or random builtin through Python, since a profile function sees no call from C."""
    with contextlib.ExitStack() as undo:
        for partial in partials:
            if isinstance(function := partial.func, type(len)) and readings.source_of(function):
                rest = partial.args, partial.keywords, vars(partial)
                undo.callback(partial.__setstate__, (function, *rest))  # type: ignore[attr-defined]
                partial.__setstate__((functools.partial(_call, function), *rest))  # type: ignore[attr-defined]
        yield


def _refuse_hidden_readings(bound_builtins: dict[str, Any]) -> None:
    for name, function in bound_builtins.items():
        if not _SEES_THROUGH_METHODS and (source := readings.source_of(function)):
            raise ExportError(
                f"`{name}` reads {source} through types.MethodType, whose calls this Python does not show to export",
                hint="bind the argument with functools.partial",
            )


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _thread.run and (source := readings.source_of(function)):
        _thread.run.read(source, sys._getframe(1), getattr(function, "__self__", None))
    return function(*args, **kwargs)


class Watch:
    """What the traces of one export have shown of a model's Python."""

    def __init__(self, model: object) -> None:
        self._model, self._paths = model, paths_of(model)
        self._found: dict[FunctionType, None] = {}  # functions that need hooks, and to which no name leads
        self._searches: Counter[tuple[str, int, str]] = Counter()  # how many traces met this code without its hooks
        self._reading: set[tuple[str, int, str]] = set()  # the code whose calls have hooks
        self._unconfirmed: dict[object, ExportError] = {}  # for each caught error that eager must raise too
        self.seeds_torch_at: str | None = None

    @contextlib.contextmanager
    def tracing(self, attributes: Attributes) -> Iterator[None]:
        """Around calls of the model in a trace. Raises if they did not take eager's path, or read what changes."""
        _refuse_hidden_readings(attributes.found.bound_builtins)
        failure = None
        with contextlib.ExitStack() as undo:
            functions = dict.fromkeys([*attributes.found.functions, *self._found])
            for function in functions:
                for rule in self._rules(function.__code__, function.__globals__):
                    undo.enter_context(hooked(function, rule))
            undo.enter_context(_partials_shown(attributes.found.partials))
            with _running(attributes, self._paths) as run, classes_as_in_eager(run.is_models, run.on_missing):
                try:
                    with constants_readable(attributes):
                        yield
                except Exception as error:
                    failure = error
        self.seeds_torch_at = self.seeds_torch_at or run.seeds_torch_at
        self._add_hooks(run, attributes, functions)
        rejected = run.marked if readings.Reading.__name__ in str(failure) else []  # by code that wants the real type
        if origin := next(iter([*run.used, *run.unfollowed.values(), *reversed(rejected)]), None):
            raise origin.refusal()
        if refusal := failure or run.missing:
            raise refusal
        self._check_caught_errors(run)

    def _rules(self, code: CodeType, namespace: dict[str, Any]) -> list[Rule]:
        is_reading = not self._reading.isdisjoint(map(_place_of, nested(code)))
        rules = (
            stand_in_rule(namespace, has_readings=is_reading),
            may_test_types(code) and type_tests,
            is_reading and _calls,
        )
        return [rule for rule in rules if rule]

    def _add_hooks(self, run: _Run, attributes: Attributes, known: Collection[FunctionType]) -> None:
        """Raise `Retrace` if code ran without the hooks that it needs."""
        codes, count = list(run.codes.values()), len(self._reading) + len(self._found)
        if run.unfollowed or run.drawn_from() or any(readings.may_ask_for_now(code) for code, _ in codes):
            self._reading.update(_place_of(code) for code, _ in codes)
        lacking = [each for each in codes if any(lacks_hooks(each[0], rule) for rule in self._rules(*each))]
        self._searches.update({_place_of(code) for code, _ in lacking})
        for code, namespace in lacking:
            if self._searches[_place_of(code)] <= _MOST_SEARCHES:
                found = _functions_of(code, namespace, [*attributes.found.functions, *known])
                self._found |= dict.fromkeys(function for function in found if function not in known)
        if len(self._reading) + len(self._found) > count:
            raise Retrace("the model's code needs hooks")
        for code, _ in codes:
            if may_test_types(code) and lacks_hooks(code, type_tests):
                raise ExportError(
                    "this function tests a type, and is made anew in each call, so a trace cannot answer as eager does",
                    where=f"{code.co_name}, {code.co_filename}:{code.co_firstlineno}",
                    hint="define the function once, or test with isinstance",
                )

    def _check_caught_errors(self, run: _Run) -> None:
        for caught in run.caught.values():
            if not (verdict := caught.is_same_in_eager()):
                refusal = caught.refusal(locate(caught.stack, self._paths))
                if verdict is not None:
                    raise refusal
                self._unconfirmed.setdefault(caught.event, refusal)

    def confirm_handlers(self, call_eagerly: Callable[[], object]) -> None:
        """Refuse the model if a trace of it caught an error that its eager call does not raise."""
        if not self._unconfirmed:
            return
        # If the call fails, the errors up to there still count.
        with (
            torch.no_grad(),
            torch.random.fork_rng([]),
            side_effects_undone(self._model) as run,
            contextlib.suppress(Exception),
        ):
            call_eagerly()
        raised = {caught.event for caught in run.caught.values()}
        for event, refusal in self._unconfirmed.items():
            if event not in raised:
                raise refusal


@contextlib.contextmanager
def watch_traces(model: object) -> Iterator[Watch]:
    """Watch this thread's traces of `model`."""
    require_known_python()
    before, _thread.watch = _thread.watch, Watch(model)
    try:
        yield _thread.watch
    finally:
        _thread.watch = before


def current_watch() -> Watch:
    assert _thread.watch is not None
    return _thread.watch
