"""Lookups of jagged sequences, and the grouping of equal samples. Each gives sizes that depend on the data."""

from collections.abc import Sequence

import torch
from torch import fx

from recexport.backends.native.lower.tensors.writer import NoKernel, Strided, Writer, computes
from recexport.backends.native.lower.tiles.lookups import why_not_readable_tables
from recexport.backends.native.plan import calls, steps
from recexport.backends.native.plan.emitter import Emitter
from recexport.backends.native.plan.views import unmerged
from recexport.internals import expression_of
from recexport.ir.lookups import Lookup
from recexport.ir.nodes import INDEX_TYPES, argument, dtype_of, operand, outputs_of, value
from recexport.ir.printing import label_of
from recexport.ir.rows import Axis

OPERATORS = (torch.ops.recexport.sequence_lookup.default, torch.ops.recexport.distinct_samples.default)


def _results(writer: Writer, node: fx.Node) -> list[Strided]:
    return [writer.define(each.dtype, tuple(map(expression_of, each.shape))) for each in value(node)]


@computes(torch.ops.recexport.sequence_lookup.default)
def sequence_lookup(writer: Writer, node: fx.Node) -> Sequence[Strided]:
    """A region for each feature that is used, whose rows are its ids."""
    if reason := why_not_readable_tables(node, writer.is_constant):
        raise NoKernel(reason)
    function, lookup, results = writer.function, Lookup.of(node), _results(writer, node)
    batch = function.batch(lookup.batch, lookup.layout.keys, function.tables.checked(lookup))
    for index, user in outputs_of(node).items():
        emit, feature = Emitter(function.constants), function.tables.feature(lookup, index)
        emit.label = label_of(user).replace("getitem", "sequence_lookup")
        emit.rows = {"batch": batch, "key": feature.key}
        shape = [1, lookup.layout.dims[index]]
        out = emit.argument("output", results[index].number, torch.float32, shape, Axis(None, 0))
        emit.add(steps.Sequence(batch, [feature], lookup.layout.skip_bad_ids, unmerged(out, 0)))
        function.calls.append(emit.fields())
        writer.learn_shapes([results[index]])
    return results


@computes(torch.ops.recexport.distinct_samples.default)
def distinct_samples(writer: Writer, node: fx.Node) -> Sequence[Strided]:
    if dtype_of(operand(node)) not in INDEX_TYPES:
        raise NoKernel("its indices are neither int32 nor int64")
    inverse = writer.function.value(operand(node))
    distinct, index = results = _results(writer, node)
    writer.emit(calls.DistinctSamples(distinct.number, index.number, inverse, list(argument(node, "keys"))), *results)
    return results
