"""`f(rows[index])` -> `f(rows)[index]`, so that work on one user's features is not repeated for each candidate."""

import contextlib
import operator

import torch
from torch import fx

from recexport.ir.axes.table import MATMULS, REDUCTIONS, rule_of
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.constants import is_static
from recexport.ir.graph import Graph
from recexport.ir.nodes import (
    RESHAPES,
    argument,
    arguments,
    is_call,
    is_tensor,
    operand,
    outputs_of,
    retarget,
    shape_of,
    tensor_of,
    value,
)
from recexport.ir.patterns import match, note_miss
from recexport.ir.recurrent import RECURRENT
from recexport.ir.rows import SOURCES, Rowwise, sample_shape
from recexport.passes.optimize.share_lookups import EXPANSION

aten = torch.ops.aten
_COSTLY = (
    aten.linear.default,
    aten.layer_norm.default,
    aten.scaled_dot_product_attention.default,
    *REDUCTIONS,
    *MATMULS,
)
_TAKE_A_SHAPE = (*RESHAPES, aten.expand.default)


def _varying_operands(node: fx.Node) -> list[fx.Node]:
    """The values that the node depends on and that are not the same for each sample. Its own shape is not one."""
    rule = None if is_call(node, operator.getitem) else rule_of(node)  # a call with several results is not moved
    operands = node.all_input_nodes if rule is None else [*(each.node for each in rule.operands), *rule.numbers]
    return [each for each in operands if not is_static(value(each))]


def repeated(graph: Graph, rows: Rowwise) -> dict[fx.Node, fx.Node]:
    """The nodes whose samples repeat as those of an expansion do, each with that expansion's index."""
    found: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if expansion := match(EXPANSION, node):
            found[node] = expansion["index"]
        elif found and node in rows.axes and node.target not in SOURCES:
            index, *others = {found.get(each) for each in _varying_operands(node)} or {None}
            if index is not None and not others:
                found[node] = index
    return found


def _note_misses(repeats: dict[fx.Node, fx.Node], rows: Rowwise) -> None:
    for user in dict.fromkeys(user for node in repeats for user in node.users):
        is_work = user.op == "call_function" and not is_call(user, aten.sym_size.int)
        if is_work and user not in rows.axes and all(each in repeats for each in _varying_operands(user)):
            note_miss(user, "expand_late", "it is not known to treat each sample on its own")


def _recur_once(build: Builder, layer: fx.Node, distinct: fx.Node, index: fx.Node) -> bool:
    """Runs a recurrent layer on the `distinct` samples of its input, if all samples start from one state."""
    given, samples = arguments(layer), int(not argument(layer, "batch_first"))
    starts = [given["hx"]] if is_tensor(given["hx"]) else given["hx"]
    if given["train"] or not all(is_call(x, aten.expand.default) and shape_of(operand(x))[1] == 1 for x in starts):
        return False
    build.visit(layer)
    count = shape_of(distinct)[samples]
    fewer = {x: build.expand(operand(x), (shape_of(x)[0], count, shape_of(x)[2])) for x in starts}
    found = build.call_like(layer, fewer | {given["input"]: distinct})
    for at, user in outputs_of(layer).items():
        order = [1, 0, 2] if at or samples else [0, 1, 2]
        rows = build.permute(build.call(operator.getitem, found, at), order)
        user.replace_all_uses_with(build.permute(build.call(aten.index_select.default, rows, 0, index), order))
    return True


def expand_late(graph: Graph) -> int:
    """Moved the expansion of repeated rows past operators that treat each row on its own."""
    if not any(graph.calls(torch.ops.recexport.distinct_samples.default)):
        return 0
    rows, count = Rowwise(graph), 0
    once: dict[fx.Node, fx.Node] = {}  # the same value for each distinct sample
    distinct: dict[fx.Node, int] = {}  # for each index, the number of distinct samples
    gains: set[fx.Node] = set()
    _note_misses(repeats := repeated(graph, rows), rows)
    for node, index in repeats.items():
        if match(EXPANSION, node):
            once[node], distinct[index] = operand(node), tensor_of(operand(node)).shape[0]
            continue
        axis, target = rows.axes[node], node.target
        shape = sample_shape(node, axis)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: once.get(each, each))
        if is_call(node, *_TAKE_A_SHAPE):
            target = target if target is aten.expand.default else aten.reshape.default
            args, kwargs = (
                (once[operand(node)], [-1 if dim == axis.dim else size for dim, size in enumerate(shape)]),
                {},
            )
        shape[axis.dim] *= distinct[index]
        once[node] = graph.insert(node, target, args, kwargs, graph.fake(tensor_of(node), shape))
        # Slices and the like stay after the expansion, where they cost nothing and cross as one tensor.
        if is_call(node, *_COSTLY) or gains.intersection(node.all_input_nodes):
            gains.add(node)
            if rows.is_plain(node) and not is_call(node, aten.expand.default):
                retarget(node, aten.index_select.default, once[node], 0, index)
                count += 1
    build, layers = Builder(graph), 0
    for layer in graph.calls(*RECURRENT):
        own = rows.axis(x := operand(layer, "input"))
        if x in once and own and (own.dim, own.inner) == (int(not argument(layer, "batch_first")), 1):
            with contextlib.suppress(CannotBuild):
                layers += _recur_once(build, layer, once[x], repeats[x])
    graph.prune()
    return count + (layers and layers + expand_late(graph))
