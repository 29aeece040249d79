"""The tuned CPU path: fuse, cut into regions, and bind each to the weights."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from recexport.backends.base import Executable, Job, Settings
from recexport.backends.devices import CPU, on_device
from recexport.backends.native.arguments import Refused
from recexport.backends.native.emitter import Emitter
from recexport.backends.native.fuse.stage import FUSE, fuse
from recexport.backends.native.region import Builder, Region
from recexport.backends.native.residual import Residual
from recexport.backends.native.schedule import Schedule
from recexport.backends.native.sequences import sequence_kernel
from recexport.ir.graph import Graph
from recexport.ir.nodes import is_call, weight_name
from recexport.ir.printing import operator_counts
from recexport.ops.native.build import BuildError, fingerprint
from recexport.ops.native.library import Library, load_library
from recexport.ops.native.pages import use_huge_pages

PRECISIONS = ("fp32", "bf16", "int8")
_CODE, _BUILT_FOR = "native/kernels.so", "native/built_for"


def _this_machine() -> bytes:
    return f"{fingerprint()} torch {torch.__version__}".encode()


def _library(saved: dict[str, bytes] | None) -> Library | BuildError:
    fits = saved is not None and saved.get(_BUILT_FOR) == _this_machine()
    if saved and not fits:
        warnings.warn(
            "this file was compiled for another CPU, torch or recexport: rebuilding it from its graph", stacklevel=2
        )
    try:
        return load_library(saved[_CODE] if saved and fits else None)
    except BuildError as error:
        warnings.warn(f"recexport runs without its native kernels, which is much slower: {error}", stacklevel=2)
        return error


class NativeExecutable(Executable):
    device_types = ("cpu",)
    reads_tables_in_place = True
    own_passes = (FUSE,)

    @classmethod
    def takes_whole_program(cls, settings: Settings, devices: Sequence[torch.device]) -> bool:
        return all(device.type == "cpu" for device in devices)

    @classmethod
    def compile(cls, job: Job) -> Executable:
        if job.stage is not None:  # the sparse side of another back end's program
            return cls(on_device(job.graph, CPU), saved=job.saved)
        return cls(job.graph, job.schema.shared_rows, job.settings.precision, job.saved)

    def __init__(
        self,
        graph: Graph,
        shared_rows: dict[str, list[list[int]]] | None = None,
        precision: str = "fp32",
        saved: dict[str, bytes] | None = None,
    ) -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"the native CPU kernels compute in {', '.join(PRECISIONS)}, not in {precision}")
        self._plain, self._precision, self._library = graph.copy(), precision, _library(saved)
        self._tables = graph.tables()
        self._fused = graph.copy()
        self._fused.prune()
        self._report = fuse(self._fused, shared_rows or {})
        self._partition = Schedule(self._fused)
        self._residual = Residual(self._fused, self._partition)

    def _fold(self, weights: dict[str, Tensor]) -> dict[fx.Node, Any]:
        """The value of each node that depends on the weights alone."""
        values: dict[fx.Node, Any] = {}
        node: Any
        for node in self._fused.nodes:
            if (name := weight_name(node)) is not None:
                values[node] = weights[name].detach()
            elif node in self._partition.rows.constants:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)  # type: ignore[misc, arg-type]
        return values

    def _bound(self, thing: Region | fx.Node, constants: dict[fx.Node, Any], library: Library) -> Any:
        emit = Emitter(library, self._precision)
        if isinstance(thing, Region):
            return Builder(thing, self._partition.rows, constants, emit).build()
        if thing in constants:
            return constants[thing]
        if is_call(thing, torch.ops.recexport.distinct_samples.default):
            return lambda inverse, keys: (
                library.distinct_samples(inverse, keys) or torch.ops.recexport.distinct_samples(inverse, keys)
            )
        return sequence_kernel(thing, constants, emit)

    def bind(self, weights: dict[str, Tensor]) -> Callable[..., Sequence[Tensor]]:
        in_torch, library = torch.no_grad()(self._plain.bound(weights)), self._library
        if isinstance(library, BuildError):
            return in_torch
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            constants = self._fold(weights)
            forward: Any = functools.partial(
                self._residual.forward, *(self._bound(thing, constants, library) for thing in self._residual.bound)
            )
        use_huge_pages(weights[name] for name in self._tables)
        if self._residual.in_torch:
            forward = torch.no_grad()(forward)

        def run(*inputs: Any) -> Sequence[Tensor]:
            try:
                return forward(*inputs)
            except Refused:
                pass
            return in_torch(*inputs)

        return run

    def records(self) -> dict[str, bytes]:
        return {} if isinstance(self._library, BuildError) else {_CODE: self._library.code, _BUILT_FOR: _this_machine()}

    def explain(self) -> list[str]:
        if isinstance(self._library, BuildError):
            return [f"Each operator runs in torch, since {self._library}"]
        heading = f"Native CPU kernels, {32 * self._library.lanes}-bit vectors, linear layers in {self._precision}"
        return [heading, *self._report, *self._calls()]

    def _calls(self) -> Iterator[str]:
        for thing in self._residual.bound:
            if thing not in self._partition.rows.constants:
                nodes = thing.nodes if isinstance(thing, Region) else [thing]
                yield f"One native call: {operator_counts([node.target for node in nodes])}"
        by_reason: dict[str, list[Any]] = {}
        for node in self._residual.in_torch:
            reason = self._partition.reasons.get(node, "it is not known to work sample by sample on fixed shapes")
            by_reason.setdefault(reason, []).append(node.target)
        for reason, targets in by_reason.items():
            yield f"In torch, since {reason}: {operator_counts(targets)}"
