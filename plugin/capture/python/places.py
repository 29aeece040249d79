"""The kinds of place in which a call can leave state, each with the interface of a dict and a snapshot."""

import collections
import gc
import itertools
import operator
from collections.abc import Hashable
from typing import Any

import numpy

Entries = dict[Hashable, Any]
CONTAINERS = (dict, list, set, collections.deque)
_ABSENT = object()


def _is_same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, float, str, bytes) and old == new)


class Place:
    """`holder`, with the entries that it had when this was made."""

    def __init__(self, name: str, holder: Any) -> None:
        self.name, self.holder = name, holder
        self._before = self.entries()

    def entries(self) -> Entries:
        raise NotImplementedError

    def put(self, key: Any, entry: Any) -> None:
        self.holder[key] = entry

    def remove(self, key: Any) -> None:
        del self.holder[key]

    def before(self) -> Entries:
        return self._before

    def changed(self) -> list[Hashable]:
        """The key of each entry that is new, gone or another."""
        old, new = self.before(), self.entries()
        return [key for key in old | new if not _is_same(old.get(key, _ABSENT), new.get(key, _ABSENT))]

    def name_of(self, key: Hashable) -> str:
        return f"{self.name}.{key}".lstrip(".")

    def restore(self) -> None:
        for key in self.changed():
            self.put(key, self._before[key]) if key in self._before else self.remove(key)


class Container(Place):
    """A dict, list, set or deque. It may be as large as a vocabulary, so an unchanged one is told quickly."""

    def __init__(self, name: str, holder: Any) -> None:
        self.name, self.holder = name, holder
        self._keys, self._values = self._contents()

    def _contents(self) -> tuple[list[Any], list[Any]]:
        if isinstance(self.holder, dict):
            return list(dict.keys(self.holder)), list(dict.values(self.holder))
        return [], list(self.holder)

    def _as_entries(self, keys: list[Any], values: list[Any]) -> Entries:
        return dict(zip(values if isinstance(self.holder, set) else keys or itertools.count(), values))

    def entries(self) -> Entries:
        return self._as_entries(*self._contents())

    def before(self) -> Entries:
        return self._as_entries(self._keys, self._values)

    def changed(self) -> list[Hashable]:
        pairs = zip(self._contents(), (self._keys, self._values))
        is_same = all(len(new) == len(old) and all(map(operator.is_, new, old)) for new, old in pairs)
        return [] if is_same else super().changed()

    def restore(self) -> None:
        if isinstance(self.holder, dict):
            # Entry by entry, so that no other thread finds it empty.
            before = self.before()
            for key in self.changed():
                self.put(key, before[key]) if key in before else self.remove(key)
        elif isinstance(self.holder, list):
            self.holder[:] = self._values
        else:
            self.holder.clear()
            (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(self._values)


class Variable(Place):
    """One global. The file's others may be another thread's to change."""

    def entries(self) -> Entries:
        return {self.name: self.holder[self.name]} if self.name in self.holder else {}

    def name_of(self, key: Hashable) -> str:
        return f"global {self.name}"


class Fields(Place):
    """The attributes of a class, or the slots of an object."""

    def entries(self) -> Entries:
        if isinstance(self.holder, type):
            return {name: held for name, held in vars(self.holder).items() if not name.startswith("__")}
        found = {name: getattr(self.holder, name, _ABSENT) for name in slots_of(type(self.holder))}
        return {name: held for name, held in found.items() if held is not _ABSENT}

    def put(self, key: Any, entry: Any) -> None:
        setattr(self.holder, key, entry)

    def remove(self, key: Any) -> None:
        delattr(self.holder, key)


def slots_of(kind: type) -> list[str]:
    fields = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return [name for name, field in fields if type(field).__name__ == "member_descriptor"]


class Cell(Fields):
    """A variable of a closure."""

    def entries(self) -> Entries:
        try:
            return {"cell_contents": self.holder.cell_contents}
        except ValueError:  # it has no value yet
            return {}

    def name_of(self, key: Hashable) -> str:
        return f"variable {self.name}"


class LruCache(Place):
    """A `functools.lru_cache`. Its table is edited directly, since clearing it would lose the user's entries."""

    def _table(self) -> Entries:
        tables = [each for each in gc.get_referents(self.holder) if type(each) is dict]
        return [table for table in tables if table is not vars(self.holder)][-1]

    def entries(self) -> Entries:
        return dict(self._table())

    def results(self) -> list[Any]:
        return [*self._table().values(), *gc.get_referents(self.holder)]

    def name_of(self, key: Hashable) -> str:
        return f"cache of {self.name}"

    def restore(self) -> None:
        if not self._before:
            return self.holder.cache_clear()
        for key in self._table().keys() - self._before.keys():
            del self._table()[key]


class Array(Place):
    """A small NumPy array."""

    def entries(self) -> Entries:
        return {"values": self.holder.tobytes()}

    def restore(self) -> None:
        self.holder[...] = numpy.frombuffer(self._before["values"], self.holder.dtype).reshape(self.holder.shape)
