"""A program that a back end has compiled."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence

from torch import Tensor

from recexport.backends.base import Calibration, Settings, Timed
from recexport.backends.choice import build
from recexport.batch.schema import Schema
from recexport.files import archive
from recexport.files.archive import Archive
from recexport.files.atomic import PathLike
from recexport.ir.graph import Graph
from recexport.ir.partition import Run
from recexport.passes.runner import watching
from recexport.runtime.explain import explain
from recexport.runtime.runnable import Runnable
from recexport.runtime.timing import timing_report
from recexport.verification.selfcheck import without_side_effects


class CompiledProgram(Runnable):
    """Called like the model, from any number of threads. `Program.compile` makes one, and `load` opens one."""

    def __init__(self, graph: Graph, schema: Schema, settings: Settings, saved: dict[str, bytes] | None = None) -> None:
        self._settings = settings
        self._notes = [f"The self-check left out the pass {name}" for name in settings.left_out]
        with watching(settings.left_out):
            self._executable = build(graph, schema, settings, saved, reads_requests=True)
        super().__init__(graph, schema)

    def _bind(self, weights: dict[str, Tensor]) -> Run:
        with watching(self._settings.left_out):  # new weights may need a new plan
            return self._executable.bind(weights)

    def _rebind(self, weights: dict[str, Tensor], changed: Collection[str]) -> Run:
        with watching(self._settings.left_out):
            return self._executable.rebind(self._run, weights, changed)

    def _run_flat(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self._run_or_blame(list(inputs))

    def _narrowed(self, calibration: Calibration) -> "CompiledProgram":
        """This program, which is in fp32, with `precision="auto"`."""
        weights = self._graph.weights
        with watching(self._settings.left_out), without_side_effects():
            chosen = self._executable.choose_types(weights, calibration)
        settings = dataclasses.replace(self._settings, precision="auto", layer_types=chosen)
        return CompiledProgram(self._graph, self._schema, settings, self._executable.records(weights))

    def _copies_to_write(self, run: Run) -> contextlib.AbstractContextManager[Mapping[str, Tensor]]:
        return self._executable.writing(run)

    def _reads_tables_in_place(self) -> bool:
        return self._executable.reads_tables_in_place

    def save(self, path: PathLike) -> None:
        """Write the plan or the compiled code, atomically, with the graph that it came from."""
        manifest = {"portable": self._settings.portable, "compiled": dataclasses.asdict(self._settings)}
        with self._writer:
            saved = Archive(self._graph, self._schema, manifest, self._executable.records(self._graph.weights))
            if self._settings.portable:
                saved.package = self._executable.package(self._graph.weights, self._schema)
            archive.write(path, saved)

    def explain(self, /, *args: object, **kwargs: object) -> str:
        """A report on the inputs, the tables, what was fused, what runs where, and why.

        Given a batch, as the model takes it, it also says how long each step takes on that.
        """
        report = explain(self._graph, self._schema, self._executable.explain(), checks=self._notes)
        if not args and not kwargs:
            return report
        self(*args, **kwargs)  # a bad batch is refused in the usual way
        inputs, in_flight = self.flatten(*args, **kwargs), self._enter()
        try:
            timed = self._executable.timed(self._graph.weights) or Timed(self._run, dict)
            return "\n".join([report, *timing_report(timed, inputs)])
        finally:
            in_flight.pop()
