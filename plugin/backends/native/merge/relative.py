"""Batch-relative values, such as offsets, totals and row numbers: the calls that make them or may read them."""

import sys

import torch
from torch import fx

from recexport.backends.native.merge.facts import BatchRelative, Facts, is_integer_cast
from recexport.backends.native.merge.joins import uniform_axis
from recexport.ir.axes.table import reduced_dims, rule_of
from recexport.ir.constants import is_constant_call
from recexport.ir.nodes import (
    INDEX_TYPES,
    RESHAPES,
    argument,
    dtype_of,
    is_call,
    is_tensor,
    operand,
    parts_of,
    rank_of,
    shape_of,
)

aten = torch.ops.aten


def _span_of(node: fx.Node) -> tuple[object, object] | None:
    if not is_call(node, aten.slice.Tensor) or argument(node, "step") != 1:
        return None
    return argument(node, "start") or 0, None if argument(node, "end") == sys.maxsize else argument(node, "end")


def _is_subtraction(node: fx.Node) -> bool:
    return is_call(node, aten.sub.Tensor) and argument(node, "alpha") == 1 and is_tensor(node.args[1])


def _is_one_zero(node: fx.Node) -> bool:
    if shape_of(node) != (1,):
        return False
    while is_call(node, *RESHAPES, aten.expand.default, aten._to_copy.default):
        node = operand(node)
    is_filled = is_call(node, aten.full.default) and argument(node, "fill_value") == 0
    return is_filled or is_call(node, aten.zeros.default, aten.new_zeros.default)


def relative_of(facts: Facts, node: fx.Node) -> BatchRelative | None:
    """The node's kind, if it is batch-relative."""
    if is_call(node, aten.arange.default):
        axis = uniform_axis(node)
        return BatchRelative("row numbers", facts.domain_of(axis), axis) if axis and axis.inner == 1 else None
    if is_call(node, aten.cat.default) and len(parts_of(node)) == 2 and rank_of(node) == 1:
        first, second = parts_of(node)
        if (starts := facts.of_kind(first, "starts")) and (total := facts.of_kind(second, "total")):
            return starts._replace(kind="offsets") if starts.domain == total.domain else None
        ends = facts.of_kind(second, "ends")
        return ends._replace(kind="offsets") if ends and _is_one_zero(first) else None
    if not node.args or not is_tensor(source := node.args[0]):
        return None
    if source in facts.relative:
        return _of_relative(facts, node, facts.relative[source])
    return _of_rows(facts, node, source) if source in facts.axes else None


def _of_relative(facts: Facts, node: fx.Node, known: BatchRelative) -> BatchRelative | None:
    if is_integer_cast(node) or (known.kind == "total" and is_call(node, *RESHAPES)):
        return known
    if known.kind == "row numbers" and is_call(node, *RESHAPES, aten.expand.default):
        return known if uniform_axis(node) == known.axis else None
    if known.kind == "offsets" and _span_of(node) in ((0, -1), (1, None)):
        return known._replace(kind="starts" if _span_of(node) == (0, -1) else "ends")
    if known.kind == "ends" and is_call(node, aten.pad.default):  # torch 2.13 leaves it whole
        is_one_zero = list(argument(node, "pad")) == [1, 0] and argument(node, "mode") == "constant"
        return known._replace(kind="offsets") if is_one_zero and not argument(node, "value") else None
    if known.kind == "ends" and _is_subtraction(node) and is_call(operand(node), aten.cumsum.default):
        return known._replace(kind="starts") if operand(operand(node)) is node.args[1] else None
    is_last = is_call(node, aten.select.int) and argument(node, "index") == -1
    return BatchRelative("total", known.domain) if is_last and known.kind in ("ends", "offsets") else None


def _of_rows(facts: Facts, node: fx.Node, source: fx.Node) -> BatchRelative | None:
    if is_call(node, aten.all.default):
        return BatchRelative("every row")
    if dtype_of(node) not in INDEX_TYPES:
        return None
    is_sum = is_call(node, aten.sum.default, aten.sum.dim_IntList)
    if is_sum and source in facts.lengths and rank_of(source) == 2 and rank_of(node) == 1:
        is_by_key = reduced_dims(node) == [facts.axes[source].dim] == [1]
        return BatchRelative("key totals", facts.lengths[source]) if is_by_key else None
    if rank_of(source) != 1 or (axis := facts.plain(source)) is None:
        return None
    if is_call(node, aten.cumsum.default):
        return BatchRelative("ends", facts.total_of(source), axis)
    is_count = facts.fills.get(source) == 1
    return BatchRelative("total", facts.domain_of(axis) if is_count else facts.total_of(source)) if is_sum else None


def reads_relative_soundly(facts: Facts, node: fx.Node) -> bool:
    """Whether a call with a batch-relative operand gives each request its own result, as `offsets.diff()` does."""
    source = node.args[0]
    if offsets := facts.of_kind(source, "offsets"):
        if _span_of(node) == (0, 1):  # always 0
            facts.constants.add(node)
            for each in node.graph.nodes:
                if is_constant_call(each, facts.constants):
                    facts.constants.add(each)
            return True
        facts.lengths[node] = offsets.domain
        return is_call(node, aten.diff.default) and len(node.args) == 1 and facts.set_axis(node, offsets.axis)
    if (ends := facts.of_kind(source, "ends")) and _is_subtraction(node):
        if facts.of_kind(node.args[1], "starts") != ends._replace(kind="starts"):
            return False
        if operand(node).args[0] is operand(node, "other").args[0]:
            facts.lengths[node] = ends.domain
        return facts.set_axis(node, ends.axis)
    if (axis := facts.plain(source)) is None:
        return False
    if is_call(node, aten.index_select.default) and argument(node, "dim") == 0:
        index = facts.of_kind(operand(node, "index"), "groups", "key positions")
        return index is not None and index.domain == facts.domain_of(axis) and facts.set_axis(node, index.axis)
    if not is_call(node, aten.index.Tensor) or (rule := rule_of(node)) is None:
        return False
    first, *others = argument(node, "indices")
    rows = facts.of_kind(first, "row numbers")
    if rows is None or rows.axis != axis or any(each is None or each in facts.relative for each in others):
        return False
    facts.axes[first] = axis  # for this call alone
    indices = [each for each in rule.operands if each.parameter == "indices" and each.node not in facts.constants]
    found = facts.rules.mapped(indices, rule.result)
    del facts.axes[first]
    return facts.set_axis(node, found)
