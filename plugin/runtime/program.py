"""An exported model, and the methods that compile or save it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.export import ExportedProgram

from recexport.backends.base import Settings, refuse_native_precisions
from recexport.backends.choice import is_native
from recexport.backends.devices import CPU, devices_of, on_device
from recexport.batch.schema import Schema
from recexport.files import archive
from recexport.files.atomic import PathLike
from recexport.ir.graph import Graph
from recexport.ir.partition import Run
from recexport.passes.pipeline import to_portable
from recexport.runtime.calibration import calibration_of, read_calibration
from recexport.runtime.changes import ALSO_STACKED
from recexport.runtime.compiled import CompiledProgram
from recexport.runtime.explain import explain
from recexport.runtime.runnable import Runnable
from recexport.verification.reference import Reference
from recexport.verification.selfcheck import Built, SelfCheck


class Program(Runnable):
    """A model as one graph. It is called like the model, and has a copy of its weights. `export` makes one."""

    def __init__(self, graph: Graph, schema: Schema, *, is_portable: bool = False, _report: Sequence[str] = ()) -> None:
        super().__init__(graph, schema)
        self._is_portable, self._report = is_portable, _report
        self._example: Sequence[Tensor] | None = None  # a copy, for the self-checks. No file or pickle holds it.
        self._notes: Sequence[str] = ()  # what they have found

    def _bind(self, weights: dict[str, Tensor]) -> Run:
        return torch.no_grad()(self._graph.bound(weights))

    def _input_device(self) -> torch.device | None:
        return next((weight.device for weight in self._graph.weights.values() if not weight.is_cpu), None)

    def _check(
        self, route: str, graph: Graph, build: Callable[[Settings], Built], run_of: Callable[[Built], Run]
    ) -> SelfCheck[Built]:
        return SelfCheck(route, Reference(graph, self._schema, self._read.check_sizes), self._example, build, run_of)

    @property
    def exported_program(self) -> ExportedProgram:
        """The graph with plain, named tensors in and out. `flatten` gives its inputs."""
        return self._graph_to_hand_out().to_exported()

    def portable(self) -> "Program":
        """The same program in operators that ship with torch. Quantized tables stay quantized."""
        if self._is_portable:
            return self
        with self._graph_to_copy() as captured:
            rows = self._schema.shared_rows
            check = self._check(
                "portable()", captured, lambda _: to_portable(captured, rows), lambda own: own[0].bound()
            )
            graph, report = check.result()
        held_twice = dict.fromkeys(sorted(self._graph.tables() & graph.weights.keys()), ALSO_STACKED)
        schema = dataclasses.replace(self._schema, state_dict=self._schema.state_dict | held_twice)
        program = Program(graph, schema, is_portable=True, _report=report)
        program._example, program._notes = self._example, [*self._notes, *check.notes]
        return program

    def compile(
        self,
        *,
        device: torch.device | str | None = None,
        dense: str = "auto",
        precision: str = "fp32",
        max_batch: int | None = None,
        max_length: int | None = None,
        validate: bool = True,
        calibration: Iterable[object] | None = None,
        max_error: float | None = None,
    ) -> CompiledProgram:
        """The tuned path for this machine. `dense` is "auto", "native", "inductor" or "tensorrt".

        On a GPU, `validate=False` drops the input checks, and with them the one host sync. A CPU always checks.

        `precision="auto"` gives each linear layer the cheapest type that keeps every float output's root mean square
        error, on the `calibration` batches, within `max_error` (by default 0.01) times its standard deviation.
        """
        if (precision == "auto") != (calibration is not None) or (max_error is not None and precision != "auto"):
            raise ValueError("precision='auto' needs calibration=[args, ...], and only it takes that or max_error")
        if max_error is not None and not 0 <= max_error < math.inf:
            raise ValueError(f"max_error must be a finite number of at least 0, not {max_error}")
        named = None if device is None else str(torch.device(device))
        settings = Settings(named, dense, precision, max_batch, max_length, self._is_portable, validate)
        graph = self._shared_graph()
        if named == str(CPU) and set(devices_of(graph)) - {CPU}:
            graph = on_device(graph, CPU)
        build = functools.partial(CompiledProgram, graph, self._schema)
        check = self._check("compile()", graph, build, lambda built: built._run_flat)
        if calibration is None:
            compiled = check.result(settings)
        else:
            if not is_native(graph, settings):
                refuse_native_precisions(precision)
            batches = read_calibration(calibration, self._schema, self._example, self.flatten)
            exact = check.result(dataclasses.replace(settings, precision="fp32"))
            reference = Reference(graph, self._schema, self._read.check_sizes)
            budget = 0.01 if max_error is None else float(max_error)
            compiled = exact._narrowed(calibration_of(reference, exact._run_flat, batches, budget))
        compiled._notes = [*self._notes, *check.notes]
        return compiled

    def save(self, path: PathLike) -> None:
        """Write a standard .pt2, atomically. A portable program's opens with `torch.export.load` and torch alone."""
        with self._writer:
            archive.write(path, archive.Archive(self._graph, self._schema, {"portable": self._is_portable}))

    def split(self) -> tuple[ExportedProgram, ExportedProgram]:
        """The sparse and the dense half: `dense.module()(*sparse.module()(*flat))` gives the flat outputs."""
        from recexport.backends.split.cut import halves

        return halves(self._graph_to_hand_out(), self._schema, is_portable=self._is_portable)

    def tensorrt_plans(self, *, max_batch: int, max_length: int | None = None, precision: str = "fp32") -> list[bytes]:
        """The dense part's serialized TensorRT plans. The RTX flavour builds them without a GPU."""
        from recexport.backends.tensorrt.plans import build_plans

        settings = Settings(None, "tensorrt", precision, max_batch, max_length, self._is_portable)
        with self._graph_to_copy() as graph:
            return build_plans(graph, self._schema, settings)

    def save_torchscript(self, path: PathLike) -> None:
        """Write a file that `torch.jit.load` runs with torch alone."""
        from recexport.backends.torchscript import runner, save_torchscript, scripted_module

        with self._graph_to_copy():
            graph = self.portable()._graph
            check = self._check("save_torchscript()", graph, lambda _: scripted_module(graph, self._schema), runner)
            save_torchscript(check.result(), self._schema, path)

    def save_onnx(self, path: PathLike) -> None:
        """Write a file that ONNX Runtime runs with nothing else installed."""
        from recexport.backends.onnx.save import OnnxModel

        with self._graph_to_copy():
            graph = self.portable()._graph
            check = self._check("save_onnx()", graph, lambda _: OnnxModel(graph, self._schema), OnnxModel.runner)
            check.result().save(path)

    def explain(self) -> str:
        """A report on the inputs, the tables and the graph. A compiled program's says what runs where."""
        return explain(self._graph, self._schema, passes=self._report, checks=self._notes)
