"""The functions, and the places that may hold state, to which a model's attributes and its code's names lead."""

import collections
import functools
import itertools
import sys
import threading
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from recexport.capture.python import places
from recexport.capture.python.bytecode import assigned_in, names_in
from recexport.capture.python.frames import Owner, file_of, owner_of, package_of
from recexport.capture.python.places import Place
from recexport.capture.python.readings import GENERATORS, Reading, state_of

MODULES_OWN = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# Python 3.14 makes this of a class's annotations. It leads to the class's own dict, which only `setattr` may change.
_ANNOTATE = "__annotate_func__"
_MOST_SEARCHED = 1000  # entries of one container: a vocabulary holds no further state
PLAIN = {type(None), bool, int, float, str, bytes}
TRACED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, Reading)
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


class Reachable:
    """The result of a search from a model. Each place that it finds takes a snapshot of its contents."""

    def __init__(self, model: object) -> None:
        self.functions: list[types.FunctionType] = []  # the user's, which the model may call
        self.generators: dict[Any, bytes] = {}  # with their states
        self.partials: list[functools.partial[Any]] = []
        self.bound_builtins: dict[str, Any] = {}  # each inside a `types.MethodType`, by the name of that
        self.places: list[Place] = []
        self.iterators: list[str] = []  # which any call may have advanced
        self._seen: dict[Hashable, object] = {}
        self.references: collections.Counter[int] = collections.Counter()  # to each object, by its id
        self.names: dict[int, list[str]] = {}  # of those references that are a global or the like
        self.foreign: set[Place] = set()  # those of installed packages that define no part of the model
        modules = list(model.named_modules()) if isinstance(model, nn.Module) else [("", model)]
        kinds = {base for _, module in modules for base in type(module).__mro__}
        self._packages = {None, *(package_of(_file_of(kind)) for kind in kinds)}
        self._search([(path, module, False) for path, module in modules])

    def add_globals(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self._search(self._globals_of(code, namespace))

    def _search(self, roots: Iterable[tuple[str, Any, bool]]) -> None:
        waiting = collections.deque(roots)
        while waiting:
            name, held, is_foreign = waiting.popleft()
            self.references[id(held)] += 1
            if type(held) not in PLAIN and not issubclass(type(held), TRACED) and self._is_new(id(held), held):
                count = len(self.places)
                waiting += self._inside(name, held, is_foreign)
                self.foreign.update(self.places[count:] if is_foreign else ())

    def _is_new(self, key: Hashable, held: object) -> bool:
        is_new = key not in self._seen
        self._seen[key] = held
        return is_new

    def _is_foreign(self, file: str) -> bool:
        return package_of(file) not in self._packages

    def _add(self, place: Place, is_foreign: bool, skipped: Any = ()) -> list[tuple[str, Any, bool]]:
        self.places.append(place)
        if isinstance(place, places.Container) and len(place.holder) > _MOST_SEARCHED:
            return []
        entries = place.before().items()
        return [
            (place.name_of(key if type(key) in PLAIN else "..."), held, is_foreign)
            for key, held in entries
            if type(held) not in PLAIN and key not in skipped
        ]

    def _inside(self, name: str, held: Any, is_foreign: bool) -> Iterator[tuple[str, Any, bool]]:
        """Add the places that `held` is, and yield what it leads to."""
        kind = type(held)
        for field in _WRAPPERS.get(kind, ()):
            yield name, getattr(held, field), is_foreign
        if kind is functools.partial:
            self.partials.append(held)
        elif kind is types.MethodType and isinstance(held.__func__, types.BuiltinFunctionType) and not is_foreign:
            self.bound_builtins[name] = held.__func__
        elif kind is types.FunctionType:
            yield from self._function(held)
        elif kind is _CACHED:
            self.places.append(places.LruCache(getattr(held, "__name__", name), held))
            yield name, held.__wrapped__, is_foreign
        elif issubclass(kind, type):
            yield from self._class(held)
        elif issubclass(kind, GENERATORS):
            self.generators[held] = state_of(held)
        elif kind is numpy.ndarray and held.size <= _MOST_SEARCHED and not held.dtype.hasobject:
            self.places.append(places.Array(name, held))
        elif kind in (types.GeneratorType, itertools.cycle) or kind.__name__.endswith("_iterator"):
            self.iterators += [name] * (not is_foreign)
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
            yield from self._add(places.Container(name, own), is_foreign, MODULES_OWN if is_module else ())
        if is_module:
            yield from ((f"{name}.{key}", child, is_foreign) for key, child in own.get("_modules", {}).items())
            yield from ((name, hook, is_foreign) for hooks in _HOOKS for hook in own.get(hooks, {}).values())
        elif places.slots_of(kind):
            yield from self._add(places.Fields(name, held), is_foreign)

    def _class(self, kind: type) -> Iterator[tuple[str, Any, bool]]:
        if owner_of(file := _file_of(kind)) is Owner.USER and not self._is_foreign(file):
            yield from self._variables(self._add(places.Fields(kind.__name__, kind), False))
            special = (held for name, held in vars(kind).items() if name.startswith("__") and name != _ANNOTATE)
            methods = filter(callable, special)
            yield from ((kind.__name__, held, False) for held in (*methods, *kind.__bases__))

    def _variables(self, found: list[tuple[str, Any, bool]]) -> list[tuple[str, Any, bool]]:
        for name, held, _ in found:
            self.names.setdefault(id(held), []).append(name.rpartition(".")[2])
        return found

    def _function(self, function: types.FunctionType) -> Iterator[tuple[str, Any, bool]]:
        code, name = function.__code__, function.__name__
        if owner_of(file_of(code, function.__globals__)) is not Owner.USER:
            yield name, vars(function).get("__wrapped__"), False
            return
        self.functions.append(function)
        is_foreign = self._is_foreign(code.co_filename)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        yield from ((f"default argument of {name}", held, is_foreign) for held in defaults)
        yield name, vars(function), is_foreign
        for variable, cell in zip(code.co_freevars, function.__closure__ or ()):
            place = places.Cell(variable, cell)
            if variable in assigned_in(code, "DEREF") and self._is_new((id(cell), variable), cell):
                self.places.append(place)
                self.foreign.update([place] * is_foreign)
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
        self.places += new
        self.foreign.update(new if is_foreign else ())

    def _named(self, name: str, held: Any, code: types.CodeType, is_foreign: bool) -> Iterator[tuple[str, Any, bool]]:
        """A variable that `code` uses. Of a module, only the attributes that it names."""
        if not issubclass(type(held), types.ModuleType):
            yield from self._variables([(name, held, is_foreign)])
            return
        if held is numpy.random:
            yield "numpy.random", vars(held)["rand"].__self__, False
        own, names = vars(held), names_in(code)
        file = own.get("__file__") or ("<frozen builtins>" if own.get("__spec__") else "<stdin>")
        if (owner_of(file) is Owner.USER or held is numpy) and self._is_new((id(code), id(held)), held):
            is_foreign = self._is_foreign(file)
            self._assigned(names if "setattr" in names else assigned_in(code, "ATTR"), own, is_foreign)
            for attribute in sorted(names & own.keys()):
                yield from self._named(f"{name}.{attribute}", own[attribute], code, is_foreign)
