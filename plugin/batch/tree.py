"""The structure of a call's arguments or result, apart from its tensors."""

import dataclasses
import enum
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from recexport.batch.fixed import detail_of
from recexport.batch.jagged import Bags, bags_of, flat_lengths, keyed
from recexport.ops.errors import ExportError

Path = tuple[Hashable, ...]  # the keys, field names and positions that lead to a value


@dataclass
class Tree:
    """A node of a pytree that JSON can hold. `names` are a container's keys or fields, or TorchRec's features."""

    kind: str
    names: list[Any] = field(default_factory=list)
    children: list["Tree"] = field(default_factory=list)
    detail: Any = None
    origin: Any = field(default=None, compare=False)  # the class or pytree spec, which no file can hold

    def to_json(self) -> dict[str, object]:
        children = [child.to_json() for child in self.children]
        is_beyond_json = isinstance(self.detail, float) and not math.isfinite(self.detail)
        detail = {"float": repr(self.detail)} if is_beyond_json else self.detail
        return {"kind": self.kind, "names": self.names, "children": children, "detail": detail}

    @staticmethod
    def from_json(found: dict[str, Any]) -> "Tree":
        names = [tuple(name) if isinstance(name, list) else name for name in found["names"]]
        return Tree(found["kind"], names, [Tree.from_json(child) for child in found["children"]], detail_of(found))


class Leaf(NamedTuple):
    path: Path
    tensor: Tensor
    role: str = "tensor"  # or the field of a jagged container
    keys: tuple[str, ...] = ()


def plain(constant: object) -> object:
    """A constant argument as JSON holds it."""
    return str(constant) if isinstance(constant, enum.Enum | torch.dtype | torch.device) else constant


def left_out(default: object) -> list[object]:
    """How the `detail` of a dict's tree records an entry that the example left out: its value, if JSON can hold it."""
    default = plain(default)
    if isinstance(default, tuple | list):
        items = [held for item in default for held in left_out(item)]
        return [items] * (len(items) == len(default))
    is_finite = isinstance(default, float) and math.isfinite(default)
    return [default] * (default is None or is_finite or isinstance(default, bool | int | str))


def one_level(value: object) -> tuple[list[object], pytree.TreeSpec]:
    """The children of a registered pytree node, and its spec."""
    return pytree.tree_flatten(value, is_leaf=lambda node: node is not value)


def describe(value: Any, leaves: list[Leaf], path: Path = (), *, is_argument: bool = False) -> Tree:
    """The tree of `value`. Its tensors are appended to `leaves`. An argument may hold any object that is not read."""
    from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

    def container(
        kind: str, names: Iterable[Hashable], children: Iterable[object], detail: object = None, origin: object = None
    ) -> Tree:
        trees = [
            describe(child, leaves, (*path, name), is_argument=is_argument) for name, child in zip(names, children)
        ]
        return Tree(kind, list(names), trees, detail, origin)

    def jagged(kind: str, keys: list[str], bags: Bags) -> Tree:
        present = {role: tensor for role, tensor in bags._asdict().items() if tensor is not None}
        leaves.extend(Leaf((*path, role), tensor, role, tuple(keys)) for role, tensor in present.items())
        return Tree(kind, list(keys), detail=list(present))

    kind = type(value)
    if isinstance(value, Tensor):
        leaves.append(Leaf(path, value))
        return Tree("tensor")
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        dtype = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}[kind]
        leaves.append(Leaf(path, torch.scalar_tensor(value, dtype=dtype)))  # type: ignore[arg-type]
        return Tree("number")
    if value is None or isinstance(plain(value), bool | int | float | str):
        return Tree("constant", detail=plain(value), origin=value)
    if isinstance(value, KeyedJaggedTensor):
        bags = bags_of(value)
        return jagged("keyed_jagged", value.keys(), bags._replace(lengths=bags.lengths.reshape(-1)))
    if isinstance(value, JaggedTensor):
        return jagged("jagged", [], Bags(value.values(), value.weights_or_none(), flat_lengths(value)))
    if isinstance(value, KeyedTensor):
        leaves.append(Leaf(path, value.values(), keys=tuple(value.keys())))
        return Tree("keyed_tensor", list(value.keys()), detail=[list(value.length_per_key()), value.key_dim()])
    if dataclasses.is_dataclass(value):
        names = [entry.name for entry in dataclasses.fields(value)]
        return container("dataclass", names, [getattr(value, name) for name in names], _name_of(kind), kind)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return container("namedtuple", value._fields, value, _name_of(kind), kind)
    if kind in (tuple, list, torch.Size):
        return container("list" if kind is list else "tuple", range(len(value)), value)
    if isinstance(value, dict):
        factory = value.default_factory if is_argument and isinstance(value, defaultdict) else None
        return container("dict", value.keys(), value.values(), origin=factory)
    children, spec = one_level(value)
    if not spec.is_leaf():
        return container("pytree", range(len(children)), children, origin=spec)
    if is_argument:
        return Tree("unread", origin=value)
    raise unusable(path, kind)


def unusable(path: Path, kind: type) -> ExportError:
    return ExportError(
        f"{'.'.join(map(str, path)) or 'the result'} is a {kind.__name__}, which a program cannot take or return",
        hint="use tensors and TorchRec's containers, in tuples, lists, dicts, dataclasses or registered pytrees",
    )


def _name_of(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def _class_of(tree: Tree) -> type | None:
    """The class of a dataclass or namedtuple. A file names it, but never makes us import or call anything."""
    if tree.origin is not None:
        return tree.origin
    module, name = tree.detail
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type):
        return None
    fields = [entry.name for entry in dataclasses.fields(found)] if dataclasses.is_dataclass(found) else None
    return found if list(fields or getattr(found, "_fields", [])) == tree.names else None


def rebuild(tree: Tree, tensors: Iterator[Tensor], wrap: Callable[[Tree, Any], Any] | None = None) -> Any:
    """Rebuild the value that `tree` describes, taking its tensors in order. `wrap` may replace each part inside."""
    kind = tree.kind
    if kind == "tensor":
        return next(tensors)
    if kind == "number":
        return next(tensors).item()
    if kind in ("constant", "unread"):
        return tree.detail if tree.origin is None else tree.origin
    if kind in ("keyed_jagged", "jagged", "keyed_tensor"):
        return _rebuild_torchrec(tree, tensors)
    children = [rebuild(child, tensors, wrap) for child in tree.children]
    children = children if wrap is None else list(map(wrap, tree.children, children))
    if kind == "tuple":
        return tuple(children)
    if kind == "list" or kind == "pytree":
        return children if tree.origin is None else pytree.tree_unflatten(children, tree.origin)
    if kind == "dict" and tree.origin is not None:  # the model may read a key that it lacks
        return defaultdict(tree.origin, zip(tree.names, children))
    if kind == "dict" or (known := _class_of(tree)) is None:
        return tuple(children) if kind == "namedtuple" else dict(zip(tree.names, children))
    if kind == "namedtuple":
        return tuple.__new__(known, children)
    # The fields already hold what __init__ and __post_init__ made of them.
    instance = dict.__new__(known) if issubclass(known, dict) else object.__new__(known)
    for name, child in zip(tree.names, children):
        object.__setattr__(instance, name, child)
        if isinstance(instance, dict) and child is not None:
            instance[name] = child
    return instance


def _rebuild_torchrec(tree: Tree, tensors: Iterator[Tensor]) -> object:
    from torchrec import JaggedTensor, KeyedTensor

    if tree.kind == "keyed_tensor":
        widths, key_dim = tree.detail
        return KeyedTensor(list(tree.names), list(widths), next(tensors), key_dim)
    fields: dict[str, Any] = {"weights": None} | {role: next(tensors) for role in tree.detail}
    return JaggedTensor(**fields) if tree.kind == "jagged" else keyed(tree.names, Bags(**fields))
