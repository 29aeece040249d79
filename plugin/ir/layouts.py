"""What a rewrite could change without changing a value: strides, shared memory, and a rank that is not known."""

import contextlib
import operator
from collections.abc import Iterator

import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map

from recexport.ir.graph import Graph
from recexport.ir.nodes import RESHAPES, argument, arguments, is_call, is_tensor, is_view, operand, retarget, shape_of

aten = torch.ops.aten
_READ_BY_STRIDES = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)
_NEED_A_LAYOUT = (aten.view.dtype, aten.view_as_complex.default)
_PERMUTATIONS = (aten.permute.default, aten.transpose.int, aten.t.default)
_VIEWS = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
# These may alias their input, though their schemas do not say so.
_MAY_RETURN_THEIR_INPUT = (
    *(aten.dropout.default, aten.feature_dropout.default, aten.alpha_dropout.default, aten.type_as.default),
    *(aten.feature_alpha_dropout.default, aten.sum_to_size.default, aten.atleast_1d.default, aten.atleast_2d.default),
)
_SQUEEZES = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)


def read_by_strides(graph: Graph) -> set[fx.Node]:
    """The nodes on whose strides the result of an `as_strided` may depend."""
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in found or is_call(node, *_READ_BY_STRIDES):
            found.update(node.all_input_nodes)
    return found


def _squeezes_a_varying_size(node: fx.Node) -> bool:
    if not is_call(node, *_SQUEEZES) or not (shape := shape_of(operand(node))):
        return False
    dims = range(len(shape)) if node.target is aten.squeeze.default else tree_leaves(argument(node, "dim"))
    return any(not isinstance(shape[dim], int) for dim in dims)


def of_unknown_rank(graph: Graph) -> set[fx.Node]:
    """The nodes that lose a dimension when a varying size is 1, since they come from a `squeeze` of it."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if _squeezes_a_varying_size(node):
            found.add(node)
        elif found and not found.isdisjoint(node.all_input_nodes) and not is_call(node, *_VIEWS, aten.sym_size.int):
            others = [other for other in node.all_input_nodes if other not in found and is_tensor(other)]
            joins_a_known_one = others and is_call(node, aten.cat.default)
            if not joins_a_known_one and not (is_tensor(node) and shape_of(node) in map(shape_of, others)):
                found.add(node)
    return found


def is_alias(node: fx.Node) -> bool:
    """Whether `node` may share the memory of its first argument."""
    if is_call(node, operator.getitem):
        return is_tensor(node) and is_view(operand(node))
    return is_view(node) or is_call(node, *RESHAPES, *_MAY_RETURN_THEIR_INPUT)


def _owner(node: fx.Node) -> fx.Node:
    """The node whose memory `node` may share."""
    while is_alias(node):
        node = operand(node)
    return node


def _maybe_not_contiguous(graph: Graph) -> set[fx.Node]:
    permuted: set[fx.Node] = set()
    views: set[fx.Node] = set()
    for node in graph.nodes:
        if is_call(node, aten.clone.default) and argument(node, "memory_format") == torch.contiguous_format:
            continue
        follows_its_operands = not is_call(node, aten.linear.default, aten.matmul.default, aten.index_select.default)
        if is_call(node, *_PERMUTATIONS) or (follows_its_operands and not permuted.isdisjoint(node.all_input_nodes)):
            permuted.add(node)
        if is_alias(node) and (not is_call(node, *RESHAPES) or operand(node) in views):
            views.add(node)
    return permuted | views


def _sees_layouts(node: fx.Node) -> bool:
    """Whether its operands' strides may show: to the caller, or to an operator that is not torch's or ours."""
    is_foreign = getattr(node.target, "namespace", "aten") not in ("aten", "prims", "recexport")
    return node.op == "output" or is_foreign or is_call(node, *_NEED_A_LAYOUT)


def _tensors_given(node: fx.Node) -> list[fx.Node]:
    return list(filter(is_tensor, tree_leaves((node.args, node.kwargs))))


def _sharing(results: list[fx.Node]) -> list[bool]:
    """Whether each result may share memory with an input, a weight or an earlier result."""
    owners = list(map(_owner, results))
    return [owner.op == "placeholder" or owner in owners[:at] for at, owner in enumerate(owners)]


@contextlib.contextmanager
def layouts_kept(graph: Graph) -> Iterator[None]:
    """Rewrites inside may ignore strides and drop copies, since each `view` becomes a `reshape`."""
    for node in graph.calls(*_VIEWS):
        retarget(node, aten.reshape.default, *arguments(node).values())
    with results_apart(graph):
        yield


@contextlib.contextmanager
def results_apart(graph: Graph) -> Iterator[None]:
    """Afterwards, copy each tensor whose new strides or new sharing of memory would show."""

    def faults() -> dict[fx.Node, list[tuple[bool, bool]]]:
        strided, found = _maybe_not_contiguous(graph), {}
        for node in filter(_sees_layouts, graph.nodes):
            given = _tensors_given(node)
            shared = _sharing(given) if node.op == "output" else [False] * len(given)
            found[node] = [(tensor in strided, shares) for tensor, shares in zip(given, shared)]
        return found

    before = faults()
    yield
    for node, after in faults().items():
        pairs = zip(before.get(node, after), after)
        _copy_operands(graph, node, (any(map(operator.gt, now, then)) for then, now in pairs))


def _copy_operands(graph: Graph, node: fx.Node, which: Iterator[bool]) -> None:
    def copied(given: object) -> object:
        if is_tensor(given) and next(which):
            return graph.call(node, aten.clone.default, given, memory_format=torch.contiguous_format)
        return given

    node.args, node.kwargs = tree_map(copied, (node.args, node.kwargs))
