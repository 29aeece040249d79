"""Compiling a program's stages with their back ends, and running them in turn."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recexport.backends.base import Executable, Job, Stage, backend_named, refuse_native_precisions
from recexport.backends.devices import CPU, aligned, current, running_on, weights_on
from recexport.backends.split.cut import Cut
from recexport.backends.staged.placement import place
from recexport.backends.staged.streams import Streams
from recexport.backends.verdicts import read_together
from recexport.ir.graph import Graph
from recexport.ir.nodes import weight_name
from recexport.ir.partition import Run, Subgraph, chained
from recexport.ir.printing import graph_text
from recexport.ops.gpu.descriptor import ALIGNMENT

_DIGEST = "graph.sha256"


class _Where(NamedTuple):
    backend: str
    device: torch.device


def _digest(graph: Graph) -> bytes:
    """Of what the graph computes, whatever the names of its nodes and the values of its weights."""
    names = {node: f"{at}:{weight_name(node)}" for at, node in enumerate(graph.placeholders)}
    return hashlib.sha256(graph_text(graph.module, names, {}).encode()).digest()


def _copied_to(tensor: Tensor, device: torch.device) -> Tensor:
    # CUDA has taken pageable memory by the time a copy returns. The caller may reuse pinned memory too early.
    need_not_wait = device != CPU and tensor.is_cpu and not tensor.is_pinned()
    return aligned(tensor.to(device, non_blocking=need_not_wait).contiguous(), ALIGNMENT)


def _with_inputs_on(device: torch.device, run: Run) -> Run:
    return lambda *inputs: run(*[_copied_to(tensor, device) for tensor in inputs])


def _table_on(device: torch.device, table: Tensor) -> Tensor:
    """The table itself if a stage can read it where it is, as a GPU can one in its managed memory."""
    return aligned(table.to(device).contiguous(), ALIGNMENT)


@dataclasses.dataclass(frozen=True, eq=False)
class _Bound:
    """A staged program's run, with the parts that a change of other weights leaves as they are."""

    call: Run
    stages: list[Run]
    copies: dict[str, Tensor]  # of the tables that lookups cannot read where they are

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.call(*inputs)


def cut_for(job: Job) -> Cut:
    # Finding a variable batch's distinct samples waits for a GPU, which is what `validate=False` is there to avoid.
    schema = job.schema if job.settings.validate else dataclasses.replace(job.schema, shared_rows={})
    bounds = {"max_batch": job.settings.max_batch, "max_length": job.settings.max_length}
    return Cut(job.graph, schema, optimize=not job.settings.portable, checks_late_indices=True, **bounds)


class StagedExecutable(Executable):
    @classmethod
    def compile(cls, job: Job) -> Executable:
        return cls(job)

    def __init__(self, job: Job) -> None:
        self._cut = cut_for(job)
        self._placement = place(job.graph, self._cut.tables, job.settings)
        refuse_native_precisions(job.settings.precision)
        self._stages = self._cut.stages()
        if job.settings.dense == "auto":
            backend = backend_named(self._placement.backend)
            reasons = (backend.why_not(self._job(stage, job)) for stage in self._stages if stage.is_delegated)
            if reason := next(filter(None, reasons), None):
                self._placement = self._placement.falling_back(reason)
        with current(self._placement.dense):
            self._executables = [
                backend_named(self._where(stage).backend).compile(self._job(stage, job)) for stage in self._stages
            ]
        holders = [own for stage, own in zip(self._stages, self._executables) if self._tables_of(stage)]
        self.reads_tables_in_place = all(holder.reads_tables_in_place for holder in holders)
        waits = self._placement.dense.type == "cuda" and job.settings.validate
        self._streams = Streams(self._placement.dense) if waits else None

    def _tables_of(self, stage: Subgraph) -> set[str]:
        return set() if stage.is_delegated else self._cut.tables & stage.graph.weights.keys()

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
        if own and own.pop(_DIGEST, None) != _digest(stage.graph):  # another release may have cut the graph otherwise
            own = {}
        context = Stage(self._where(stage).device, stage.inputs, self._cut.sizes, self._cut.tables)
        return dataclasses.replace(whole, graph=stage.graph, saved=own or None, stage=context)

    def bind(self, weights: dict[str, Tensor]) -> Run:
        with current(self._placement.dense):
            return self._bound(weights, weights.keys(), None)

    def rebind(self, run: Run, weights: dict[str, Tensor], changed: Collection[str]) -> Run:
        assert isinstance(run, _Bound)
        with current(self._placement.dense):
            return self._bound(weights, changed, run)

    def _bound(self, weights: dict[str, Tensor], changed: Collection[str], old: _Bound | None) -> _Bound:
        copies = {name: copy for name, copy in old.copies.items() if name not in changed} if old else {}
        for name in set().union(*map(self._tables_of, self._stages)).intersection(changed):
            if (table := _table_on(self._placement.sparse, weights[name])) is not weights[name]:
                copies[name] = table
        runs = []
        for at, (stage, executable) in enumerate(zip(self._stages, self._executables)):
            if old and stage.graph.weights.keys().isdisjoint(changed):
                runs.append(old.stages[at])
                continue
            device, own = self._where(stage).device, {name: weights[name] for name in stage.graph.weights}
            own |= {name: copies[name] for name in self._tables_of(stage) & copies.keys()}
            # A back end on a GPU moves its other weights itself, after it has folded them.
            runs.append(_with_inputs_on(device, executable.bind(weights_on(own, CPU) if device == CPU else own)))
        run, result_device = chained(self._cut.graph, self._stages, runs), self._placement.dense
        self._wait_for_device()  # callers' streams know nothing of the one that has moved the weights

        @torch.no_grad()
        def call(*inputs: Tensor) -> Sequence[Tensor]:
            with read_together():
                return [result.to(result_device) for result in run(*inputs)]

        on_a_stream = functools.partial(self._streams.run, call) if self._streams else call
        return _Bound(running_on(result_device, on_a_stream), runs, copies)

    def _wait_for_device(self) -> None:
        if self._placement.dense.type == "cuda":
            torch.cuda.synchronize(self._placement.dense)

    @contextlib.contextmanager
    def writing(self, run: Run) -> Iterator[Mapping[str, Tensor]]:
        assert isinstance(run, _Bound)
        self._wait_for_device()  # a call that has returned may still be running there
        yield run.copies
        self._wait_for_device()

    def records(self, weights: dict[str, Tensor]) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        for stage, executable in zip(self._stages, self._executables):
            own = executable.records({name: weights[name] for name in stage.graph.weights})
            own |= {_DIGEST: _digest(stage.graph)}
            found |= {self._folder(stage) + name: record for name, record in own.items()}
        return found

    def explain(self) -> list[str]:
        lines = [*self._placement.notes, *self._cut.report]
        for number, (stage, executable) in enumerate(zip(self._stages, self._executables), 1):
            side, (backend, device) = "dense" if stage.is_delegated else "sparse", self._where(stage)
            inputs, outputs = (", ".join(node.name for node in nodes) for nodes in (stage.inputs, stage.outputs))
            lines.append(f"Stage {number}, {side}, {backend} on {device}: ({inputs}) -> ({outputs})")
            lines += [f"  {line}" for line in (*self._cut.ragged_matmuls(stage), *executable.explain())]
        return lines
