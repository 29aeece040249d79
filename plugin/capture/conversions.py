"""`int`, `len` and their relatives, for a model that gives them sizes. Python's own want a plain number.

As torch.fx does for `len`, they are put among the globals of the model's code, and only where a trace has needed them.
"""

import builtins
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from recexport.capture import arrays
from recexport.capture.diagnosis import Code
from recexport.capture.substitution import is_capturing, patched, stock, substitutes_in_export
from recexport.internals import FakeTensor, expression_of, is_fake, is_from_data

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


def _rounding(name: str) -> None:
    usual = stock(getattr(torch.SymFloat, f"__{name}__"))

    @substitutes_in_export(torch.SymFloat, f"__{name}__")
    def rounded(number: torch.SymFloat) -> Any:
        """As a tensor, if it comes from one. torch cannot save a graph that rounds a number."""
        if not is_from_data(expression_of(number)):
            return usual(number)
        return getattr(torch.scalar_tensor(number, dtype=torch.float64), name)().long().item()  # type: ignore[arg-type]


_rounding("ceil")
_rounding("floor")
_list = FakeTensor.tolist


def _lazy_list(tensor: FakeTensor) -> Any:
    varies = is_capturing() and tensor.dim() == 1 and not isinstance(expression_of(tensor.shape[0]), int)
    return Listed(tensor) if varies else _list(tensor)


class StandIns:
    """The globals and the methods of fake tensors that are replaced."""

    def __init__(self) -> None:
        self._globals: dict[tuple[int, str], tuple[dict[str, object], object]] = {}
        self._methods: dict[str, object] = {}

    def __len__(self) -> int:
        return len(self._globals) + len(self._methods)

    def extended(self, codes: Iterable[Code]) -> "StandIns":
        """With those too that these functions use."""
        more = StandIns()
        more._globals, more._methods = dict(self._globals), dict(self._methods)
        for namespace, names in codes:
            found = {name: _STAND_INS[name] for name in names if name in _STAND_INS and name not in namespace}
            if "numpy" in names or any(namespace.get(name) is numpy for name in names):
                found |= arrays.stand_ins(namespace)
                more._methods |= arrays.TENSOR_METHODS
            more._globals |= {(id(namespace), name): (namespace, stand_in) for name, stand_in in found.items()}
            more._methods |= {"tolist": _lazy_list} if "tolist" in names else {}
        return more

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for (_, name), (namespace, stand_in) in self._globals.items():
                undo.callback(
                    *((namespace.__setitem__, name, namespace[name]) if name in namespace else (namespace.pop, name))
                )
                namespace[name] = stand_in
            for name, method in self._methods.items():
                undo.enter_context(patched(FakeTensor, name, method))
            yield
