"""The last step before torch: a node that neither a region nor a call takes is replaced by its definition.

A fused operator's definition is its reference in `ops/fused.py`, and any other's is its decomposition.
"""

from collections.abc import Iterable, Mapping

from torch import fx
from torch._ops import OpOverload

from recexport.backends.native.fuse.decompose import ON_WHOLE_TENSORS, by_definition
from recexport.backends.native.schedule.order import schedule_whole
from recexport.backends.native.schedule.placement import Schedule
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.faults import recover
from recexport.ir.graph import Graph
from recexport.ir.inlining import inlined
from recexport.ir.nodes import dtype_of, is_tensor, outputs_of, shape_of
from recexport.ir.printing import label_of
from recexport.ops import fused

_MOST_ROUNDS = 3  # a definition may use an operator that is then refused in its turn


def _replacements(build: Builder, node: fx.Node) -> dict[fx.Node, fx.Node]:
    """The new node for each of a call's results. Raises CannotBuild."""
    build.visit(node)
    new = None
    if node.target in fused.RECORDS:
        new = inlined(build, fused.RECORDS[node.target].reference, node, ON_WHOLE_TENSORS)
    elif isinstance(node.target, OpOverload):
        new = by_definition(build, node, ON_WHOLE_TENSORS)
    if new is None or new is node:
        raise CannotBuild
    found = {node: new} if isinstance(new, fx.Node) else {old: new[at] for at, old in outputs_of(node).items()}
    if not found or not all(
        is_tensor(old) and is_tensor(new) and (shape_of(old), dtype_of(old)) == (shape_of(new), dtype_of(new))
        for old, new in found.items()
    ):
        raise CannotBuild
    return found


def _expand(graph: Graph, nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """Replace all of these nodes, or none. Returns those that have no definition in terms of whole-tensor calls."""
    build, before, stuck = Builder(graph), set(graph.nodes), []
    replacements: dict[fx.Node, fx.Node] = {}
    for node in sorted(nodes):
        try:
            replacements |= _replacements(build, node)
        except CannotBuild:
            stuck.append(node)
        except Exception as error:
            recover(error, f"the definition of {label_of(node)}, which was left to torch")
            stuck.append(node)
    if stuck:  # the program needs torch anyway, which runs these operators faster than their parts
        for node in reversed(graph.nodes):
            if node not in before:
                graph.module.graph.erase_node(node)
        return stuck
    for old, new in reversed(replacements.items()):
        old.replace_all_uses_with(new)
    graph.prune()
    return []


def schedule_with_fallback(graph: Graph, not_in_regions: Mapping[fx.Node, str]) -> Schedule:
    """`schedule_whole`, after replacing its obstacles by their definitions if that removes them all."""
    schedule = schedule_whole(graph, not_in_regions)
    for _ in range(_MOST_ROUNDS):
        if not schedule.obstacles:
            break
        if stuck := _expand(graph, schedule.obstacles):
            schedule.obstacles = {node: schedule.obstacles[node] for node in stuck}
            break
        schedule = schedule_whole(graph, not_in_regions)
    return schedule
