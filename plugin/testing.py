"""For your own tests: snapshots of programs, and an assertion that it matches its model."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.export import ExportedProgram

import recexport
from recexport.ir.graph import Graph
from recexport.ir.nodes import weight_name
from recexport.ir.printing import graph_text
from recexport.passes.runner import watching
from recexport.runtime.compiled import CompiledProgram
from recexport.runtime.runnable import Runnable

__all__ = ["assert_matches", "snapshot"]


def snapshot(program: Runnable | ExportedProgram | Graph) -> str:
    """The graph as text for an expect test: one line for each input and each call, and none for size assertions.

    `relu#2: f32[s0, 8]` is the second relu, with its type and shape. `s0` is a size of an input, and `u0` one that
    depends on the data. Weights appear by name, and arguments at their defaults are left out. The text depends on
    neither the run nor the example's sizes.

    For a program that is compiled for the native engine, the text has the calls after fusion, in the order in which
    they run and under headings that say where: "constants", "region", "whole tensors" or "torch". It is the same on
    every CPU and for any number of threads.
    """
    if isinstance(program, CompiledProgram):
        with watching(program._settings.left_out):
            if text := program._executable.outline(program._graph.weights):
                return text
    if isinstance(program, ExportedProgram):
        held = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs if spec.target is not None}
        names = {node: held[node.name] for node in program.graph.nodes if node.name in held}
        return graph_text(program.graph_module, names, {**program.state_dict, **program.constants})
    graph = program._graph if isinstance(program, Runnable) else program
    if not isinstance(graph, Graph):
        raise TypeError(f"snapshot takes a Program or an ExportedProgram, not a {type(program).__name__}")
    names = {node: name for node in graph.placeholders if (name := weight_name(node))}
    return graph_text(graph.module, names, graph.weights)


def assert_matches(
    program: Callable[..., object],
    model: Callable[..., object],
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    batches: Iterable[Any] | None = None,
    top_k: int = 20,
    max_error: float | None = None,
) -> None:
    """`recexport.verify` as an assertion, whose message is the report."""
    __tracebackhide__ = True
    report = recexport.verify(
        program, model, args, kwargs, tolerance=tolerance, batches=batches, top_k=top_k, max_error=max_error
    )
    if not report:
        raise AssertionError(str(report))
