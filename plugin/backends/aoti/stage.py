"""One stage through AOTInductor, in a form that suits a GPU."""

import dataclasses
import hashlib
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import torch
from torch import Tensor

from recexport.backends.aoti.executable import AotiExecutable
from recexport.backends.aoti.toolkit import missing_tools
from recexport.backends.base import Executable, Job, Settings
from recexport.backends.devices import on_device, weights_on
from recexport.backends.verdicts import Expectation, enforce
from recexport.decomps import decompositions
from recexport.ir.constants import constants
from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, operand
from recexport.ir.partition import Run
from recexport.ops.checks import BAD_LOOKUP
from recexport.ops.gpu.descriptor import Descriptor
from recexport.passes.canonicalize.simplify import simplify
from recexport.passes.pipeline import run_passes
from recexport.passes.precision import set_precision

aten = torch.ops.aten
_KERNELS = "kernels.sha256"


def _kernels_digest() -> bytes:
    """A hash of the code that lays descriptors out. A saved library can read only those of its own release."""
    files = (
        resources.files("recexport.ops.gpu") / "descriptor.py",
        resources.files("recexport.backends.aoti.gpu") / "lookups.py",
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


class Lowered(NamedTuple):
    graph: Graph
    descriptors: dict[str, Descriptor]  # the weights that hold the addresses of tables, which the graph then lacks
    reads_tables_in_place: bool
    notes: list[str]


def lowered(graph: Graph, device: torch.device, precision: str = "fp32", with_kernels: bool = True) -> Lowered:
    """A graph of torch's own operators and, `with_kernels`, our launches, on `device`."""
    descriptors, notes, table = dict[str, Descriptor](), list[str](), decompositions()
    if with_kernels:
        from recexport.backends.aoti.gpu.attention import with_attention
        from recexport.backends.aoti.gpu.lookups import launch_lookups, read_counts_at_once
        from recexport.ops.gpu.lookups import DECOMPOSITIONS

        if not any(graph.lookups()):
            graph, notes = with_attention(graph, precision)
        descriptors, table = launch_lookups(graph := graph.copy()), table | DECOMPOSITIONS
    if descriptors:
        tables = {name for descriptor in descriptors.values() for name in descriptor.weights}
        notes.append(f"Lookups x{len(descriptors)} are one launch each, and read {len(tables)} weights in place")
    # Folding may copy a small table that a decomposition reads.
    is_in_place = constants(graph).issuperset(graph.lookups())
    graph = on_device(graph, device)
    if any(getattr(node.target, "namespace", "").startswith("recexport") for node in graph.nodes):
        graph = on_device(graph.decomposed(table), device)
        run_passes(graph, [simplify])
    if descriptors:
        read_counts_at_once(graph)
    return Lowered(graph, descriptors, is_in_place, notes)


def assertions_to_flags(graph: Graph, keep: bool) -> list[Expectation]:
    """Make the assertions one more result, with an entry for each of the checks that are returned.

    A failed assertion on a GPU ends the process's CUDA context. What follows ours is safe without them.
    """
    assertions, end = list(graph.calls(aten._assert_async.msg)), graph.output
    claims = [operand(each) for each in assertions if keep]
    checks = [Expectation(True, argument(each, "assert_msg")) for each in assertions if keep]
    if [check.otherwise for check in checks] == [BAD_LOOKUP]:  # the host can compare the word, which saves a launch
        end.args, checks, claims = ((*graph.results, operand(claims[0])),), [Expectation(0, BAD_LOOKUP)], []
    if claims:
        truths = (graph.call(end, aten._to_copy.default, claim, dtype=torch.bool) for claim in claims)
        flags = [graph.call(end, aten.reshape.default, truth, [1]) for truth in truths]
        end.args = ((*graph.results, graph.call(end, aten.cat.default, flags)),)
    for assertion in assertions:
        graph.module.graph.erase_node(assertion)
    graph.prune()
    return checks


class InductorStage(Executable):
    @classmethod
    def missing_tools(cls, device_type: str) -> dict[str, str]:
        return missing_tools() if device_type == "cuda" else {}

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
        self._device, self._precision, self._has_kernels = device, settings.precision, self._takes_kernels(device)
        if saved and self._has_kernels and saved.get(_KERNELS) != _kernels_digest():
            saved = None
        ready, self._descriptors, self.reads_tables_in_place, self._notes = lowered(
            graph, device, settings.precision, self._has_kernels
        )
        set_precision(ready, settings.precision)
        self._checks = assertions_to_flags(ready, keep=settings.validate or device.type == "cpu")
        self._constants = {name: weight for name, weight in ready.weights.items() if name not in graph.weights}
        self._executable = AotiExecutable(ready, dataclasses.replace(settings, device=str(device)), saved)

    @staticmethod
    def _takes_kernels(device: torch.device) -> bool:
        return device.type == "cuda"

    def bind(self, weights: dict[str, Tensor]) -> Run:
        held, checks = weights_on(weights, self._device), self._checks
        addresses = {name: descriptor.numbers(held) for name, descriptor in self._descriptors.items()}
        run = self._executable.bind(held | self._constants | addresses)
        tables = [held[name] for descriptor in self._descriptors.values() for name in descriptor.weights]

        def checked(*inputs: Tensor, _alive: object = tables) -> Sequence[Tensor]:
            results = run(*inputs)
            if checks:
                enforce(results[-1], checks)
            return results[:-1] if checks else results

        return checked

    def records(self, weights: dict[str, Tensor]) -> dict[str, bytes]:
        return self._executable.records(weights) | ({_KERNELS: _kernels_digest()} if self._has_kernels else {})

    def explain(self) -> list[str]:
        lines = [*self._executable.explain(), *self._notes]
        if self._checks:
            lines.append(f"Input checks x{len(self._checks)} are read at once, with the call's results")
        if self._precision == "tf32":
            lines.append("Inductor's products use TF32 only while torch.backends.cuda.matmul allows it")
        return lines
