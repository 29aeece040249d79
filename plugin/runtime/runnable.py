"""What an exported and a compiled program share: being called, and having their weights replaced."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from recexport.backends.registry import BACKENDS, backend_named
from recexport.batch.schema import Schema
from recexport.batch.tree import rebuild
from recexport.ir.graph import Graph
from recexport.passes.pipeline import STAGES
from recexport.passes.runner import PassStage, refuse_unknown_names
from recexport.runtime.blame import blame
from recexport.runtime.requests import Reader
from recexport.runtime.update import only_looked_up, replacements, row_writes

Run = Callable[..., Sequence[Tensor]]


def _every_stage() -> Iterator[PassStage]:
    yield from STAGES
    for name in BACKENDS:
        yield from backend_named(name).own_passes


class Runnable:
    def __init__(self, graph: Graph, schema: Schema) -> None:
        refuse_unknown_names(_every_stage())
        self._graph, self._schema = graph, schema
        self._read = Reader(schema)
        self._returns_one_tensor = schema.result.kind == "tensor"
        self._run: Run = self._bind(graph.weights)
        # Calls come and go without a lock. A writer raises a flag, and waits until the list is empty.
        self._calls_in_flight: list[None] = []
        self._writing = False
        self._writer = threading.RLock()
        self._owned: set[str] = set()  # weights that nobody else sees, and that may be written in place

    def _bind(self, weights: dict[str, Tensor]) -> Run:
        """The function from flat inputs to flat outputs, with these weights."""
        raise NotImplementedError

    def _reads_tables_in_place(self) -> bool:
        """Whether a row that is written in place takes effect without binding again."""
        return True

    def _shared_graph(self) -> Graph:
        """The graph, for a caller that will share its weights. They are then no longer written in place."""
        with self._writer:
            self._owned.clear()
            return self._graph

    def flatten(self, /, *args: object, **kwargs: object) -> tuple[Tensor, ...]:
        """The input tensors for one call's arguments. Every artifact of a program takes these, in this order."""
        return tuple(self._read(args, kwargs))

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        flat, in_flight = self._read(args, kwargs), self._calls_in_flight
        in_flight.append(None)
        while self._writing:
            in_flight.pop()
            with self._writer:
                in_flight.append(None)
        try:
            results = self._run(*flat)
        except (RuntimeError, IndexError, AssertionError) as error:
            if (refusal := blame(self._graph, self._schema, flat, error)) is None:
                raise
            raise refusal from None
        finally:
            in_flight.pop()
        return results[0] if self._returns_one_tensor else rebuild(self._schema.result, iter(results))

    def weights(self) -> dict[str, Tensor]:
        """The weights by name, to read. A model's parameters and buffers have the names of its `state_dict`."""
        return dict(self._shared_graph().weights)

    def update(
        self,
        *,
        weights: Mapping[str, Tensor] | None = None,
        tables: Mapping[str, Tensor] | None = None,
        rows: Mapping[str, tuple[Tensor, Tensor]] | None = None,
    ) -> None:
        """Replace weights, with no new export or compile. A call in flight sees all of the old ones or all of the new.

        weights: tensors, by the names that `weights()` gives.
        tables: [rows, dim] floats, by table name. They are quantized as the table is.
        rows: (row numbers, [that many, dim] floats), by table name.

        Anything that does not fit raises `InputError`, and nothing changes. The model, and other programs, never do.
        """
        with self._writer, torch.no_grad(), torch.inference_mode(False):
            old = self._graph
            fresh = replacements(old, weights or {})
            changes: list[tuple[str, Tensor | None, Tensor]] = [
                (name, None, values) for name, values in (tables or {}).items()
            ]
            changes += [(name, *given) for name, given in (rows or {}).items()]
            writes = [write for change in changes for write in row_writes(old, *change)]
            for name in {write.name for write in writes} - fresh.keys():
                if not (name in self._owned and self._reads_tables_in_place() and only_looked_up(old, name)):
                    fresh[name] = old.weights[name].clone(memory_format=torch.contiguous_format)
            for write in writes:
                if write.name in fresh:
                    write.apply(fresh[write.name])
            graph = Graph(old.module, old.weights | fresh, old.ranges)
            run = self._bind(graph.weights) if fresh else self._run
            with self._exclusive():
                for write in writes:
                    if write.name not in fresh:
                        write.apply(graph.weights[write.name])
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
