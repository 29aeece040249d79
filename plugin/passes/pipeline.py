"""The order of the passes. Each rewrites a graph in place, and returns how many places it changed."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from recexport.backends.native.fuse.dot_triangle import dot_triangle
from recexport.backends.native.fuse.epilogues import fuse_epilogues
from recexport.backends.native.fuse.padding import fuse_padding
from recexport.backends.native.fuse.skip_padding import skip_padding
from recexport.backends.native.fuse.sum_products import sum_products
from recexport.decomps import decompositions
from recexport.ir.graph import Graph
from recexport.ir.source import refuse_operators
from recexport.passes.canonicalize.cancel_offsets import cancel_offsets
from recexport.passes.canonicalize.canonical import canonical
from recexport.passes.canonicalize.drop_repeated_checks import drop_repeated_checks
from recexport.passes.canonicalize.known_sizes import known_sizes
from recexport.passes.canonicalize.merge_slices import merge_slices
from recexport.passes.canonicalize.open_cats import open_cats
from recexport.passes.canonicalize.simplify import simplify
from recexport.passes.name_weights import name_weights
from recexport.passes.optimize.expand_late import expand_late
from recexport.passes.optimize.share_lookups import share_lookups
from recexport.passes.optimize.split_linear import split_linear
from recexport.passes.tables.repack_int8 import repack_int8
from recexport.passes.tables.stack_tables import stack_tables

Pass = Callable[[Graph], int]

AFTER_CAPTURE: Sequence[Pass] = (cancel_offsets, merge_slices, simplify, drop_repeated_checks, name_weights)
_SHIP_WITH_TORCH = ("aten", "prims", "quantized", "_quantized", "higher_order")


def before_native(shared_rows: dict[str, list[list[int]]]) -> Sequence[Pass]:
    """These write the functions of `ops.fused`, so their graph is for the native back end alone."""
    return (
        canonical,
        simplify,
        known_sizes,
        fuse_padding,
        known_sizes,
        functools.partial(share_lookups, shared_rows=shared_rows),
        open_cats,
        merge_slices,
        simplify,
        dot_triangle,
        sum_products,
        split_linear,
        merge_slices,
        simplify,
        skip_padding,
        expand_late,
        fuse_epilogues,
    )


def run_passes(graph: Graph, passes: Sequence[Pass]) -> list[str]:
    """Returns a line of `explain` for each pass that found something, from its docstring."""
    counts: Counter[Any] = Counter()
    for rewrite in passes:
        if count := rewrite(graph):
            graph.prune()
            counts[getattr(rewrite, "func", rewrite)] += count
    return [f"{rewrite.__name__} x{count}: {rewrite.__doc__}" for rewrite, count in counts.items()]


def to_portable(graph: Graph) -> Graph:
    """A copy that holds only operators that ship with torch."""
    graph = graph.copy()
    run_passes(graph, [stack_tables, repack_int8])
    graph = graph.decomposed(decompositions())
    refuse_operators(graph, lambda namespace: namespace not in _SHIP_WITH_TORCH, "does not ship with torch")
    run_passes(graph, [simplify, name_weights])
    return graph
