"""What an exported and a compiled program share: being called, and having their weights replaced."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from recexport.batch.reader import Reader
from recexport.batch.schema import Schema
from recexport.batch.tree import rebuild
from recexport.blame import blame
from recexport.graph import Graph

Run = Callable[..., Sequence[Tensor]]


class Runnable:
    def __init__(self, graph: Graph, schema: Schema) -> None:
        self._graph, self._schema = graph, schema
        self._read = Reader(schema)
        self._returns_one_tensor = schema.result.kind == "tensor"
        self._run: Run = self._bind(graph.weights)
        # Calls come and go without a lock. A writer raises a flag, and waits until the list is empty.
        self._calls_in_flight: list[None] = []
        self._writing = False
        self._writer = threading.RLock()

    def _bind(self, weights: dict[str, Tensor]) -> Run:
        """The function from flat inputs to flat outputs, with these weights."""
        raise NotImplementedError

    def flatten(self, /, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """The input tensors for one call's arguments. Every artifact of a program takes these, in this order."""
        return tuple(self._read(args, kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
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
