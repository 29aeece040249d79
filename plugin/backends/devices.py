"""Which devices run a program's stages, and moving a stage there."""

import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from recexport.backends.base import Settings
from recexport.internals import is_fake
from recexport.ir.graph import Graph
from recexport.ops.errors import ExportError

CPU = torch.device("cpu")
# Of a GPU's free memory. Compiling, and later replacing weights, each hold two copies of the tables for a while.
_SHARE_FOR_TABLES = 0.45
NO_PACKAGE = "Torch-TensorRT is not installed"
INSTALL = "pip install 'recexport[tensorrt]', or install torch-tensorrt from NVIDIA's index"


@dataclass(frozen=True)
class Placement:
    sparse: torch.device
    dense: torch.device  # and the results
    backend: str  # of the dense stages: "inductor" or "tensorrt"
    notes: tuple[str, ...] = ()  # why, where it is not as asked or as usual


def has_tensorrt() -> bool:
    """Both flavours install a package of this name."""
    return importlib.util.find_spec("torch_tensorrt") is not None


def _device(graph: Graph, settings: Settings) -> torch.device:
    if settings.device is not None:
        return torch.device(settings.device)
    usual = torch.device("cuda") if settings.dense == "tensorrt" else CPU
    return next((weight.device for weight in graph.weights.values() if weight.device != CPU), usual)


def _require(device: torch.device, settings: Settings) -> None:
    missing = {}
    if settings.dense == "tensorrt" and not has_tensorrt():
        missing[NO_PACKAGE] = INSTALL
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        instead = "tensorrt_plans() builds plans without one" if settings.dense == "tensorrt" else "use device='cpu'"
        missing[f"there is no CUDA GPU{'' if device.index is None else f' {device}'}"] = instead
    if missing:
        what = f"cannot run dense={settings.dense!r} on {device.type}: {', and '.join(missing)}"
        raise ExportError(what, hint="; ".join(missing.values()))
    if device.type not in ("cpu", "cuda"):
        raise ExportError(f"compile() knows the devices cpu and cuda, and not {device}")
    if settings.dense == "native" and device.type != "cpu":
        raise ExportError(f"dense='native' runs on the CPU, and not on {device}", hint="use dense='auto'")
    if settings.dense == "tensorrt" and device.type != "cuda":
        raise ExportError(f"dense='tensorrt' needs a CUDA GPU, and the device is {device}", hint="pass device='cuda'")


def place(graph: Graph, tables: set[str], settings: Settings) -> Placement:
    device = _device(graph, settings)
    _require(device, settings)
    if device.type == "cpu":
        return Placement(CPU, CPU, "inductor")
    device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    backend, notes = settings.dense, []
    if backend == "auto":
        backend = "tensorrt" if has_tensorrt() else "inductor"
        notes += [] if has_tensorrt() else [f"The dense side is Inductor's, since {NO_PACKAGE}."]
    # Stacking copies the tables, even those that are on this GPU already.
    needed, (free, _) = sum(graph.weights[name].nbytes for name in tables), torch.cuda.mem_get_info(device)
    if needed <= free * _SHARE_FOR_TABLES:
        return Placement(device, device, backend, tuple(notes))
    room = f"{device} has room for {free * _SHARE_FOR_TABLES / 1e9:.1f}"
    notes.append(f"Lookups run on the CPU: the tables take {needed / 1e9:.1f} GB, and {room}.")
    return Placement(CPU, device, backend, tuple(notes))


def _fake_on(fake: Any, device: torch.device) -> Any:
    if not is_fake(fake) or fake.device == device:
        return fake
    with fake.fake_mode:
        return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=device)


def _module_on(module: fx.GraphModule, device: torch.device) -> fx.GraphModule:
    nodes = fx.Graph()
    nodes.output(nodes.graph_copy(module.graph, {}))
    attributes = {}
    for node in nodes.nodes:
        given = (node.args, node.kwargs)
        node.args, node.kwargs = fx.node.map_aggregate(given, lambda arg: device if type(arg) is torch.device else arg)  # type: ignore[assignment]
        if "val" in node.meta:
            node.meta["val"] = pytree.tree_map(lambda fake: _fake_on(fake, device), node.meta["val"])
        if node.op == "get_attr":
            held = getattr(module, node.target)
            attributes[node.target] = held.detach().to(device) if isinstance(held, Tensor) else _module_on(held, device)
    return fx.GraphModule(attributes, nodes)


def on_device(graph: Graph, device: torch.device) -> Graph:
    """A copy whose inputs, weights and constants are all on `device`, so that no call copies anything there."""
    return Graph(_module_on(graph.module, device), weights_on(graph.weights, device), dict(graph.ranges))


def weights_on(weights: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: weight.to(device) for name, weight in weights.items()}
