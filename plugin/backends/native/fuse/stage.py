"""The order of the fuse stage's passes. They write the operators of `ops.fused`, which only this back end runs."""

import functools
from collections.abc import Callable

from recexport.backends.native.fuse.chosen_weights import choose_products
from recexport.backends.native.fuse.columns import read_columns
from recexport.backends.native.fuse.decompose import decompose_for_kernels
from recexport.backends.native.fuse.dot_triangle import dot_triangle
from recexport.backends.native.fuse.epilogues import fuse_epilogues
from recexport.backends.native.fuse.gates import skip_gated
from recexport.backends.native.fuse.grouped import group_layers
from recexport.backends.native.fuse.kernels import choose_kernels
from recexport.backends.native.fuse.reassociate import reassociate
from recexport.backends.native.fuse.recurrent import recurrent_layers
from recexport.backends.native.fuse.regroup import flatten_rows, regroup_rows
from recexport.backends.native.fuse.specialize import specialize_on_weights
from recexport.backends.native.fuse.sum_products import sum_products
from recexport.backends.native.fuse.top_k import top_k
from recexport.backends.native.fuse.widen import widen
from recexport.ir.graph import Graph
from recexport.ir.layouts import layouts_kept
from recexport.ir.recurrent import RECURRENT
from recexport.passes.optimize.expand_late import expand_late
from recexport.passes.optimize.repeat_late import repeat_late
from recexport.passes.optimize.share_lookups import SharedRows
from recexport.passes.pipeline import OPTIMIZE, canonicalize, optimize
from recexport.passes.runner import PassStage, Runner
from recexport.passes.sequences.attention.fuse import fuse_attention
from recexport.passes.sequences.padding.prepare import prepare_sequences
from recexport.passes.sequences.padding.skip import skip_padding
from recexport.passes.sequences.padding.unpad import unpad_sequences
from recexport.passes.sequences.prefixes import share_prefixes

_PRODUCTS = (reassociate, choose_products, group_layers)
_SEQUENCES = (prepare_sequences, recurrent_layers, fuse_attention, unpad_sequences)
_KERNELS = (
    dot_triangle,
    sum_products,
    top_k,
    read_columns,
    flatten_rows,
    choose_kernels,
    skip_padding,
    skip_gated,
    sum_products,  # for the checks that it adds
    fuse_epilogues,
    regroup_rows,
)
FUSE = PassStage(
    "fuse", (specialize_on_weights, widen, decompose_for_kernels, share_prefixes, *_PRODUCTS, *_SEQUENCES, *_KERNELS)
)
# These write operators in terms that the library has. The others only save work, and a plan can go without them.
_NEEDED = (
    specialize_on_weights,
    widen,
    decompose_for_kernels,
    prepare_sequences,
    recurrent_layers,
    flatten_rows,
    choose_kernels,
    regroup_rows,
)
OPTIMIZATIONS = {each.__name__ for each in (*OPTIMIZE.passes, *FUSE.passes) if each not in _NEEDED}


def fuse(
    graph: Graph,
    shared_rows: SharedRows,
    when_optimized: Callable[[], None] = lambda: None,
    fixed: set[str] | None = None,
) -> list[str]:
    """Canonicalize, optimize and fuse `graph`, with `when_optimized` before the last. Returns lines for `explain()`.

    With `fixed`, the graph may come to rely on the values of some weights, whose names are added to it.
    """
    runner = Runner(graph)
    if fixed is not None:
        runner.run(functools.partial(specialize_on_weights, fixed=fixed), FUSE)
    with layouts_kept(graph):
        canonicalize(runner)
        # Early, so that what they write is optimized like the rest.
        if runner.run(widen, FUSE):
            canonicalize(runner)
        runner.run(decompose_for_kernels, FUSE)
        optimize(runner, shared_rows)
        when_optimized()
        for _ in range(1 + len(list(graph.calls(*RECURRENT)))):  # each recurrent layer leaves a new prefix
            if fixed is None or not runner.run(functools.partial(share_prefixes, fixed=fixed), FUSE):
                break
            for rewrite in (repeat_late, expand_late):
                canonicalize(runner)
                runner.run(rewrite, OPTIMIZE)
            canonicalize(runner)
        for rewrite in _PRODUCTS:
            if runner.run(rewrite, FUSE):
                canonicalize(runner)
        if sum(runner.run(rewrite, FUSE) for rewrite in _SEQUENCES):
            canonicalize(runner)
        for rewrite in _KERNELS:
            runner.run(rewrite, FUSE)
    return runner.report()
