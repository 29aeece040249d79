"""torch's `while_loop`, `scan` and `map`, each as a call that repeats the calls of its body."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from recexport.backends.native.branches import body_calls, scheduled_body
from recexport.backends.native.lower.tensors.writer import NoKernel, Strided, Writer, computes
from recexport.backends.native.plan import calls
from recexport.backends.native.plan.expressions import applied, element_of
from recexport.internals import expression_of
from recexport.ir.graph import copied
from recexport.ir.nodes import value, weight_name
from recexport.ops.lookup import LOOKUPS
from recexport.ops.quantized_bags import ROW_FORMATS

higher_order, ops = torch.ops.higher_order, torch.ops.recexport
_READ_BAGS = {*LOOKUPS, *ROW_FORMATS, ops.checked_lengths.default, ops.key_lengths.default} - {ops.row_lookup.default}
Views = list[Strided]


def _results(writer: Writer, fakes: Sequence[Any]) -> Views:
    if not all(isinstance(each, torch.Tensor) for each in fakes):
        raise NoKernel("it carries a number")
    return [writer.define(each.dtype, tuple(map(expression_of, each.shape))) for each in fakes]


def _like(writer: Writer, views: Views) -> Views:
    return [writer.define(each.dtype, each.shape) for each in views]


def _returning_a_tuple(module: fx.GraphModule) -> fx.GraphModule:
    """A loop's condition returns its one tensor bare."""
    output = (module := copied(module)).graph.output_node()
    output.args = (tuple(tree_leaves(output.args)),)
    return module


def _subgraph(writer: Writer, node: fx.Node, at: int, captured: Sequence[Any]) -> Callable[[Views, Views], None]:
    """A function that adds the calls of the graph in this argument of `node`, for these operands and results."""
    args: Any = node.args
    module, function = getattr(node.graph.owning_module, args[at].target), writer.function
    if any(each.target in _READ_BAGS for inner in module.modules() for each in inner.graph.nodes):
        raise NoKernel("its body reads a jagged batch, which the library indexes only once for each request")
    others = [weight_name(each) or writer.value(writer.view(each)) for each in captured]

    def add(operands: Views, results: Views) -> None:
        given = [*map(writer.value, operands), *others]
        schedules = node.meta.setdefault("schedules", {})  # a node is lowered once to see if it can be, and then again
        if at not in schedules:
            schedules[at] = scheduled_body(_returning_a_tuple(module), given, function.constants.weights)
        added = body_calls(writer, schedules[at], [each for each in given if isinstance(each, int)], results)
        function.calls += added

    return add


def _repeat(
    writer: Writer, holds: calls.Expression, state: Views, first: Views, stacked: Views, step: Callable[[], Views]
) -> None:
    """While `holds`, make the calls that `step` adds. It returns the next state, then a row of each of `stacked`."""
    function, firsts = writer.function, list(map(writer.value, first))
    results = [calls.Result(each.number, each.dtype, list(map(writer.size, each.shape))) for each in stacked]
    around, function.calls, start = function.calls, [], function.define()
    try:
        found, body = list(map(writer.value, step())), function.calls
    finally:
        function.calls = around
    carried = [calls.Carried(each.number, *ends) for each, *ends in zip(state, firsts, found)]
    parts = [calls.Stacked(*pair) for pair in zip(results, found[len(state) :], strict=True)]
    writer.emit(calls.LoopCall(holds, body, carried, parts, list(range(start, function.define()))), *state, *stacked)


@computes(higher_order.while_loop)
def while_loop(writer: Writer, node: fx.Node) -> Views:
    """The condition is computed before the loop and at the end of its body, and carried like the state."""
    args: Any = node.args
    test, body = (_subgraph(writer, node, at, args[3]) for at in (0, 1))
    first, state = [writer.dense(writer.view(each)) for each in args[2]], _results(writer, value(node))
    goes_on, starts = (writer.define(torch.bool, ()) for _ in range(2))
    test(first, [starts])

    def step() -> Views:
        *following, holds = found = _like(writer, [*state, goes_on])
        body(state, following)
        test(following, [holds])
        return found

    _repeat(writer, element_of(goes_on.number), [*state, goes_on], [*first, starts], [], step)
    return state


@computes(higher_order.scan, higher_order.map_impl)
def scan(writer: Writer, node: fx.Node) -> Views:
    """`map` is a scan with no state."""
    args: Any = node.args[1:]
    first, sequences, captured = args if node.target is higher_order.scan else ([], *args)
    body, sequences = _subgraph(writer, node, 0, captured), list(map(writer.view, sequences))
    results, index = _results(writer, value(node)), writer.define(torch.int64, ())
    state, stacked, at = results[: len(first)], results[len(first) :], writer.number_in(index)

    def step() -> Views:
        rows = [each.restrided(each.shape[1:], each.strides[1:], at * each.strides[0]) for each in sequences]
        found = [*_like(writer, state), *(writer.define(each.dtype, each.shape[1:]) for each in stacked)]
        body([*state, *rows], found)
        return [writer.arange((), at + 1), *found]

    holds = applied("lt", writer.size(at), writer.size(sequences[0].shape[0]))
    _repeat(writer, holds, [index, *state], [writer.view(0), *map(writer.view, first)], stacked, step)
    return results
