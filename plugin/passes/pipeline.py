"""The order of the passes. Each rewrites a graph in place, and returns how many places it changed."""

from collections.abc import Callable, Sequence

from recexport.decomps import decompositions
from recexport.graph import Graph
from recexport.passes.drop_repeated_checks import drop_repeated_checks
from recexport.passes.merge_slices import merge_slices
from recexport.passes.name_weights import name_weights
from recexport.passes.simplify import simplify
from recexport.passes.stack_tables import stack_tables
from recexport.refusals import refuse_operators

Pass = Callable[[Graph], int]

AFTER_CAPTURE: Sequence[Pass] = (simplify, merge_slices, drop_repeated_checks, name_weights)
_SHIP_WITH_TORCH = ("aten", "prims", "quantized", "_quantized", "higher_order")


def run_passes(graph: Graph, passes: Sequence[Pass]) -> list[str]:
    """Returns a line of `explain` for each pass that found something: the first of its docstring."""
    report = []
    for rewrite in passes:
        if count := rewrite(graph):
            graph.prune()
            function = getattr(rewrite, "func", rewrite)
            report.append(f"{function.__name__} x{count}: {(function.__doc__ or '').strip().partition(chr(10))[0]}")
    return report


def to_portable(graph: Graph) -> Graph:
    """A copy that holds only operators that ship with torch."""
    graph = graph.copy()
    run_passes(graph, [stack_tables])
    graph = graph.decomposed(decompositions())
    refuse_operators(graph, lambda namespace: namespace not in _SHIP_WITH_TORCH, "does not ship with torch")
    run_passes(graph, [simplify, name_weights])
    return graph
