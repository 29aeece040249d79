"""`int`, `len` and their relatives, for a model that gives them sizes. Python's own want a plain number.

As torch.fx does for `len`, they are put among the globals of the model's code, and only where a trace has needed them.
"""

import builtins
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from recexport.internals import is_fake

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Listed(Sequence[Any]):
    """`tensor.tolist()` of a length that varies. It becomes a list, which fixes that length, only if it must."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __len__(self) -> int:
        return int(self.tensor.shape[0])

    def __getitem__(self, index: Any) -> Any:
        return Listed(self.tensor[index]) if isinstance(index, slice) else self.tensor[index].item()


def _number(given: Any) -> Any:
    return given.item() if is_fake(given) else given


class _Type(type):
    """A stand-in for a builtin type, but for its calls."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__bases__[0]) or type(instance) is cls.symbolic  # type: ignore[attr-defined]

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls.__bases__[0])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[0]

    def __hash__(cls) -> int:
        return hash(cls.__bases__[0])


class _Int(int, metaclass=_Type):
    symbolic, dtype = torch.SymInt, numpy.dtype(int)

    def __new__(cls, given: Any = 0, /, *args: Any, **kwargs: Any) -> Any:
        number = _number(given)
        if isinstance(number, torch.SymBool):
            return torch.sym_ite(number, 1, 0)
        return torch.sym_int(number) if isinstance(number, _SYMBOLIC) else int(number, *args, **kwargs)


class _Float(float, metaclass=_Type):
    symbolic, dtype = torch.SymFloat, numpy.dtype(float)

    def __new__(cls, given: Any = 0.0, /) -> Any:
        number = _number(given)
        return torch.sym_float(number) if isinstance(number, _SYMBOLIC) else float(number)


def _len(given: Any, /) -> Any:
    tensor = given.tensor if isinstance(given, Listed) else given
    return tensor.shape[0] if isinstance(tensor, Tensor) and tensor.dim() else len(given)


def _reducing(name: str) -> Any:
    def reduce(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and isinstance(args[0], Listed):
            return getattr(args[0].tensor, name)().item()
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].dim() == 1:
            return getattr(args[0], name)()
        return getattr(builtins, name)(*args, **kwargs)

    return reduce


_STAND_INS = {"int": _Int, "float": _Float, "len": _len, **{name: _reducing(name) for name in ("max", "min", "sum")}}


class StandIns:
    """The places where a builtin is replaced."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, str], dict[str, object]] = {}
        self.lists_lazily = False

    def add(self, namespace: dict[str, object], names: Sequence[str]) -> bool:
        """Replace those that some code uses, given its globals and its names. Returns whether any is new."""
        before = len(self._places), self.lists_lazily
        own = [name for name in names if name in _STAND_INS and name not in namespace]
        self._places |= {(id(namespace), name): namespace for name in own}
        self.lists_lazily |= "tolist" in names
        return before != (len(self._places), self.lists_lazily)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for (_, name), namespace in self._places.items():
                namespace[name] = _STAND_INS[name]
                undo.callback(namespace.pop, name)
            yield
