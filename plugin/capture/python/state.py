"""What a call leaves behind: in the model's attributes, and in its code's globals, classes, closures and caches."""

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from recexport.capture.python import places
from recexport.capture.python.bytecode import used_by
from recexport.capture.python.places import Place
from recexport.capture.python.reach import MODULES_OWN, PLAIN, TRACED, Reachable
from recexport.internals import FakeTensor


def _holds(held: object, kinds: Any, depth: int = 5) -> bool:
    if issubclass(type(held), kinds):
        return True
    if depth == 0 or type(held) in PLAIN or isinstance(held, type | types.ModuleType):
        return False
    inside = held if isinstance(held, (*places.CONTAINERS, tuple)) else getattr(held, "__dict__", {})
    return any(_holds(each, kinds, depth - 1) for each in (inside.values() if isinstance(inside, dict) else inside))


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
        self._model, self.found = model, Reachable(model)
        self._included: list[tuple[types.CodeType, dict[str, Any]]] = []

    def include(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Note code that this thread is about to run, and add its globals, in case no name led to it."""
        self._included.append((code, namespace))
        self.found.add_globals(code, namespace)

    def renewed(self) -> "Attributes":
        """A snapshot of the same state as it is now."""
        new = Attributes(self._model)
        for code, namespace in self._included:
            new.include(code, namespace)
        return new

    def _changes(self) -> dict[Place, list[Hashable]]:
        """What an installed package keeps for itself counts only if a tensor is among it."""
        found = {place: keys for place in self.found.places if (keys := place.changed())}
        if any(self._gained_a_tensor(place, keys) for place, keys in found.items() if place in self.found.foreign):
            return found
        return {place: keys for place, keys in found.items() if place not in self.found.foreign}

    def _own_changes(self) -> dict[Place, list[Hashable]]:
        """Without those of other threads, as far as the code that this one has run is known."""
        found = self._changes()
        if not found or not self._included:
            return found
        used = {name for code, _ in self._included for name in used_by(code)}
        return {place: keys for place, keys in found.items() if not self._is_another_threads(place, keys, used)}

    def _is_another_threads(self, place: Place, keys: list[Hashable], used: set[str]) -> bool:
        """Whether only variables lead to it, and the code that this thread has run uses none of them."""
        names = self.found.names.get(id(place.holder), [])
        if isinstance(place, places.Variable | places.Cell):
            names = [place.name]
        elif not isinstance(place, places.Container) or len(names) < max(1, self.found.references[id(place.holder)]):
            return False
        return used.isdisjoint([*names, "globals", "setattr"]) and not self._gained_a_tensor(place, keys, FakeTensor)

    @staticmethod
    def _gained_a_tensor(place: Place, keys: list[Hashable], kinds: Any = TRACED) -> bool:
        if isinstance(place, places.LruCache):
            return _holds(place.results(), kinds)
        entries = place.entries()
        return _holds([(key, entries.get(key)) for key in keys], kinds)

    def changed(self) -> list[str]:
        """A function's cache of plain values is left out, since a later call finds what it would compute."""
        names = [
            place.name_of(key if type(key) in PLAIN else "...")
            for place, keys in self._changes().items()
            if not isinstance(place, places.LruCache) or self._gained_a_tensor(place, keys)
            for key in keys
            if key not in MODULES_OWN
        ]
        return list(dict.fromkeys(names + self.found.iterators))

    def counts(self) -> list[Count]:
        """The numbers that have changed. One that is a size, or a sum of sizes, counts up from 0."""
        found = []
        for place, keys in self._own_changes().items():
            before, after = place.before(), place.entries()
            for key in keys if not isinstance(place.holder, set) else ():
                old, new, put = before.get(key), after.get(key), functools.partial(place.put, key)
                if type(old) is type(new) is torch.SymInt:
                    found.append(Count(0, 1, put))
                elif {type(old), type(new)} <= {int, float}:
                    found.append(Count(new, new - old, put))  # type: ignore[operator]
        return found

    def _is_logged(self, place: Place, keys: list[Hashable]) -> bool:
        """Whether a container outside the model has only gained plain entries, which are no counts."""
        if id(place.holder) not in self.found.names or not isinstance(place, places.Container):
            return False
        is_count = isinstance(place.holder, dict) and any(_is_number(place.holder.get(key)) for key in keys)
        return place.before().keys().isdisjoint(keys) and not is_count and not self._gained_a_tensor(place, keys)

    def restore(self) -> None:
        """Undo the changes. If all are lines added to logs, they stay, since other threads may have written some."""
        changes = self._own_changes()
        if not all(self._is_logged(place, keys) for place, keys in changes.items()):
            for place in changes:
                place.restore()
