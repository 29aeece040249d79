"""One stage through AOTInductor, in a form that suits a GPU."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from recexport.backends.aoti.executable import AotiExecutable
from recexport.backends.base import Executable, Job, Settings
from recexport.backends.devices import on_device, weights_on
from recexport.decomps import decompositions
from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, operand
from recexport.ir.partition import Run
from recexport.passes.canonicalize.simplify import simplify
from recexport.passes.narrow_matmuls import NARROW_TYPES, narrow_matmuls
from recexport.passes.pipeline import run_passes
from recexport.passes.tables.stack_tables import stack_tables

aten = torch.ops.aten


def _stacked(graph: Graph, weights: dict[str, Tensor]) -> Graph:
    graph = graph.copy()
    graph.weights = {name: weights[name] for name in graph.weights}
    run_passes(graph, [stack_tables])
    return graph


def lowered(graph: Graph, device: torch.device) -> Graph:
    """Decompose a graph into torch's own operators, on `device`, so that none of them reads a size off a GPU."""
    graph = on_device(graph, device)
    if any(getattr(node.target, "namespace", None) == "recexport" for node in graph.nodes):
        graph = on_device(graph.decomposed(decompositions()), device)
        run_passes(graph, [simplify])
    return graph


def assertions_to_flags(graph: Graph, keep: bool) -> list[str]:
    """Make the assertions one more result, with an entry for each of the messages that are returned.

    A failed assertion on a GPU ends the process's CUDA context. What follows ours is safe without them.
    """
    flags, messages, end = [], [], graph.output
    for check in graph.calls(aten._assert_async.msg):
        if keep:
            holds = graph.call(end, aten._to_copy.default, operand(check), dtype=torch.bool)
            flags.append(graph.call(end, aten.reshape.default, holds, [1]))
            messages.append(argument(check, "assert_msg"))
        graph.module.graph.erase_node(check)
    if flags:
        end.args = ((*graph.results, graph.call(end, aten.cat.default, flags)),)
    graph.prune()
    return messages


class InductorStage(Executable):
    @classmethod
    def takes_whole_program(cls, settings: Settings, devices: Sequence[torch.device]) -> bool:
        return settings.portable

    @classmethod
    def compile(cls, job: Job) -> Executable:
        if job.stage is None:
            return AotiExecutable.compile(job)
        return cls(job.graph, job.stage.device, job.settings, job.saved)

    def __init__(
        self, graph: Graph, device: torch.device, settings: Settings, saved: dict[str, bytes] | None = None
    ) -> None:
        self._graph, self._device, self._precision = graph, device, settings.precision
        stacked = _stacked(graph, graph.weights)
        ready = lowered(stacked, device)
        if settings.precision in NARROW_TYPES:
            narrow_matmuls(ready, NARROW_TYPES[settings.precision])
        self._messages = assertions_to_flags(ready, keep=settings.validate or device.type == "cpu")
        self._constants = {name: weight for name, weight in ready.weights.items() if name not in stacked.weights}
        self._executable = AotiExecutable(ready, dataclasses.replace(settings, device=str(device)), saved)

    def bind(self, weights: dict[str, Tensor]) -> Run:
        held = weights_on(_stacked(self._graph, weights).weights, self._device)
        run, messages = self._executable.bind(held | self._constants), self._messages
        if not messages:
            return run

        def checked(*inputs: Tensor) -> Sequence[Tensor]:
            *results, passed = run(*inputs)
            if False in (held := passed.tolist()):  # the one wait for the device
                raise RuntimeError(messages[held.index(False)])
            return results

        return checked

    def records(self, weights: dict[str, Tensor]) -> dict[str, bytes]:
        return self._executable.records(weights)

    def explain(self) -> list[str]:
        lines = self._executable.explain()
        if self._messages:
            lines.append(f"The results of {len(self._messages)} input checks are read at once")
        if self._precision == "tf32":
            lines.append("Inductor's products use TF32 only while torch.backends.cuda.matmul allows it")
        return lines
