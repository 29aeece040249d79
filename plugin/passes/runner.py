"""Running passes: counting what they change, keeping their near misses, and leaving some out."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from recexport.ir.faults import recover
from recexport.ir.graph import Graph
from recexport.ir.nodes import weight_name
from recexport.ir.printing import graph_text, operator_name
from recexport.ir.source import locate_node

# It rewrites a graph in place, and returns how many places it changed. `explain()` shows its name and docstring.
Pass = Callable[[Graph], int]
Result = TypeVar("Result")
SKIP, DUMP = "RECEXPORT_SKIP_PASSES", "RECEXPORT_DUMP_PASSES"
_dumps = itertools.count()


class PassStage(NamedTuple):
    name: str
    passes: Sequence[Callable[..., int]]  # some take settings after the graph


@dataclass
class Passes:
    """What became of the passes inside a `watching` block, by name."""

    left_out: frozenset[str]
    tried: set[str] = field(default_factory=set)
    applied: list[str] = field(default_factory=list)  # those that changed a graph, in the order of their first change
    raised: dict[Exception, str] = field(default_factory=dict)  # the pass that each error came from


_watchers: ContextVar[tuple[Passes, ...]] = ContextVar("watchers", default=())


@contextlib.contextmanager
def watching(left_out: Iterable[str] = ()) -> Iterator[Passes]:
    """Leave these passes out in this thread, beside those that an outer block does, and record the others."""
    token = _watchers.set((*_watchers.get(), passes := Passes(frozenset(left_out))))
    try:
        yield passes
    finally:
        _watchers.reset(token)


def without_failing_passes(run: Callable[[], Result]) -> Result:
    """Call `run` again without each pass that meets an internal error. It must start from a new copy of its graph."""
    left_out: list[str] = []
    while True:
        with watching(left_out) as passes:
            try:
                return run()
            except Exception as error:
                if error not in passes.raised:
                    raise
                recover(error, f"the pass {passes.raised[error]}, which was left out")
                left_out.append(passes.raised[error])


def _defining(rewrite: Pass) -> Pass:
    return getattr(rewrite, "func", rewrite)  # a partial has no name of its own


def _skipped() -> set[str]:
    return set(os.environ.get(SKIP, "").replace(",", " ").split())


def refuse_unknown_names(stages: Iterable[PassStage]) -> None:
    """A misspelled name would leave its pass on, and mislead whoever is hunting a fault."""
    if not _skipped():
        return
    known = {name for stage in stages for name in (stage.name, *(_defining(each).__name__ for each in stage.passes))}
    if unknown := _skipped() - known:
        raise ValueError(
            f"{SKIP} names {', '.join(sorted(unknown))}, but the stages and passes are {', '.join(sorted(known))}"
        )


class Runner:
    """Runs passes on one graph, and reports on them."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._counts: Counter[Pass] = Counter()
        self._misses: dict[str, None] = {}
        self._off: dict[str, None] = {}
        self._has_dumped = False

    def run(self, rewrite: Pass, stage: PassStage | None = None) -> int:
        """Only the passes of a stage can be switched off by the environment, and are dumped."""
        name, watchers = _defining(rewrite).__name__, _watchers.get()
        if any(name in watcher.left_out for watcher in watchers):
            return 0
        if stage and (off := _skipped() & {stage.name, name}):
            self._off.update(dict.fromkeys(sorted(off)))
            return 0
        if stage and not self._has_dumped:
            self._dump("captured")
        try:
            if count := rewrite(self.graph):
                self.graph.prune()
        except Exception as error:
            for watcher in watchers:
                watcher.raised.setdefault(error, name)
            raise
        if count:
            self._counts[_defining(rewrite)] += count
            if stage:
                self._dump(f"{stage.name}-{name}")
        for watcher in watchers:
            watcher.tried.add(name)
            if count and name not in watcher.applied:
                watcher.applied.append(name)
        for node in self.graph.nodes:
            for missed, reason in node.meta.pop("near_misses", {}).items():
                place = f" at {where}" if (where := locate_node(node)) else ""
                self._misses[f"{missed} left {operator_name(node.target)}{place}, since {reason}"] = None
        return count

    def _dump(self, title: str) -> None:
        self._has_dumped = True
        if folder := os.environ.get(DUMP):
            names = {node: name for node in self.graph.placeholders if (name := weight_name(node))}
            path = Path(folder).expanduser() / f"{os.getpid()}-{next(_dumps):03}-{title}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(graph_text(self.graph.module, names, self.graph.weights) + "\n", encoding="utf-8")

    def report(self) -> list[str]:
        """Lines for `explain()`."""
        return [
            *(f"{rewrite.__name__} x{count}: {rewrite.__doc__}" for rewrite, count in self._counts.items()),
            *(f"Near miss: {miss}" for miss in self._misses),
            *([f"Switched off by {SKIP}: {', '.join(self._off)}"] if self._off else []),
        ]
