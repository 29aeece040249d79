"""The self-check of `export`: the program must give what the model gives on the example, in two calls running."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from recexport.batch.tree import Leaf, rebuild
from recexport.capture.python.watch import side_effects_undone
from recexport.capture.reference.divergence import first_differing_module
from recexport.capture.reference.eager import as_reference, drops_padding, modules_of
from recexport.capture.reference.encoders import warn_if_padding_is_read
from recexport.capture.tracing.example import Example
from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup, change_tables
from recexport.ops.errors import ExportError
from recexport.runtime.program import Program
from recexport.verification.comparison import Mismatch, first_line, flattened
from recexport.verification.reference import Reference
from recexport.verification.selfcheck import has_values, without_side_effects
from recexport.verification.trials import Allowance, example_batches

_CALLS = {
    "": "it takes another path while it is traced: look for a test such as torch.compiler.is_exporting(), or for a "
    "value that comes from outside its arguments and weights",
    "second ": "its first call leaves something that its second one reads, and a program has no such state: pass it "
    "as an argument",
}


class Compared(NamedTuple):
    example: list[Tensor] | None  # a copy of the flat inputs, for later checks
    notes: list[str]  # for `explain()`


def _refusing_bad_ids(graph: Graph) -> Graph:
    """A copy that skips no id. The model knows nothing of `on_bad_id`, and may read outside a table."""
    strict = graph.copy()
    for node in strict.lookups():
        storage, layout, _, _ = Lookup.of(node)
        change_tables(node, storage, dataclasses.replace(layout, skip_bad_ids=False))
    return strict


@contextlib.contextmanager
def _eagerly(model: nn.Module) -> Iterator[None]:
    """Calls of the model in here leave no trace in it, and compile no part of it."""
    with side_effects_undone(model), torch.compiler.set_stance("force_eager"):
        yield


class _Comparison:
    def __init__(self, program: Program, model: nn.Module, example: Example) -> None:
        graph, schema = program._graph, program._schema
        graph = _refusing_bad_ids(graph) if schema.on_bad_id == "skip" else graph
        self._reference = Reference(graph, schema, program._read.check_sizes)
        self._model, self._example = model, example
        self.obstacle = ""  # why the latest batch could not be compared

    @contextlib.contextmanager
    def _calls(self, inputs: Sequence[Tensor]) -> Iterator[Callable[[], list[Leaf]]]:
        """Gives a function that calls the model on a copy of `inputs`."""
        schema = self._reference.schema

        def call() -> list[Leaf]:
            args, kwargs = self._example.arguments(inputs)
            return flattened(model(*args, **kwargs))

        with _eagerly(self._model), as_reference(self._model, schema.inputs, schema.expand_sequences) as model:
            yield call

    def _difference(self, inputs: Sequence[Tensor], got: list[Leaf], want: list[Leaf]) -> str | None:
        try:
            return self._reference.difference(inputs, got, want)
        except Mismatch as mismatch:
            return str(mismatch)

    def _place(self, inputs: Sequence[Tensor], earlier_calls: int) -> str | None:
        def call(watched: Callable[[], contextlib.AbstractContextManager[object]]) -> list[Leaf]:
            with self._calls(inputs) as call_model:
                for _ in range(earlier_calls):
                    call_model()
                with watched():
                    return call_model()

        return first_differing_module(self._model, call, self._reference, inputs)

    def on(self, name: str, inputs: Sequence[Tensor]) -> bool | None:
        """Raises for a difference. None if either refuses the batch."""
        who = "program"  # first, since it refuses what would crash FBGEMM
        try:
            got = flattened(rebuild(self._reference.schema.result, iter(self._reference(inputs))))
            who = "model"
            with self._calls(inputs) as call_model:
                wanted = [call_model() for _ in _CALLS]
        except Exception as error:
            self.obstacle = f"on {name} the {who} raises {first_line(error)}"
            return None
        for earlier_calls, ((which, why), want) in enumerate(zip(_CALLS.items(), wanted)):
            if how := self._difference(inputs, got, want):
                raise ExportError(
                    f"the program differs from the model's {which}call on {name}: {how}",
                    where=self._place(inputs, earlier_calls),
                    hint=why,
                )
        return True


def compare_with_model(
    program: Program, model: nn.Module, args: Sequence[object], kwargs: dict[str, object], start: float
) -> Compared:
    """Raise `ExportError` if they differ. `start` is the `time.perf_counter()` at which the export began."""
    allowance, example = Allowance(time.perf_counter() - start), Example(model, tuple(args), kwargs, program._schema)
    if not has_values(program._graph, example.tensors):
        return Compared(None, [])
    with torch.inference_mode(False), without_side_effects():
        inputs = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in example.tensors]
        comparison = _Comparison(program, model, example)
        is_compared = any([*example_batches(program._schema, inputs, comparison.on, allowance)])
    if not is_compared:
        return Compared(inputs, [f"Not compared with the model, since {comparison.obstacle}"])
    if any(map(drops_padding, modules_of(model))):
        with _eagerly(model):
            warn_if_padding_is_read(model, example, program._schema)
    return Compared(inputs, [])
