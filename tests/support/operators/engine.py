"""Running OpInfo samples on the native engine, against eager. Several share one graph, which makes each cheaper."""

import functools
import itertools
import json
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from recexport.backends.native.fuse.fallback import schedule_with_fallback
from recexport.backends.native.fuse.stage import fuse
from recexport.backends.native.lower.segments import write_segment
from recexport.backends.native.plan.constants import Constants
from recexport.backends.native.plan.file import PLAN_VERSION
from recexport.backends.native.plan.function import Function
from recexport.backends.native.plan.tables import Tables
from recexport.backends.native.schedule.report import why_torch
from recexport.ir.graph import Graph
from recexport.ops.native.library import Handle
from recexport.ops.native.tensors import caller, packed_weight


class Case(NamedTuple):
    about: str
    function: Callable  # from tensors to a list of tensors
    calls: list  # the sample's tensors and eager's results, and then the same for other values
    compare: Callable  # of the engine's results and eager's


class NotNative(Exception):
    pass


class NotTraced(Exception):
    """torch itself cannot trace the sample, so no program holds it."""


def _traced(cases):
    def together(spare, *tensors):
        given = iter(tensors)
        return tuple(x for case in cases for x in case.function(*itertools.islice(given, len(case.calls[0][0]))))

    mode = torch._subclasses.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    fakes = [mode.from_tensor(x) for x in (torch.zeros(1), *(x for case in cases for x in case.calls[0][0]))]
    try:
        with mode:
            module = make_fx(together)(*fakes)
            if any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in module.graph.nodes):
                copies = lambda *given: together(*(x.clone() for x in given))  # noqa: E731
                module = make_fx(dispatch_functionalize(copies, FunctionalTensorMode()))(*fakes)
    except Exception as error:
        raise NotTraced(str(error).partition("\n")[0]) from error
    graph = Graph(module, {})
    for node in module.graph.find_nodes(op="get_attr"):
        node.replace_all_uses_with(graph.add_weight(node.name, getattr(module, node.target)))
    graph.prune()
    return graph


def _compiled(graph, also_on_whole_tensors):
    """A run for each way that the engine has: with regions, and on whole tensors alone."""
    fuse(graph, {})
    runs = {}
    for without_regions in (False, True)[: 1 + also_on_whole_tensors]:
        not_in_regions = dict.fromkeys(graph.nodes if without_regions else (), "the test wants whole-tensor calls")
        if (schedule := schedule_with_fallback(graph, not_in_regions)).obstacles:
            raise NotNative(why_torch(schedule))
        constants = Constants(graph.weights)
        write_segment(written := Function(graph.inputs, constants, Tables(constants)), *schedule.segments)
        fields, weights = written.fields(graph.results), constants.weight_records(set())
        plan = {"version": PLAN_VERSION, "weights": weights, "tables": [], "constants": constants.records}
        plan = json.dumps(plan | {"functions": [fields]}).encode()
        held = [graph.weights[each["name"]].contiguous() for each in weights]
        handle = Handle.of_plan(plan, bytes(constants.literals), "", list(map(packed_weight, held)), held)
        runs[plan] = caller(handle, 0, fields["outputs"])
    return [functools.partial(run, torch.zeros(1)) for run in runs.values()]


def _check(cases, also_on_whole_tensors):
    for run in _compiled(_traced(cases), also_on_whole_tensors):
        for turn in range(max(len(case.calls) for case in cases)):
            calls = [case.calls[turn % len(case.calls)] for case in cases]
            found = iter(run(*(x for tensors, _ in calls for x in tensors)))
            for case, (_, wanted) in zip(cases, calls):
                case.compare(list(itertools.islice(found, len(wanted))), wanted)


def failures(cases, also_on_whole_tensors):
    """Each case that is not native or not right, with its error."""
    try:
        _check(cases, also_on_whole_tensors)
    except Exception as error:
        if len(cases) == 1:
            return [(cases[0], error)]
        found = [each for case in cases for each in failures([case], also_on_whole_tensors)]
        return found or [(cases[0], error)]
    return []
