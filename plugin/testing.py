"""For your own tests: snapshots of a program's graph, and an assertion that it matches its model."""

from torch.export import ExportedProgram

from recexport.graph import Graph, weight_name
from recexport.runnable import Runnable
from recexport.snapshots import graph_text

__all__ = ["snapshot"]


def snapshot(program: Runnable | ExportedProgram | Graph) -> str:
    """The graph as text for an expect test: one line for each input and each call, and none for size assertions."""
    if isinstance(program, ExportedProgram):
        signature = program.graph_signature
        held = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target is not None}
        return graph_text(program.graph_module, {n: held[n.name] for n in program.graph.nodes if n.name in held})
    graph = program._graph if isinstance(program, Runnable) else program
    if not isinstance(graph, Graph):
        raise TypeError(f"snapshot takes a Program or an ExportedProgram, not a {type(program).__name__}")
    return graph_text(graph.module, {node: name for node in graph.placeholders if (name := weight_name(node))})
