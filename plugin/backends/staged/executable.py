"""Compiling a program's stages with their back ends, and running them in turn."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recexport.backends.base import Executable, Job, Stage
from recexport.backends.devices import CPU, weights_on
from recexport.backends.registry import backend_named
from recexport.backends.split.cut import Cut
from recexport.backends.staged.placement import place
from recexport.ir.partition import Run, Subgraph, chained
from recexport.ops.errors import ExportError


class _Where(NamedTuple):
    backend: str
    device: torch.device


def _copied_to(tensor: Tensor, device: torch.device) -> Tensor:
    # CUDA has taken pageable memory by the time a copy returns. The caller may reuse pinned memory too early.
    need_not_wait = device != CPU and tensor.is_cpu and not tensor.is_pinned()
    return tensor.to(device, non_blocking=need_not_wait).contiguous()


def _with_inputs_on(device: torch.device, run: Run) -> Run:
    return lambda *inputs: run(*[_copied_to(tensor, device) for tensor in inputs])


class StagedExecutable(Executable):
    @classmethod
    def compile(cls, job: Job) -> Executable:
        return cls(job)

    def __init__(self, job: Job) -> None:
        self._cut = Cut(job.graph, job.schema)
        self._placement = place(job.graph, self._cut.tables, job.settings)
        if job.settings.precision == "int8":
            raise ExportError("precision='int8' is for dense='native', on the CPU", hint="use 'fp16' or 'bf16' here")
        self._stages = self._cut.stages()
        if job.settings.dense == "auto":
            backend = backend_named(self._placement.backend)
            reasons = (backend.why_not(self._job(stage, job)) for stage in self._stages if stage.is_delegated)
            if reason := next(filter(None, reasons), None):
                self._placement = self._placement.falling_back(reason)
        self._executables = [
            backend_named(self._where(stage).backend).compile(self._job(stage, job)) for stage in self._stages
        ]

    def _where(self, stage: Subgraph) -> _Where:
        if stage.is_delegated:
            return _Where(self._placement.backend, self._placement.dense)
        return _Where(self._placement.sparse_backend, self._placement.sparse)

    def _folder(self, stage: Subgraph) -> str:
        """The prefix of a stage's records. A machine that places the stage otherwise finds none, and compiles it."""
        backend, device = self._where(stage)
        return f"stage{stage.number}_{backend}_{device.type}/"

    def _job(self, stage: Subgraph, whole: Job) -> Job:
        folder, saved = self._folder(stage), whole.saved or {}
        own = {name.removeprefix(folder): record for name, record in saved.items() if name.startswith(folder)}
        context = Stage(self._where(stage).device, stage.inputs, self._cut.sizes, self._cut.tables)
        return dataclasses.replace(whole, graph=stage.graph, saved=own or None, stage=context)

    def bind(self, weights: dict[str, Tensor]) -> Run:
        runs = []
        for stage, executable in zip(self._stages, self._executables):
            device, own = self._where(stage).device, {name: weights[name] for name in stage.graph.weights}
            # A back end on a GPU moves its weights itself, after it has stacked or folded them.
            runs.append(_with_inputs_on(device, executable.bind(weights_on(own, CPU) if device == CPU else own)))
        run, result_device = chained(self._cut.graph, self._stages, runs), self._placement.dense

        @torch.no_grad()
        def call(*inputs: Tensor) -> Sequence[Tensor]:
            return [result.to(result_device) for result in run(*inputs)]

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
