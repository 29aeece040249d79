"""Whether a model that is given a variable batch may see each key's own bags, or must see one for each sample.

A model that was written for ordinary batches takes bag i for sample i's, whatever the inverse indices say. So it is
traced on the expanded batch, unless its trace on the stored bags shows one of these:

- Stored bags reach its results only through the inverse indices, as in a pooled lookup.
- It only rearranges the batch's fields, and returns them.
- It was written for variable batches: it pads one, or takes another input with a row for each stored bag.
- It has a sequence lookup, which returns each key's own bags, and never needs a key's rows to be the batch's samples,
  or to line up with another key's rows.
"""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from recexport.batch.schema import Schema, jagged_inputs
from recexport.batch.tree import Leaf
from recexport.capture.distributed.collections import has_sharded_sequences
from recexport.capture.sizes.shapes import symbols_in
from recexport.capture.tracing.call import ModelCall
from recexport.capture.tracing.substitution import Options
from recexport.capture.tracing.trace import capture
from recexport.internals import expression_of
from recexport.ir.graph import ASSERTIONS, Graph
from recexport.ir.nodes import (
    ancestors,
    argument,
    dtype_of,
    is_call,
    is_number,
    is_tensor,
    is_view,
    operand,
    shape_of,
    value,
    weight_name,
)
from recexport.ops.errors import ExportError, InputError
from recexport.ops.segments import ids_per_key
from recexport.ops.tables.layout import parse

aten, ops = torch.ops.aten, torch.ops.recexport
_BAGS = ("values", "weights", "lengths")
_CUT_BY_KEY = (ops.sequence_lookup.default, ops.split_by_lengths.default, ops.segment_index.default)
_IN_REARRANGING = (
    aten.index_select.default,
    aten.cat.default,
    aten.clone.default,
    aten.clamp.default,
    operator.getitem,
)
# The operators that gather, and the argument that says from where.
_GATHERS = {
    aten.index_select.default: "index",
    aten.gather.default: "index",
    aten.take.default: "index",
    aten.index.Tensor: "indices",
    aten.embedding.default: "indices",
    ops.segment_index.default: "indices",
    ops.pooled_lookup.default: "inverse",
    ops.key_lengths.default: "inverse",
    ops.expand_vbe.default: "inverse",
}


def _inputs(graph: Graph, schema: Schema, *roles: str) -> set[fx.Node]:
    """These fields of the batches that have inverse indices."""
    variable = [port.keys for port in schema.inputs if port.role == "inverse"]
    return {node for node, port in zip(graph.inputs, schema.inputs) if port.role in roles and port.keys in variable}


def _by_stored_bag(graph: Graph, schema: Schema) -> set[fx.Node]:
    """The nodes that are computed from stored bags, and have not been gathered by the inverse indices since."""
    stored, by_inverse = _inputs(graph, schema, *_BAGS), _inputs(graph, schema, "inverse")
    for node in graph.nodes:
        sources = node.all_input_nodes
        if is_call(node, ops.checked_lengths.default):
            sources = [operand(node, "lengths")]
        elif node.target in _GATHERS:
            index = [each for each in tree_leaves(argument(node, _GATHERS[node.target])) if each is not None]
            sources = index if by_inverse.intersection(index) else sources
        if by_inverse.intersection(sources) and not is_call(node, aten.sym_size.int):
            by_inverse.add(node)
        if stored.intersection(sources):
            stored.add(node)
    return stored


def _computes(node: fx.Node) -> bool:
    """Whether a node does more than `split`, `permute` or `concat` do. These count integers, and only move floats."""
    if node.op != "call_function" or is_call(node, *_IN_REARRANGING) or is_view(node):
        return False
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_float = is_tensor(node) and dtype_of(node).is_floating_point
    return is_pointwise or is_float or is_call(node, ops.to_padded.default)


def _only_rearranges(graph: Graph, schema: Schema) -> bool:
    read = {node for result in graph.results for node in ancestors(result)}
    batches = _inputs(graph, schema, *_BAGS, "strides", "inverse")
    others = [node for node in graph.placeholders if node in read - batches]
    if any(weight_name(node) is None or dtype_of(node).is_floating_point for node in others):
        return False
    return not any(map(_computes, read))


def _ties_to_other_inputs(graph: Graph, schema: Schema, stored: set[fx.Node], example: list[Tensor]) -> set[bool]:
    """For each other input's size that the trace has tied to a size of stored bags, whether it is the batch size."""
    fields = _inputs(graph, schema, *_BAGS)
    parts = [part for node in graph.calls(*_CUT_BY_KEY) if node in stored for part in tree_leaves(value(node))]
    tied = symbols_in(*(expression_of(tensor.shape[0]) for tensor in (*parts, *map(value, fields))))
    batches = {tensor.shape[1] for tensor, port in zip(example, schema.inputs) if port.role == "inverse"}
    return {
        number in batches
        for node, tensor in zip(graph.inputs, example)
        for size, number in zip(shape_of(node), tensor.shape)
        if node not in fields and not set(symbols_in(size)).isdisjoint(tied)
    }


def _probe(graph: Graph, schema: Schema, example: list[Tensor]) -> dict[fx.Node, Tensor]:
    """The variable batches, with one id in each bag and another number of bags for each key: a size names its key."""
    fields, counts, inputs = {}, itertools.count(2), graph.inputs
    for places in jagged_inputs(schema.inputs):
        if "inverse" in places:
            strides = [next(counts) for _ in schema.inputs[places["values"]].keys]
            ones = torch.ones(sum(strides))
            made = {"values": torch.zeros_like(ones), "weights": ones, "lengths": ones}
            made |= {"strides": torch.tensor(strides), "inverse": torch.zeros(example[places["inverse"]].shape)}
            for role, at in places.items():
                fields[inputs[at]] = made[role].to(example[at].device, example[at].dtype)
    return fields


class _WithoutTables(fx.Interpreter):
    """Gives a sequence lookup zeros of the right size, since its tables may have no values yet."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is not ops.sequence_lookup.default:
            return super().call_function(target, args, kwargs)
        _, layout, ids, lengths, strides = args
        parsed, counts = parse(layout), ids_per_key(lengths, strides).tolist()
        return [ids.new_zeros(counts[f.key], dim, dtype=parsed.dtype) for f, dim in zip(parsed.features, parsed.dims)]


def _ties_keys(graph: Graph, schema: Schema, example: list[Tensor]) -> bool:
    """Whether the trace requires two keys' numbers of bags or of ids to agree, as combining them row by row does.

    Sizes of one key are tied too, such as those of its ids and its embeddings. `permute`, `split` and `concat` hide
    which key a size belongs to, so the sizes are computed for a probe.
    """
    claims = [operand(node) for node in graph.calls(aten._assert_scalar.default) if isinstance(node.args[0], fx.Node)]
    weights = {node: graph.weights[name] for node in graph.placeholders if (name := weight_name(node)) is not None}
    interpreter = _WithoutTables(graph.module)
    known = interpreter.env = {**weights, **_probe(graph, schema, example)}
    for claim in claims:
        symbols = symbols_in(expression_of(value(claim)))
        if len(symbols) < 2 or any(node.op == "placeholder" for node in ancestors(claim) - known.keys()):
            continue
        needed = sorted(ancestors(claim))
        try:
            with torch.no_grad():
                known.update((node, interpreter.run_node(node)) for node in needed if node not in known)
        except (InputError, RuntimeError, IndexError):
            return True  # the sizes may be two keys', and a row for each sample is right in either case
        sizes = {known[node] for node in needed if is_number(node) and expression_of(value(node)) in symbols}
        if not known[claim] and len(sizes) > 1:
            return True
    return False


def _has_sequences(graph: Graph) -> bool:
    return any(argument(node, "strides") is not None for node in graph.calls(ops.sequence_lookup.default))


def _misreads_stored_bags(graph: Graph, schema: Schema, example: list[Tensor]) -> bool:
    stored = _by_stored_bag(graph, schema)
    if stored.isdisjoint(graph.results) or any(graph.calls(ops.pad_vbe.default)) or _only_rearranges(graph, schema):
        return False
    tied_to_batch = _ties_to_other_inputs(graph, schema, stored, example)
    if tied_to_batch:
        return any(tied_to_batch)
    return not _has_sequences(graph) or _ties_keys(graph, schema, example)


def _drop_unread_expansions(graph: Graph) -> None:
    """torch asserts that the size of each is not negative, which would keep it in the graph."""
    for node in reversed(list(graph.calls(ops.segment_index.default))):
        claims = [claim for size in node.users for claim in size.users]
        if all(is_call(user, aten.sym_size.int) for user in node.users) and all(map(_says_not_negative, claims)):
            for assertion in [user for claim in claims for user in (claim, *claim.users) if is_call(user, *ASSERTIONS)]:
                graph.module.graph.erase_node(assertion)
    graph.prune()


def _says_not_negative(node: fx.Node) -> bool:
    return is_call(node, aten.sym_constrain_range_for_size.default) or (
        is_call(node, operator.ge) and node.args[1:] == (0,)
    )


def capture_by_sample(
    model: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object], options: Options, shapes: Any
) -> tuple[Graph, Schema]:
    """`capture`, on the expanded batch if the model needs that. The schema's `expand_sequences` then says so."""

    def expanded() -> tuple[Graph, Schema]:
        graph, schema = capture(model, args, kwargs, dataclasses.replace(options, expand_sequences=True), shapes)
        _drop_unread_expansions(graph)
        return graph, schema

    def example() -> list[Leaf]:
        return ModelCall(model, args, kwargs).leaves

    def is_variable() -> bool:
        with contextlib.suppress(ExportError, InputError, RuntimeError):  # `capture` says what is wrong with it
            return any(leaf.role == "inverse" for leaf in example())
        return False

    if options.expand_sequences or (has_sharded_sequences(model) and is_variable()):
        return expanded()
    try:
        graph, schema = capture(model, args, kwargs, options, shapes)
    except ExportError:
        # Stored lengths do not have the shape that the model expects, as in `lengths().view(keys, -1)`.
        with contextlib.suppress(ExportError):
            if is_variable() and not _has_sequences((found := expanded())[0]):
                return found
        raise
    if _inputs(graph, schema, "inverse") and _misreads_stored_bags(graph, schema, [leaf.tensor for leaf in example()]):
        return expanded()
    return graph, schema
