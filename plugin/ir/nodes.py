"""Reading a node: its operator, its arguments by name, and the shape and type of its result."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeGuard

import sympy
import torch
from torch import Tensor, fx

from recexport.internals import expression_of

aten = torch.ops.aten
Target = Callable[..., Any]
Shape = tuple[int | sympy.Expr, ...]
INDEX_TYPES = (torch.int32, torch.int64)
ITEMS = (aten.item.default, aten._local_scalar_dense.default)  # these read a number out of a tensor
RESHAPES = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.reshape.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)


def value(node: object) -> Any:
    """The fake tensor or symbolic number that a node computes. Anything else stands for itself."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def is_tensor(node: object) -> TypeGuard[fx.Node]:
    return isinstance(node, fx.Node) and isinstance(value(node), Tensor)


def is_number(node: fx.Node) -> bool:
    return isinstance(value(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def tensor_of(node: fx.Node) -> Tensor:
    """The fake tensor that a node computes."""
    return node.meta["val"]


def shape_of(node: fx.Node) -> Shape:
    """Sizes as ints and expressions, which compare without making the trace assume anything."""
    return tuple(expression_of(size) for size in tensor_of(node).shape)


def rank_of(node: fx.Node) -> int:
    return tensor_of(node).dim()


def dtype_of(node: fx.Node) -> torch.dtype:
    return tensor_of(node).dtype


def is_float(node: object) -> bool:
    return is_tensor(node) and dtype_of(node).is_floating_point


def weight_name(node: object) -> str | None:
    return node.meta.get("weight") if isinstance(node, fx.Node) and node.op == "placeholder" else None


def origin_of(node: fx.Node) -> dict[str, Any]:
    """What a node's metadata says of the line and the operator that it comes from."""
    return {key: node.meta[key] for key in ("stack_trace", "nn_module_stack", "from_node") if key in node.meta}


def ancestors(node: fx.Node) -> set[fx.Node]:
    """The node, and all that it is computed from."""
    seen, waiting = {node}, [node]
    while waiting:
        waiting += (new := set(waiting.pop().all_input_nodes) - seen)
        seen |= new
    return seen


def is_call(node: object, *targets: Target) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_function" and node.target in targets


def aten_name(node: object) -> str:
    """The name of a call's operator, whatever its overload. It is empty for anything but one of ATen's."""
    target = getattr(node, "target", None)
    return target._opname if isinstance(target, torch._ops.OpOverload) and target.namespace == "aten" else ""


def is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False)


@functools.cache
def parameters_of(target: Target) -> dict[str, Any]:
    """The name and default of each parameter of an operator or a function. It is None where there is no default."""
    if isinstance(target, torch._ops.OpOverload):
        return {each.name: each.default_value for each in target._schema.arguments}
    found = inspect.signature(target).parameters.values()
    return {each.name: None if each.default is each.empty else each.default for each in found}


def arguments(node: fx.Node) -> dict[str, Any]:
    """All the arguments of a call by name, with their defaults filled in."""
    assert callable(node.target)
    parameters = parameters_of(node.target)
    return parameters | dict(zip(parameters, node.args)) | dict(node.kwargs)


def argument(node: fx.Node, name: str) -> Any:
    """One argument of a call by name, or its default. It is None if the operator has no such parameter."""
    return arguments(node).get(name)


def operand(node: fx.Node, name: str | None = None) -> fx.Node:
    """An argument that is a node: by default, the first."""
    found = node.args[0] if name is None else argument(node, name)
    assert isinstance(found, fx.Node), f"{node.format_node()} has no node for {name or 'its first argument'}"
    return found


def parts_of(cat: fx.Node) -> list[fx.Node]:
    """The tensors that a concatenation joins."""
    return list(argument(cat, "tensors"))


def cat_dim(cat: fx.Node) -> int:
    return argument(cat, "dim") % rank_of(cat)


def has_uniform_parts(cat: fx.Node) -> bool:
    """Whether each part has the result's type and rank. torch also promotes types, and skips parts of shape [0]."""
    return all((dtype_of(part), rank_of(part)) == (dtype_of(cat), rank_of(cat)) for part in parts_of(cat))


def is_whole_slice(node: fx.Node) -> bool:
    """Whether a slice is `[:]`, and so takes everything whatever the size."""
    given = arguments(node)
    return given["start"] in (0, None) and given["end"] in (sys.maxsize, None) and given["step"] == 1


def outputs_of(node: fx.Node) -> dict[int, fx.Node]:
    """The nodes that pick each result of an operator with several."""
    return {picked_index(user): user for user in node.users if user.target is operator.getitem}


def picked_index(getitem: fx.Node) -> int:
    """Which result of an operator with several this node picks."""
    index = getitem.args[1]
    assert isinstance(index, int)
    return index


def retarget(node: fx.Node, target: Target, *args: Any) -> None:
    """Compute the same value by another call."""
    node.target, node.args, node.kwargs = target, args, {}
