"""`linear(cat([a, b]))` -> `linear(a) + linear(b)`, for a narrow layer, where that copies less than the `cat`."""

import torch
from torch import fx

from recexport.ir.graph import Graph
from recexport.ir.nodes import (
    argument,
    cat_dim,
    dtype_of,
    has_uniform_parts,
    is_call,
    operand,
    parts_of,
    rank_of,
    shape_of,
)
from recexport.ir.views import spans_of
from recexport.passes.fold_constants import copyable

aten = torch.ops.aten
_LEAST_WIDTH = 32


def _parts(x: fx.Node) -> list[fx.Node]:
    """The tensors that are joined along the last dimension of `x` for no other use."""
    if not is_call(x, aten.cat.default) or len(x.users) > 1 or cat_dim(x) != rank_of(x) - 1 or not has_uniform_parts(x):
        return [x]
    return [inner for part in parts_of(x) for inner in (_parts(part) if len(parts_of(x)) < 8 else [part])]


def skip_concatenations(graph: Graph) -> int:
    """Multiplied the wide parts of a concatenation where they are, and added up the products."""
    count, known = 0, copyable(graph)
    for node in graph.calls(aten.linear.default):
        parts, weight = _parts(operand(node)), operand(node, "weight")
        if weight not in known or rank_of(weight) != 2 or dtype_of(node).itemsize < 4:
            continue
        widths = [shape_of(part)[-1] for part in parts]
        if len(parts) == 1 or not all(isinstance(width, int) for width in widths):
            continue
        least = max(_LEAST_WIDTH, 3 * shape_of(weight)[0] // 2)
        narrow = [at for at, width in enumerate(widths) if width < least]
        groups = [[at] for at in range(len(parts)) if at not in narrow] + [narrow] * bool(narrow)
        if len(groups) == 1:
            continue
        spans, total = spans_of(widths), None
        for group in groups:
            columns = [graph.call(node, aten.slice.Tensor, weight, 1, *spans[at]) for at in group]
            members = [parts[at] for at in group]
            x = members[0] if len(members) == 1 else graph.call(node, aten.cat.default, members, -1)
            own = graph.call(node, aten.cat.default, columns, 1)
            bias = argument(node, "bias") if total is None else None
            product = graph.call(node, aten.linear.default, x, own, bias)
            total = product if total is None else graph.call(node, aten.add.Tensor, product, total)
        assert total is not None
        node.replace_all_uses_with(total)
        count += 1
    return count
