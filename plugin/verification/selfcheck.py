"""The self-check of a route: compare what it builds with the captured graph, and leave out a pass that breaks it."""

import bisect
import contextlib
import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from recexport.backends.base import Settings
from recexport.backends.devices import CPU, devices_of, on_host, read_in_place
from recexport.internals import is_fake
from recexport.ir.graph import Graph
from recexport.ir.nodes import value
from recexport.ir.partition import Run
from recexport.ops.errors import ExportError, InputError, SelfCheckWarning
from recexport.passes.runner import Passes, watching
from recexport.verification.comparison import Mismatch, coarsest, first_line, precision_on_a_gpu
from recexport.verification.reference import Reference
from recexport.verification.trials import Allowance, edge_batches, example_batches

Built = TypeVar("Built")
_REPORT = "This is a fault in recexport: please report it"
_MOST_BYTES_FETCHED = 1 << 30  # from a GPU, to try made-up batches on the CPU first


class _Difference(NamedTuple):
    how: str
    is_error: bool  # the batch was refused, so no score was wrong


class _Trial(NamedTuple):
    name: str
    inputs: Sequence[Tensor]
    want: Sequence[Tensor]


@contextlib.contextmanager
def without_side_effects() -> Iterator[None]:
    """For a check's calls: they build no graph for gradients, warn of nothing, and use up no random numbers."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.no_grad(), torch.random.fork_rng(devices), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def has_values(graph: Graph, example: Sequence[Tensor]) -> bool:
    """Whether there is anything to compare. A model may be exported on fake tensors, for a GPU that is absent."""
    return not any(is_fake(tensor) or tensor.is_meta for tensor in (*graph.weights.values(), *example))


def _bytes_to_fetch(graph: Graph) -> int:
    """The size of the weights that `on_host` would copy from a GPU."""
    tables = read_in_place(graph)
    return sum(weight.nbytes for name, weight in graph.weights.items() if name not in tables)


class SelfCheck(Generic[Built]):
    """Builds something from the reference's graph, and makes sure that it gives the graph's results.

    example: flat inputs, or None if they are no longer known.
    build: is called again, with other settings, only after a difference.
    run_of: gives the function from flat inputs to flat outputs of what was built.
    """

    def __init__(
        self,
        route: str,
        reference: Reference,
        example: Sequence[Tensor] | None,
        build: Callable[[Settings], Built],
        run_of: Callable[[Built], Run],
    ) -> None:
        self._route, self._reference, self._example = route, reference, example
        self._build, self._run_of = build, run_of
        self._trials: list[_Trial] = []  # of the latest check, for the builds of a bisection
        self.notes: list[str] = []  # for `explain()`

    def _built(self, settings: Settings) -> tuple[Built, Passes]:
        with watching(settings.left_out) as passes:
            return self._build(settings), passes

    def _new_trials(self, settings: Settings, allowance: Allowance) -> Iterator[_Trial]:
        """The batches that the graph accepts, with its results."""

        graph = self._reference.graph

        def tried(name: str, inputs: Sequence[Tensor], first: Run | None = None) -> _Trial | None:
            try:
                if first:
                    first(*(tensor.cpu() for tensor in inputs))
                inputs = [tensor.to(value(node).device) for tensor, node in zip(inputs, graph.inputs)]
                self._trials.append(_Trial(name, inputs, self._reference(inputs)))
            except Exception:
                return None
            return self._trials[-1]

        self._trials = []
        yield from example_batches(self._reference.schema, self._example or (), tried, allowance)
        # A made-up batch that failed one of torch's assertions on a GPU would leave that GPU unusable for this process.
        on_a_gpu = any(device != CPU for device in devices_of(graph))
        if not on_a_gpu or _bytes_to_fetch(graph) <= _MOST_BYTES_FETCHED:
            safely = functools.partial(tried, first=on_host(graph).bound() if on_a_gpu else None)
            yield from edge_batches(self._reference.schema, self._example, settings, safely, allowance)

    def _difference_on(self, trial: _Trial, run: Run, settings: Settings) -> _Difference | None:
        reference = self._reference
        try:
            results = run(*trial.inputs)
            got, want = reference.leaves(results), reference.leaves(trial.want)
        except Exception as error:
            if isinstance(error, InputError) and (settings.max_batch or settings.max_length):
                return None
            return _Difference(f"on {trial.name}, it raises {first_line(error)}", is_error=True)
        on_a_gpu = any(isinstance(result, Tensor) and result.is_cuda for result in results)
        precision = coarsest(settings.precision, precision_on_a_gpu()) if on_a_gpu else settings.precision
        try:
            how = reference.difference(trial.inputs, got, want, precision)
        except Mismatch as mismatch:
            how = str(mismatch)
        return _Difference(f"on {trial.name}, {how}", is_error=False) if how else None

    def _difference(self, built: Built, settings: Settings, trials: Iterable[_Trial]) -> _Difference | None:
        """The first wrong result, or else the first error."""
        with without_side_effects():
            run, first_error = self._run_of(built), None
            for found in filter(None, (self._difference_on(trial, run, settings) for trial in trials)):
                if not found.is_error:
                    return found
                first_error = first_error or found
        return first_error

    def _culprit(self, settings: Settings, passes: Passes, found: _Difference) -> str | None:
        """The first pass with which the result is wrong, by bisection. None if it is wrong with no pass at all."""

        def is_wrong_with_the_first(count: int) -> bool:
            try:
                built, _ = self._built(_without(settings, *passes.tried.difference(passes.applied[:count])))
            except Exception:  # the route needs one of the later passes
                return False
            again = self._difference(built, settings, self._trials)
            return again is not None and (found.is_error or not again.is_error)

        count = bisect.bisect_left(range(len(passes.applied)), True, key=is_wrong_with_the_first)
        return passes.applied[count - 1] if count else None

    def _say(self, note: str) -> None:
        self.notes.append(note)
        warnings.warn(f"{note}. {_REPORT}", SelfCheckWarning, stacklevel=5)

    def _mended(self, settings: Settings, built: Built, passes: Passes, found: _Difference) -> tuple[Settings, Built]:
        """Leave out passes until nothing differs. Raises if a result is wrong and no pass is to blame."""
        while culprit := self._culprit(settings, passes, found):
            try:
                built, passes = self._built(fewer := _without(settings, culprit))
            except Exception:
                break
            settings = fewer
            self._say(f"The self-check of {self._route} left out the pass {culprit}, since with it, {found.how}")
            if not (remaining := self._difference(built, settings, self._new_trials(settings, Allowance(None)))):
                return settings, built
            found = remaining
        if not found.is_error:
            raise ExportError(
                f"the self-check found that {self._route} changes the model's result: {found.how}",
                hint=f"use another route. {_REPORT}",
            )
        self._say(f"The self-check found that {self._route} fails where the model does not: {found.how}")
        return settings, built

    def result(self, settings: Settings | None = None) -> Built:
        """What `build` makes, with as many of the passes as keep it right."""
        settings, start = settings or Settings(), time.perf_counter()
        built, passes = self._built(settings)
        if not has_values(self._reference.graph, self._example or ()):
            return built
        allowance = Allowance(time.perf_counter() - start)
        if not (found := self._difference(built, settings, self._new_trials(settings, allowance))):
            return built
        if settings.precision == "fp32":
            return self._mended(settings, built, passes, found)[1]
        # A narrow type may cost any amount of accuracy, and the user has chosen it. So judge the passes in fp32.
        exact, passes = self._built(in_fp32 := dataclasses.replace(settings, precision="fp32"))
        if found := self._difference(exact, in_fp32, self._trials):
            left_out = self._mended(in_fp32, exact, passes, found)[0].left_out
            return self._built(_without(settings, *left_out))[0]
        return built


def _without(settings: Settings, *passes: str) -> Settings:
    return dataclasses.replace(settings, left_out=sorted({*settings.left_out, *passes}))
