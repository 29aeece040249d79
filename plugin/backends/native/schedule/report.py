"""A schedule in words: the lines of `explain()`, the cause that errors give, and the text of a snapshot."""

import operator
from collections.abc import Iterator

import torch
from torch import fx

from recexport.backends.native.lower.segments import Segment
from recexport.backends.native.schedule.placement import Schedule, Site
from recexport.ir.graph import ASSERTIONS, Graph
from recexport.ir.nodes import is_call, is_tensor, weight_name
from recexport.ir.partition import Region
from recexport.ir.printing import graph_text, operator_counts, operator_name, type_of
from recexport.ir.source import locate_node

_MOST_OPERANDS = 4


def _name_of(node: fx.Node) -> str:
    if node.op != "call_function":
        return f"the input {node.name}"
    # An operator that writes to its arguments is wrapped in one that does not.
    wrapped = [each for each in node.args[:2] if isinstance(each, torch._ops.OpOverload)]
    return operator_name(wrapped[0] if wrapped else node.target)


def cause_of(obstacles: dict[fx.Node, str]) -> str:
    """One line on the first obstacle: its operator, the reason, its types, and its place in the user's code."""
    node, reason = next(iter(obstacles.items()))
    operands = ", ".join(map(type_of, list(filter(is_tensor, node.all_input_nodes))[:_MOST_OPERANDS]))
    types = " -> ".join(filter(None, (operands, type_of(node))))
    place = locate_node(node)
    others = [name for name in dict.fromkeys(map(_name_of, obstacles)) if name != _name_of(node)]
    line = f"{_name_of(node)}, since {reason}" + f" ({types})" * bool(types) + f", at {place}" * bool(place)
    return line + f"; and also of {', '.join(others)}" * bool(others)


def _operators_in(schedule: Schedule, place: Site) -> list[fx.Node]:
    calls = (node for node in schedule.nodes_in(place) if node.op == "call_function")
    return [node for node in calls if not is_call(node, operator.getitem, *ASSERTIONS)]


def _counted(nodes: list[fx.Node]) -> str:
    return operator_counts([node.target for node in nodes])


def _in_torch_by_reason(schedule: Schedule) -> dict[str, str]:
    groups: dict[str, list[fx.Node]] = {}
    for node in _operators_in(schedule, Site.TORCH):
        groups.setdefault(schedule.placements[node].reason, []).append(node)
    return {reason: _counted(nodes) for reason, nodes in groups.items()}


def why_torch(schedule: Schedule) -> str:
    """What a program needs torch for, in one line. It is empty for a stage whose operators are all native."""
    if schedule.obstacles:
        return cause_of(schedule.obstacles)
    return "; ".join(f"{names}, since {reason}" for reason, names in _in_torch_by_reason(schedule).items())


def report(schedule: Schedule) -> Iterator[str]:
    """The lines for `explain()`. One that starts with "In torch" is the sign of a program that is not wholly native."""
    yield from (f"One native call: {_counted(region.nodes)}" for region in schedule.regions)
    calls = _operators_in(schedule, Site.CALL)
    if not schedule.is_whole:
        yield from (f"One native call: {_counted([node])}" for node in calls)
    elif calls:
        yield f"Natively, on whole tensors: {_counted(calls)}"
    if schedule.obstacles:
        count = len(_operators_in(schedule, Site.TORCH))
        yield f"In torch: {count} of the operators. Not wholly native because of {cause_of(schedule.obstacles)}"
    else:
        yield from (f"In torch, since {reason}: {names}" for reason, names in _in_torch_by_reason(schedule).items())


def outline(graph: Graph, schedule: Schedule) -> str:
    """The graph's text in the order in which it runs, under a heading for each place."""
    sections = [("constants", [node for node in schedule.nodes_in(Site.CONSTANT) if weight_name(node) is None])]
    for part in schedule.order:
        for step in part.steps if isinstance(part, Segment) else [part]:
            if isinstance(step, Region):
                sections.append((Site.REGION.value, step.nodes))
                continue
            heading = (Site.CALL if isinstance(part, Segment) else Site.TORCH).value
            if sections[-1][0] != heading:
                sections.append((heading, []))
            sections[-1][1].append(step)
    names = {node: name for node in graph.placeholders if (name := weight_name(node))}
    return graph_text(graph.module, names, graph.weights, sections, schedule.obstacles)
