"""Moving a graph to a device, and working there whichever device the caller has made current."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from recexport.internals import computing_fakes, fake_mode_of, is_fake
from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup
from recexport.ir.nodes import is_call, is_tensor, value, weight_name
from recexport.ir.partition import Run
from recexport.ops.lookup import LOOKUPS

CPU = torch.device("cpu")


def current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make a GPU this thread's current one, and then restore the caller's. Libraries both read and set that."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def running_on(device: torch.device, run: Run) -> Run:
    """`run`, with `device` current in any thread that calls it."""
    if device.type != "cuda":
        return run
    thread = threading.local()

    def guarded(*inputs: Tensor) -> Sequence[Tensor]:
        with torch.cuda.device(device):
            if not hasattr(thread, "has_context"):
                # A new thread has no CUDA context until it sets a device, and the driver launches nothing without one.
                torch.cuda.set_device(device)
                thread.has_context = True
            return run(*inputs)

    return guarded


def devices_of(graph: Graph) -> Iterator[torch.device]:
    """Where the weights are, and then the inputs."""
    yield from (weight.device for weight in graph.weights.values())
    yield from (value(node).device for node in graph.inputs if is_tensor(node))


def _fake_on(fake: object, device: torch.device) -> object:
    if not isinstance(fake, Tensor) or not is_fake(fake) or fake.device == device:
        return fake
    with computing_fakes(fake_mode_of([fake])):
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


def read_in_place(graph: Graph) -> set[str]:
    """The weights that are nothing but tables of lookups, which read them on any device."""

    def is_only_storage(node: fx.Node, call: fx.Node) -> bool:
        return is_call(call, *LOOKUPS) and node not in (*Lookup.of(call).batch, Lookup.of(call).weights)

    weights = ((node, name) for node in graph.placeholders if (name := weight_name(node)) is not None)
    return {name for node, name in weights if all(is_only_storage(node, user) for user in node.users)}


def on_host(graph: Graph) -> Graph:
    """A copy to run in torch on the CPU. Its tables stay where they are, since a lookup checks its ids first."""
    tables = read_in_place(graph)
    weights = {name: weight if name in tables else weight.to(CPU) for name, weight in graph.weights.items()}
    return Graph(_module_on(graph.module, CPU), weights, dict(graph.ranges))


def aligned(tensor: Tensor, unit: int) -> Tensor:
    """A GPU's kernels assume that a tensor starts at a multiple of so many bytes, which a view need not."""
    return tensor.clone() if not tensor.is_cpu and tensor.data_ptr() % unit else tensor


def weights_on(weights: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: weight.to(device) for name, weight in weights.items()}
