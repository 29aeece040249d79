"""From a graph to its plan: the stages in order, and what to do when one of them fails.

| When | The planner |
| --- | --- |
| An operator has no kernel | Runs the program beside torch, and says why in one line |
| An optimization has caused that | Plans without it |
| A pass raises | Plans without it, and warns |
| A lowering raises | Moves the node from its region to whole-tensor calls, or from those to torch, and warns |
| Anything else raises | Runs every operator in torch, and warns |
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from recexport.backends.native import branches, loops  # noqa: F401
from recexport.backends.native.fuse.fallback import schedule_with_fallback
from recexport.backends.native.fuse.stage import OPTIMIZATIONS, fuse
from recexport.backends.native.lower.derive import derivation
from recexport.backends.native.lower.residual import residual_of
from recexport.backends.native.lower.segments import RegionFailed, Segment, why_not_held, write_segment
from recexport.backends.native.lower.tensors.writer import OPERATORS
from recexport.backends.native.lower.tiles.registry import LOWERINGS
from recexport.backends.native.merge.joins import Unproven
from recexport.backends.native.merge.proof import merge_rule
from recexport.backends.native.plan.checks import schema_checks
from recexport.backends.native.plan.constants import Constants
from recexport.backends.native.plan.file import PLAN_VERSION, Plan
from recexport.backends.native.plan.function import Function
from recexport.backends.native.plan.tables import Tables, why_not_native
from recexport.backends.native.plan.views import Fields
from recexport.backends.native.precision.layers import name_layers
from recexport.backends.native.schedule.order import schedule_beside_torch, schedule_in_torch
from recexport.backends.native.schedule.placement import Schedule, Site
from recexport.backends.native.schedule.report import outline, report, why_torch
from recexport.batch.schema import Port, Schema
from recexport.ir.faults import collecting_faults, recover
from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup
from recexport.ir.nodes import is_tensor, weight_name
from recexport.passes.optimize.share_lookups import SharedRows
from recexport.passes.runner import watching, without_failing_passes

PROOF_FAILED = "the proof of their independence failed"


@dataclass
class _Fused:
    """A graph after the passes, and what they found."""

    graph: Graph
    report: list[str] = field(default_factory=list)
    fixed: set[str] = field(default_factory=set)  # the weights whose values the passes have relied on
    merging: Fields = field(default_factory=dict)  # the plan's "merge", or its "alone": why requests run one by one


@dataclass
class _Draft:
    graph: Graph
    schedule: Schedule
    plan: Plan


def _unfit_ports(graph: Graph) -> dict[fx.Node, str]:
    """The inputs and results that cannot cross the library's interface."""
    reasons = {x: why_not_held(x) if is_tensor(x) else "it is not a tensor" for x in (*graph.inputs, *graph.results)}
    return {node: reason for node, reason in reasons.items() if reason}


def _counts_keys(port: Port) -> bool:
    """Whether an input's sizes also count a request's extra keys, so that no result's size follows from them."""
    is_by_sample = port.role in ("lengths", "inverse") and len(port.shape) == 2
    return bool(port.keys) and port.role != "tensor" and not is_by_sample


@dataclass(frozen=True)
class Planner:
    graph: Graph  # is left as it is
    shared_rows: SharedRows
    precision: str
    schema: Schema | None  # None for a stage or a graph of torch.compile, which Python calls and torch may share

    def plan(self) -> Plan:
        with collecting_faults() as faults:
            plan = self._best().plan
        plan.fields["report"] += faults
        return plan

    def outline(self) -> str:
        with collecting_faults():
            draft = self._best()
        return outline(draft.graph, draft.schedule)

    def fused_graph(self) -> Graph:
        with collecting_faults():
            return self._best().graph

    def plan_in_torch(self, reason: str) -> Plan:
        return self._in_torch(reason).plan

    def _best(self) -> _Draft:
        """With all the passes, or without as few optimizations as make the program wholly native."""
        with watching() as passes:
            first = self._draft(left_out=())
        left_out = [name for name in passes.applied if name in OPTIMIZATIONS]
        if first.schedule.is_whole or not self.schema or not left_out or self._model_needs_torch(first.schedule):
            return first
        if not (best := self._draft(left_out)).schedule.is_whole:
            return first
        for name in list(left_out):
            fewer = [each for each in left_out if each != name]
            if fewer and (draft := self._draft(fewer)).schedule.is_whole:
                left_out, best = fewer, draft
        best.plan.fields["report"] += [
            f"Planned without {name}, with which it would not be wholly native" for name in left_out
        ]
        return best

    def _model_needs_torch(self, schedule: Schedule) -> bool:
        """Whether the model itself calls an operator that has no kernel, so that no pass is to blame."""
        lacking = {node.target for node in schedule.obstacles} - LOWERINGS.keys() - OPERATORS.keys()
        return any(node.target in lacking for node in self.graph.nodes)

    def _draft(self, left_out: Sequence[str]) -> _Draft:
        try:
            with watching(left_out):
                return self._lowered(without_failing_passes(self._fused))
        except Exception as error:
            return self._in_torch(recover(error, "planning"))

    def _in_torch(self, reason: str) -> _Draft:
        return self._written(_Fused(self.graph), schedule_in_torch(self.graph, reason))

    def _fused(self) -> _Fused:
        fused = _Fused(graph := self.graph.copy())
        graph.prune()
        fused.report = fuse(
            graph, self.shared_rows, lambda: fused.merging.update(self._independence(graph)), fused.fixed
        )
        name_layers(graph)
        return fused

    def _independence(self, graph: Graph) -> Fields:
        try:
            return {"merge": merge_rule(graph, self.schema)} if self.schema else {}
        except Unproven as why:
            return {"alone": " ".join(str(why).split())}
        except Exception as error:  # no program should fail to compile for want of this
            return {"alone": f"{PROOF_FAILED}: {error!r}"}

    def _scheduled(self, graph: Graph, not_in_regions: dict[fx.Node, str]) -> Schedule:
        if self.schema is None:
            return schedule_beside_torch(graph, not_in_regions, {})
        whole = schedule_with_fallback(graph, not_in_regions)
        obstacles = whole.obstacles or _unfit_ports(graph)
        return schedule_beside_torch(graph, not_in_regions, obstacles) if obstacles else whole

    def _lowered(self, fused: _Fused) -> _Draft:
        not_in_regions: dict[fx.Node, str] = {}
        while True:
            schedule = self._scheduled(fused.graph, not_in_regions)
            try:
                return self._written(fused, schedule)
            except RegionFailed as failure:  # an internal error, which has been recorded
                not_in_regions[failure.node] = str(failure)

    def _written(self, fused: _Fused, schedule: Schedule) -> _Draft:
        constants = Constants(self.graph.weights, lambda known, node: derivation(known, tables, node), fused.fixed)
        tables = Tables(constants)
        write = self._whole_function if schedule.is_whole else self._part_function
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            functions = [
                write(Function(each.inputs, constants, tables, self.precision), each) for each in schedule.segments
            ]
        fields = {
            "version": PLAN_VERSION,
            "weights": constants.weight_records(tables.constants_read),
            "constants": constants.records,
            "tables": tables.records,
            "functions": functions,
            "report": [*fused.report, *report(schedule)],
        }
        if schedule.is_whole:
            fields, residual = fields | fused.merging, None
            if unwritable := tables.unwritable(map(Lookup.of, self.graph.lookups())):
                fields["unwritable_tables"] = unwritable
        else:
            # The library merges only whole programs, but `recexport predict` asks whether rows are independent.
            fields |= {"in_torch": why_torch(schedule), "independence": fused.merging}
            residual = residual_of(fused.graph, schedule.order, set(schedule.nodes_in(Site.CONSTANT)))
        return _Draft(fused.graph, schedule, Plan(fields, bytes(constants.literals), residual))

    def _part_function(self, function: Function, segment: Segment) -> Fields:
        write_segment(function, segment)
        return function.fields(segment.outputs)

    def _whole_function(self, function: Function, segment: Segment) -> Fields:
        """The one function of a wholly native program, which also checks a request's sizes."""
        assert self.schema is not None
        function.calls += schema_checks(self.schema)
        write_segment(function, segment)
        # An update may name any table of the model, also one that the passes have found to be unread.
        for lookup in map(Lookup.of, self.graph.lookups()):
            if all(map(weight_name, lookup.storage)) and why_not_native(lookup.layout) is None:
                for index in range(len(lookup.layout.tables)):
                    function.tables.number(lookup, index)
        by_key = [node for node, port in zip(segment.inputs, self.schema.inputs) if _counts_keys(port)]
        return function.fields(segment.outputs, unreliable=by_key)
