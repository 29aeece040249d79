"""The proof that a request gets the same answer, and the same refusal, in a batch with others as it does alone.

In a merged call every varying size is the sum of the requests' own. Each value must then be a constant, or the
requests' own values side by side, or one of a few kinds whose numbers count across requests, such as offsets. Only
the operators that understand such a kind may read it. An operator with no rule ends the proof.
"""

import operator
from collections.abc import Hashable
from typing import Literal, NamedTuple

import sympy
import torch
from torch import fx

from recexport.backends.native.checks import ITEMS
from recexport.backends.native.merge.domains import Domains, KeyIds, size_of
from recexport.backends.native.merge.joins import Bags, Joins, Unproven, multiple_of, uniform_axis
from recexport.backends.native.merge.rules import SampleRules
from recexport.backends.native.views import Fields
from recexport.batch.schema import Schema
from recexport.ir.constants import constants
from recexport.ir.graph import Graph
from recexport.ir.lookups import Batch, Lookup
from recexport.ir.nodes import (
    RESHAPES,
    argument,
    dtype_of,
    is_call,
    is_number,
    is_tensor,
    operand,
    parts_of,
    picked_index,
    rank_of,
    shape_of,
    value,
)
from recexport.ir.printing import operator_counts
from recexport.ir.rows import Axis, reduced_dims
from recexport.ir.source import where_line

aten, ops = torch.ops.aten, torch.ops.recexport
_BY_SAMPLE = (ops.pooled_lookup.default, ops.padded_lookup.default, ops.single_lookup.default, ops.key_lengths.default)
Kind = Literal["row numbers", "starts", "ends", "offsets", "total", "groups", "variable batch", "every row"]


class Counting(NamedTuple):
    """A value whose numbers count the rows of a domain across requests. `axis` is along its own entries."""

    kind: Kind
    domain: Hashable = None
    axis: Axis | None = None


def _is_plain(node: fx.Node, axis: Axis | None) -> bool:
    """Whether its first dimension has one entry for each row."""
    return axis is not None and axis.dim == 0 and shape_of(node)[0] == axis.samples


def _keeps_integers(node: fx.Node) -> bool:
    return is_call(node, aten._to_copy.default) and {dtype_of(node), dtype_of(operand(node))} <= {
        torch.int32,
        torch.int64,
    }


class _Proof:
    def __init__(self, graph: Graph, joins: Joins) -> None:
        self.domains = Domains(graph, joins)
        self._joins, self._rules = joins, SampleRules(constants(graph), self.domains.equal_sizes)
        self.axes = self._rules.axes
        self.axes |= joins.axes
        self.single_keys = {KeyIds(at, key) for at in joins.of_single_ids for key in range(joins.bags[at].keys)}
        self._counting: dict[fx.Node, Counting] = {}
        self._lengths: dict[fx.Node, Hashable] = {}  # and the domain whose rows they are known to add up to
        self._fills: dict[fx.Node, int] = {}
        for bags in joins.bags:
            self._lengths[bags.lengths] = joins.axes[bags.values].samples
            for node in filter(None, (bags.strides, bags.inverse)):
                self._counting[node] = Counting("variable batch", bags, self.axes.pop(node, None))
        for node, (ids, samples, has_end) in joins.offsets.items():
            is_sized = multiple_of(samples) == (1, samples) and shape_of(node)[0] == samples + int(has_end)
            if not is_sized or not _is_plain(ids, joins.axes.get(ids)):
                raise Unproven(f"{node.name} has no offset for each sample")
            kind: Kind = "offsets" if has_end else "starts"
            self._counting[node] = Counting(kind, joins.axes[ids].samples, Axis(samples, 0))
        for node in graph.nodes:
            if node.op != "call_function" or node in self._rules.constants or self._is_proven(node):
                continue
            culprit = operand(node) if is_call(node, operator.getitem) else node
            raise Unproven(f"{operator_counts([culprit.target])} may mix samples{where_line(culprit)}")

    def _is_proven(self, node: fx.Node) -> bool:
        if is_call(node, aten._assert_scalar.default, aten.sym_constrain_range_for_size.default):
            return self.domains.holds_for_each(node)
        if is_call(node, *ITEMS):
            total = self._counted(operand(node), "total")
            return total is not None and self.domains.define(size_of(node), total.domain)
        if is_number(node):  # judged where it is used
            return True
        if is_call(node, aten._assert_async.msg):
            return operand(node) in self._rules.constants or self._counted(operand(node), "every row") is not None
        if getattr(node.target, "namespace", "") == "recexport":
            return self._is_sound_jagged(node)
        if is_call(node, operator.getitem) and getattr(operand(node).target, "namespace", "") == "recexport":
            return self._picks_jagged(node, operand(node), picked_index(node))
        if not is_tensor(node):  # judged at each result that is picked
            return isinstance(value(node), list | tuple) and isinstance(node.target, torch._ops.OpOverload)
        if (counting := self._counts(node)) is not None:
            self._counting[node] = counting
            return True
        call = operand(node) if is_call(node, operator.getitem) else node
        if any(each in self._counting for each in call.all_input_nodes):
            return self._reads_counting(node)
        return self._has_axis(node, self._rules.derive(node))

    def _has_axis(self, node: fx.Node, axis: Axis | None) -> bool:
        if axis is None or self.domains.of(axis.samples) is None:
            return False
        self.axes[node] = axis
        if not node.args or not is_tensor(source := node.args[0]):
            return True
        if is_call(node, aten.ones_like.default):
            self._fills[node] = 1
        elif source in self._fills and is_call(node, aten.sum.dim_IntList):
            self._fills[node] = self._fills[source] * int(sympy.prod(shape_of(source)[at] for at in reduced_dims(node)))
        elif is_call(node, *RESHAPES) or _keeps_integers(node):
            if source in self._fills:
                self._fills[node] = self._fills[source]
            if source in self._lengths:
                self._lengths[node] = self._lengths[source]
        elif source in self._lengths and is_call(node, aten.select.int) and self.axes[source].dim == 1:
            self._lengths[node] = self._ids_of(self._lengths[source], argument(node, "index") % shape_of(source)[0])
        return True

    def _counted(self, node: object, *kinds: str) -> Counting | None:
        found = self._counting.get(node) if isinstance(node, fx.Node) else None
        return found if found is not None and found.kind in kinds else None

    def _ids_of(self, ids: Hashable, key: int) -> Hashable:
        """The domain of one key's part of these ids."""
        number = next((at for at, bags in enumerate(self._joins.bags) if self._is_of(bags, ids)), None)
        return ids if number is None or self._joins.bags[number].keys == 1 else KeyIds(number, key)

    def _is_of(self, bags: Bags, ids: Hashable) -> bool:
        return self._joins.axes[bags.values].samples == ids

    def _runs_of(self, lengths: fx.Node) -> Hashable:
        """Lengths that the model computes cut up no input, but they do define tokens of their own."""
        while lengths not in self._lengths and _keeps_integers(lengths):
            lengths = operand(lengths)
        return self._lengths.get(lengths, lengths)

    def _counts(self, node: fx.Node) -> Counting | None:
        """The kind of a result whose numbers count across requests."""
        source = node.args[0] if node.args else None
        if is_call(node, aten.arange.default):
            axis = uniform_axis(node)
            return Counting("row numbers", self.domains.of(axis.samples), axis) if axis and axis.inner == 1 else None
        if is_call(node, aten.cat.default) and len(parts := parts_of(node)) == 2 and shape_of(node)[1:] == ():
            starts, total, ends = map(self._counted, [*parts, parts[1]], ("starts", "total", "ends"))
            if starts and total and starts.domain == total.domain:
                return starts._replace(kind="offsets")
            return ends._replace(kind="offsets") if ends and _is_one_zero(parts[0]) else None
        if not is_tensor(source):
            return None
        if (known := self._counting.get(source)) is not None:
            if _keeps_integers(node) or (known.kind == "total" and is_call(node, *RESHAPES)):
                return known
            if known.kind == "row numbers" and is_call(node, *RESHAPES, aten.expand.default):
                return known if _is_plain(node, known.axis) and uniform_axis(node) == known.axis else None
            is_last = is_call(node, aten.select.int) and argument(node, "index") == -1
            return Counting("total", known.domain) if is_last and known.kind in ("ends", "offsets") else None
        if (axis := self.axes.get(source)) is None:
            return None
        if is_call(node, aten.all.default):
            return Counting("every row")
        if rank_of(source) != 1 or not _is_plain(source, axis) or dtype_of(node) not in (torch.int32, torch.int64):
            return None
        if is_call(node, aten.cumsum.default):
            return Counting("ends", self._runs_of(source), axis)
        if is_call(node, aten.sum.default, aten.sum.dim_IntList):
            is_count = self._fills.get(source) == 1
            return Counting("total", self.domains.of(axis.samples) if is_count else self._runs_of(source))
        return None

    def _reads_counting(self, node: fx.Node) -> bool:
        source = node.args[0]
        if offsets := self._counted(source, "offsets"):
            if is_call(node, aten.slice.Tensor) and node.args[1:] == (0, 0, 1):  # always 0
                self._rules.constants.update(_with_users_on_constants(node, self._rules.constants))
                return True
            self._lengths[node] = offsets.domain
            return is_call(node, aten.diff.default) and len(node.args) == 1 and self._has_axis(node, offsets.axis)
        if not is_tensor(source) or not _is_plain(source, axis := self.axes.get(source)):
            return False
        assert axis is not None
        if is_call(node, aten.index_select.default) and argument(node, "dim") == 0:
            groups = self._counted(operand(node, "index"), "groups")
            return (
                groups is not None
                and groups.domain == self.domains.of(axis.samples)
                and self._has_axis(node, groups.axis)
            )
        if not is_call(node, aten.index.Tensor):
            return False
        first, *others = argument(node, "indices")
        rows = self._counted(first, "row numbers")
        if rows is None or rows.axis != axis or any(each is None or each in self._counting for each in others):
            return False
        self.axes[first] = axis  # for this call alone
        found = self._rules.of_indices([first, *others])
        del self.axes[first]
        return self._has_axis(node, found)

    def _samples_of(self, batch: Batch, weights: fx.Node | None) -> Axis | None:
        """The samples of a jagged batch, if each request's lengths cut up that request's own ids."""
        ids, lengths = self.axes.get(batch.ids), self.axes.get(batch.lengths)  # type: ignore[arg-type]
        if ids is None or lengths is None or ids.dim or (weights is not None and self.axes.get(weights) != ids):
            return None
        assert batch.lengths is not None
        if batch.strides is not None:
            bags = self._bags_of(batch)
            inverse = self._counted(batch.inverse or (bags and bags.inverse), "variable batch")
            is_own = bags and inverse and inverse.domain == bags and batch.strides is bags.strides
            return inverse.axis._replace(dim=0) if is_own and inverse and inverse.axis else None
        keys = shape_of(batch.lengths)[0] if rank_of(batch.lengths) == 2 else 1
        if shape_of(batch.lengths)[-1] != lengths.samples:
            return None
        are_rows = keys == 1 and ids.samples == lengths.samples and shape_of(batch.ids)[0] == ids.inner * ids.samples
        if are_rows and self._fills.get(batch.lengths) == ids.inner:  # each bag is one sample's row of ids
            return Axis(lengths.samples, 0)
        bags = self._bags_of(batch)
        is_own = _is_plain(batch.ids, ids) and self.domains.are_same(
            self._runs_of(batch.lengths), self.domains.of(ids.samples)
        )
        return Axis(lengths.samples, 0) if is_own and keys == (bags.keys if bags else 1) else None

    def _bags_of(self, batch: Batch) -> Bags | None:
        """The inputs whose ids, in their order, a batch has."""
        ids, lengths = self.axes[batch.ids], self._lengths.get(batch.lengths)  # type: ignore[arg-type]
        if not _is_plain(batch.ids, ids) or lengths != ids.samples:
            return None
        return next((bags for bags in self._joins.bags if self._is_of(bags, lengths)), None)

    def _is_sound_jagged(self, node: fx.Node) -> bool:
        if not self._rules.constants.issuperset(argument(node, "storage") or ()):
            return False
        if is_call(node, ops.row_lookup.default):
            return self._has_axis(node, self.axes.get(operand(node, "ids")))
        if is_call(node, ops.distinct_samples.default):
            return self._counted(operand(node), "variable batch") is not None
        if is_call(node, ops.pad_by_offsets.default, ops.unpad_by_offsets.default):
            return self._is_sound_padding(node)
        if not is_call(
            node, *_BY_SAMPLE, ops.sequence_lookup.default, ops.checked_lengths.default, ops.to_padded.default
        ):
            return False
        batch = Batch.of(node)
        if (samples := self._samples_of(batch, argument(node, "weights"))) is None:
            return False
        if is_call(node, ops.sequence_lookup.default):
            return True
        bags = self._bags_of(batch)
        if is_call(node, ops.checked_lengths.default):
            self._lengths[node] = self._runs_of(operand(node, "lengths"))
            return self._has_axis(node, self.axes[operand(node, "lengths")])
        if is_call(node, ops.key_lengths.default) and bags and not bags.strides:
            self._lengths[node] = self._ids_of(self._lengths[bags.lengths], argument(node, "key"))
        if is_call(node, ops.single_lookup.default):
            if bags is None:
                return False
            key = Lookup.of(node).layout.features[argument(node, "feature")].key
            self.single_keys.add(KeyIds(self._joins.bags.index(bags), key))
        return uniform_axis(node) == samples and self._has_axis(node, samples)

    def _is_sound_padding(self, node: fx.Node) -> bool:
        source, offsets = operand(node), self._counted(operand(node, "offsets"), "offsets")
        if offsets is None or not _is_plain(source, axis := self.axes.get(source)):
            return False
        assert axis is not None
        if is_call(node, ops.pad_by_offsets.default):
            fits = (
                self.domains.are_same(self.domains.of(axis.samples), offsets.domain)
                and uniform_axis(node) == offsets.axis
            )
            return fits and self._has_axis(node, offsets.axis)
        fits = axis == offsets.axis and self.domains.are_same(self.domains.of(shape_of(node)[0]), offsets.domain)
        return fits and self._has_axis(node, Axis(shape_of(node)[0], 0))

    def _picks_jagged(self, node: fx.Node, call: fx.Node, index: int) -> bool:
        if is_call(call, ops.distinct_samples.default):
            inverse = self._counting[operand(call)]
            if index == 1:
                self._counting[node] = Counting("groups", call, Axis(shape_of(node)[0], 0))
                return True
            self._counting[node] = inverse._replace(axis=Axis(shape_of(node)[1], 1))
            return self.domains.define(shape_of(node)[1], call)
        lookup, size = Lookup.of(call), shape_of(node)[0]
        ids = self._ids_of(self.domains.of(self.axes[lookup.batch.ids].samples), lookup.layout.features[index].key)
        return self.domains.define(size, ids) and self._has_axis(node, Axis(size, 0))


def _is_one_zero(node: fx.Node) -> bool:
    while is_call(node, *RESHAPES, aten.expand.default, aten._to_copy.default):
        if value(node).numel() != 1:
            return False
        node = operand(node)
    is_zero = is_call(node, aten.zeros.default, aten.new_zeros.default)
    return (is_zero or (is_call(node, aten.full.default) and argument(node, "fill_value") == 0)) and value(
        node
    ).numel() == 1


def _with_users_on_constants(node: fx.Node, known: set[fx.Node]) -> set[fx.Node]:
    found = {node}
    for each in node.graph.nodes:
        if (
            each.op == "call_function"
            and found & set(each.all_input_nodes)
            and set(each.all_input_nodes) <= found | known
        ):
            found.add(each)
    return found


def merge_rule(graph: Graph, schema: Schema) -> Fields:
    """The plan's `merge`, for an optimized graph. Raises `Unproven` where requests must run one by one."""
    joins = Joins.of(graph, schema)
    proof = _Proof(graph, joins)
    outputs = []
    for node, port in zip(graph.results, schema.outputs):
        axis = proof.axes.get(node)
        number = joins.counted_by(axis.samples) if axis else None
        if axis is None or number is None or shape_of(node)[axis.dim] != axis.inner * axis.samples:
            raise Unproven(f"{port.name} has no row for each sample")
        outputs.append({"dim": axis.dim, "input": number})
    return joins.fields() | {
        "outputs": outputs,
        "single_keys": [key._asdict() for key in sorted(proof.single_keys)],
        "equal_counts": proof.domains.equal_counts,
    }
