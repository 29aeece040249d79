"""One dense stage as TensorRT engines, with torch between them for what TensorRT lacks."""

import warnings

import torch
from torch import Tensor

from recexport.backends.base import Executable, Job, Settings, Stage
from recexport.backends.devices import on_device
from recexport.backends.tensorrt.bounds import Unbounded, bounds_of, fits_an_engine
from recexport.backends.tensorrt.engine import Engine
from recexport.backends.tensorrt.library import Library, missing_packages, opened, unsupported
from recexport.backends.tensorrt.lowering import decomposed, is_engine, partitioned
from recexport.backends.tensorrt.plans import build_plan, fingerprint
from recexport.internals import registered_decomposition
from recexport.ir.graph import Graph
from recexport.ir.partition import Run, Subgraph, chained
from recexport.ir.printing import operator_counts
from recexport.ir.recurrent import RECURRENT
from recexport.passes.convolutions import convolutions_as_products


def _without_cudnn(graph: Graph) -> Graph:
    """A copy for torch to run without cuDNN, which would compute convolutions and recurrent layers in TF32."""
    convolutions_as_products(graph := graph.copy())
    for node in graph.calls(*RECURRENT):
        node.target = registered_decomposition(node.target)  # type: ignore[assignment, arg-type]
    return graph


class TensorRTStage(Executable):
    """A plan holds its weights, so `bind` builds each engine whose weights have changed, and keeps the others."""

    device_types = ("cuda",)
    hint_without_gpu = "tensorrt_plans() builds plans without one"

    @classmethod
    def missing_packages(cls) -> dict[str, str]:
        return missing_packages()

    @classmethod
    def unsupported(cls, device: torch.device) -> dict[str, str]:
        return unsupported(device)

    @classmethod
    def why_not(cls, job: Job) -> str | None:
        assert job.stage is not None
        try:
            bounds_of(job.graph, job.stage.inputs, job.stage.sizes, job.settings)
        except Unbounded:
            return "a padded length varies and TensorRT needs max_length for that"
        return None

    @classmethod
    def compile(cls, job: Job) -> Executable:
        assert job.stage is not None
        return cls(job.graph, job.stage, job.settings, job.saved)

    def __init__(self, graph: Graph, stage: Stage, settings: Settings, saved: dict[str, bytes] | None) -> None:
        self._graph, self._tables, self._device = graph, stage.tables, stage.device
        self._bounds, self._precision = bounds_of(graph, stage.inputs, stage.sizes, settings), settings.precision
        self._plans = dict(saved or {})  # by fingerprint, as are the engines
        self._engines: dict[str, Engine] = {}
        self._report: list[str] = []
        with opened(self._precision, self._device) as library:
            self._decomposed = decomposed(library, graph, self._precision, self._tables)

    def _load(self, library: Library, subgraph: Subgraph, key: str) -> tuple[bytes, Engine]:
        if key in self._engines:
            return self._plans[key], self._engines[key]
        if self._plans and not self._engines and key not in self._plans:
            warnings.warn(f"rebuilding a TensorRT engine: the saved one is not for {library.version}", stacklevel=2)
        plan = self._plans.get(key) or build_plan(library, subgraph.graph, self._bounds)
        return plan, Engine(library.load(plan, subgraph.graph.module), self._device)

    def bind(self, weights: dict[str, Tensor]) -> Run:
        plans, engines = {}, {}
        runs: list[Run] = []
        with opened(self._precision, self._device) as library:
            partition = partitioned(library, self._decomposed, weights, self._tables)
            for subgraph in partition.subgraphs:
                if is_engine(subgraph):
                    key = f"{fingerprint(library, subgraph.graph, self._bounds)}.plan"
                    plans[key], engines[key] = self._load(library, subgraph, key)
                    runs.append(engines[key])
                else:
                    runs.append(self._in_torch(subgraph.graph))
        self._plans, self._engines = plans, engines
        calls = ([n.target for n in subgraph.graph.nodes if n.op == "call_function"] for subgraph in partition.engines)
        self._report = [f"Engine in {self._precision}: {operator_counts(each)}" for each in calls]
        self._report += partition.in_torch()

        bounds, run = self._bounds, chained(partition.graph, partition.subgraphs, runs)
        own = {name: weights[name] for name in self._graph.weights}
        in_torch = self._in_torch(Graph(self._graph.module, own)) if self._may_be_empty else run
        return lambda *inputs: (run if fits_an_engine(bounds, inputs) else in_torch)(*inputs)

    @property
    def _may_be_empty(self) -> bool:
        return any(bound.least < 1 for bound in self._bounds)

    def _in_torch(self, graph: Graph) -> Run:
        return on_device(graph if self._precision == "tf32" else _without_cudnn(graph), self._device).bound()

    def records(self, weights: dict[str, Tensor]) -> dict[str, bytes]:
        return dict(self._plans)

    def explain(self) -> list[str]:
        limits = dict.fromkeys(bound.limit for bound in self._bounds)
        empty = ["A batch with a padded length of 0 runs in torch, since an engine takes no empty tensor"]
        return [*self._report, *(f"Built for {limit}" for limit in limits), *(empty if self._may_be_empty else ())]
