"""Whether a model writes to a part of a batch. TorchRec's parts are views of the batch, and ours usually copies."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from recexport.ir.nodes import arguments


def traced_node(tensor: Tensor, tracer: Any = None) -> fx.Node | None:
    """The node that stands for a tensor in a trace: by default, in the one that is being made."""
    slot = get_proxy_slot(tensor, tracer or get_proxy_mode().tracer, None)  # type: ignore[union-attr]
    return None if slot is None else slot.proxy.node


def memory_of(nodes: object) -> set[StorageWeakRef]:
    """The storages of these nodes' values."""
    held = [
        node.meta.get("val", node.meta.get("example_value")) for node in tree_leaves(nodes) if hasattr(node, "meta")
    ]
    tensors = [each for each in tree_leaves(held) if isinstance(each, Tensor) and each.layout == torch.strided]
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


def _name(node: object) -> str:
    target = getattr(node, "target", "")
    return (target if isinstance(target, str) else getattr(target, "__name__", "")).partition(".")[0]


def written_by(node: fx.Node) -> list[object]:
    """The arguments that a call writes to."""
    if isinstance(node.target, torch._ops.OpOverload):
        writable = (each.name for each in node.target._schema.arguments if each.alias_info and each.alias_info.is_write)
        return [arguments(node).get(name) for name in writable]
    if node.op not in ("call_function", "call_method"):
        return []
    name = _name(node).removeprefix("__").removesuffix("__")  # as Dynamo records it
    is_augmented = name.startswith("i") and hasattr(operator, f"__{name}__") and name not in ("index", "invert")
    is_in_place = name.endswith("_") or name == "setitem" or is_augmented or node.kwargs.get("inplace")
    return [each for each in (*node.args[: bool(is_in_place)], node.kwargs.get("out")) if each is not None]


def _is_copied_part(node: fx.Node) -> bool:
    if _name(node) != "index_select":
        return _name(node) == "split_by_lengths"
    index = node.args[-1]
    source = index.args[0] if isinstance(index, fx.Node) and index.target is operator.getitem else index
    return _name(source) in ("segment_index", "split_by_lengths")


def writes_to_a_part(graph: fx.Graph) -> bool:
    """Whether `graph`, as torch.export or Dynamo traced it, writes to a part or to what it was copied from."""
    apart: set[StorageWeakRef] = set()
    for node in graph.nodes:
        if apart and not apart.isdisjoint(memory_of(written_by(node))):
            return True
        if _is_copied_part(node):
            apart |= memory_of([node, node.args[0]])
    return False
