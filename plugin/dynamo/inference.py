"""One of Dynamo's graphs, run by the passes and executables of `Program.compile`."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from recexport.backends.base import Settings, backend_named
from recexport.backends.choice import build
from recexport.dynamo.aot import outside_dispatch_modes
from recexport.dynamo.lifting import Lifted, schema_of
from recexport.dynamo.weights import WeightTracker
from recexport.internals import general_sizes
from recexport.ir.nodes import value
from recexport.passes.pipeline import AFTER_CAPTURE, run_passes
from recexport.runtime.blame import blame


def _check_device(settings: Settings, arguments: Sequence[object]) -> None:
    """Refuse a `device` other than the arguments': the Python around a graph expects its results there."""
    found = {argument.device for argument in arguments if isinstance(argument, Tensor)}
    wanted = torch.device(settings.device) if settings.device else None
    if wanted and found and not any(wanted in (device, torch.device(device.type)) for device in found):
        raise ValueError(f"torch.compile runs a model where it is: move the model and its batch to {wanted}")


class Inference:
    """A callable for a functional graph. It compiles on the first call, when it has the real weights."""

    def __init__(self, module: fx.GraphModule, state: set[int], settings: Settings) -> None:
        given = (value(node) for node in module.graph.find_nodes(op="placeholder"))
        is_cut = settings.dense not in ("auto", "native") or any(getattr(each, "is_cuda", False) for each in given)
        self._lifted, self._settings = Lifted(module, state, only_tensors=is_cut), settings
        self._weights: WeightTracker | None = None
        self._building = threading.Lock()

    def _build(self, arguments: list[Any]) -> WeightTracker:
        _check_device(self._settings, arguments)
        graph = self._lifted.graph(arguments)
        schema = schema_of(graph, self._lifted.inputs(arguments))
        self._schema = dataclasses.replace(schema, inputs=[])  # for `blame`: the graph holds every check
        run_passes(graph, AFTER_CAPTURE)
        results = graph.results
        # Between two graph breaks there may be next to nothing.
        executable = build(graph, schema, self._settings) if graph.inputs and results else None
        dense = self._settings.dense
        needs_gpu = dense != "auto" and "cpu" not in backend_named(dense).device_types
        on_cpu = not needs_gpu and all(weight.is_cpu for weight in graph.weights.values())
        self._result_devices = None if on_cpu else [value(result).device for result in results]
        weights = WeightTracker(graph, executable, self._lifted.weight_positions(graph))
        weights.binding(arguments)
        return weights

    def _built(self, arguments: list[Any]) -> WeightTracker:
        with self._building, outside_dispatch_modes(), general_sizes():
            self._weights = self._weights or self._build(arguments)
            return self._weights

    def __call__(self, arguments: list[Any]) -> Sequence[object]:
        arguments = self._lifted.extended(arguments)
        weights, flat = self._weights or self._built(arguments), self._lifted.inputs(arguments)
        binding = weights.binding(arguments)
        try:
            results = binding.run(*flat)
        except (RuntimeError, IndexError, AssertionError) as error:
            if (refusal := blame(binding.graph, self._schema, flat, error)) is None:
                raise
            raise refusal from None
        if self._result_devices is not None:
            results = [result.to(device) for result, device in zip(results, self._result_devices)]
        return self._lifted.outputs(arguments, results)
