"""An example call: its tensors, how to make it again with others, and which of its other fields the model reads."""

import ast
import contextlib
import inspect
import json
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from recexport.batch.schema import identifiers
from recexport.batch.tree import Leaf, Path, Tree, describe, left_out, rebuild, unusable
from recexport.capture.modules.expanded import as_seen
from recexport.capture.tracing.substitution import patched
from recexport.capture.weights.caches import syntax_of
from recexport.ops.errors import ExportError


def _holds_tensors(tree: Tree) -> bool:
    is_tensors = tree.kind in ("tensor", "number", "keyed_tensor", "keyed_jagged", "jagged")
    return is_tensors or any(map(_holds_tensors, tree.children))


def _subtrees(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Tree]]:
    yield path, tree
    for name, child in zip(tree.names, tree.children):
        yield from _subtrees(child, (*path, name))


def _unusable_object(path: Path, kind: type) -> object:
    """Stands for an object that no program can take. The model may pass it on, but not look at it."""

    def refuse(*args: object) -> None:
        raise unusable(path, kind)

    def attribute(self: object, name: str) -> type:
        """It has its class, as `isinstance` asks, and lacks what code that moves a batch looks for."""
        if name in ("to", "_fields", "__dataclass_fields__", "__torch_function__") and not hasattr(kind, name):
            raise AttributeError(name)
        if name != "__class__":
            refuse()
        return kind

    uses = "bool len iter getitem contains call eq ne lt le gt ge hash int float index str repr format"
    arithmetic = [f"{side}{name}" for name in ("add", "sub", "mul", "truediv", "matmul") for side in ("", "r")]
    methods = {f"__{name}__": refuse for name in (*uses.split(), *arithmetic)}
    return type(kind.__name__, (), {**methods, "__getattribute__": attribute})()


def _keywords_sought(function: object, packed: str) -> Iterator[tuple[str, list[object]]]:
    """The keys that a function's source looks for in its **kwargs, which cannot be watched, and their defaults."""
    for node in ast.walk(source) if (source := syntax_of(function)) else ():
        match node:
            case ast.Call(
                ast.Attribute(ast.Name(held), "get" | "pop" | "setdefault"), [ast.Constant(str(key)), *default]
            ) if held == packed:
                try:
                    yield key, left_out(ast.literal_eval(default[0]) if default else None)
                except ValueError:  # a computed default
                    yield key, []
            case ast.Compare(ast.Constant(str(key)), [ast.In() | ast.NotIn()], [ast.Name(held)]) if held == packed:
                yield key, left_out(None)


class WatchedDict(dict[Hashable, Any]):
    """Tells `notice` of each key whose value is fetched."""

    # None stands for all of them. The default is for a dict that the model makes with `type(batch)(...)`.
    notice: Callable[[Hashable | None], None] = staticmethod(lambda name: None)
    default_factory: Callable[[], object] | None = None  # of a defaultdict

    def __missing__(self, key: Hashable) -> object:
        if self.default_factory is None:
            raise KeyError(key)
        return super().setdefault(key, self.default_factory())

    def __iter__(self) -> Iterator[Hashable]:  # with this, C code fetches values by `__getitem__`
        return super().__iter__()


def _watch(name: str, *, by_key: bool) -> None:
    def method(self: WatchedDict, *args: Any) -> Any:
        self.notice(args[0] if by_key else None)
        return getattr(dict, name)(self, *args)

    setattr(WatchedDict, name, method)


for _name in ("__getitem__", "__contains__", "get", "pop", "setdefault"):
    _watch(_name, by_key=True)
for _name in ("values", "items", "popitem", "copy", "__eq__", "__len__", "__repr__", "__or__", "__ror__"):
    _watch(_name, by_key=False)
pytree.register_pytree_node(
    WatchedDict, lambda held: (list(held.values()), list(held)), lambda values, keys: dict(zip(keys, values))
)


class ModelCall:
    """The example call of a model, which can be made again with other tensors."""

    def __init__(self, model: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        forward = getattr(model, "forward", model)
        parameters = inspect.signature(forward).parameters.values()
        named = [
            entry.name for entry in parameters if entry.kind in (entry.POSITIONAL_ONLY, entry.POSITIONAL_OR_KEYWORD)
        ]
        self.model, self._by_position = model, len(args)
        self.positional = named + [f"args_{index}" for index in range(len(named), len(args))]
        self._packed = {  # the arguments that *args and **kwargs take
            entry.name: self.positional[len(named) :] if entry.kind == entry.VAR_POSITIONAL else None
            for entry in parameters
            if entry.kind in (entry.VAR_POSITIONAL, entry.VAR_KEYWORD)
        }
        leaves: list[Leaf] = []
        self.tree = describe(dict(zip(self.positional, args)) | kwargs, leaves, is_argument=True)
        self._left_out: dict[Path, dict[str, object]] = {}  # for each dict, the entries that their absence fixes
        for entry in parameters:
            if entry.default is not entry.empty and entry.name not in self.tree.names:
                self._left_out.setdefault((), {})[entry.name] = left_out(entry.default)
            for key, default in _keywords_sought(forward, entry.name) if entry.kind == entry.VAR_KEYWORD else ():
                if key not in self.tree.names:
                    self._left_out.setdefault((), {})[key] = default
        self.originals = [leaf.tensor for leaf in leaves]
        self.leaves = leaves  # `_as_input` reads them, through `fields`
        self.leaves = [self._as_input(leaf) for leaf in leaves]
        self.names = identifiers(leaf.path for leaf in self.leaves)
        self._paths = {id(tree): path for path, tree in _subtrees(self.tree)}
        self._watched: set[Path] = set()
        self._read: set[Path] = set()

    def _as_input(self, leaf: Leaf) -> Leaf:
        """An ordinary batch's lengths go in as [keys, batch], so that the batch size is a plain dimension."""
        if leaf.tensor.layout != torch.strided or leaf.tensor.is_nested:
            raise ExportError(
                f"{'.'.join(map(str, leaf.path))} is a {'nested' if leaf.tensor.is_nested else 'sparse'} tensor, "
                "which a program cannot take",
                hint="pass its values and their lengths or indices as plain tensors, or make it dense",
            )
        if leaf.role == "lengths" and leaf.keys and "strides" not in self.fields(leaf):
            return leaf._replace(tensor=leaf.tensor.view(len(leaf.keys), -1))
        if leaf.role == "values" and not leaf.tensor.numel() and leaf.keys and leaf.tensor.is_floating_point():
            return leaf._replace(tensor=leaf.tensor.long())  # torch.tensor([]) is a float tensor
        return leaf

    def fields(self, leaf: Leaf) -> dict[str, int]:
        """Where the tensors of the jagged container that holds `leaf` are."""
        return {other.role: index for index, other in enumerate(self.leaves) if other.path[:-1] == leaf.path[:-1]}

    def by_name(self, given: dict[str, Any] | list[Any] | tuple[Any, ...]) -> Any:
        """Something for each of `forward`'s parameters, as torch.export takes it, with *args and **kwargs spread."""
        if not isinstance(given, dict):
            starred = next(filter(None, self._packed.values()), [])
            at = len(self.positional) - len(starred)
            is_packed = starred and len(given) > at and isinstance(given[at], tuple | list)
            is_packed = is_packed and all(isinstance(each, dict | tuple | list | None) for each in given[at])
            return [*given[:at], *given[at], *given[at + 1 :]] if is_packed else given
        spread = {name: entry for name, entry in given.items() if name not in self._packed}
        for name, names in self._packed.items():
            if given.get(name) is not None:
                spread |= given[name] if names is None else dict(zip(names, given[name]))
        return spread

    def _with_reads_noted(self, tree: Tree, value: Any, undo: contextlib.ExitStack) -> Any:
        """`value`, or a stand-in that records which of its fields without tensors the model reads."""
        path = self._paths[id(tree)]
        if tree.kind == "unread":
            return _unusable_object(path, type(value))
        names = [name for name, child in zip(tree.names, tree.children) if not _holds_tensors(child)]
        if tree.kind != "dict" and (tree.kind != "dataclass" or not names or isinstance(value, dict)):
            return value
        self._watched.update((*path, name) for name in names)

        def notice(name: Hashable | None) -> None:
            self._read.update((*path, each) for each in (names if name in (None, "__dict__") else [name]))
            if tree.kind == "dict" and isinstance(name, str) and name not in value:
                self._left_out.setdefault(path, {})[name] = left_out(None)

        if tree.kind == "dict":
            watched = WatchedDict(value)
            watched.notice, watched.default_factory = notice, getattr(value, "default_factory", None)
            return watched
        fetch: Any = type(value).__getattribute__

        def fetching(instance: object, name: str) -> Any:
            if instance is value:
                notice(name)
            return fetch(instance, name)

        undo.enter_context(patched(type(value), "__getattribute__", fetching))
        return value

    def __call__(self, tensors: list[Tensor], results: list[Leaf]) -> Tree:
        """Call the model with these tensors. Returns the tree of its result, and appends its tensors to `results`."""
        for index, leaf in enumerate(self.leaves):
            if leaf.role == "lengths":
                own = {role: tensors[at] for role, at in self.fields(leaf).items()}
                if "weights" in own and leaf.keys:
                    torch._check(own["weights"].shape[0] == own["values"].shape[0])
                lengths = own["lengths"] if leaf.keys else own["lengths"][None]
                keys = json.dumps(leaf.keys or [".".join(map(str, leaf.path[:-1]))])
                checked = torch.ops.recexport.checked_lengths(
                    own["values"], lengths, own.get("strides"), own.get("inverse"), keys
                )
                tensors[index] = checked if leaf.keys else checked[0]
        with contextlib.ExitStack() as undo:
            given = rebuild(
                self.tree, iter(tensors), lambda tree, part: self._with_reads_noted(tree, as_seen(part), undo)
            )
            return describe(self._with(given), results)

    def _with(self, arguments: dict[str, Any]) -> object:
        given = list(arguments.items())
        return self.model(*(argument for _, argument in given[: self._by_position]), **dict(given[self._by_position :]))

    def eagerly(self) -> object:
        """Call the model on a copy of the example."""
        return self._with(rebuild(self.tree, (leaf.tensor.clone() for leaf in self.leaves)))

    def arguments(self) -> Tree:
        """The tree that requests must have. A field that no call has read may hold anything."""

        def marked(tree: Tree) -> Tree:
            if self._paths[id(tree)] in self._watched - self._read or tree.kind == "unread":
                return Tree("unread")
            detail = self._left_out.get(self._paths[id(tree)], tree.detail)
            return Tree(tree.kind, tree.names, list(map(marked, tree.children)), detail, tree.origin)

        return marked(self.tree)
