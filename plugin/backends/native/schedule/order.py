"""The three ways to schedule a graph.

| Function | Regions | Whole-tensor calls | Is for |
| --- | --- | --- | --- |
| `schedule_whole` | All | Every other node | A program that needs nothing of torch |
| `schedule_beside_torch` | Those worth a call from Python | Those that are slow in torch | Any other, and stages |
| `schedule_in_torch` | None | None | The last resort after an internal error |
"""

import operator
from collections.abc import Mapping

import torch
from torch import fx

from recexport.backends.native.lower import sequences
from recexport.backends.native.lower.segments import Segment, is_size_arithmetic, refusals
from recexport.backends.native.lower.tensors.writer import OPERATORS
from recexport.backends.native.lower.tiles.registry import LOWERINGS
from recexport.backends.native.schedule.placement import Placement, Schedule, Site
from recexport.backends.native.schedule.regions import RegionFinder
from recexport.ir.graph import Graph
from recexport.ir.nodes import dtype_of, is_call, is_tensor, is_view, operand, weight_name
from recexport.ir.partition import Region
from recexport.ops import fused

_LIGHT_NODES_WORTH_A_CALL = 4
_CONSTANT = Placement(Site.CONSTANT, "it depends on the weights alone")
_IN_A_REGION = Placement(Site.REGION, "the tile kernels take it")
_ON_SIZES = Placement(Site.SIZES, "it is arithmetic on sizes")


def _computed(graph: Graph) -> list[fx.Node]:
    return [node for node in graph.nodes[:-1] if node.op != "placeholder" or weight_name(node) is not None]


def _placements(graph: Graph, finder: RegionFinder, otherwise: Site) -> dict[fx.Node, Placement]:
    """Constants, regions and size arithmetic take what they can. The rest goes to `otherwise`."""
    in_regions, found = {node for region in finder.regions for node in region.nodes}, {}
    for node in _computed(graph):
        if node in finder.rows.constants:
            found[node] = _CONSTANT
        elif node in in_regions:
            found[node] = _IN_A_REGION
        elif is_size_arithmetic(node):
            found[node] = _ON_SIZES
        else:
            found[node] = Placement(otherwise, finder.why_outside(node))
    return found


def _in_order(finder: RegionFinder, placements: Mapping[fx.Node, Placement]) -> list[Region | fx.Node]:
    return finder.in_order(node for node, own in placements.items() if own not in (_CONSTANT, _IN_A_REGION))


def _with_results(node: fx.Node) -> list[fx.Node]:
    """A call, and the `getitem`s that pick its results."""
    return [node, *(user for user in node.users if is_call(user, operator.getitem))]


def _only_restrides(region: Region) -> bool:
    return all(is_view(node) and node.target in OPERATORS for node in region.nodes)


def _is_only_logic(region: Region) -> bool:
    masks = all(is_tensor(node) and dtype_of(node) == torch.bool for node in (*region.inputs, *region.nodes))
    return masks and all(node.target in OPERATORS for node in region.nodes)


def schedule_whole(graph: Graph, not_in_regions: Mapping[fx.Node, str]) -> Schedule:
    """The graph as one native function. It can be lowered only if the schedule has no `obstacles`."""
    finder = RegionFinder(graph, not_in_regions)
    if any(each.place is Site.CALL for each in _placements(graph, finder, Site.CALL).values()):
        finder.drop(_only_restrides, "a region would copy what a call can leave as a view")
        finder.drop(_is_only_logic, "a region would turn its masks into floats and back")
    placements = _placements(graph, finder, Site.CALL)
    segment = Segment(graph.inputs, _in_order(finder, placements), graph.results, finder.rows)
    obstacles = refusals(segment, graph.weights)
    for node in obstacles:
        if node.target in LOWERINGS and node.target not in OPERATORS:  # only a region could have taken it
            obstacles[node] = finder.why_outside(node)
        placements |= dict.fromkeys(_with_results(node), Placement(Site.TORCH, obstacles[node]))
    return Schedule(placements, [segment], obstacles, is_whole=not obstacles)


def _is_worth_a_call(region: Region) -> bool:
    is_heavy = any(LOWERINGS[node.target].is_heavy for node in region.nodes)
    return is_heavy or sum(not is_view(node) for node in region.nodes) >= _LIGHT_NODES_WORTH_A_CALL


def _is_slow_in_torch(node: fx.Node) -> bool:
    record = fused.RECORDS.get(node.target)
    return record.is_slow_in_torch if record else is_call(node, *sequences.OPERATORS)


def schedule_beside_torch(
    graph: Graph, not_in_regions: Mapping[fx.Node, str], obstacles: Mapping[fx.Node, str]
) -> Schedule:
    """torch runs the graph, and calls the library where that pays. `obstacles` says why the program is not whole."""
    finder = RegionFinder(graph, not_in_regions)
    finder.drop(lambda region: not _is_worth_a_call(region), "too little would share its native call")
    placements, rows = _placements(graph, finder, Site.TORCH), finder.rows
    order: list[Segment | fx.Node] = []
    for step in _in_order(finder, placements):
        if isinstance(step, Region):
            order.append(Segment(step.inputs, [step], step.outputs, rows))
        elif _is_slow_in_torch(step):
            inputs = [each for each in step.all_input_nodes if each not in rows.constants]
            alone = Segment(inputs, [step], [step] if is_tensor(step) else list(step.users), rows)
            reason = refusals(alone, graph.weights).get(step)
            placement = Placement(Site.TORCH, reason) if reason else Placement(Site.CALL, "it is slow in torch")
            placements |= dict.fromkeys(_with_results(step), placement)
            order.append(step if reason else alone)
        elif not (is_call(step, operator.getitem) and placements[operand(step)].place is Site.CALL):
            order.append(step)
    placements |= {node: Placement(Site.TORCH, reason) for node, reason in obstacles.items() if node in placements}
    return Schedule(placements, order, dict(obstacles))


def schedule_in_torch(graph: Graph, reason: str) -> Schedule:
    placements = {node: _CONSTANT if weight_name(node) else Placement(Site.TORCH, reason) for node in _computed(graph)}
    return Schedule(placements, [node for node in placements if weight_name(node) is None])
