"""What an exported and a compiled program share: being called, and having their weights replaced."""

import contextlib
import json
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recexport.backends.base import WholeRun, backend_named
from recexport.backends.registry import BACKENDS
from recexport.batch.cells import as_numpy
from recexport.batch.columns import ColumnReader
from recexport.batch.schema import Schema
from recexport.batch.tree import rebuild
from recexport.files.atomic import PathLike
from recexport.files.mapped import copying, files_of
from recexport.ir.graph import Graph
from recexport.ir.limits import size_limited
from recexport.ir.partition import Run
from recexport.ops.errors import InputError
from recexport.ops.forks import give_locks, lock_that_fork_waits_for
from recexport.passes.pipeline import STAGES
from recexport.passes.runner import PassStage, refuse_unknown_names
from recexport.runtime.blame import blame
from recexport.runtime.requests import Reader
from recexport.runtime.snapshot import snapshot
from recexport.runtime.update import Updater, only_looked_up

_COMMITTING = lock_that_fork_waits_for()


def _every_stage() -> Iterator[PassStage]:
    yield from STAGES
    for name in BACKENDS:
        yield from backend_named(name).own_passes


class Runnable:
    def __init__(self, graph: Graph, schema: Schema) -> None:
        refuse_unknown_names(_every_stage())
        self._graph, self._schema = graph, schema
        self._read = Reader(schema)
        self._read_columns: ColumnReader | None = None  # no cached_property, whose lock a fork could leave taken
        self._returns_one_tensor = schema.result.kind == "tensor"
        self._files = list(files_of(graph.weights.values()))
        self._run: Run = self._bind(graph.weights)
        self._updater = Updater(schema.state_dict)
        self._owned: set[str] = set()  # weights that no model or other program reads, which may be written in place
        give_locks(self)

    def _new_locks(self) -> None:
        # Calls come and go without a lock. A writer raises a flag, and waits until the list is empty.
        self._calls_in_flight: list[None] = []
        self._writing = False
        self._writer = threading.RLock()

    def save(self, path: PathLike) -> None:
        raise NotImplementedError

    def _input_device(self) -> torch.device | None:
        """Where `predict` must put the inputs, or None if the CPU will do."""
        return None

    def _bind(self, weights: dict[str, Tensor]) -> Run:
        """The function from flat inputs to flat outputs, with these weights."""
        raise NotImplementedError

    def _rebind(self, weights: dict[str, Tensor], changed: Collection[str]) -> Run:
        return self._bind(weights)

    def _copies_to_write(self, run: Run) -> contextlib.AbstractContextManager[Mapping[str, Tensor]]:
        """The back end's own copies of tables, which need the new rows too. See `Executable.writing`."""
        return contextlib.nullcontext({})

    def _reads_tables_in_place(self) -> bool:
        """Whether a row that is written in place takes effect without binding again."""
        return True

    def _shared_graph(self) -> Graph:
        """The graph, for a caller that will share its weights. They are then no longer written in place."""
        with self._writer:
            self._require_files_unchanged()
            self._owned.clear()
            return self._graph

    @contextlib.contextmanager
    def _graph_to_copy(self) -> Iterator[Graph]:
        """`_shared_graph`, for a caller that copies its tables. It first verifies those that are mapped from a file."""
        graph = self._shared_graph()
        with copying(graph.weights.values()):
            yield graph

    def _graph_to_hand_out(self) -> Graph:
        """A graph that others will run. It maps no file, since nothing would then notice a write into that."""
        with self._graph_to_copy() as graph:
            return Graph(graph.module, snapshot(graph.weights), graph.ranges) if self._files else graph

    def _require_files_unchanged(self) -> None:
        for file in self._files:
            file.require_unchanged()

    def flatten(self, /, *args: object, **kwargs: object) -> tuple[Tensor, ...]:
        """The input tensors for one call's arguments. Every artifact of a program takes these, in this order."""
        return tuple(self._read(args, kwargs))

    def _enter(self) -> list[None]:
        """Count a call as in flight, until it pops the list that this returns."""
        in_flight = self._calls_in_flight
        in_flight.append(None)
        while self._writing:
            in_flight.pop()
            with self._writer:
                in_flight.append(None)
        return in_flight

    def _run_or_blame(self, flat: list[Tensor]) -> Sequence[Tensor]:
        self._require_files_unchanged()
        try:
            return self._run(*flat)
        except (RuntimeError, IndexError, AssertionError) as error:
            if (refusal := blame(size_limited(self._graph), self._schema, flat, error)) is None:
                raise
            raise refusal from None
        finally:
            self._require_files_unchanged()

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        fields, in_flight, results = self._read.as_spelled(args, kwargs), self._enter(), None
        try:
            if type(run := self._run) is WholeRun:
                try:  # noqa: SIM105, as `suppress` costs a microsecond
                    results = run.as_spelled(*fields)
                except (InputError, AttributeError, TypeError):  # as for a field that is no tensor
                    pass
            if results is None:
                results = self._run_or_blame(self._read.conformed(fields))
        finally:
            in_flight.pop()
        return results[0] if self._returns_one_tensor else rebuild(self._schema.result, iter(results))

    @property
    def schema(self) -> dict[str, Any]:
        """What the program takes and returns, as its artifacts carry it. docs/reference.md has the layout."""
        return json.loads(self._schema.dumps())

    def predict(self, request: object) -> dict[str, np.ndarray]:
        """The outputs by name, for a mapping or an Arrow or pandas table, which is flat or by column."""
        read = self._read_columns = self._read_columns or ColumnReader(self.schema)
        arrays, device = read(request), self._input_device()
        tensors = [torch.from_numpy(np.require(array, requirements=("C", "W", "A"))) for array in arrays]
        flat = [tensor.to(device, port.torch_dtype) for tensor, port in zip(tensors, self._schema.inputs)]
        in_flight = self._enter()
        try:
            self._read.check_sizes(flat)
            results = self._run_or_blame(flat)
        except InputError as error:
            raise read.located(request, error) from None
        finally:
            in_flight.pop()
        # A result may be a view of a weight or of the request.
        return {port.name: as_numpy(result).copy() for port, result in zip(self._schema.outputs, results)}

    def weights(self) -> dict[str, Tensor]:
        """A copy of the weights, with which `update` can roll back. They have the names of the model's `state_dict`."""
        with self._writer, copying(self._graph.weights.values()):
            return snapshot(self._graph.weights)

    def update(
        self,
        *,
        weights: Mapping[str, Any] | None = None,
        tables: Mapping[str, Any] | None = None,
        rows: Mapping[str, tuple[Any, Any]] | None = None,
    ) -> None:
        """Replace weights, with no new export or compile. A call in flight sees all of the old ones or all of the new.

        weights: tensors or arrays, by the names that `weights()` or the model's `state_dict` gives.
        tables: [rows, dim] floats, by table name. They are quantized as the table is.
        rows: (row numbers, [that many, dim] floats), by table name.

        Anything that does not fit, or is newly NaN or infinite, raises `InputError`, and nothing changes. The model and
        other programs never change.
        """
        with self._writer, torch.no_grad(), torch.inference_mode(False):
            self._require_files_unchanged()
            old = self._graph
            fresh, writes = self._updater.prepare(old, weights or {}, tables, rows)
            for name in {write.name for write in writes} - fresh.keys():
                if not (name in self._owned and self._reads_tables_in_place() and only_looked_up(old, name)):
                    with copying([old.weights[name]]):
                        fresh[name] = old.weights[name].clone(memory_format=torch.contiguous_format)
            for write in writes:
                if write.name in fresh:
                    write.apply(fresh[write.name])
            graph = Graph(old.module, old.weights | fresh, old.ranges)
            run = self._rebind(graph.weights, fresh.keys()) if fresh else self._run
            self._require_files_unchanged()
            with self._exclusive(), _COMMITTING, self._copies_to_write(run) as copies:
                for write in writes:
                    if write.name not in fresh:
                        write.apply(graph.weights[write.name])
                        if write.name in copies:
                            write.apply(copies[write.name])
                self._graph, self._run = graph, run
                self._owned |= fresh.keys()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Wait for the calls in flight, and hold off new ones. The caller must hold `_writer`."""
        self._writing = True
        try:
            while self._calls_in_flight:
                time.sleep(1e-5)
            yield
        finally:
            self._writing = False
