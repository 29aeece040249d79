"""A size that an input has is read from that input, and an assertion that cannot fail is dropped."""

import operator

import torch
from torch import fx

from recexport.internals import expression_of
from recexport.ir.graph import Graph
from recexport.ir.lookups import BY_SAMPLE, Batch
from recexport.ir.nodes import dtype_of, is_call, is_tensor, shape_of, value
from recexport.ir.patterns import Call, match
from recexport.ir.rows import Rowwise
from recexport.ir.views import Size

aten = torch.ops.aten
_SIZE = Call(aten.sym_size.int)
_COMPARISONS = (operator.eq, operator.le, operator.ge)
_ALWAYS_HOLD = (
    Call(aten._assert_scalar.default, Call(_COMPARISONS, "size", "size")),
    Call(aten._assert_scalar.default, Call(operator.ge, _SIZE, 0)),
    Call(aten.sym_constrain_range_for_size.default, _SIZE, None, None),
)


def _input_sizes(graph: Graph) -> dict[Size, tuple[fx.Node, int]]:
    found: dict[Size, tuple[fx.Node, int]] = {}
    for node in filter(is_tensor, graph.inputs):
        for dim, size in enumerate(shape_of(node)):
            found.setdefault(size, (node, dim))
    return found


def _of_certain_size(graph: Graph) -> set[fx.Node]:
    """The nodes whose traced sizes hold without any assertion.

    The trace gives a data-dependent size the name of the one that it is asserted to equal. So a name counts only
    for what is computed from tensors whose sizes are certain.
    """
    rows, certain = Rowwise(graph), {*graph.placeholders, *graph.calls(torch.ops.recexport.checked_lengths.default)}
    for node in graph.nodes:
        if node in rows.axes and is_call(node, *BY_SAMPLE):
            sources = [Batch.of(node).inverse or Batch.of(node).lengths]
        elif is_call(node, aten.index.Tensor) and any(
            dtype_of(each) == torch.bool for each in node.all_input_nodes[1:]
        ):
            continue
        elif node in rows.axes or is_call(node, aten.sym_size.int, operator.mul):
            sources = [other for other in node.all_input_nodes if other not in rows.constants]
        else:
            continue
        if certain.issuperset(sources):
            certain.add(node)
    return certain


def _is_about_a_fixed_size(assertion: fx.Node, certain: set[fx.Node]) -> bool:
    """Whether it compares a number with a size that is certain to be fixed, and holds."""
    found = match(Call(aten._assert_scalar.default, Call(_COMPARISONS, "size", "number", name="claim")), assertion)
    if not found or found["size"] not in certain or not isinstance(found["number"], int):
        return False
    size = expression_of(value(found["size"]))
    return isinstance(size, int) and found["claim"].target(size, found["number"])


def known_sizes(graph: Graph) -> int:
    """Took sizes from the inputs, and dropped assertions that then always hold."""
    certain, sources, count = _of_certain_size(graph), _input_sizes(graph), 0
    first = next(node for node in graph.nodes if node.op != "placeholder")
    read: dict[Size, fx.Node] = {}
    for node in graph.calls(aten.sym_size.int):
        size = expression_of(value(node))
        if node in certain and size in sources:
            if size not in read:
                read[size] = graph.insert(first, aten.sym_size.int, sources[size], {}, value(node))
            node.replace_all_uses_with(read[size])
            count += node.args != sources[size]
    for node in graph.calls(aten._assert_scalar.default, aten.sym_constrain_range_for_size.default):
        if any(match(pattern, node) is not None for pattern in _ALWAYS_HOLD) or _is_about_a_fixed_size(node, certain):
            graph.module.graph.erase_node(node)
            count += 1
    graph.prune()
    return count
