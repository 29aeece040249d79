"""The proof that a request gets the same answer, and the same refusal, in a batch with others as it does alone.

In a merged call every varying size is the sum of the requests' own. Each value must then be one of these:

| Value | Proven by |
| --- | --- |
| A constant | `ir/constants.py` |
| The concatenation, along one axis, of the values that the requests have alone | The table of axes, or `lookups.py` |
| Batch-relative, as offsets are: its numbers depend on the earlier requests | `relative.py` |

Only the operators that are listed for a batch-relative value may read it. An operator with no rule ends the proof.
"""

import operator

import torch
from torch import fx

from recexport.backends.native.merge import lookups
from recexport.backends.native.merge.domains import size_of
from recexport.backends.native.merge.facts import Facts
from recexport.backends.native.merge.joins import Joins, Unproven
from recexport.backends.native.merge.relative import reads_relative_soundly, relative_of
from recexport.backends.native.plan.checks import SIZE_ASSERTIONS
from recexport.backends.native.plan.views import Fields
from recexport.batch.schema import Schema
from recexport.ir.graph import Graph
from recexport.ir.nodes import ITEMS, is_call, is_number, is_tensor, operand, picked_index, shape_of, value
from recexport.ir.printing import operator_counts
from recexport.ir.source import where_line


def _is_a_size(facts: Facts, item: fx.Node) -> bool:
    """Whether `item` reads a total to which no request adds less than 0. Unpadding refuses negative lengths."""
    if (total := facts.of_kind(operand(item), "total")) is None:
        return False
    is_unpadded = any(is_call(user, torch.ops.recexport.unpad_by_offsets.default) for user in item.users)
    return (is_unpadded or not isinstance(total.domain, fx.Node)) and facts.domains.define(size_of(item), total.domain)


def _is_sound(facts: Facts, node: fx.Node, call: fx.Node) -> bool:
    """Whether the proof extends to this node. `call` is the node itself, or the call whose result it picks."""
    if is_call(node, *SIZE_ASSERTIONS):
        return facts.domains.holds_for_each(node)
    if is_call(node, *ITEMS):
        return _is_a_size(facts, node)
    if is_number(node):  # judged where it is used
        return True
    if is_call(node, torch.ops.aten._assert_async.msg):
        return operand(node) in facts.constants or facts.of_kind(operand(node), "every row") is not None
    if getattr(call.target, "namespace", "") == "recexport":
        return (
            lookups.is_sound(facts, node)
            if call is node
            else lookups.picks_soundly(facts, node, call, picked_index(node))
        )
    if not is_tensor(node):  # judged at each result that is picked
        return isinstance(value(node), list | tuple) and isinstance(node.target, torch._ops.OpOverload)
    if (relative := relative_of(facts, node)) is not None:
        facts.relative[node] = relative
        return True
    if any(each in facts.relative for each in call.all_input_nodes):
        return reads_relative_soundly(facts, node)
    return facts.set_axis(node, facts.rules.derive(node))


def merge_rule(graph: Graph, schema: Schema) -> Fields:
    """The plan's `merge`, for an optimized graph. Raises `Unproven` where requests must run one by one."""
    joins = Joins.of(graph, schema)
    facts, outputs = Facts(graph, joins), []
    for node in graph.nodes:
        call = operand(node) if is_call(node, operator.getitem) else node
        if node.op == "call_function" and node not in facts.constants and not _is_sound(facts, node, call):
            raise Unproven(f"{operator_counts([call.target])} may mix samples{where_line(call)}")
    for node, port in zip(graph.results, schema.outputs):
        axis = facts.axes.get(node)
        number = joins.counted_by(axis.samples) if axis else None
        if axis is None or number is None or shape_of(node)[axis.dim] != axis.inner * axis.samples:
            raise Unproven(f"{port.name} has no row for each sample")
        outputs.append({"dim": axis.dim, "input": number})
    return joins.fields() | {
        "outputs": outputs,
        "single_keys": [key._asdict() for key in sorted(facts.single_keys)],
        "equal_counts": facts.domains.equal_counts,
    }
