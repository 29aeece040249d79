"""A lookup pools its features group by group, and then shuffles their columns into the model's order.

Where only linear layers read the result, it is their weights that are shuffled, and only once.
"""

import dataclasses

import torch
from torch import fx

from recexport.decomps.pooling import feature_groups
from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup, change_tables
from recexport.ir.nodes import argument, cat_dim, is_call, operand, parts_of, shape_of, tensor_of
from recexport.ir.views import spans_of
from recexport.passes.fold_constants import copyable

aten = torch.ops.aten


def _linear_readers(node: fx.Node, known: set[fx.Node], start: int = 0) -> list[tuple[fx.Node, int]] | None:
    """The layers that read `node`, each with the input column at which it starts. None if anything else does."""
    readers = []
    for user in node.users:
        if is_call(user, aten.linear.default) and operand(user) is node:
            if operand(user, "weight") not in known or argument(user, "bias") is node:
                return None
            readers.append((user, start))
        elif is_call(user, aten.cat.default) and cat_dim(user) == 1 and parts_of(user).count(node) == 1:
            widths = [shape_of(part)[-1] for part in parts_of(user)[: parts_of(user).index(node)]]
            fixed = all(isinstance(width, int) for width in widths)
            if not fixed or (found := _linear_readers(user, known, start + sum(widths))) is None:
                return None
            readers += found
        elif not is_call(user, aten.sym_size.int):
            return None
    return readers


def group_features(graph: Graph) -> int:
    """Left a lookup's columns in the order of its kernels, and reordered the next layer's weights to match."""
    count = 0
    for node in graph.calls(torch.ops.recexport.pooled_lookup.default):
        storage, layout = Lookup.of(node)[:2]
        order = [index for _, group in feature_groups(list(map(tensor_of, storage)), layout) for index in group]
        if order == sorted(order) or not (readers := _linear_readers(node, copyable(graph))):
            continue
        spans = spans_of(layout.dims)
        moved = torch.cat([torch.arange(*spans[index]) for index in order])
        for layer, start in readers:
            weight = operand(layer, "weight")
            columns = torch.arange(tensor_of(weight).shape[-1])
            columns[start : start + len(moved)] = start + moved
            index = graph.add_weight("column_order", columns.to(tensor_of(weight).device))
            layer.replace_input_with(weight, graph.call(layer, aten.index_select.default, weight, -1, index))
        grouped = dataclasses.replace(layout, features=tuple(layout.features[index] for index in order))
        change_tables(node, storage, grouped)
        count += 1
    return count
