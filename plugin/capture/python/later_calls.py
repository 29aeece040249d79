"""Whether a model that leaves state behind computes in its later calls what it does in its first."""

import itertools

import torch
from torch import Tensor

from recexport.batch.tree import Leaf, Tree
from recexport.capture.errors.refusals import draws_in
from recexport.capture.python.branches import Captured
from recexport.capture.python.constants import refusing_tensor_counters
from recexport.capture.python.counters import later_counts
from recexport.capture.tracing.call import ModelCall
from recexport.capture.tracing.tracer import Trace
from recexport.ir.equivalence import Comparison
from recexport.ir.source import locate_node
from recexport.ops.errors import ExportError


def refuse_state(call: ModelCall, captured: Captured) -> None:
    """Trace several calls in a row, and refuse the model if any gives another graph than `captured`."""
    later, calls = Trace(call.model, captured.shapes), 0

    def call_again(tensors: list[Tensor], results: list[Leaf]) -> Tree:
        nonlocal calls
        call(list(map(torch.empty_like, tensors)), [])
        after_one, calls = later.attributes.renewed(), 2
        with refusing_tensor_counters(after_one):
            call([tensor.clone() for tensor in tensors], results)
        for _ in later_counts(after_one.counts()):
            call([tensor.clone() for tensor in tensors], results)
            calls += 1
        return Tree("constant")

    def refusal(where: str | None) -> ExportError:
        names = ", ".join(captured.trace.changed[:4])
        return ExportError(
            f"each call leaves state in the model's {names}, and a later call reads it, so a program would be right "
            "for one call only",
            where=where,
            hint="pass the state in as an argument and return the new one, or reset it at the start of forward; "
            'or use torch.compile(model, backend="recexport")',
        )

    try:
        graph = later.run(call_again, [leaf.tensor for leaf in call.leaves]).graph(later.shapes)
    except ExportError as error:
        raise refusal(error._where) from None
    draws = draws_in(captured.trace.program)
    if len(draws_in(later.program)) < calls * len(draws):  # eager keeps a draw, which the program would repeat
        raise refusal(locate_node(draws[0]))
    comparison = Comparison(captured.graph, captured.size, graph, lambda size: later.size(size, later.shapes))
    pairs = list(zip(itertools.cycle(captured.graph.results), graph.results))
    misshapen = next((pair for pair in pairs if not comparison.has_same_shape(*pair)), None)
    if found := misshapen or comparison.first_difference(pairs):
        users = [node for each in reversed(found) for node in (each, *each.users)]
        raise refusal(next(filter(None, map(locate_node, users)), None))
