"""Which back end compiles a graph."""

import torch

from recexport.backends.base import Executable, Settings
from recexport.batch.schema import Schema
from recexport.ir.graph import Graph


def build(graph: Graph, schema: Schema, settings: Settings, saved: dict[str, bytes] | None = None) -> Executable:
    """`graph` is left as it is. `saved` holds the records of the same compilation, when it comes from a file."""
    devices = [torch.device(settings.device)] if settings.device else [w.device for w in graph.weights.values()]
    on_cpu = all(device.type == "cpu" for device in devices)
    if settings.portable and settings.dense in ("auto", "inductor"):
        from recexport.backends.aoti.executable import AotiExecutable

        return AotiExecutable(graph, settings, saved)
    if on_cpu and settings.dense in ("auto", "native"):
        from recexport.backends.native.executable import NativeExecutable

        return NativeExecutable(graph, schema.shared_rows, settings.precision, saved)
    from recexport.backends.staged.executable import StagedExecutable

    return StagedExecutable(graph, schema, settings, saved)
