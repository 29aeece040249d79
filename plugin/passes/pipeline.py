"""The order of the passes that every route shares. docs/internals.md says what each stage does."""

import functools
from collections.abc import Callable, Sequence

from recexport.decomps import decompositions
from recexport.ir.faults import collecting_faults
from recexport.ir.graph import Graph
from recexport.ir.layouts import layouts_kept
from recexport.ir.source import failures_explained, refuse_operators
from recexport.passes.canonicalize.arithmetic import arithmetic
from recexport.passes.canonicalize.cancel_offsets import cancel_offsets
from recexport.passes.canonicalize.complex_pairs import complex_pairs
from recexport.passes.canonicalize.decompose import decompose
from recexport.passes.canonicalize.drop_repeated_checks import drop_repeated_checks
from recexport.passes.canonicalize.fold_views import fold_views
from recexport.passes.canonicalize.indexing import indexing
from recexport.passes.canonicalize.known_sizes import known_sizes
from recexport.passes.canonicalize.masks import masks
from recexport.passes.canonicalize.merge_slices import merge_slices
from recexport.passes.canonicalize.open_cats import open_cats
from recexport.passes.canonicalize.products import products
from recexport.passes.canonicalize.simplify import simplify
from recexport.passes.canonicalize.sink_views import sink_views
from recexport.passes.canonicalize.unify_sizes import unify_sizes
from recexport.passes.for_tracing import merge_calls, unsqueeze_again
from recexport.passes.name_weights import name_weights
from recexport.passes.optimize.expand_late import expand_late
from recexport.passes.optimize.fold_scales import fold_scales
from recexport.passes.optimize.fuse_padding import fuse_padding
from recexport.passes.optimize.repeat_late import repeat_late
from recexport.passes.optimize.share_lookups import SharedRows, share_lookups
from recexport.passes.optimize.skip_concatenations import skip_concatenations
from recexport.passes.optimize.split_linear import split_linear
from recexport.passes.runner import Pass, PassStage, Runner, without_failing_passes
from recexport.passes.tables.group_features import group_features
from recexport.passes.tables.join_features import join_features
from recexport.passes.tables.merge_lookups import merge_lookups
from recexport.passes.tables.repack_int8 import repack_int8
from recexport.passes.tables.stack_tables import stack_tables

# These leave the graph that users see, and that files hold, close to the model as it was written.
AFTER_CAPTURE: Sequence[Pass] = (cancel_offsets, merge_slices, simplify, drop_repeated_checks, name_weights)
CANONICALIZE = PassStage(
    "canonicalize",
    (
        decompose,
        fold_views,
        cancel_offsets,
        unify_sizes,
        complex_pairs,
        open_cats,
        merge_slices,
        arithmetic,
        masks,
        products,
        indexing,
        sink_views,
    ),
)
OPTIMIZE = PassStage(
    "optimize",
    (
        known_sizes,
        fuse_padding,
        known_sizes,
        drop_repeated_checks,
        repeat_late,
        share_lookups,
        fold_scales,
        split_linear,
        expand_late,
    ),
)
# The native engine reads each table and each part of a concatenation where it is, and has no use for these.
OPTIMIZE_FOR_TORCH = PassStage("optimize", (merge_lookups, group_features, join_features, skip_concatenations))
STAGES = (CANONICALIZE, OPTIMIZE, OPTIMIZE_FOR_TORCH)
_Route = Callable[[Graph, SharedRows], tuple[Graph, list[str]]]
_MOST_ROUNDS = 20
_SHIP_WITH_TORCH = ("aten", "prims", "quantized", "_quantized", "higher_order")


def run_passes(graph: Graph, passes: Sequence[Pass]) -> list[str]:
    """Returns a line of `explain()` for each pass that found something."""
    runner = Runner(graph)
    for rewrite in passes:
        runner.run(rewrite)
    return runner.report()


def canonicalize(runner: Runner) -> None:
    """Go round the stage's passes until none of them has found anything since its last turn."""
    quiet = 0
    for rewrite in [*CANONICALIZE.passes] * _MOST_ROUNDS:
        quiet = 0 if runner.run(rewrite, CANONICALIZE) else quiet + 1
        if quiet == len(CANONICALIZE.passes):
            return


def optimize(runner: Runner, shared_rows: SharedRows) -> None:
    """The first two stages. Each optimization sees a canonical graph. Call it inside `layouts_kept`."""
    canonicalize(runner)
    for rewrite in OPTIMIZE.passes:
        given = functools.partial(share_lookups, shared_rows=shared_rows) if rewrite is share_lookups else rewrite
        if runner.run(given, OPTIMIZE):
            canonicalize(runner)


def _optimize_for_tracing(runner: Runner, shared_rows: SharedRows) -> None:
    runner.graph.prune()
    with layouts_kept(runner.graph):
        optimize(runner, shared_rows)
        if runner.run(merge_lookups, OPTIMIZE_FOR_TORCH):
            canonicalize(runner)
        unsqueeze_again(runner.graph)


def _leaving_out_failures(rewrite: _Route) -> _Route:
    """Run it again without each pass that meets an internal error, and say so."""

    @functools.wraps(rewrite)
    def surviving(graph: Graph, shared_rows: SharedRows) -> tuple[Graph, list[str]]:
        with collecting_faults() as faults:
            result, report = without_failing_passes(lambda: rewrite(graph, shared_rows))
        return result, [*report, *faults]

    return surviving


@_leaving_out_failures
def optimized(graph: Graph, shared_rows: SharedRows) -> tuple[Graph, list[str]]:
    """A copy after the first two stages, which can be traced again, and lines for `explain()`."""
    runner = Runner(graph.copy())
    _optimize_for_tracing(runner, shared_rows)
    return runner.graph, runner.report()


@_leaving_out_failures
def to_portable(graph: Graph, shared_rows: SharedRows) -> tuple[Graph, list[str]]:
    """An optimized copy that holds only operators that ship with torch, and lines for `explain()`."""
    runner = Runner(graph.copy())
    runner.run(stack_tables)
    _optimize_for_tracing(runner, shared_rows)
    runner.run(repack_int8)
    runner.run(group_features, OPTIMIZE_FOR_TORCH)
    runner.run(join_features, OPTIMIZE_FOR_TORCH)
    with failures_explained("writing the graph in torch's own operators", "compile() needs no such step"):
        runner.graph = runner.graph.decomposed(decompositions())
    refuse_operators(runner.graph, lambda namespace: namespace not in _SHIP_WITH_TORCH, "does not ship with torch")
    run_passes(runner.graph, [simplify, merge_calls, unify_sizes, name_weights])
    runner.run(skip_concatenations, OPTIMIZE_FOR_TORCH)
    return runner.graph, runner.report()
