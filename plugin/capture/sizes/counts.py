"""Which of a model's plain inputs hold one entry for each id, and which one for each sample."""

import dataclasses

import sympy
import torch

from recexport.capture.sizes.names import batch_symbols
from recexport.capture.sizes.shapes import InputShapes, symbols_in
from recexport.capture.tracing.tracer import Trace
from recexport.ir.nodes import argument, is_tensor, shape_of
from recexport.ir.size_rules import Bounds

aten, ops = torch.ops.aten, torch.ops.recexport
# By operator: the parameter that has a row for each id, and then those whose size is the number of runs of ids.
_JAGGED = {
    **dict.fromkeys(["pooled_lookup", "sequence_lookup"], ("ids", "lengths")),
    **dict.fromkeys(["to_padded", "split_by_lengths", "segment_index"], ("values", "lengths")),
    **dict.fromkeys(["jagged_to_padded_dense", "jagged_1d_to_dense", "jagged_2d_to_dense"], ("values", "offsets")),
    **dict.fromkeys(["index_add", "index_add_", "index_reduce", "index_reduce_"], ("index", "self")),
    **dict.fromkeys(["scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_"], ("index", "self")),
    **{f"embedding_bag_{bits}_rowwise_offsets": ("indices", "offsets") for bits in ("byte", "4bit", "2bit")},
    "embedding_bag": ("indices", "offsets"),
    "pack_segments": ("t_in", "lengths"),
    "segment_reduce": ("data", "lengths", "offsets"),
}


def with_counts_of_ids(trace: Trace, shapes: InputShapes, plain: frozenset[sympy.Symbol]) -> InputShapes:
    """`shapes`, in which those of the `plain` dimensions that count ids may be 0, and those that count runs may not."""
    counts: set[sympy.Symbol] = set()
    runs: set[sympy.Symbol] = set()
    for node in trace.program.graph.nodes:
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", None)
        if name in _JAGGED:
            values, *others = (argument(node, parameter) for parameter in _JAGGED[name])
            tensors = [each for given in others for each in (given if isinstance(given, list) else [given])]
            own = symbols_in(
                *(trace.size(size, shapes) for each in filter(is_tensor, tensors) for size in shape_of(each))
            )
            if own & shapes.hints.keys() and is_tensor(values):
                counts |= symbols_in(*(trace.size(size, shapes) for size in shape_of(values)[:1]))
                runs |= own & shapes.hints.keys()
    mistaken = {s for s in (counts - runs) & batch_symbols(shapes) if s in plain and shapes.bounds_of(s).least == 1}
    if not mistaken:
        return shapes
    batches = {dim for dim in shapes.batches if not symbols_in(shapes.sizes[dim]) & mistaken}
    batches |= {dim for dim, size in shapes.sizes.items() if symbols_in(size) and symbols_in(size) <= runs}
    bounds = {symbol: Bounds(0, shapes.bounds_of(symbol).most) for symbol in mistaken}
    bounds |= {symbol: Bounds(max(1, shapes.bounds_of(symbol).least), shapes.bounds_of(symbol).most) for symbol in runs}
    return dataclasses.replace(shapes, batches=frozenset(batches), bounds=shapes.bounds | bounds)
