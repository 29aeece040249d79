"""What a call leaves behind: in the model's attributes, and in its code's globals, classes, closures and caches."""

import collections
import functools
import itertools
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from recexport.capture.python import places
from recexport.capture.python.bytecode import assigned_in, names_in
from recexport.capture.python.frames import Owner, file_of, owner_of, package_of
from recexport.capture.python.places import Place
from recexport.capture.python.readings import GENERATORS, Reading, state_of

_MODULES_OWN = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_MOST_SEARCHED = 1000  # entries of one container: a vocabulary holds no further state
# Past any warm-up, and a multiple of any period up to 16 and of the round ones.
_LATE = 720_720_000
_PLAIN = {type(None), bool, int, float, str, bytes}
_TRACED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, Reading)
_CACHED = type(functools.cache(int))
# The attributes by which these hold a function, or what it works on.
_WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    collections.defaultdict: ("default_factory",),
}


def _file_of(kind: type) -> str:
    if not kind.__flags__ & (1 << 9) or kind.__flags__ & (1 << 8):  # written in C
        return "<frozen builtins>"
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or "<stdin>"


def _holds_a_tensor(held: object, depth: int = 4) -> bool:
    """Or anything else that only has a meaning in one trace."""
    if issubclass(type(held), _TRACED):
        return True
    if depth == 0 or type(held) in _PLAIN or isinstance(held, type | types.ModuleType):
        return False
    inside = held if isinstance(held, (*places.CONTAINERS, tuple)) else getattr(held, "__dict__", {})
    return any(_holds_a_tensor(each, depth - 1) for each in (inside.values() if isinstance(inside, dict) else inside))


def _is_number(held: object) -> bool:
    return issubclass(type(held), int | float) and type(held) is not bool


class Count(NamedTuple):
    """A number that a call has moved by `step`."""

    value: Any
    step: Any
    set: Callable[[Any], None]


class Attributes:
    """A snapshot of all the state that a model's code can reach by name, to find what a call changed and to undo it."""

    def __init__(self, model: object) -> None:
        self.functions: list[types.FunctionType] = []  # the user's, which the model may call
        self.generators: dict[Any, bytes] = {}  # with their states
        self.partials: list[functools.partial[Any]] = []
        self._model = model
        self._included: list[tuple[types.CodeType, dict[str, Any]]] = []
        self._places: list[Place] = []
        self._iterators: list[str] = []  # which any call may have advanced
        self._seen: dict[Hashable, object] = {}
        self._logs: set[int] = set()  # the containers that are a global or the like, and no part of an object
        self._foreign: set[Place] = set()  # those of installed packages that define no part of the model
        modules = list(model.named_modules()) if isinstance(model, nn.Module) else [("", model)]
        kinds = {base for _, module in modules for base in type(module).__mro__}
        self._packages = {None, *(package_of(_file_of(kind)) for kind in kinds)}
        self._search([(path, module, False) for path, module in modules])

    def include(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Add the globals of code that is about to run, in case no name led to it."""
        self._included.append((code, namespace))
        self._search(self._globals_of(code, namespace))

    def renewed(self) -> "Attributes":
        """A snapshot of the same state as it is now."""
        new = Attributes(self._model)
        for code, namespace in self._included:
            new.include(code, namespace)
        return new

    def _search(self, roots: Iterable[tuple[str, Any, bool]]) -> None:
        waiting = collections.deque(roots)
        while waiting:
            name, held, is_foreign = waiting.popleft()
            if type(held) not in _PLAIN and not issubclass(type(held), _TRACED) and self._is_new(id(held), held):
                count = len(self._places)
                waiting += self._inside(name, held, is_foreign)
                self._foreign.update(self._places[count:] if is_foreign else ())

    def _is_new(self, key: Hashable, held: object) -> bool:
        is_new = key not in self._seen
        self._seen[key] = held
        return is_new

    def _is_foreign(self, file: str) -> bool:
        return package_of(file) not in self._packages

    def _add(self, place: Place, is_foreign: bool, skipped: Any = ()) -> list[tuple[str, Any, bool]]:
        self._places.append(place)
        if isinstance(place, places.Container) and len(place.holder) > _MOST_SEARCHED:
            return []
        entries = place.before().items()
        return [
            (place.name_of(key if type(key) in _PLAIN else "..."), held, is_foreign)
            for key, held in entries
            if type(held) not in _PLAIN and key not in skipped
        ]

    def _inside(self, name: str, held: Any, is_foreign: bool) -> Iterator[tuple[str, Any, bool]]:
        """Add the places that `held` is, and yield what it leads to."""
        kind = type(held)
        for field in _WRAPPERS.get(kind, ()):
            yield name, getattr(held, field), is_foreign
        if kind is functools.partial:
            self.partials.append(held)
        elif kind is types.FunctionType:
            yield from self._function(held)
        elif kind is _CACHED:
            self._places.append(places.LruCache(getattr(held, "__name__", name), held))
            yield name, held.__wrapped__, is_foreign
        elif issubclass(kind, type):
            yield from self._class(held)
        elif issubclass(kind, GENERATORS):
            self.generators[held] = state_of(held)
        elif kind is numpy.ndarray and held.size <= _MOST_SEARCHED and not held.dtype.hasobject:
            self._places.append(places.Array(name, held))
        elif kind in (types.GeneratorType, itertools.cycle) or kind.__name__.endswith("_iterator"):
            self._iterators += [name] * (not is_foreign)
        elif issubclass(kind, tuple) and len(held) <= _MOST_SEARCHED:
            yield from ((f"{name}.{at}", each, is_foreign) for at, each in enumerate(held))
        elif not issubclass(kind, types.ModuleType):
            yield from self._object(name, held, is_foreign)

    def _object(self, name: str, held: Any, is_foreign: bool) -> Iterator[tuple[str, Any, bool]]:
        kind, file = type(held), _file_of(type(held))
        if issubclass(kind, places.CONTAINERS):
            yield from self._add(places.Container(name, held), is_foreign)
        is_module, is_users = issubclass(kind, nn.Module), owner_of(file) is Owner.USER
        is_holder = kind in (types.SimpleNamespace, threading.local) or kind.__module__ in ("weakref", "argparse")
        if not (is_module or is_users or is_holder or kind is collections.UserDict):
            return
        is_foreign |= is_users and not is_module and self._is_foreign(file)
        yield name, kind, is_foreign
        if kind.__dictoffset__ or is_holder:
            own = getattr(held, "__dict__", {})
            yield from self._add(places.Container(name, own), is_foreign, _MODULES_OWN if is_module else ())
        if is_module:
            yield from ((f"{name}.{key}", child, is_foreign) for key, child in own.get("_modules", {}).items())
            yield from ((name, hook, is_foreign) for hooks in _HOOKS for hook in own.get(hooks, {}).values())
        elif places.slots_of(kind):
            yield from self._add(places.Fields(name, held), is_foreign)

    def _class(self, kind: type) -> Iterator[tuple[str, Any, bool]]:
        if owner_of(file := _file_of(kind)) is Owner.USER and not self._is_foreign(file):
            yield from self._variables(self._add(places.Fields(kind.__name__, kind), False))
            methods = (held for name, held in vars(kind).items() if name.startswith("__") and callable(held))
            yield from ((kind.__name__, held, False) for held in (*methods, *kind.__bases__))

    def _variables(self, found: list[tuple[str, Any, bool]]) -> list[tuple[str, Any, bool]]:
        self._logs.update(id(held) for _, held, _ in found)
        return found

    def _function(self, function: types.FunctionType) -> Iterator[tuple[str, Any, bool]]:
        code, name = function.__code__, function.__name__
        if owner_of(file_of(code, function.__globals__)) is not Owner.USER:
            yield name, vars(function).get("__wrapped__"), False
            return
        self.functions.append(function)
        is_foreign = self._is_foreign(code.co_filename)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        yield from self._variables([(f"default argument of {name}", held, is_foreign) for held in defaults])
        yield name, vars(function), is_foreign
        for variable, cell in zip(code.co_freevars, function.__closure__ or ()):
            place = places.Cell(variable, cell)
            if variable in assigned_in(code, "DEREF") and self._is_new((id(cell), variable), cell):
                self._places.append(place)
                self._foreign.update([place] * is_foreign)
            for held in place.before().values():
                yield from self._named(variable, held, code, is_foreign)
        yield from self._globals_of(code, function.__globals__)

    def _globals_of(self, code: types.CodeType, namespace: dict[str, Any]) -> Iterator[tuple[str, Any, bool]]:
        if not self._is_new((id(code), id(namespace)), (code, namespace)):
            return
        names, is_foreign = names_in(code), self._is_foreign(code.co_filename)
        self._assigned(names if "globals" in names else assigned_in(code, "GLOBAL"), namespace, is_foreign)
        for name in sorted(names):
            # A module that is no global may be imported inside the function.
            yield from self._named(name, namespace.get(name, sys.modules.get(name)), code, is_foreign)

    def _assigned(self, names: Iterable[str], namespace: dict[str, Any], is_foreign: bool) -> None:
        new = [places.Variable(name, namespace) for name in names if self._is_new((id(namespace), name), namespace)]
        self._places += new
        self._foreign.update(new if is_foreign else ())

    def _named(self, name: str, held: Any, code: types.CodeType, is_foreign: bool) -> Iterator[tuple[str, Any, bool]]:
        """A variable that `code` uses. Of a module, only the attributes that it names."""
        if not issubclass(type(held), types.ModuleType):
            yield from self._variables([(name, held, is_foreign)])
            return
        if held is numpy.random:
            yield "numpy.random", numpy.random.rand.__self__, False
        own, names = vars(held), names_in(code)
        file = own.get("__file__") or ("<frozen builtins>" if own.get("__spec__") else "<stdin>")
        if (owner_of(file) is Owner.USER or held is numpy) and self._is_new((id(code), id(held)), held):
            is_foreign = self._is_foreign(file)
            self._assigned(names if "setattr" in names else assigned_in(code, "ATTR"), own, is_foreign)
            for attribute in sorted(names & own.keys()):
                yield from self._named(f"{name}.{attribute}", own[attribute], code, is_foreign)

    def _changes(self) -> dict[Place, list[Hashable]]:
        """What an installed package keeps for itself counts only if a tensor is among it."""
        found = {place: keys for place in self._places if (keys := place.changed())}
        if any(self._gained_a_tensor(place, keys) for place, keys in found.items() if place in self._foreign):
            return found
        return {place: keys for place, keys in found.items() if place not in self._foreign}

    @staticmethod
    def _gained_a_tensor(place: Place, keys: list[Hashable]) -> bool:
        if isinstance(place, places.LruCache):
            return _holds_a_tensor(place.results())
        entries = place.entries()
        return _holds_a_tensor([(key, entries.get(key)) for key in keys], depth=5)

    def changed(self) -> list[str]:
        """A function's cache of plain values is left out, since a later call finds what it would compute."""
        names = [
            place.name_of(key if type(key) in _PLAIN else "...")
            for place, keys in self._changes().items()
            if not isinstance(place, places.LruCache) or self._gained_a_tensor(place, keys)
            for key in keys
            if key not in _MODULES_OWN
        ]
        return list(dict.fromkeys(names + self._iterators))

    def counts(self) -> list[Count]:
        """The numbers that have changed. One that is a size, or a sum of sizes, counts up from 0."""
        found = []
        for place, keys in self._changes().items():
            before, after = place.before(), place.entries()
            for key in keys if not isinstance(place.holder, set) else ():
                old, new, put = before.get(key), after.get(key), functools.partial(place.put, key)
                if type(old) is type(new) is torch.SymInt:
                    found.append(Count(0, 1, put))
                elif {type(old), type(new)} <= {int, float}:
                    found.append(Count(new, new - old, put))  # type: ignore[operator]
        return found

    def advance_counters(self) -> bool:
        """Set each number that has changed to what it would be after very many calls."""
        counters = [
            (place, key, type(number))
            for place, keys in self._changes().items()
            if not isinstance(place, places.LruCache) and not isinstance(place.holder, set)
            for key, number in place.entries().items()
            if key in keys and type(number) is int
        ]
        for place, key, kind in counters:
            place.put(key, kind(_LATE - 1))
        return bool(counters)

    def _is_logged(self, place: Place, keys: list[Hashable]) -> bool:
        """Whether a container outside the model has only gained plain entries, which are no counts."""
        if id(place.holder) not in self._logs or not isinstance(place, places.Container):
            return False
        is_count = isinstance(place.holder, dict) and any(_is_number(place.holder.get(key)) for key in keys)
        return place.before().keys().isdisjoint(keys) and not is_count and not self._gained_a_tensor(place, keys)

    def restore(self) -> None:
        """Undo the changes. If all are lines added to logs, they stay, since other threads may have written some."""
        changes = self._changes()
        if not all(self._is_logged(place, keys) for place, keys in changes.items()):
            for place in changes:
                place.restore()
