"""From a model and one example to a graph and its schema."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recexport.batch.schema import Port, Schema, dtype_name, identifiers
from recexport.batch.sharing import keys_sharing_rows
from recexport.batch.tree import Leaf
from recexport.capture.errors import refusals
from recexport.capture.python.watch import watch_traces
from recexport.capture.sizes.given import first_shapes
from recexport.capture.sizes.names import SizeNames
from recexport.capture.sizes.narrowing import narrowing_notes
from recexport.capture.sizes.shapes import InputShapes
from recexport.capture.sizes.squeezes import squeeze_notes
from recexport.capture.tracing.call import ModelCall
from recexport.capture.tracing.scope import tracing
from recexport.capture.tracing.search import Search
from recexport.capture.tracing.substitution import Options, substituted_in_export
from recexport.internals import is_fake
from recexport.ir.graph import Graph
from recexport.ir.nodes import value
from recexport.ops.errors import ExportError, InputError


def capture(
    model: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    options: Options,
    dynamic_shapes: Any,
) -> tuple[Graph, Schema]:
    refusals.refuse_untraceable_modules(model)
    try:
        call = ModelCall(model, args, kwargs)
    except (InputError, RuntimeError) as error:
        raise (
            error if isinstance(error, ExportError) else ExportError(f"the example is not a valid batch: {error}")
        ) from None
    if not call.leaves:
        raise ExportError("the example holds no tensor")
    refusals.refuse_meta_weights(model)
    with watch_traces(model) as watch:
        graph, schema, shapes = _captured(call, first_shapes(call, dynamic_shapes), options)
    schema.narrowed = narrowing_notes(shapes) + squeeze_notes(graph)
    watch.confirm_handlers(call.eagerly)
    return graph, schema


def _captured(call: ModelCall, shapes: InputShapes, options: Options) -> tuple[Graph, Schema, InputShapes]:
    search = Search(call)
    try:
        return _graph_and_schema(call, search, shapes, options)
    except ExportError as error:
        failure = error
    for narrower in search.fallbacks(shapes):
        try:
            return _graph_and_schema(call, Search(call), narrower, options)
        except ExportError as error:
            failure = failure if narrower.narrowed else error
    raise failure


def _graph_and_schema(
    call: ModelCall, search: Search, shapes: InputShapes, options: Options
) -> tuple[Graph, Schema, InputShapes]:
    # Inference mode is left first, since the substitutes make it do nothing.
    with torch.inference_mode(False), tracing(options), substituted_in_export(), torch.no_grad():
        try:
            captured = search.for_example(shapes)
        except ExportError as error:
            error.__class__ = ExportError  # its subclasses only steer the search
            raise
    graph, trace = captured.graph, captured.trace
    refusals.refuse_unlowered(graph)
    graph.rename(graph.inputs, call.names)

    traced = [value(node) for node in graph.inputs]
    symbols = SizeNames(captured.size)
    symbols.add_inputs(call.names, captured.shapes)

    def ports(names: list[str], leaves: list[Leaf], tensors: list[Tensor]) -> list[Port]:
        return [
            Port(name, dtype_name(tensor.dtype), symbols.shape(tensor), leaf.role, list(leaf.keys))
            for name, leaf, tensor in zip(names, leaves, tensors)
        ]

    results = [value(node) for node in graph.results]
    result_names = identifiers((("output", *leaf.path) for leaf in trace.results), call.names)
    schema = Schema(
        inputs=ports(call.names, call.leaves, traced),
        outputs=ports(result_names, trace.results, results),
        sizes=symbols.bounds,
        arguments=call.arguments(),
        positional=call.positional,
        result=trace.result,
        on_bad_id=options.on_bad_id,
        expand_sequences=options.expand_sequences,
        shared_rows={
            name: keys_sharing_rows(leaf.tensor)
            for name, leaf in zip(call.names, call.leaves)
            if leaf.role == "inverse" and not is_fake(leaf.tensor)
        },
        derived=symbols.derived,
        conditions=symbols.conditions,
        origins=symbols.origins,
    )
    return graph, schema, captured.shapes
