"""From a graph to its plan."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, fx

from recexport.backends.native.fuse.stage import fuse
from recexport.backends.native.lower import branches  # noqa: F401
from recexport.backends.native.lower.calls import add_steps
from recexport.backends.native.lower.derive import derivation
from recexport.backends.native.lower.tensors.writer import NoKernel, Writer
from recexport.backends.native.lower.tiles.registry import LOWERINGS
from recexport.backends.native.merge.joins import Unproven
from recexport.backends.native.merge.proof import merge_rule
from recexport.backends.native.plan.checks import schema_checks
from recexport.backends.native.plan.constants import Constants
from recexport.backends.native.plan.file import PLAN_VERSION, Plan
from recexport.backends.native.plan.function import Function
from recexport.backends.native.plan.tables import Tables, why_not_native
from recexport.backends.native.plan.views import Fields
from recexport.backends.native.schedule.order import Schedule
from recexport.backends.native.schedule.residual import residual_of
from recexport.batch.schema import Schema
from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup
from recexport.ir.nodes import weight_name
from recexport.ir.partition import Region
from recexport.ir.printing import operator_counts
from recexport.passes.optimize.share_lookups import SharedRows
from recexport.passes.pipeline import OPTIMIZE
from recexport.passes.runner import watching

PROOF_FAILED = "the proof of their independence failed"
# The passes that only save work. The others also write operators in terms that the library has.
_OPTIMIZATIONS = {
    *(each.__name__ for each in OPTIMIZE.passes),
    "fuse_attention",
    "unpad_sequences",
    "skip_padding",
    "top_k",
}


class _Pipeline:
    """Runs the passes once, and then writes a plan for any weights.

    With a `schema`, a program that needs nothing of torch is one function, which also checks the request's sizes.
    """

    def __init__(self, graph: Graph, shared_rows: SharedRows, precision: str, schema: Schema | None) -> None:
        self._plain, self._precision, self._schema = Graph(graph.module, {}), precision, schema
        self._graph = graph.copy()
        self._graph.prune()
        self._merging: Fields = {}  # the plan's "merge", or else its "alone", which says why requests run one by one
        self._passes = fuse(self._graph, shared_rows, self._prove_independence)
        self._graph.weights = {}
        self._use(Schedule(self._graph, may_be_whole=schema is not None, tensorwise=True))
        # What keeps the rest in torch, which may be much more.
        lacking = [node.target for node in self._schedule.without_kernels if node.op == "call_function"]
        self._lacking = set(lacking) - LOWERINGS.keys()
        self._obstacles = [f"{operator_counts(lacking)}, since the library has no such call"] if lacking else []

    @property
    def may_blame_passes(self) -> bool:
        """False if the model itself calls an operator that the library lacks."""
        return {node.target for node in self._plain.nodes}.isdisjoint(self._lacking)

    def _prove_independence(self) -> None:
        if self._schema is None:
            return
        try:
            self._merging = {"merge": merge_rule(self._graph, self._schema)}
        except Unproven as why:
            self._merging = {"alone": " ".join(str(why).split())}
        except Exception as error:  # no program should fail to compile for want of this
            self._merging = {"alone": f"{PROOF_FAILED}: {error!r}"}

    def _use(self, schedule: Schedule) -> None:
        self._schedule, self._residual = schedule, None if schedule.is_whole else residual_of(self._graph, schedule)

    def plan(self, weights: dict[str, Tensor]) -> Plan:
        try:
            return self._plan(weights)
        except NoKernel as why:
            self._obstacles = [str(why)]
            self._use(Schedule(self._graph, may_be_whole=True))
            return self._plan(weights)

    def _plan(self, weights: dict[str, Tensor]) -> Plan:
        constants = Constants(weights, lambda known, node: derivation(known, tables, node))
        tables = Tables(constants)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if self._schedule.is_whole:
                functions = [self._whole(constants, tables)]
            else:
                functions = [self._part(region, constants, tables) for region in self._schedule.regions]
        fields = {
            "version": PLAN_VERSION,
            "weights": constants.weight_records(tables.constants_read),
            "constants": constants.records,
            "tables": tables.records,
            "functions": functions,
            "report": [*self._passes, *self._calls(), *(f"In torch, since {line}" for line in self._in_torch())],
        }
        if self._schedule.is_whole:
            fields |= self._merging
        else:
            fields["in_torch"] = "; ".join([*self._obstacles, *self._in_torch(names_first=True)])
            fields["independence"] = self._merging  # for `recexport predict`; the library merges only whole programs
        return Plan(fields, bytes(constants.literals), self._residual)

    def _part(self, region: Region, constants: Constants, tables: Tables) -> Fields:
        function = Function(region.inputs, constants, tables, self._precision)
        (writer := Writer(function, self._schedule.rows.constants)).learn_sizes(region.inputs)
        add_steps(writer, self._schedule, [region])
        return function.fields(region.outputs)

    def _whole(self, constants: Constants, tables: Tables) -> Fields:
        assert self._schema is not None
        function = Function(self._graph.inputs, constants, tables, self._precision)
        function.calls += schema_checks(self._schema)
        (writer := Writer(function, self._schedule.rows.constants)).learn_sizes(self._graph.inputs)
        add_steps(writer, self._schedule, self._schedule.order)
        # An update may name any table of the model, also one that the passes have found to be unread.
        for lookup in map(Lookup.of, self._plain.lookups()):
            if all(map(weight_name, lookup.storage)) and why_not_native(lookup.layout) is None:
                for index in range(len(lookup.layout.tables)):
                    tables.number(lookup, index)
        # A request's extra keys count in the first dimension of a container's tensors.
        ports = zip(self._graph.inputs, self._schema.inputs)
        by_key = [
            node
            for node, port in ports
            if port.keys and port.role != "tensor" and not _is_by_sample(port.role, port.shape)
        ]
        return function.fields(self._graph.results, unreliable=by_key)

    def _calls(self) -> Iterator[str]:
        for region in self._schedule.regions:
            yield f"One native call: {operator_counts([node.target for node in region.nodes])}"
        yield from (f"Not wholly native because of {obstacle}" for obstacle in self._obstacles)
        if tensorwise := self._schedule.tensorwise:
            yield f"Natively, on whole tensors: {operator_counts([node.target for node in tensorwise])}"

    def _in_torch(self, names_first: bool = False) -> Iterator[str]:
        by_reason: dict[str, list[fx.node.Target]] = {}
        for node in self._schedule.in_torch:
            reason = self._schedule.reasons.get(node, "it is not known to work sample by sample on fixed shapes")
            by_reason.setdefault(reason, []).append(node.target)
        for reason, targets in by_reason.items():
            names = operator_counts(targets)
            yield f"{names}, since {reason}" if names_first else f"{reason}: {names}"


class Planner:
    """Writes plans with all the passes, but for an optimization that would keep a program from being wholly native."""

    def __init__(self, graph: Graph, shared_rows: SharedRows, precision: str, schema: Schema | None) -> None:
        self._graph, self._options = Graph(graph.module, {}, graph.ranges), (shared_rows, precision, schema)
        with watching() as passes:
            self._pipeline = _Pipeline(graph, *self._options)
        self._suspects = [name for name in passes.applied if name in _OPTIMIZATIONS] if schema else []
        self._notes: list[str] = []

    def _whole_without(self, names: Sequence[str], weights: dict[str, Tensor]) -> _Pipeline | None:
        with watching(names):
            pipeline = _Pipeline(Graph(self._graph.module, weights, self._graph.ranges), *self._options)
        return pipeline if pipeline.plan(weights).residual is None else None

    def _leave_out_obstacles(self, weights: dict[str, Tensor]) -> None:
        """Go without all the suspects, and if the program is then whole, take back each that keeps it so."""
        left_out, self._suspects = self._suspects, []
        if not (whole := self._whole_without(left_out, weights)):
            return
        for name in list(left_out):
            if (others := [each for each in left_out if each != name]) and (
                pipeline := self._whole_without(others, weights)
            ):
                left_out, whole = others, pipeline
        self._pipeline = whole
        self._notes = [f"Planned without {name}, with which it would not be wholly native" for name in left_out]

    def plan(self, weights: dict[str, Tensor]) -> Plan:
        plan = self._pipeline.plan(weights)
        if plan.residual is not None and self._suspects and self._pipeline.may_blame_passes:
            self._leave_out_obstacles(weights)
            plan = self._pipeline.plan(weights) if self._notes else plan
        plan.fields["report"] += self._notes
        return plan


def _is_by_sample(role: str, shape: Sequence[object]) -> bool:
    return role in ("lengths", "inverse") and len(shape) == 2
