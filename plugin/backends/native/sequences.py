"""A sequence lookup whose rows stay jagged, as one native call for all the features that are used."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from recexport.backends.native.arguments import Arguments, Refused
from recexport.backends.native.emitter import Emitter, unmerged
from recexport.backends.native.tables import column_blocks, id_limits
from recexport.ir.nodes import outputs_of
from recexport.ir.rows import Axis
from recexport.ops.native.library import Plan
from recexport.ops.segments import ids_per_key
from recexport.ops.tables.layout import parse


def batch_nodes(lookup: Any) -> list[fx.Node]:
    return [node for node in lookup.args[2:] if node is not None]


def sequence_kernel(lookup: Any, constants: dict[fx.Node, Any], emit: Emitter) -> Callable[..., dict[int, Tensor]]:
    """A function of `batch_nodes`, which gives each used feature's rows by its number."""
    layout, storage = parse(lookup.args[1]), [constants[node] for node in lookup.args[0]]
    used, arguments = sorted(outputs_of(lookup)), Arguments(batch_nodes(lookup))
    keys = [layout.features[index].key for index in used]
    ids, lengths, strides = lookup.args[2:]
    batch = arguments.batch(ids, lengths, strides, None, id_limits(layout), by_sample=False)
    tables = [block for index in used for block in column_blocks(emit, storage, layout, layout.features[index])]
    out = arguments.result([1, layout.dims[0]], torch.float32, Axis(None, 0))
    emit.steps.append(("sequences", batch, tables, unmerged(out, 0)))
    native = arguments.function(Plan(emit.library, emit.text(arguments.batches()), emit.held))

    def look_up(ids: Tensor, lengths: Tensor, *strides: Tensor) -> dict[int, Tensor]:
        every = ids_per_key(lengths, strides[0] if strides else None).tolist()
        if min(every) < 0 or sum(every) != ids.shape[0]:
            raise Refused
        counts = [every[key] for key in keys]
        return dict(zip(used, native(ids, lengths, *strides, sum(counts))[0].split_with_sizes(counts)))

    return look_up
