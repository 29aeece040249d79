"""A sequence lookup whose rows stay jagged, as one native call for all the features that are used."""

from collections.abc import Callable

import torch
from torch import Tensor, fx

from recexport.backends.native import steps
from recexport.backends.native.arguments import Arguments, Refused
from recexport.backends.native.emitter import Emitter
from recexport.backends.native.tables import column_blocks, id_limits
from recexport.backends.native.views import unmerged
from recexport.ir.lookups import Batch, Lookup
from recexport.ir.nodes import outputs_of
from recexport.ir.rows import Axis
from recexport.ops.native.library import Plan
from recexport.ops.segments import ids_per_key


def batch_nodes(lookup: fx.Node) -> list[fx.Node]:
    return [node for node in Batch.of(lookup) if node is not None]


def sequence_kernel(
    lookup: fx.Node, constants: dict[fx.Node, Tensor], emit: Emitter
) -> Callable[..., dict[int, Tensor]]:
    """Compile a sequence lookup to a function of its `batch_nodes`, which returns the rows by feature index."""
    given = Lookup.of(lookup)
    layout, storage = given.layout, [constants[node] for node in given.storage]
    used, arguments = sorted(outputs_of(lookup)), Arguments(batch_nodes(lookup))
    keys = [layout.features[index].key for index in used]
    batch = arguments.batch(given.batch, id_limits(layout), by_sample=False)
    tables = [block for index in used for block in column_blocks(emit, storage, layout, layout.features[index])]
    out = arguments.result([1, layout.dims[0]], torch.float32, Axis(None, 0))
    emit.add(steps.Sequences(batch=batch, tables=tables, out=unmerged(out, 0)))
    native = arguments.function(Plan(emit.library, emit.text(arguments.batches()), emit.held))

    def look_up(ids: Tensor, lengths: Tensor, *strides: Tensor) -> dict[int, Tensor]:
        every = ids_per_key(lengths, strides[0] if strides else None).tolist()
        if min(every) < 0 or sum(every) != ids.shape[0]:
            raise Refused
        counts = [every[key] for key in keys]
        return dict(zip(used, native(ids, lengths, *strides, sum(counts))[0].split_with_sizes(counts)))

    return look_up
