"""When a call fails, whether the batch is at fault, and how to say so. Only a failed call pays for this."""

import re

import torch
from torch import Tensor, fx

from recexport.backends.devices import on_host
from recexport.backends.split.indices import index_range, indices_of
from recexport.batch.schema import Schema, jagged_inputs
from recexport.ir.graph import ASSERTIONS, Graph
from recexport.ir.nodes import is_call, is_tensor, value
from recexport.ir.source import locate_node
from recexport.ops.checks import BAD_BATCH, DOES_NOT_FIT, check_jagged, first_true
from recexport.ops.errors import InputError
from recexport.ops.lookup import bad_id
from recexport.ops.segments import ids_per_key

# What torch says of an index out of range, and of a size that breaks what the trace took from the model's shapes.
_ABOUT_THE_BATCH = re.compile(
    r"Runtime assertion failed|out of (range|bounds)|Expected .* to be .* but received|Class values must be"
    r"|Expected sequence length|Expected reduction dim|cannot reshape tensor of 0"
)


def _check_against_schema(schema: Schema, flat: list[Tensor]) -> None:
    """Check a batch against the schema. A portable graph's own assertions cannot name a feature or a value."""
    containers = {places["values"]: places for places in jagged_inputs(schema.inputs)}
    for index, port in enumerate(schema.inputs):
        keys, runs = port.keys or [port.name], [flat[index].flatten()]
        if index in containers:
            fields = {role: flat[at] for role, at in containers[index].items()}
            lengths, strides = fields["lengths"] if port.keys else fields["lengths"][None], fields.get("strides")
            check_jagged(keys, flat[index], lengths, strides, fields.get("inverse"))
            runs = flat[index].split(ids_per_key(lengths, strides).tolist())
        for key, ids in zip(keys, runs):
            limit = port.id_limits.get(key) if schema.on_bad_id == "raise" else None
            if limit is not None and (at := first_true((ids < 0) | (ids.long() >= limit))) is not None:
                raise bad_id(key, "its table", limit, at, int(ids[at]))


class _Replay(fx.Interpreter):
    """Runs a graph, and knows the node that it has reached. No operator meets a bad index."""

    reached: fx.Node | None = None

    def run_node(self, n: fx.Node) -> object:
        self.reached, self.extra_traceback = n, False
        for dim, index in indices_of(n):
            least, size = index_range(n, dim, lambda each: self.env[each] if isinstance(each, fx.Node) else each)
            numbers = self.env[index].flatten().long()  # type: ignore[union-attr]
            if (at := first_true((numbers < least) | (numbers >= size))) is not None:
                raise IndexError(f"index {int(numbers[at])} is out of bounds for dimension {dim} with size {size}")
        return super().run_node(n)


def blame(graph: Graph, schema: Schema, flat: list[Tensor], error: Exception) -> InputError | None:
    """The error to raise for a batch that made a program raise `error`, or None if the batch is not to blame."""
    if isinstance(error, torch.OutOfMemoryError):
        return None
    # On the CPU, where a failure is an exception. On a GPU it would end the process's CUDA context.
    flat, replay = [tensor.cpu() for tensor in flat], None
    is_on_a_gpu = not all(value(node).is_cpu for node in graph.placeholders if is_tensor(node))
    try:
        if is_on_a_gpu or not any(graph.lookups()):  # most bad batches then need no copy of the weights
            _check_against_schema(schema, flat)
        graph = on_host(graph) if is_on_a_gpu else graph
        replay = _Replay(graph.module)
        with torch.no_grad():
            replay.run(*graph.held(), *flat)
    except InputError as precise:
        return precise
    except Exception as plain:
        said = str(plain).strip().partition("\n")[0]
        node = replay.reached if replay else None
        where = f"\n  Where: {place}" if node and (place := locate_node(node)) else ""
        if BAD_BATCH in said:
            return InputError(said.partition(BAD_BATCH)[2] + where)
        if is_call(node, *ASSERTIONS) or _ABOUT_THE_BATCH.search(said):
            return InputError(DOES_NOT_FIT + said + where)
        error.__cause__ = error.__cause__ or plain  # a compiled library may not say what failed
    return None
