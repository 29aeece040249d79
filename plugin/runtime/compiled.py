"""A program that a back end has compiled."""

import dataclasses

from torch import Tensor

from recexport.backends.base import Settings
from recexport.backends.choice import build
from recexport.batch.schema import Schema
from recexport.files import archive
from recexport.files.archive import Archive
from recexport.files.atomic import PathLike
from recexport.ir.graph import Graph
from recexport.runtime.explain import explain
from recexport.runtime.runnable import Run, Runnable


class CompiledProgram(Runnable):
    """Called like the model, from any number of threads. `Program.compile` makes one, and `load` opens one."""

    def __init__(self, graph: Graph, schema: Schema, settings: Settings, saved: dict[str, bytes] | None = None) -> None:
        self._settings = settings
        self._executable = build(graph, schema, settings, saved, reads_requests=True)
        super().__init__(graph, schema)

    def _bind(self, weights: dict[str, Tensor]) -> Run:
        return self._executable.bind(weights)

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

    def explain(self) -> str:
        """A report on the inputs, the tables, what was fused, what runs where, and why."""
        return explain(self._graph, self._schema, self._executable.explain())
