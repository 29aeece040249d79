"""Writing a sequence of regions and other nodes as the calls of one function, and finding those that have no call."""

import math
import operator
from dataclasses import dataclass

from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from recexport.backends.native.lower.tensors.writer import OPERATORS, NoKernel, Writer
from recexport.backends.native.lower.tiles.region import RegionWriter
from recexport.backends.native.lower.tiles.registry import lower_node
from recexport.backends.native.plan.checks import SIZE_ASSERTIONS, add_assertion, left_to_torch
from recexport.backends.native.plan.constants import Constants
from recexport.backends.native.plan.function import Function
from recexport.backends.native.plan.tables import Tables
from recexport.batch.schema import dtype_name
from recexport.ir.builder import binds_a_size
from recexport.ir.faults import recover
from recexport.ir.nodes import is_call, is_number, is_tensor, value
from recexport.ir.partition import Region
from recexport.ir.printing import label_of, operator_name
from recexport.ir.rows import Rowwise
from recexport.ops.native.library import MAX_RANK
from recexport.ops.native.tensors import CODES


@dataclass(eq=False)
class Segment:
    """What one function of a plan computes: a whole program, or a part between operators that torch runs."""

    inputs: list[fx.Node]
    steps: list[Region | fx.Node]  # each after what it reads
    outputs: list[fx.Node]
    rows: Rowwise


class RegionFailed(NoKernel):
    """The lowering of `node` in a region has met an internal error."""

    def __init__(self, node: fx.Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


def is_size_arithmetic(node: fx.Node) -> bool:
    """Whether a node needs no call: it checks sizes, or gives a number that is written out where it is used."""
    is_derived = is_number(node) and node.target not in OPERATORS and not binds_a_size(node)
    return is_derived or is_call(node, *SIZE_ASSERTIONS)


def why_not_held(node: fx.Node, most_dimensions: float = MAX_RANK) -> str | None:
    """Why the library cannot hold a node's tensors, or None."""
    for tensor in tree_leaves(value(node)):
        if isinstance(tensor, Tensor) and not tensor.is_cpu:
            return "a tensor is not on the CPU"
        if isinstance(tensor, Tensor) and (tensor.dtype not in CODES or tensor.dim() > most_dimensions):
            lacks = f"more than {MAX_RANK} dimensions" if tensor.dtype in CODES else dtype_name(tensor.dtype)
            return f"the engine has no tensors of {lacks}"
    return None


def _write_region(writer: Writer, region: Region, rows: Rowwise) -> None:
    calls, tiles = writer.function.calls, RegionWriter(region, rows, writer.function)
    count = len(calls)
    try:
        calls.append(tiles.write(lower_node))
    except Exception as error:
        reason = recover(error, f"lowering {label_of(tiles.current)}, which was kept out of regions")
        raise RegionFailed(tiles.current, reason) from error
    for call in calls[count:-1]:  # these have made its inputs dense
        call["label"] = "copy"
    writer.learn_sizes(region.outputs)


def _write_node(writer: Writer, node: fx.Node) -> None:
    count = len(writer.function.calls)
    if is_call(node, *SIZE_ASSERTIONS):
        if lacking := left_to_torch(node):
            raise NoKernel(f"it checks the result of {operator_name(lacking[0].target)}, which has no kernel")
        add_assertion(writer.function, node)
    elif node.op == "call_function" and not is_size_arithmetic(node) and not is_call(node, operator.getitem):
        if node.target not in OPERATORS:
            raise NoKernel("it has no kernel")
        for each in (*node.all_input_nodes, node):
            if reason := why_not_held(each, math.inf):  # a view may have any rank
                raise NoKernel(reason)
        writer.add(node)
    for call in writer.function.calls[count:]:
        if "steps" not in call:
            call["label"] = label_of(node)


def write_steps(writer: Writer, segment: Segment) -> None:
    writer.learn_sizes(segment.inputs)
    for step in segment.steps:
        if isinstance(step, Region):
            _write_region(writer, step, segment.rows)
        else:
            _write_node(writer, step)


def write_segment(function: Function, segment: Segment) -> None:
    write_steps(Writer(function, segment.rows.constants), segment)


class _Uncomputed(Constants):
    """For a function that is thrown away."""

    def of_node(self, node: fx.Node) -> int:
        return 0


def _read_by(node: fx.Node) -> set[fx.Node]:
    """A node's operands, and the numbers that its numbers are computed from."""
    found, waiting = set(node.all_input_nodes), list(node.all_input_nodes)
    while waiting:
        if is_number(number := waiting.pop()) and is_size_arithmetic(number):
            waiting += (new := set(number.all_input_nodes) - found)
            found |= new
    return found


def refusals(segment: Segment, weights: dict[str, Tensor]) -> dict[fx.Node, str]:
    """The nodes outside regions that no call can compute, each with the reason.

    A lowering is the only statement of what it takes, so each is tried on a function that is then thrown away. The
    results of a refused node count as given, so that the nodes after it are judged on their own.
    """
    constants = _Uncomputed(weights)
    function = Function(segment.inputs, constants, Tables(constants))
    writer, found = Writer(function, segment.rows.constants), {}
    spoiled: set[fx.Node] = set()  # refused numbers and types, whose users would fail for the same cause
    must_be_dense = {*segment.outputs, *(x for step in segment.steps if isinstance(step, Region) for x in step.inputs)}

    def take_as_given(nodes: list[fx.Node]) -> None:
        for node in nodes:
            function.define(node)
        writer.learn_sizes(nodes)

    writer.learn_sizes(segment.inputs)
    for step in segment.steps:
        if isinstance(step, Region):
            take_as_given(step.outputs)
            continue
        if is_call(step, operator.getitem) or step.op != "call_function":
            continue
        results = [step] if is_tensor(step) or is_number(step) else [*step.users]
        try:
            _write_node(writer, step)
            for result in filter(is_tensor, must_be_dense.intersection(results)):
                function.value(result)
            continue
        except NoKernel as why:
            reason = str(why)
        except Exception as error:
            reason = recover(error, f"lowering {label_of(step)}, which was left to torch")
        if spoiled.isdisjoint(_read_by(step)):
            found[step] = reason
        spoiled.update(each for each in results if is_number(each) or why_not_held(each))
        take_as_given(results)
    return found
