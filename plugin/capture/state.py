"""What a call leaves in the plain attributes of a model, and in the containers and objects that those hold."""

import collections
import copy
import sys
import types
from typing import Any

from torch import Tensor, nn

from recexport.ir.source import is_library, is_machinery

_MODULES_OWN = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}
_MOST_SEARCHED = 1000  # entries of one container: a vocabulary holds no further state
# Past any warm-up, and a multiple of any period up to 16 and of the round ones.
_LATE = 720_720_000


def _is_users(held: object) -> bool:
    file = getattr(sys.modules.get(type(held).__module__), "__file__", None) or "<stdin>"
    is_libraries = is_machinery(file) or file.startswith(sys.base_prefix) or is_library(file)
    is_instance = not isinstance(held, type | types.ModuleType | types.FunctionType | Tensor | nn.Module)
    return isinstance(held, types.SimpleNamespace) or (is_instance and not is_libraries and hasattr(held, "__dict__"))


def _entries(container: Any) -> dict[Any, Any]:
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


def _is_same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str) and old == new)


class Attributes:
    """A snapshot of those attributes, to find what a call changed and to undo it."""

    def __init__(self, model: object) -> None:
        self._held: dict[int, tuple[str, Any, Any]] = {}  # a name, a container, and a copy of it
        for path, module in model.named_modules() if isinstance(model, nn.Module) else ():
            self._add(path, vars(module), _MODULES_OWN)

    def _add(self, name: str, held: Any, skipped: Any = ()) -> None:
        held = vars(held) if _is_users(held) and not isinstance(held, dict | list) else held
        if not isinstance(held, dict | list | set | tuple | collections.deque) or id(held) in self._held:
            return
        self._held[id(held)] = name, held, copy.copy(held)
        for key, entry in _entries(held).items() if len(held) <= _MOST_SEARCHED else ():
            if key not in skipped:
                self._add(f"{name}.{key}".lstrip("."), entry)

    def _changes(self) -> list[tuple[str, Any, Any]]:
        """The name, the container and the key of each entry that is new, gone or another."""
        found = []
        for name, held, before in self._held.values():
            old, new = _entries(before), _entries(held)
            keys = [key for key in old | new if key not in old or key not in new or not _is_same(old[key], new[key])]
            found += [(f"{name}.{key}".lstrip("."), held, key) for key in keys]
        return found

    def changed(self) -> list[str]:
        return [name for name, _, key in self._changes() if key not in _MODULES_OWN]

    def advance_counters(self) -> bool:
        """Set each whole number that has changed to what it would be after very many calls."""
        counters = [(held, key) for _, held, key in self._changes() if type(_entries(held).get(key)) is int]
        for held, key in counters:
            if not isinstance(held, set):
                held[key] = _LATE - 1
        return bool(counters)

    def restore(self) -> None:
        for held in {id(held): held for _, held, _ in self._changes()}.values():
            held.clear()
            (held.update if isinstance(held, dict | set) else held.extend)(self._held[id(held)][2])
