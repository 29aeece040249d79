"""The `precision` of a graph that Inductor will compile."""

from recexport.ir.graph import Graph
from recexport.ir.nodes import is_tensor, tensor_of
from recexport.passes.convolutions import convolutions_as_products
from recexport.passes.narrow_matmuls import NARROW_TYPES, narrow_matmuls


def set_precision(graph: Graph, precision: str) -> None:
    """Call it once the graph is on its device."""
    if precision != "tf32" and any(tensor_of(node).is_cuda for node in graph.placeholders if is_tensor(node)):
        convolutions_as_products(graph)
    if precision in NARROW_TYPES:
        narrow_matmuls(graph, NARROW_TYPES[precision])
