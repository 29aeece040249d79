"""Weights and tables get the names by which users know them, and later replace them."""

import dataclasses
import keyword
import unicodedata
from typing import Any

from torch import Tensor, fx

from recexport.batch.names import in_ascii
from recexport.batch.schema import identifiers
from recexport.ir.graph import Graph
from recexport.ir.nodes import weight_name
from recexport.ops.tables.layout import UNNAMED, parse

_TAKEN = frozenset(dir(fx.GraphModule({}, fx.Graph())))  # such as "graph", "code" and "meta"


def _attribute_safe(name: str) -> str:
    """A name that torch.export can spell out in generated Python, as a path of attributes from a GraphModule.

    Python takes a full-width letter for a plain one.
    """
    name = name if unicodedata.is_normalized("NFKC", name) else in_ascii(name)
    parts = ["".join(c if c.isalnum() or c in "_- /@" else "_" for c in part) or "_" for part in name.split(".")]
    parts[0] += "_" * (parts[0] in _TAKEN)
    return ".".join(part + "_" * keyword.iskeyword(part) for part in parts)


def name_weights(graph: Graph) -> int:
    """Named weights as the model does, and tables after their weights."""
    nodes = [node for node in graph.placeholders if weight_name(node) is not None]
    weights: dict[str, Tensor] = {}
    own = {node: node.meta["weight"].removeprefix("model.") for node in nodes}
    taken = set(own.values())
    for node in nodes:
        name = _attribute_safe(own[node])
        while name in weights or (name != own[node] and name in taken):  # `update` would take it for the other
            name += "_"
        weights[name] = graph.weights[node.meta["weight"]]
        node.meta["weight"] = name
    graph.weights = weights

    lookup: Any
    for lookup in graph.lookups():
        storage, text, ids = lookup.args[:3]
        layout = parse(text)
        if layout.keys == (UNNAMED,):
            name = (weight_name(storage[0]) or storage[0].name).removesuffix(".weight")
            table = dataclasses.replace(layout.tables[0], name=name)
            key = ids.name if ids.op == "placeholder" else name
            lookup.update_arg(1, dataclasses.replace(layout, keys=(key,), tables=(table,)).dumps())
    graph.rename(nodes, identifiers((("w", name) for name in weights), (node.name for node in graph.inputs)))
    return len(nodes)
