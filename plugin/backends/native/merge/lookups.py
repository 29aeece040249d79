"""The proof for our operators on jagged batches: each request's lengths must cover exactly its own ids."""

import torch
from torch import fx

from recexport.backends.native.merge.domains import KeyIds
from recexport.backends.native.merge.facts import BatchRelative, Facts
from recexport.backends.native.merge.joins import READS_BAGS, JaggedInput, uniform_axis
from recexport.ir.constants import value_of
from recexport.ir.lookups import Batch, Lookup
from recexport.ir.nodes import argument, is_call, operand, rank_of, shape_of
from recexport.ir.rows import Axis

ops = torch.ops.recexport


def _input_of(facts: Facts, batch: Batch) -> JaggedInput | None:
    """The jagged input whose ids this batch has, in the same order."""
    ids = facts.plain(batch.ids)
    is_own = ids and batch.lengths and facts.lengths.get(batch.lengths) == ids.samples
    return facts.bags_of(ids.samples) if ids and is_own else None


def _samples_of(facts: Facts, batch: Batch, weights: fx.Node | None) -> Axis | None:
    assert batch.lengths is not None
    ids, lengths, bags = facts.axes.get(batch.ids), facts.axes.get(batch.lengths), _input_of(facts, batch)
    if ids is None or lengths is None or ids.dim or (weights is not None and facts.axes.get(weights) != ids):
        return None
    if batch.strides is not None:
        if bags is None or batch.strides is not bags.strides:
            return None
        inverse = facts.of_kind(batch.inverse or bags.inverse, "variable batch")
        return inverse.axis._replace(dim=0) if inverse and inverse.domain == bags and inverse.axis else None
    if shape_of(batch.lengths)[-1] != lengths.samples:
        return None
    keys, samples = shape_of(batch.lengths)[0] if rank_of(batch.lengths) == 2 else 1, Axis(lengths.samples, 0)
    are_rows = keys == 1 and ids.samples == lengths.samples and shape_of(batch.ids)[0] == ids.inner * ids.samples
    if are_rows and facts.fills.get(batch.lengths) == ids.inner:  # each bag is one sample's row of ids
        return samples
    is_own = facts.plain(batch.ids) and facts.domains.are_same(facts.total_of(batch.lengths), facts.domain_of(ids))
    return samples if is_own and keys == (bags.keys if bags else 1) else None


def _reads_bags_soundly(facts: Facts, node: fx.Node) -> bool:
    batch = Batch.of(node)
    if (samples := _samples_of(facts, batch, argument(node, "weights"))) is None:
        return False
    if is_call(node, ops.sequence_lookup.default):
        return True
    if is_call(node, ops.checked_lengths.default):
        facts.lengths[node] = facts.total_of(operand(node, "lengths"))
        return facts.set_axis(node, facts.axes[operand(node, "lengths")])
    bags = _input_of(facts, batch)
    if is_call(node, ops.key_lengths.default) and bags and not bags.strides:
        facts.lengths[node] = facts.ids_of(facts.lengths[bags.lengths], argument(node, "key"))
    if is_call(node, ops.single_lookup.default):
        if bags is None:
            return False
        key = Lookup.of(node).layout.features[argument(node, "feature")].key
        facts.single_keys.add(KeyIds(facts.joins.bags.index(bags), key))
    return uniform_axis(node) == samples and facts.set_axis(node, samples)


def _pads_soundly(facts: Facts, node: fx.Node) -> bool:
    axis, offsets = facts.plain(operand(node)), facts.of_kind(operand(node, "offsets"), "offsets")
    if axis is None or offsets is None:
        return False
    if is_call(node, ops.pad_by_offsets.default):
        tokens, samples, result = axis, uniform_axis(node), offsets.axis
    else:
        tokens, samples = (result := Axis(shape_of(node)[0], 0)), axis
    is_own = facts.domains.are_same(facts.domain_of(tokens), offsets.domain)
    return is_own and samples == offsets.axis and facts.set_axis(node, result)


def _takes_one_key(facts: Facts, node: fx.Node) -> bool:
    """Whether a `segment_index` gives the positions of one key's ids, as in `kjt[key]`."""
    totals, keys = facts.of_kind(operand(node, "lengths"), "key totals"), operand(node, "indices")
    if totals is None or keys not in facts.constants or shape_of(keys) != (1,):
        return False
    size = shape_of(node)[0]
    facts.relative[node] = BatchRelative("key positions", totals.domain, Axis(size, 0))
    return facts.domains.define(size, facts.ids_of(totals.domain, int(value_of(keys, facts.weights))))


def is_sound(facts: Facts, node: fx.Node) -> bool:
    if not facts.constants.issuperset(argument(node, "storage") or ()):
        return False
    if is_call(node, ops.row_lookup.default):
        return facts.set_axis(node, facts.axes.get(operand(node, "ids")))
    if is_call(node, ops.distinct_samples.default):
        return facts.of_kind(operand(node), "variable batch") is not None
    if is_call(node, ops.pad_by_offsets.default, ops.unpad_by_offsets.default):
        return _pads_soundly(facts, node)
    if is_call(node, ops.segment_index.default):
        return _takes_one_key(facts, node)
    return is_call(node, *READS_BAGS) and _reads_bags_soundly(facts, node)


def picks_soundly(facts: Facts, node: fx.Node, call: fx.Node, index: int) -> bool:
    """Extend the proof to one result of a `distinct_samples` or a `sequence_lookup` that it has accepted."""
    if is_call(call, ops.sequence_lookup.default):
        lookup, size = Lookup.of(call), shape_of(node)[0]
        ids = facts.ids_of(facts.domain_of(facts.axes[lookup.batch.ids]), lookup.layout.features[index].key)
        return facts.domains.define(size, ids) and facts.set_axis(node, Axis(size, 0))
    if index == 1:
        facts.relative[node] = BatchRelative("groups", call, Axis(shape_of(node)[0], 0))
        return True
    facts.relative[node] = facts.relative[operand(call)]._replace(axis=Axis(shape_of(node)[1], 1))
    return facts.domains.define(shape_of(node)[1], call)
