"""Linear layers in the form for which ONNX Runtime has one kernel: two matrices, an addend and an activation."""

import torch
from torch import fx

from recexport.ir.graph import Graph
from recexport.ir.nodes import dtype_of, is_tensor, rank_of, shape_of
from recexport.ir.patterns import Call, match

aten = torch.ops.aten
_LAYER = Call(aten.linear.default, "x", "weight", "bias")
_ADDED = Call(aten.add.Tensor, Call(aten.linear.default, "x", "weight", None, name="layer", alone=True), "addend", 1)


def _product(graph: Graph, node: fx.Node, x: fx.Node, weight: fx.Node, addend: fx.Node) -> fx.Node:
    """`x @ weight.T + addend`, where `addend` is a vector or has the shape of the result."""
    outputs, inputs = shape_of(weight)
    rows = graph.call(node, aten.reshape.default, x, [-1, inputs])
    addend = addend if rank_of(addend) == 1 else graph.call(node, aten.reshape.default, addend, [-1, outputs])
    found = graph.call(node, aten.addmm.default, addend, rows, graph.call(node, aten.t.default, weight))
    sizes = [graph.call(node, aten.sym_size.int, x, dim) for dim in range(rank_of(x) - 1)]
    return graph.call(node, aten.reshape.default, found, [*sizes, outputs])


def _is_plain(x: fx.Node, weight: fx.Node) -> bool:
    fixed = all(isinstance(size, int) and size for size in shape_of(weight))
    return fixed and rank_of(weight) == 2 and rank_of(x) >= 2 and dtype_of(x) == torch.float32


def fuse_addends(graph: Graph) -> None:
    """A separate Add runs on one thread, and is slowest of all along a last axis of one element."""
    for node in graph.calls(aten.add.Tensor):
        if (found := match(_ADDED, node)) and is_tensor(addend := found["addend"]):
            alike = (shape_of(addend), dtype_of(addend)) == (shape_of(found["layer"]), torch.float32)
            if alike and _is_plain(found["x"], found["weight"]):
                node.replace_all_uses_with(_product(graph, node, found["x"], found["weight"], addend))
    graph.prune()
    for node in graph.calls(aten.linear.default):
        found = match(_LAYER, node)
        has_vector = found and found["bias"] and rank_of(found["bias"]) == 1
        if found and has_vector and rank_of(node) > 2 and _is_plain(found["x"], found["weight"]):
            node.replace_all_uses_with(_product(graph, node, found["x"], found["weight"], found["bias"]))
    graph.prune()
