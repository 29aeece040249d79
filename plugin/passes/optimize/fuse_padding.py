"""A sequence lookup that is only padded afterwards, or has one id for each sample, writes that tensor itself."""

import operator
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.graph import Graph
from recexport.ir.lookups import Batch, Lookup
from recexport.ir.nodes import argument, is_call, is_tensor, operand, rank_of, shape_of
from recexport.ir.patterns import Call, Miss, Replacement, Rules, match, note_miss
from recexport.ir.printing import operator_name
from recexport.passes.canonicalize.cancel_offsets import lengths_behind, uncast

aten, ops = torch.ops.aten, torch.ops.recexport
_rules = Rules("fuse_padding")

_SEQUENCE_LOOKUPS = (ops.sequence_lookup.default, ops.padded_lookup.default, ops.single_lookup.default)
_PADDINGS = (ops.to_padded.default, ops.pad_by_offsets.default)
_ROWS = Call(operator.getitem, Call(ops.sequence_lookup.default, name="lookup"), "feature", name="rows")
# In a variable batch, each sample gets a copy of its bag's rows.
_EXPANDED_ROWS = Call(
    aten.index_select.default,
    _ROWS,
    0,
    Call(
        ops.segment_index.default,
        "rows",
        Call(operator.getitem, Call(ops.split_by_lengths.default, "lengths", "strides"), "key"),
        Call(aten.select.int, "inverse", 0, "key"),
    ),
)


def _unchecked(lengths: fx.Node | None) -> fx.Node | None:
    return operand(lengths, "lengths") if lengths and is_call(lengths, ops.checked_lengths.default) else lengths


class _Sequences(NamedTuple):
    """One feature of a lookup, with a run of rows for each sample."""

    lookup: fx.Node
    batch: Batch
    feature: int
    key: int

    def arguments(self) -> tuple[fx.node.Argument, ...]:
        return argument(self.lookup, "storage"), argument(self.lookup, "layout"), *self.batch, self.feature


def _sequences(node: fx.Node) -> _Sequences | None:
    if (found := match(_ROWS, node) or match(_EXPANDED_ROWS, node)) is None:
        return None
    lookup = Lookup.of(found["lookup"])
    batch = lookup.batch._replace(lengths=_unchecked(lookup.batch.lengths), inverse=found.get("inverse"))
    key = lookup.layout.features[found["feature"]].key
    if batch.inverse is None:
        fits = batch.strides is None
    else:
        fits = (_unchecked(found["lengths"]), found["strides"], found["key"]) == (batch.lengths, batch.strides, key)
    return _Sequences(found["lookup"], batch, found["feature"], key) if fits else None


@_rules.rule(Call(aten.select.int, "lengths", 0, "key"))
def _lengths_of_a_key(build: Builder, node: fx.Node, lengths: fx.Node, key: int | fx.Node) -> Replacement:
    if not isinstance(key, int) or rank_of(lengths) != 2 or (plain := _unchecked(lengths)) is None:
        return None
    lookups = [Batch.of(user) for user in (*lengths.users, *plain.users) if is_call(user, *_SEQUENCE_LOOKUPS)]
    # A model may hash or remap the ids only after it has read the lengths.
    ids = [batch.ids for batch in lookups if _unchecked(batch.lengths) is plain and batch.ids < node]
    if not ids and lookups and plain is not lengths:
        ids = [Batch.of(lengths).ids]
    return build.call(ops.key_lengths.default, ids[0], plain, None, None, key % shape_of(plain)[0]) if ids else None


@_rules.rule(Call(ops.key_lengths.default, "_", Call(ops.checked_lengths.default, name="checked")))
def _checked_twice(build: Builder, node: fx.Node, _: fx.Node, checked: fx.Node) -> Replacement:
    return build.call_like(node, {checked: operand(checked, "lengths")})


@_rules.rule(Call((operator.getitem, aten.index_select.default)))
def _one_id_each(build: Builder, node: fx.Node) -> Replacement:
    if (found := _sequences(node)) is None or (samples := found.batch.inverse or found.batch.lengths) is None:
        return None
    return (
        build.call(ops.single_lookup.default, *found.arguments()) if shape_of(node)[0] == shape_of(samples)[1] else None
    )


def _changed_rows(values: fx.Node) -> bool:
    return any(is_tensor(x) and _sequences(x) for x in values.all_input_nodes)


@_rules.rule(Call(_PADDINGS, "values", "runs", "width", "padding"))
def _padded(
    build: Builder, node: fx.Node, values: fx.Node, runs: fx.Node, width: object, padding: float
) -> Replacement:
    if (found := _sequences(values)) is None:
        if _changed_rows(values):
            raise Miss(f"{operator_name(values.target)} comes between the lookup and its padding")
        return None
    if not isinstance(width, int):
        return None
    lengths = runs if node.target is ops.to_padded.default else lengths_behind(runs)
    if lengths is None or not is_call(lengths := uncast(lengths), ops.key_lengths.default):
        raise Miss("it does not pad by the lengths that the batch gives")
    if (Batch.of(lengths)[1:], argument(lengths, "key")) != (found.batch[1:], found.key):
        raise Miss("it pads by the lengths of another feature")
    return build.call(ops.padded_lookup.default, *found.arguments(), width, padding)


def fuse_padding(graph: Graph) -> int:
    """Fused a sequence lookup with its padding, or with its use as one row for each sample."""
    for node in graph.calls(*_PADDINGS):
        if not isinstance(shape_of(node)[1], int) and _sequences(operand(node)):
            note_miss(node, fuse_padding.__name__, "the padded length varies")
    return _rules(graph)
