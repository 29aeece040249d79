"""`torch.cond`, as a call that holds the calls of both branches."""

import torch
from torch import fx

from recexport.backends.native.fuse.stage import fuse
from recexport.backends.native.lower.calls import add_steps
from recexport.backends.native.lower.tensors.writer import NoKernel, Strided, Writer, computes
from recexport.backends.native.plan.checks import Expression, expression, left_to_torch
from recexport.backends.native.plan.views import Fields
from recexport.backends.native.schedule.order import Schedule
from recexport.internals import expression_of
from recexport.ir.graph import Graph, copied
from recexport.ir.nodes import is_tensor, value, weight_name


def _condition(writer: Writer, node: fx.Node) -> Expression:
    if is_tensor(predicate := node.args[0]):
        return {"element_of": writer.value(writer.cast(writer.view(predicate), torch.bool))}
    if isinstance(predicate, fx.Node) and left_to_torch(predicate):
        raise NoKernel("its condition is not arithmetic on sizes")
    return expression(writer.function, predicate)


def _calls(outer: Writer, module: fx.GraphModule, operands: list[int | str], results: list[int]) -> list[Fields]:
    """An operand is the number of a value, or the name of a weight."""
    function, graph = outer.function, Graph(copied(module), dict(outer.function.constants.weights))
    for node, given in zip(graph.placeholders, operands, strict=True):
        if isinstance(given, str):
            node.meta["weight"] = given
        else:
            node.meta.pop("weight", None)
            function.alias(node, given)
    if graph.inputs:
        graph.prune()
        fuse(graph, {})
    if not (schedule := Schedule(graph, may_be_whole=True, tensorwise=True, is_branch=True)).is_whole:
        raise NoKernel("a branch needs torch")
    around, function.calls = function.calls, []
    (writer := outer.for_a_branch(schedule.rows.constants)).learn_sizes(graph.inputs)
    add_steps(writer, schedule, schedule.order)
    for result, number in zip(graph.results, results, strict=True):
        view = writer.view(result)
        writer.map("copy", view.dtype, view.dtype, view.shape, view)
        function.calls[-1]["value"] = number
    calls, function.calls = function.calls, around
    return calls


@computes(torch.ops.higher_order.cond)
def branch(writer: Writer, node: fx.Node) -> list[Strided]:
    (_, *bodies, given), owner = node.args, node.graph.owning_module
    assert isinstance(given, list | tuple) and owner is not None
    if not all(isinstance(each, torch.Tensor) for each in value(node)):
        raise NoKernel("it gives a number")
    holds, operands = _condition(writer, node), [weight_name(each) or writer.value(writer.view(each)) for each in given]
    results = [
        Strided.whole("value", writer.function.define(), each.dtype, tuple(map(expression_of, each.shape)))
        for each in value(node)
    ]
    then, otherwise = (
        _calls(writer, getattr(owner, str(body.target)), operands, [each.number for each in results])  # type: ignore[union-attr]
        for body in bodies
    )
    writer.function.calls.append({"call": "branch", "holds": holds, "then": then, "otherwise": otherwise})
    writer.learn_shapes(results)
    return results
