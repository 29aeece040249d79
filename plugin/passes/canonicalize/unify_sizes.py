"""Calls that read the same size from the same tensor get one symbol for it, as they do in torch's own traces.

They come about where equal calls are merged. The next trace would find the symbols equal, and rename them in a circle.
"""

from collections.abc import Hashable

import sympy
import torch
from torch import fx

from recexport.internals import rename_size
from recexport.ir.builder import binds_a_size, key_of
from recexport.ir.constants import is_random
from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, dtype_of, is_call, operand

aten = torch.ops.aten


def _what_is_read(node: fx.Node) -> Hashable:
    if is_call(node, aten.nonzero.default):
        return operand(node)
    if is_call(node, aten.index.Tensor):
        masks = [index for index in filter(None, argument(node, "indices")) if dtype_of(index) == torch.bool]
        return masks[0] if len(masks) == 1 else key_of(node)
    return key_of(node) if getattr(node.target, "namespace", None) == "aten" and not is_random(node) else object()


def unify_sizes(graph: Graph) -> int:
    """Gave one name to a size that is read from the data several times."""
    names: dict[Hashable, sympy.Symbol] = {}
    count = 0
    for node in filter(binds_a_size, graph.nodes):
        symbol, *others = node.meta["unbacked_bindings"]
        if not others and rename_size(graph.fake_mode, symbol, names.setdefault(_what_is_read(node), symbol)):
            del node.meta["unbacked_bindings"]
            graph.ranges.pop(symbol, None)
            count += 1
    return count
