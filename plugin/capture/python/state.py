"""What a call leaves behind: in the model's attributes, and in its code's globals, classes, closures and caches."""

import contextlib
import functools
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from recexport.capture.errors.diagnosis import paths_of
from recexport.capture.python import places
from recexport.capture.python.bytecode import used_by
from recexport.capture.python.places import Place
from recexport.capture.python.reach import MODULES_OWN, PLAIN, TRACED, Reachable
from recexport.internals import FakeTensor


def _contents(held: object, depth: int = 5) -> Iterator[object]:
    """`held`, and what is inside it if it is a container or an object."""
    yield held
    if depth and type(held) not in PLAIN and not issubclass(type(held), (type, types.ModuleType, *TRACED)):
        inside = held if isinstance(held, (*places.CONTAINERS, tuple)) else getattr(held, "__dict__", {})
        for each in inside.values() if isinstance(inside, dict) else inside:
            yield from _contents(each, depth - 1)


def _holds(held: object, kinds: Any) -> bool:
    return any(issubclass(type(each), kinds) for each in _contents(held))


def _is_number(held: object) -> bool:
    return issubclass(type(held), int | float) and type(held) is not bool


def _restore_if_changed(place: Place) -> None:
    if place.changed():  # another thread may be reading it
        place.restore()


@contextlib.contextmanager
def modules_restored(model: object) -> Iterator[None]:
    """Undo what is set on the model's modules meanwhile, and in the containers that they hold, such as `_buffers`."""
    with contextlib.ExitStack() as undo:
        for module in paths_of(model):
            for held in (vars(module), *vars(module).values()):
                if isinstance(held, dict) or type(held) in (list, set):
                    undo.callback(_restore_if_changed, places.Container("", held))
        yield


class Count(NamedTuple):
    """A number that a call has moved by `step`."""

    value: Any
    step: Any
    set: Callable[[Any], None]


class Attributes:
    """A snapshot of all the state that a model's code can reach by name, to find what a call changed and to undo it."""

    def __init__(self, model: object) -> None:
        self._model, self.found = model, Reachable(model)
        self._has_weights = False
        self._included: list[tuple[types.CodeType, dict[str, Any]]] = []

    def include(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Note code that this thread is about to run, and add its globals, in case no name led to it."""
        self._included.append((code, namespace))
        self.found.add_globals(code, namespace)

    def include_weights(self) -> None:
        """Count it as a change too if a call puts another tensor in a parameter's or a buffer's place."""
        self._has_weights = True
        for module, path in paths_of(self._model).items():
            self.found.places += [places.Container(path, own) for own in (module._parameters, module._buffers)]

    def renewed(self) -> "Attributes":
        """A snapshot of the same state as it is now."""
        new = Attributes(self._model)
        if self._has_weights:
            new.include_weights()
        for code, namespace in self._included:
            new.include(code, namespace)
        return new

    def _changes(self) -> dict[Place, list[Hashable]]:
        """The changed keys of each place. Those in other installed packages count only if one has gained a tensor."""
        found = {place: keys for place in self.found.places if (keys := place.changed())}
        if any(self._gained_a_tensor(place, keys) for place, keys in found.items() if place in self.found.foreign):
            return found
        return {place: keys for place, keys in found.items() if place not in self.found.foreign}

    def _own_changes(self) -> dict[Place, list[Hashable]]:
        """The changes, without those that only another thread can have made."""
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
        """The names of the changed state. An `lru_cache` of plain values is left out, since it changes no result."""
        names = [
            place.name_of(key if type(key) in PLAIN else "...")
            for place, keys in self._changes().items()
            if not isinstance(place, places.LruCache) or self._gained_a_tensor(place, keys)
            for key in keys
            if key not in MODULES_OWN
        ]
        return list(dict.fromkeys(names + self.found.iterators))

    def new_tensors(self) -> list[torch.Tensor]:
        """The tensors in the entries that have changed."""
        entries = [place.entries().get(key) for place, keys in self._changes().items() for key in keys]
        return [each for each in _contents(entries) if issubclass(type(each), torch.Tensor)]  # type: ignore[misc]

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
