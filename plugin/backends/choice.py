"""Choosing a back end, and whether it compiles the whole program or its stages."""

import dataclasses

import torch

from recexport.backends.base import Executable, Job, Settings, backend_named
from recexport.backends.devices import current, devices_of, on_device
from recexport.backends.staged.executable import StagedExecutable
from recexport.backends.staged.placement import device_for
from recexport.batch.schema import Schema
from recexport.ir.graph import Graph


def _choice(graph: Graph, settings: Settings) -> tuple[str, list[torch.device]]:
    """The back end's name, and the devices."""
    devices = [torch.device(settings.device)] if settings.device else list(devices_of(graph))
    usual = "inductor" if settings.portable else "native"
    return usual if settings.dense == "auto" else settings.dense, devices


def is_native(graph: Graph, settings: Settings) -> bool:
    """Whether the native engine gets the whole program."""
    name, devices = _choice(graph, settings)
    return name == "native" and backend_named(name).takes_whole_program(settings, devices)


def build(
    graph: Graph,
    schema: Schema,
    settings: Settings,
    saved: dict[str, bytes] | None = None,
    reads_requests: bool = False,
) -> Executable:
    """Compile `graph`, which is left as it is. `saved` holds the records of the same compilation, from a file."""
    name, devices = _choice(graph, settings)
    backend = backend_named(name)
    job = Job(graph, schema, settings, saved, reads_requests=reads_requests)
    if not backend.takes_whole_program(settings, devices):
        return StagedExecutable.compile(job)
    if all(device.type == "cpu" for device in devices):
        return backend.compile(job)
    with current(device := device_for(graph, settings)):
        there = dataclasses.replace(settings, device=str(device))
        return backend.compile(dataclasses.replace(job, graph=on_device(graph, device), settings=there))
