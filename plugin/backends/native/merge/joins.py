"""How the inputs of several requests are concatenated. `proof.py` decides whether that can change an answer."""

from dataclasses import dataclass, field
from typing import NamedTuple

import sympy
import torch
from torch import fx

from recexport.backends.native.plan.views import Fields
from recexport.batch.schema import Schema
from recexport.ir.graph import Graph
from recexport.ir.nodes import (
    INDEX_TYPES,
    RESHAPES,
    argument,
    arguments,
    dtype_of,
    is_call,
    is_tensor,
    operand,
    parts_of,
    rank_of,
    shape_of,
)
from recexport.ir.rows import Axis
from recexport.ir.views import Size, symbolic_dims
from recexport.ops.lookup import LOOKUPS

aten, ops = torch.ops.aten, torch.ops.recexport
# Each has `ids` or `values`, which its `lengths` or `offsets` cut into bags.
READS_BAGS = (*LOOKUPS, ops.key_lengths.default, ops.checked_lengths.default, ops.to_padded.default)


class Unproven(Exception):
    """Why a request's answer might depend on those that run with it."""


class JaggedInput(NamedTuple):
    """A jagged batch among the inputs. Its ids are joined key by key."""

    keys: int
    values: fx.Node
    lengths: fx.Node
    weights: fx.Node | None = None
    strides: fx.Node | None = None
    inverse: fx.Node | None = None


class OffsetsInput(NamedTuple):
    """Offsets among the inputs. Each request's are shifted by the ids of those before it."""

    ids: fx.Node  # the input whose rows they count
    samples: Size
    has_end: bool  # they are one more than the samples


def multiple_of(size: Size) -> tuple[int, sympy.Expr] | None:
    """`(k, s)` if the size is `k * s`, where `s` is a symbol, or a symbol less 1 as in `len(offsets) - 1`."""
    factor, rest = sympy.sympify(size).as_coeff_Mul()
    return (int(factor), rest) if factor.is_Integer and (rest.is_Symbol or (rest + 1).is_Symbol) else None


def uniform_axis(node: fx.Node) -> Axis | None:
    """The axis of a tensor whose one varying size is a multiple of the samples, with each one's entries adjacent."""
    varying = [(dim, multiple_of(size)) for dim, size in enumerate(shape_of(node)) if not isinstance(size, int)]
    dim, found = varying[0] if len(varying) == 1 else (0, None)
    return found and Axis(found[1], dim, found[0])


def _source_of(node: fx.Node) -> tuple[fx.Node, int]:
    """The node that lengths or offsets are computed from, and the differences less the cumsums on the way."""
    differences = 0
    while True:
        if is_call(node, aten.cat.default):
            node = next((part for part in parts_of(node) if symbolic_dims(shape_of(part))), parts_of(node)[0])
        elif is_call(node, ops.checked_lengths.default):
            node = operand(node, "lengths")
        elif is_call(node, aten.sub.Tensor, aten.pad.default) and is_tensor(node.args[0]):
            differences += is_call(node.args[1], aten.slice.Tensor)  # offsets[1:] - offsets[:-1]
            node = operand(node)
        elif is_call(node, *RESHAPES, aten._to_copy.default, aten.slice.Tensor, aten.diff.default, aten.cumsum.default):
            differences += is_call(node, aten.diff.default) - is_call(node, aten.cumsum.default)
            node = operand(node)
        else:
            return node, differences


@dataclass
class Joins:
    """How each input of a graph is joined: along an axis, as part of a jagged batch, or as offsets."""

    inputs: list[fx.Node]
    axes: dict[fx.Node, Axis] = field(default_factory=dict)  # of all but offsets and strides
    bags: list[JaggedInput] = field(default_factory=list)
    offsets: dict[fx.Node, OffsetsInput] = field(default_factory=dict)
    of_single_ids: list[int] = field(default_factory=list)  # bags whose ids the model views as [keys, samples]

    @staticmethod
    def of(graph: Graph, schema: Schema) -> "Joins":
        joins = Joins(graph.inputs)
        joins._find_containers(schema)
        for node in graph.calls(*READS_BAGS, ops.pad_by_offsets.default):
            joins._find_plain_bags(node)
        lengths = {bags.lengths for bags in joins.bags}
        for node, port in zip(joins.inputs, schema.inputs):
            if port.role == "strides" or node in joins.offsets:
                continue
            if (axis := uniform_axis(node)) is None:
                raise Unproven(f"{port.name} has no single size that grows with the samples")
            joins.axes[node] = axis._replace(inner=1) if node in lengths else axis
        for number in range(len(joins.bags)):
            joins._join_key_by_key(number)
        return joins

    def _join_key_by_key(self, number: int) -> None:
        bags = self.bags[number]
        ids, own = self.axes[bags.values], set(filter(None, (bags.values, bags.weights)))
        if bags.keys == 1:
            return
        cut = [*(each.values for each in self.bags if each is not bags), *(each.ids for each in self.offsets.values())]
        if not own.isdisjoint(cut):
            raise Unproven(f"the ids in {bags.values.name} are cut up both by key and by sample")
        if ids.inner == bags.keys and not bags.strides:
            self.of_single_ids.append(number)
            self.axes |= dict.fromkeys(own, ids._replace(inner=1))
        elif ids.inner > 1 or any(axis.samples == ids.samples for node, axis in self.axes.items() if node not in own):
            raise Unproven(f"the ids in {bags.values.name} do not lie key by key alone")

    @property
    def by_key(self) -> set[fx.Node]:
        """The inputs in which a request's rows do not stay together."""
        found = {node for bags in self.bags if bags.keys > 1 for node in (bags.values, bags.weights) if node}
        return found | {bags.lengths for bags in self.bags if bags.strides}

    def _find_containers(self, schema: Schema) -> None:
        found: list[tuple[int, dict[str, fx.Node]]] = []
        for node, port in zip(self.inputs, schema.inputs):
            if port.role == "values":
                found.append((len(port.keys) or 1, {}))
            if port.role != "tensor":
                found[-1][1][port.role] = node
        self.bags = [JaggedInput(keys, **roles) for keys, roles in found]
        for bags in self.bags:
            if (bags.strides is None) != (bags.inverse is None):
                raise Unproven(f"the bags of {bags.values.name} belong to no sample")
            if any(dtype_of(each) not in INDEX_TYPES for each in (bags.lengths, bags.strides, bags.inverse) if each):
                raise Unproven(f"the lengths of {bags.values.name} are neither int32 nor int64")

    def _find_plain_bags(self, reader: fx.Node) -> None:
        """Record plain tensor inputs as ids with lengths or offsets, if `reader` uses them so."""
        given = arguments(reader)
        cuts, ids = given.get("lengths") or given.get("offsets"), given.get("ids") or given["values"]
        if cuts is None:
            return
        source, differences = _source_of(cuts)
        taken = {*self.offsets, *(node for bags in self.bags for node in bags[1:])}
        along = [node for node in self.inputs if node is not source and shape_of(node)[:1] == shape_of(ids)[:1]]
        if source not in self.inputs or source in taken or dtype_of(source) not in INDEX_TYPES or not along:
            return
        keys = shape_of(cuts)[0] if rank_of(cuts) == 2 else 1
        if differences + ("offsets" in given) == 1 and keys == 1 and rank_of(source) == 1:
            samples = shape_of(cuts)[-1] - int("offsets" in given)
            self.offsets[source] = OffsetsInput(along[0], samples, samples != shape_of(source)[0])
        elif differences + ("offsets" in given) == 0 and isinstance(keys, int):
            weights = argument(reader, "weights")
            values = next((node for node in along if node is not weights), along[0])
            if shape_of(source)[:-1] in ((), (keys,)) and (keys == 1 or values not in taken):
                self.bags.append(JaggedInput(keys, values, source, weights if weights in along and keys > 1 else None))

    def counted_by(self, samples: Size) -> int | None:
        """The number of an input from whose size the runtime can tell each request's share of `samples`."""
        for number, node in enumerate(self.inputs):
            if node in self.offsets and self.offsets[node].samples == samples:
                return number
            if node in self.axes and node not in self.by_key and self.axes[node].samples == samples:
                return number
        return None

    def fields(self) -> Fields:
        def described(node: fx.Node) -> Fields:
            if offsets := self.offsets.get(node):
                return {"dim": 0, "offsets_into": self.inputs.index(offsets.ids), "has_end": offsets.has_end}
            return {"dim": self.axes[node].dim if node in self.axes else 0}

        def numbered(bags: JaggedInput) -> Fields:
            roles = zip(JaggedInput._fields[1:], bags[1:])
            return {"keys": bags.keys} | {role: self.inputs.index(node) for role, node in roles if node is not None}

        return {"inputs": list(map(described, self.inputs)), "bags": list(map(numbered, self.bags))}
