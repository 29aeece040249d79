"""The operators with several results, which are calls of their own: jagged sequence lookups, and distinct samples."""

import torch
from torch import fx

from recexport.backends.native.plan import steps
from recexport.backends.native.plan.emitter import Emitter
from recexport.backends.native.plan.function import Function
from recexport.backends.native.plan.views import unmerged
from recexport.ir.lookups import Lookup
from recexport.ir.nodes import argument, operand, picked_index
from recexport.ir.printing import label_of
from recexport.ir.rows import Axis

SEQUENCE_LOOKUP = torch.ops.recexport.sequence_lookup.default
DISTINCT_SAMPLES = torch.ops.recexport.distinct_samples.default


def _results(node: fx.Node) -> dict[int, list[fx.Node]]:
    """The `getitem`s of each result that is used."""
    found: dict[int, list[fx.Node]] = {}
    for user in node.users:
        found.setdefault(picked_index(user), []).append(user)
    return found


def add_sequence_lookup(function: Function, node: fx.Node) -> None:
    """A region for each feature that is used, whose rows are its ids."""
    lookup = Lookup.of(node)
    batch = function.batch(lookup.batch, lookup.layout.keys, function.tables.checked(lookup))
    for index, users in _results(node).items():
        emit, feature = Emitter(function.constants), function.tables.feature(lookup, index)
        emit.label = label_of(users[0]).replace("getitem", "sequence_lookup")
        emit.rows = {"batch": batch, "key": feature.key}
        out = emit.argument(
            "output", function.define(*users), torch.float32, [1, lookup.layout.dims[index]], Axis(None, 0)
        )
        emit.add(steps.Sequence(batch, [feature], lookup.layout.skip_bad_ids, unmerged(out, 0)))
        function.calls.append(emit.fields())


def add_distinct_samples(function: Function, node: fx.Node) -> None:
    results, inverse = _results(node), function.value(operand(node))
    distinct, index = (function.define(*results.get(at, ())) for at in range(2))
    keys = list(argument(node, "keys"))
    function.calls.append(
        {"call": "distinct_samples", "inverse": inverse, "keys": keys, "distinct": distinct, "index": index}
    )
