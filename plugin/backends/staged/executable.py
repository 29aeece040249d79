"""A program as sparse and dense stages, each on its own device and back end."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from recexport.backends.base import Executable, Settings
from recexport.backends.devices import CPU, on_device, place
from recexport.backends.native.executable import NativeExecutable
from recexport.backends.split.cut import Cut
from recexport.backends.staged.inductor import InductorStage
from recexport.backends.tensorrt.bounds import Unbounded, bounds_of
from recexport.batch.schema import Schema
from recexport.ir.graph import Graph
from recexport.ir.partition import Run, Subgraph, chained
from recexport.ops.errors import ExportError


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    # CUDA has taken pageable memory by the time a copy returns. The caller may reuse pinned memory too early.
    need_not_wait = device != CPU and tensor.is_cpu and not tensor.is_pinned()
    return tensor.to(device, non_blocking=need_not_wait).contiguous()


def _arriving_on(device: torch.device, run: Run) -> Run:
    return lambda *inputs: run(*[_sent(tensor, device) for tensor in inputs])


class StagedExecutable:
    def __init__(self, graph: Graph, schema: Schema, settings: Settings, saved: dict[str, bytes] | None = None) -> None:
        self._cut, self._settings = Cut(graph, schema), settings
        self._placement = place(graph, self._cut.tables, settings)
        if settings.precision == "int8":
            raise ExportError("precision='int8' is for dense='native', on the CPU", hint="use 'fp16' or 'bf16' here")
        self._stages = self._cut.stages()
        if self._placement.backend == "tensorrt" and settings.dense == "auto":
            self._avoid_unbounded_engines()
        self._executables = [self._compile(stage, saved or {}) for stage in self._stages]

    def _avoid_unbounded_engines(self) -> None:
        try:
            for stage in filter(lambda stage: stage.is_delegated, self._stages):
                bounds_of(stage, self._cut.sizes, self._settings)
        except Unbounded:
            note = "The dense side is Inductor's, since a padded length varies and TensorRT needs max_length for that."
            self._placement = dataclasses.replace(
                self._placement, backend="inductor", notes=(*self._placement.notes, note)
            )

    def _where(self, stage: Subgraph) -> tuple[str, torch.device]:
        if stage.is_delegated:
            return self._placement.backend, self._placement.dense
        return "native" if self._placement.sparse == CPU else "inductor", self._placement.sparse

    def _folder(self, stage: Subgraph) -> str:
        """Of a stage's records. A machine that places the stage otherwise finds none, and compiles it again."""
        backend, device = self._where(stage)
        return f"stage{stage.number}_{backend}_{device.type}/"

    def _compile(self, stage: Subgraph, saved: dict[str, bytes]) -> Executable:
        (backend, device), folder = self._where(stage), self._folder(stage)
        own = {name.removeprefix(folder): record for name, record in saved.items() if name.startswith(folder)} or None
        if backend == "native":
            return NativeExecutable(on_device(stage.graph, CPU), saved=own)
        if backend == "inductor":
            return InductorStage(stage.graph, device, self._settings, own)
        from recexport.backends.tensorrt.stage import TensorRTStage

        bounds = bounds_of(stage, self._cut.sizes, self._settings)
        return TensorRTStage(stage.graph, self._cut.tables, bounds, self._settings.precision, device, own)

    def bind(self, weights: dict[str, Tensor]) -> Run:
        runs = []
        for stage, executable in zip(self._stages, self._executables):
            backend, device = self._where(stage)
            own = {
                name: weights[name].to(CPU) if backend == "native" else weights[name] for name in stage.graph.weights
            }
            runs.append(_arriving_on(device, executable.bind(own)))
        run, home = chained(self._cut.graph, self._stages, runs), self._placement.dense

        @torch.no_grad()
        def call(*inputs: Tensor) -> Sequence[Tensor]:
            return [result.to(home) for result in run(*inputs)]

        return call

    def records(self) -> dict[str, bytes]:
        return {
            self._folder(stage) + name: record
            for stage, executable in zip(self._stages, self._executables)
            for name, record in executable.records().items()
        }

    def explain(self) -> list[str]:
        lines = list(self._placement.notes)
        for number, (stage, executable) in enumerate(zip(self._stages, self._executables), 1):
            side, (backend, device) = "dense" if stage.is_delegated else "sparse", self._where(stage)
            inputs, outputs = (", ".join(node.name for node in nodes) for nodes in (stage.inputs, stage.outputs))
            lines.append(f"Stage {number}, {side}, {backend} on {device}: ({inputs}) -> ({outputs})")
            lines += [f"  {line}" for line in (*self._cut.ragged_matmuls(stage), *executable.explain())]
        return lines
