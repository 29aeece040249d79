"""From a model and one example to a graph and its schema."""

import contextlib
import inspect
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from recexport.batch.schema import Port, Schema, identifiers
from recexport.batch.sharing import keys_sharing_rows
from recexport.batch.tree import Leaf, Tree, describe, rebuild
from recexport.capture import refusals
from recexport.capture.diagnosis import Guard, explained, guard_here
from recexport.capture.scope import prepared_for_export, tracing
from recexport.capture.sizes import Sizes
from recexport.capture.substitution import Options, patched
from recexport.decomps import for_capture
from recexport.internals import expression_of, is_fake, on_each_guard, partial_graphs_unprinted, sizes_may_be_0
from recexport.ir.graph import Graph
from recexport.ir.nodes import Shape, value
from recexport.ops.errors import ExportError, InputError


class Call:
    """An example call: its tree, its tensors, and how to make it again with others."""

    def __init__(self, model: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
        named = [
            entry.name for entry in parameters if entry.kind in (entry.POSITIONAL_ONLY, entry.POSITIONAL_OR_KEYWORD)
        ]
        self.positional = named + [f"args_{index}" for index in range(len(named), len(args))]
        self._by_position = len(args)
        self.leaves: list[Leaf] = []
        self.tree = describe(dict(zip(self.positional, args)) | kwargs, self.leaves)
        self.leaves = [self._as_input(leaf) for leaf in self.leaves]
        self.names = identifiers(leaf.path for leaf in self.leaves)

    def _as_input(self, leaf: Leaf) -> Leaf:
        """An ordinary batch's lengths go in as [keys, batch], so that the batch size is a plain dimension."""
        if leaf.role == "lengths" and leaf.keys and "strides" not in self.fields(leaf):
            return leaf._replace(tensor=leaf.tensor.view(len(leaf.keys), -1))
        if leaf.role == "values" and not leaf.tensor.numel() and leaf.keys and leaf.tensor.is_floating_point():
            return leaf._replace(tensor=leaf.tensor.long())  # torch.tensor([]) is a float tensor
        return leaf

    def fields(self, leaf: Leaf) -> dict[str, int]:
        """Where the tensors of the jagged container that holds `leaf` are."""
        return {other.role: index for index, other in enumerate(self.leaves) if other.path[:-1] == leaf.path[:-1]}

    def arguments(self, tensors: list[Tensor]) -> tuple[list[object], dict[str, object]]:
        for index, leaf in enumerate(self.leaves):
            if leaf.role == "lengths":
                own = {role: tensors[at] for role, at in self.fields(leaf).items()}
                if "weights" in own and leaf.keys:
                    torch._check(own["weights"].shape[0] == own["values"].shape[0])
                lengths = own["lengths"] if leaf.keys else own["lengths"][None]
                keys = json.dumps(leaf.keys or [".".join(map(str, leaf.path[:-1]))])
                checked = torch.ops.recexport.checked_lengths(
                    own["values"], lengths, own.get("strides"), own.get("inverse"), keys
                )
                tensors[index] = checked if leaf.keys else checked[0]
        given = list(rebuild(self.tree, iter(tensors)).items())
        return [argument for _, argument in given[: self._by_position]], dict(given[self._by_position :])


class _Trace:
    """One attempt at tracing, with the guards and results that it records."""

    def __init__(self, model: Callable[..., object], call: Call, sizes: Sizes) -> None:
        self.model, self.call, self.sizes = model, call, sizes
        self.paths = {module: path for path, module in model.named_modules()} if isinstance(model, nn.Module) else {}
        self.guards: list[Guard] = []
        self.results: list[Leaf] = []
        self.result = Tree("constant")
        self.symbols: list[Shape] = []
        self.traced: list[Tensor] = []

    def call_model(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        self.traced, self.symbols = list(tensors), [tuple(map(expression_of, tensor.shape)) for tensor in tensors]
        self.sizes.assume_nonempty(tensors)
        with on_each_guard(tensors[0], lambda condition: self.guards.append(guard_here(condition, self.paths))):
            args, kwargs = self.call.arguments(list(tensors))
            self.results = []
            self.result = describe(self.model(*args, **kwargs), self.results)
        self.sizes.tie_batches(tensors, self.symbols, self.guards)
        return tuple(leaf.tensor for leaf in self.results)

    def run(self, enlarged: bool) -> Graph:
        call_model = self.call_model

        class Flat(nn.Module):
            def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
                return call_model(tensors)

        flat = Flat()
        flat.model = self.model  # type: ignore[assignment]
        with prepared_for_export(flat), explained(self.paths), _quiet(), sizes_may_be_0():
            example = self.sizes.placeholders(enlarged)
            program = torch.export.export(flat, example, dynamic_shapes=(tuple(self.sizes.dims),), strict=False)
            self.sizes.refuse_specialised(self.call.names, self.symbols, self.traced, self.guards)
            refusals.refuse_randomness(program)
            program = program.run_decompositions(for_capture())
            refusals.refuse_mutation(program)
            return Graph.from_exported(program)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence torch.export, which prints the partial graph on an error, and warns of what our errors say better."""
    logs = [
        logging.getLogger(name)
        for name in (
            "torch.fx.experimental.symbolic_shapes",
            "torch._subclasses.fake_tensor",
            "torch.fx._symbolic_trace",
        )
    ]
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning)
        for log in logs:
            undo.enter_context(patched(log, "disabled", True))
        undo.enter_context(partial_graphs_unprinted())
        yield


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _first_trace(model: Callable[..., object], call: Call, overrides: dict[str, object]) -> tuple[Graph, _Trace]:
    varying, broadcast = Sizes(call.leaves, overrides), Sizes(call.leaves, overrides, broadcast=True)
    attempts = [(varying, True)]
    # Enlarging keeps proportions between sizes, but not such relations as offsets being one longer.
    if [tensor.shape for tensor in varying.placeholders(True)] != [leaf.tensor.shape for leaf in call.leaves]:
        attempts.append((varying, False))
    if broadcast.dims != varying.dims:
        attempts.append((broadcast, True))
    for sizes, enlarged in attempts[:-1]:
        with contextlib.suppress(ExportError):
            return (trace := _Trace(model, call, sizes)).run(enlarged), trace
    sizes, enlarged = attempts[-1]
    return (trace := _Trace(model, call, sizes)).run(enlarged), trace


def capture(
    model: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    options: Options,
    dynamic_shapes: Any,
) -> tuple[Graph, Schema]:
    try:
        call = Call(model, args, kwargs)
    except (InputError, RuntimeError) as error:
        raise (
            error if isinstance(error, ExportError) else ExportError(f"the example is not a valid batch: {error}")
        ) from None
    if not call.leaves:
        raise ExportError("the example holds no tensor")
    refusals.refuse_meta_weights(model)
    overrides = dynamic_shapes if isinstance(dynamic_shapes, dict) else dict(zip(call.tree.names, dynamic_shapes or ()))

    with tracing(options), torch.no_grad():
        graph, trace = _first_trace(model, call, overrides)
    sizes = trace.sizes
    refusals.refuse_unlowered(graph)
    graph.rename(graph.inputs, call.names)

    traced = [value(node) for node in graph.inputs]
    symbols = sizes.describe(call.names, traced, graph.ranges)

    def ports(names: list[str], leaves: list[Leaf], tensors: list[Tensor]) -> list[Port]:
        return [
            Port(name, _dtype_name(tensor), symbols.shape(tensor), leaf.role, list(leaf.keys))
            for name, leaf, tensor in zip(names, leaves, tensors)
        ]

    results = [value(node) for node in graph.results]
    result_names = identifiers((("output", *leaf.path) for leaf in trace.results), call.names)
    return graph, Schema(
        inputs=ports(call.names, call.leaves, traced),
        outputs=ports(result_names, trace.results, results),
        sizes=symbols.bounds,
        arguments=call.tree,
        positional=call.positional,
        result=trace.result,
        on_bad_id=options.on_bad_id,
        expand_sequences=options.expand_sequences,
        shared_rows={
            name: keys_sharing_rows(leaf.tensor)
            for name, leaf in zip(call.names, call.leaves)
            if leaf.role == "inverse" and not is_fake(leaf.tensor)
        },
    )
