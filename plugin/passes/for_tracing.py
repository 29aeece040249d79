"""Small steps around the trace that lowers an optimized graph to torch's own operators."""

import torch
from torch import fx

from recexport.ir.axes.table import REDUCTIONS, reduced_dims
from recexport.ir.builder import Builder
from recexport.ir.graph import Graph
from recexport.ir.layouts import results_apart
from recexport.ir.nodes import rank_of, shape_of
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.source import is_or_was
from recexport.ir.views import squeezed, symbolic_dims
from recexport.passes.canonicalize.fold_views import reduction_like

aten = torch.ops.aten
unsqueeze_again = Rules("unsqueeze_again", "Added and dropped dimensions of size 1 in the cheapest way.")


@unsqueeze_again.rule(Call(aten.reshape.default, Call(REDUCTIONS, "x", name="reduced", alone=True)))
def _keepdim(build: Builder, node: fx.Node, x: fx.Node, reduced: fx.Node) -> Replacement:
    return reduction_like(build, reduced, x, reduced_dims(reduced), True) if rank_of(x) else None


@unsqueeze_again.rule(Call(aten.reshape.default, "x"))
def _unit_dims(build: Builder, node: fx.Node, x: fx.Node) -> Replacement:
    if symbolic_dims(shape_of(node)) < 2 or squeezed(shape_of(node)) != squeezed(shape_of(x)):
        return None
    for dim, size in reversed(list(enumerate(shape_of(x)))):
        x = build.call(aten.squeeze.dim, x, dim) if size == 1 else x
    for dim, size in enumerate(shape_of(node)):
        x = build.call(aten.unsqueeze.default, x, dim) if size == 1 else x
    return x


def merge_calls(graph: Graph) -> int:
    """Checked a batch once for all the lookups that read it."""
    build, count = Builder(graph), 0
    with results_apart(graph):
        # The model's own calls stay apart from these, so that a cut between the two still finds them.
        for node in graph.nodes:
            if is_or_was(node, "recexport.") and (first := build.visit(node)) is not node:
                node.replace_all_uses_with(first)
                graph.module.graph.erase_node(node)
                count += 1
    return count
