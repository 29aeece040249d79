"""The native back end's executable: a plan, from the planner or from a file, which the C library binds to weights."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recexport.backends.base import Calibration, Executable, Job, LayerTypes, Settings, Timed, WholeRun
from recexport.backends.devices import CPU, on_device
from recexport.backends.native.fuse.stage import FUSE
from recexport.backends.native.plan.file import Plan
from recexport.backends.native.planner import Planner
from recexport.backends.native.precision.choice import choose, described, with_types
from recexport.backends.native.timing import Timers
from recexport.batch.schema import Schema
from recexport.files.mapped import files_of
from recexport.ir.faults import DELIBERATE, fault_line, warn_of_fault
from recexport.ir.graph import Graph
from recexport.ir.limits import size_limited
from recexport.ir.partition import Run
from recexport.ops.errors import ExportError
from recexport.ops.native.library import VECTOR_BITS, Handle, LibraryError, instruction_set, library
from recexport.ops.native.pages import use_huge_pages
from recexport.ops.native.seeds import seeded
from recexport.ops.native.tensors import Moved, Refused, caller, packed_weight, watches_on

PRECISIONS = ("fp32", "bf16", "int16", "int8", "auto")


def _why_no_library() -> str | None:
    try:
        library()
    except LibraryError as error:
        warnings.warn(f"recexport runs without its native kernels, which is much slower: {error}", stacklevel=2)
        return str(error).partition("\n")[0]
    return None


def _opened(plan: Plan, weights: dict[str, Tensor], schema: Schema | None, timers: Timers | None = None) -> Run:
    held = [weights[each["name"]].detach().contiguous() for each in plan.fields["weights"]]
    for each, weight in zip(plan.fields["weights"], held):
        if weight.numel() and not (weight.is_cpu and weight.untyped_storage().nbytes()):
            raise ExportError(f"weight {each['name']!r} has been freed, or has left the CPU")
    described = schema.dumps() if schema and plan.residual is None else ""
    tables = [weight for each, weight in zip(plan.fields["weights"], held) if each["is_table"]]
    use_huge_pages(tables)
    watches = watches_on(tables)
    files = [file.address for file in files_of(weights.values()) if file.address]
    handle = Handle.of_plan(plan.text, plan.literals, described, list(map(packed_weight, held)), (held, watches), files)
    functions = [
        seeded(caller(handle, at, each["outputs"], watches, timers and timers.arrays[at]), each["calls"])
        for at, each in enumerate(plan.fields["functions"])
    ]
    if plan.residual is None:
        return functions[0]
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        forward = plan.residual.bind(functions, weights)
    return torch.no_grad()(forward) if plan.fields["in_torch"] else forward


def _following_moves(plan: Plan, weights: dict[str, Tensor], schema: Schema | None) -> Run:
    """Open a plan, and open it again whenever a table's memory has moved, as it does on `share_memory()`."""
    opened = _opened(plan, weights, schema)

    def run(*inputs: Any) -> Sequence[Tensor]:
        nonlocal opened
        while True:
            try:
                return opened(*inputs)
            except Moved:
                opened = _opened(plan, weights, schema)

    return run


class NativeExecutable(Executable):
    device_types = ("cpu",)
    own_passes = (FUSE,)

    @classmethod
    def takes_whole_program(cls, settings: Settings, devices: Sequence[torch.device]) -> bool:
        return all(device.type == "cpu" for device in devices)

    @classmethod
    def compile(cls, job: Job) -> Executable:
        if job.stage is not None:  # the sparse side of another back end's program
            return cls(on_device(job.graph, CPU), saved=job.saved)
        schema = job.schema if job.reads_requests else None
        return cls(
            job.graph, job.schema.shared_rows, job.settings.precision, job.saved, schema, job.settings.layer_types
        )

    def __init__(
        self,
        graph: Graph,
        shared_rows: dict[str, list[list[int]]] | None = None,
        precision: str = "fp32",
        saved: dict[str, bytes] | None = None,
        schema: Schema | None = None,
        layer_types: LayerTypes | None = None,
    ) -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"the native CPU kernels compute in {', '.join(PRECISIONS)}, not in {precision}")
        self._graph = graph.copy()
        self._graph.weights = {}
        self._plain = size_limited(self._graph)  # for the batches that the library refuses
        self._shared_rows, self._precision, self._schema = shared_rows or {}, precision, schema
        self._layer_types, self._why_no_library = layer_types, _why_no_library()
        saved_plan = Plan.from_records(saved or {})
        self._plan = self._typed(saved_plan or self._planner(graph.weights).plan())
        self._is_untried = saved_plan is None  # the plan was written here, and the library has yet to open it

    @property
    def reads_tables_in_place(self) -> bool:  # type: ignore[override]
        """False if some of a table's values are written into the plan, where new rows would not reach them."""
        return self._graph.tables().isdisjoint(self._plan.fixed_weights)

    def _planner(self, weights: dict[str, Tensor]) -> Planner:
        graph = Graph(self._graph.module, weights, self._graph.ranges)
        return Planner(graph, self._shared_rows, "fp32" if self._precision == "auto" else self._precision, self._schema)

    def _typed(self, plan: Plan) -> Plan:
        return with_types(plan, self._layer_types["layers"]) if self._layer_types else plan

    def _plan_for(self, weights: dict[str, Tensor]) -> Plan:
        self._plan = plan = self._plan if self._plan.suits(weights) else self._typed(self._planner(weights).plan())
        return plan

    def _open(self, weights: dict[str, Tensor]) -> tuple[Plan, Run]:
        """The plan for these weights, and its run. If the library refuses a new plan, every operator runs in torch."""
        plan, is_untried, self._is_untried = self._plan_for(weights), self._is_untried, False
        try:
            return plan, _following_moves(plan, weights, self._schema)
        except Exception as error:
            if not is_untried or (isinstance(error, DELIBERATE) and not isinstance(error, ExportError)):
                raise
            plan = self._planner(weights).plan_in_torch("the library refused the plan")
            run = _following_moves(plan, weights, self._schema)  # raises again if the weights were at fault
            plan.fields["report"].append(line := fault_line(error, "opening the plan"))
            warn_of_fault(line, error)
            self._plan = plan
            return plan, run

    def bind(self, weights: dict[str, Tensor]) -> Run:
        in_torch = torch.no_grad()(self._plain.bound(weights))
        if self._why_no_library:
            return in_torch
        plan, natively = self._open(weights)

        def run(*inputs: Any) -> Sequence[Tensor]:
            try:
                return natively(*inputs)
            except Refused:
                pass
            return in_torch(*inputs)

        return run if plan.residual else WholeRun(run, natively)

    def timed(self, weights: dict[str, Tensor]) -> Timed | None:
        if self._why_no_library:
            return None
        timers = Timers((plan := self._plan_for(weights)).fields["functions"])
        return Timed(_opened(plan, weights, self._schema, timers), timers.take)

    def choose_types(self, weights: dict[str, Tensor], calibration: Calibration) -> LayerTypes:
        if self._why_no_library:
            raise ExportError(f"precision='auto' needs the native kernels: {self._why_no_library}")
        graph, plan = self._planner(weights).fused_graph(), self._plan_for(weights)
        return choose(graph, plan, lambda typed: _opened(typed, weights, self._schema), calibration)

    def records(self, weights: dict[str, Tensor]) -> dict[str, bytes]:
        return self._plan_for(weights).records()

    def outline(self, weights: dict[str, Tensor]) -> str:
        return f"native, {self._precision}\n{self._planner(weights).outline()}"

    def explain(self) -> list[str]:
        if self._why_no_library:
            return [f"Each operator runs in torch, since {self._why_no_library}"]
        bits = VECTOR_BITS[instruction_set()]
        return [
            f"Native CPU kernels, {bits}-bit vectors, linear layers in {self._precision}",
            *(described(self._layer_types) if self._layer_types else ()),
            *self._plan.fields["report"],
        ]
