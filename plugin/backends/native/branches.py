"""`torch.cond`, as a call that holds the calls of both branches. Each branch goes through all the stages."""

import torch
from torch import fx

from recexport.backends.native.fuse.fallback import schedule_with_fallback
from recexport.backends.native.fuse.stage import fuse
from recexport.backends.native.lower.segments import write_steps
from recexport.backends.native.lower.tensors.writer import NoKernel, Strided, Writer, computes
from recexport.backends.native.plan import calls
from recexport.backends.native.plan.checks import expression, left_to_torch
from recexport.backends.native.plan.views import Fields
from recexport.backends.native.schedule.placement import Schedule
from recexport.backends.native.schedule.report import cause_of
from recexport.internals import expression_of
from recexport.ir.graph import Graph, copied
from recexport.ir.nodes import is_tensor, value, weight_name


def _condition(writer: Writer, node: fx.Node) -> calls.Expression:
    if is_tensor(predicate := node.args[0]):
        return {"element_of": writer.value(writer.cast(writer.view(predicate), torch.bool))}
    if isinstance(predicate, fx.Node) and left_to_torch(predicate):
        raise NoKernel("its condition is not arithmetic on sizes")
    return expression(writer.function, predicate)


def scheduled_body(module: fx.GraphModule, operands: list[int | str], weights: dict[str, torch.Tensor]) -> Schedule:
    """Fuse and schedule a copy of a branch or a loop's body. A string among the operands names a weight."""
    graph = Graph(copied(module), dict(weights))
    for node, given in zip(graph.placeholders, operands, strict=True):
        node.meta.pop("weight", None)
        if isinstance(given, str):
            node.meta["weight"] = given
    if graph.inputs:
        graph.prune()
        fuse(graph, {})
    return schedule_with_fallback(graph, {})


def body_calls(outer: Writer, schedule: Schedule, inputs: list[int], results: list[Strided]) -> list[Fields]:
    """The calls of a scheduled body, which read these values and define these results."""
    function, (segment,) = outer.function, schedule.segments
    for node, number in zip(segment.inputs, inputs, strict=True):
        function.alias(node, number)
    writer, around, function.calls = outer.for_a_branch(segment.rows.constants), function.calls, []
    try:
        write_steps(writer, segment)
        for node, result in zip(segment.outputs, results, strict=True):
            view = writer.view(node)
            writer.map("copy", view.dtype, view.dtype, view.shape, view)
            function.calls[-1]["value"] = result.number
        return function.calls
    except NoKernel as why:
        raise NoKernel(f"a branch has {cause_of(schedule.obstacles)}" if schedule.obstacles else why) from None
    finally:
        function.calls = around


@computes(torch.ops.higher_order.cond)
def branch(writer: Writer, node: fx.Node) -> list[Strided]:
    (_, *bodies, given), owner = node.args, node.graph.owning_module
    assert isinstance(given, list | tuple) and owner is not None
    if not all(isinstance(each, torch.Tensor) for each in value(node)):
        raise NoKernel("it gives a number")
    # An operand is the name of a weight, or the number of a value.
    holds, operands = _condition(writer, node), [weight_name(each) or writer.value(writer.view(each)) for each in given]
    if "schedules" not in node.meta:  # this runs twice: to see whether the node can be lowered, and to lower it
        modules = (getattr(owner, str(body.target)) for body in bodies)  # type: ignore[union-attr]
        node.meta["schedules"] = [scheduled_body(each, operands, writer.function.constants.weights) for each in modules]
    results = [writer.define(each.dtype, tuple(map(expression_of, each.shape))) for each in value(node)]
    inputs = [each for each in operands if isinstance(each, int)]
    then, otherwise = (body_calls(writer, schedule, inputs, results) for schedule in node.meta["schedules"])
    writer.emit(calls.Branch(holds, then, otherwise), *results)
    return results
