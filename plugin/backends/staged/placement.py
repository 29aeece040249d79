"""Which device and which back end each side of a staged program gets."""

from dataclasses import dataclass

import torch

from recexport.backends.base import Settings, backend_named
from recexport.backends.devices import CPU, devices_of
from recexport.ir.graph import Graph
from recexport.ops.errors import ExportError

# Of a GPU's free memory. Replacing weights holds two copies of the tables for a while.
_SHARE_FOR_TABLES = 0.45
# dense="auto" takes the first on a GPU, and the second where the first cannot serve.
PREFERRED, FALLBACK = "tensorrt", "inductor"


@dataclass(frozen=True)
class Targets:
    """The device of each side, and the back end of the dense one."""

    sparse: torch.device
    dense: torch.device  # and the results
    backend: str  # of the dense stages
    notes: tuple[str, ...] = ()  # why, where it is not as asked or as usual

    @property
    def sparse_backend(self) -> str:
        return "native" if self.sparse == CPU else FALLBACK

    def falling_back(self, reason: str) -> "Targets":
        return Targets(
            self.sparse, self.dense, FALLBACK, (*self.notes, f"The dense side is Inductor's, since {reason}.")
        )


def _device(graph: Graph, settings: Settings, name: str) -> torch.device:
    if settings.device is not None:
        return torch.device(settings.device)
    usual = torch.device(backend_named(name).device_types[0])
    return next((device for device in devices_of(graph) if device != CPU), usual)


def _require(device: torch.device, settings: Settings, name: str) -> None:
    backend, asked = backend_named(name), f"dense={settings.dense!r}"
    missing = dict(backend.missing_packages())
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        missing[f"there is no CUDA GPU{'' if device.index is None else f' {device}'}"] = backend.hint_without_gpu
    if missing:
        what = f"cannot run {asked} on {device.type}: {', and '.join(missing)}"
        raise ExportError(what, hint="; ".join(missing.values()))
    if device.type not in ("cpu", "cuda"):
        raise ExportError(f"compile() knows the devices cpu and cuda, and not {device}")
    if device.type not in backend.device_types:
        if device.type == "cpu":
            raise ExportError(f"{asked} needs a CUDA GPU, and the device is {device}", hint="pass device='cuda'")
        raise ExportError(f"{asked} runs on the CPU, and not on {device}", hint="use dense='auto'")


def _on_gpu(graph: Graph, tables: set[str], device: torch.device, backend: str) -> Targets:
    needed = sum(graph.weights[name].nbytes for name in tables if graph.weights[name].device != device)
    free, _ = torch.cuda.mem_get_info(device)
    if needed <= free * _SHARE_FOR_TABLES:
        return Targets(device, device, backend)
    room = f"{device} has room for {free * _SHARE_FOR_TABLES / 1e9:.1f}"
    return Targets(
        CPU, device, backend, (f"Lookups run on the CPU: the tables take {needed / 1e9:.1f} GB, and {room}.",)
    )


def device_for(graph: Graph, settings: Settings) -> torch.device:
    """The CPU or a GPU by its number, or an `ExportError` that says what this machine lacks."""
    name = FALLBACK if settings.dense == "auto" else settings.dense
    device = _device(graph, settings, name)
    _require(device, settings, name)
    if device.type == "cpu":
        return CPU
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def place(graph: Graph, tables: set[str], settings: Settings) -> Targets:
    device, name = device_for(graph, settings), settings.dense
    if device == CPU:
        return Targets(CPU, CPU, FALLBACK if name == "auto" else name)
    name = PREFERRED if name == "auto" else name
    placement, backend = _on_gpu(graph, tables, device, name), backend_named(name)
    if not (missing := backend.missing_packages() or backend.unsupported(device)):
        return placement
    if settings.dense != "auto":
        raise ExportError(f"cannot run dense={name!r}: {', and '.join(missing)}", hint="; ".join(missing.values()))
    return placement.falling_back(", and ".join(f"{what} ({cure})" for what, cure in missing.items()))
