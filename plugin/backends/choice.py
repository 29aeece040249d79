"""Choosing a back end, and whether it compiles the whole program or its stages."""

import torch

from recexport.backends.base import Executable, Job, Settings
from recexport.backends.registry import backend_named
from recexport.backends.staged.executable import StagedExecutable
from recexport.batch.schema import Schema
from recexport.ir.graph import Graph


def build(
    graph: Graph,
    schema: Schema,
    settings: Settings,
    saved: dict[str, bytes] | None = None,
    reads_requests: bool = False,
) -> Executable:
    """Compile `graph`, which is left as it is. `saved` holds the records of the same compilation, from a file."""
    devices = [torch.device(settings.device)] if settings.device else [w.device for w in graph.weights.values()]
    usual = "inductor" if settings.portable else "native"
    backend = backend_named(usual if settings.dense == "auto" else settings.dense)
    job = Job(graph, schema, settings, saved, reads_requests=reads_requests)
    return (backend if backend.takes_whole_program(settings, devices) else StagedExecutable).compile(job)
