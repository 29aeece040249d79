"""Moving a graph to a device."""

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from recexport.internals import fake_mode_of, is_fake
from recexport.ir.graph import Graph

CPU = torch.device("cpu")


def _fake_on(fake: object, device: torch.device) -> object:
    if not isinstance(fake, Tensor) or not is_fake(fake) or fake.device == device:
        return fake
    with fake_mode_of([fake]):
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


def aligned(tensor: Tensor, unit: int) -> Tensor:
    """A GPU's kernels assume that a tensor starts at a multiple of so many bytes, which a view need not."""
    return tensor.clone() if not tensor.is_cpu and tensor.data_ptr() % unit else tensor


def weights_on(weights: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: weight.to(device) for name, weight in weights.items()}
