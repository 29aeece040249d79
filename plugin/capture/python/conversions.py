"""Symbolic versions of `int`, `len` and related builtins. Python's own return a plain number, which fixes a size.

Once a trace has seen a function convert a size, the calls in its file go to these stand-ins. Where the builtins are
used as values, as in `dtype=int`, and in other threads, they stay as they are.
"""

import builtins
import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from recexport.capture.errors.diagnosis import Code
from recexport.capture.python import arrays
from recexport.capture.python.bytecode import (
    Hook,
    Instructions,
    Rule,
    is_attribute,
    is_called,
)
from recexport.capture.python.readings import following
from recexport.capture.tracing.substitution import (
    in_this_thread,
    is_capturing,
    is_tracing_python,
    patched,
)
from recexport.internals import FakeTensor, expression_of, is_fake

_REPLACED_BY_TORCH: dict[tuple[object, str], Any] = {
    (builtins, "max"): max,
    (builtins, "min"): min,
    (math, "pow"): math.pow,
}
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


def _int(given: Any = 0, /, *args: Any, **kwargs: Any) -> Any:
    number = _number(given)
    if isinstance(number, torch.SymBool):
        return torch.sym_ite(number, 1, 0)
    return torch.sym_int(number) if isinstance(number, _SYMBOLIC) else int(number, *args, **kwargs)


def _float(given: Any = 0.0, /) -> Any:
    number = _number(given)
    return torch.sym_float(number) if isinstance(number, _SYMBOLIC) else float(number)


def _len(given: Any, /) -> Any:
    tensor = given.tensor if isinstance(given, Listed) else given
    return tensor.shape[0] if isinstance(tensor, Tensor) and tensor.dim() else len(given)


class _Math:
    """The `math` module, with a symbolic square root."""

    def __getattr__(self, name: str) -> Any:
        return getattr(math, name)

    @staticmethod
    def sqrt(given: Any, /) -> Any:
        return torch.sym_sqrt(torch.sym_float(given)) if isinstance(given, _SYMBOLIC) else math.sqrt(given)


def _reducing(name: str) -> Any:
    def reduce(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and isinstance(args[0], Listed):
            return getattr(args[0].tensor, name)().item()
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].dim() == 1:
            return getattr(args[0], name)()
        return getattr(builtins, name)(*args, **kwargs)

    return reduce


_STAND_INS = {"int": _int, "float": _float, "len": _len, **{name: _reducing(name) for name in ("max", "min", "sum")}}
_BUILTINS = frozenset((*_STAND_INS, "str"))


_list = FakeTensor.tolist


def _lazy_list(tensor: FakeTensor) -> Any:
    varies = is_capturing() and tensor.dim() == 1 and not isinstance(expression_of(tensor.shape[0]), int)
    return Listed(tensor) if varies else _list(tensor)


def stand_in(value: Any, name: str) -> Any:
    """The hook for a builtin that is called, and for `math`, NumPy or torch where a function is taken from it."""
    if not is_tracing_python():
        return value
    if name in _BUILTINS:
        return following(_STAND_INS.get(name, value)) if value is getattr(builtins, name) else value
    return _Math() if value is math else arrays.stand_in(value)


@functools.cache
def _uses_of(names: frozenset[str]) -> Rule:
    """The rule that hooks each use of these globals. One that ends in a dot is torch, with only a few stand-ins."""

    def uses(instructions: Instructions) -> Iterator[Hook]:
        for index, (each, after) in enumerate(itertools.pairwise(instructions)):
            if each.opname != "LOAD_GLOBAL":
                continue
            if each.argval in names:
                is_wanted = is_called(instructions, index) if each.argval in _BUILTINS else is_attribute(after)
            else:
                is_wanted = f"{each.argval}." in names and is_attribute(after) and after.argval in arrays.FROM_ARRAYS
            if is_wanted:
                yield Hook(index, stand_in, each.argval)

    return uses


class _Installed(threading.local):
    names: Mapping[int, frozenset[str]] = {}


_installed = _Installed()


def stand_in_rule(namespace: dict[str, Any], *, has_readings: bool) -> Rule | None:
    """The rule that hooks the installed stand-ins into functions with these globals, if they need any."""
    names = _installed.names.get(id(namespace), frozenset()) | (_BUILTINS if has_readings else frozenset())
    return _uses_of(names) if names else None


class StandIns:
    """The names that have stand-ins in each file, and the methods of fake tensors that are replaced."""

    def __init__(self) -> None:
        self._names: dict[int, frozenset[str]] = {}  # by the id of the file's globals
        self._methods: dict[str, object] = {}

    def __len__(self) -> int:
        return sum(map(len, self._names.values())) + len(self._methods)

    def extended(self, codes: Iterable[Code]) -> "StandIns":
        """A copy that also has the stand-ins that these functions use."""
        more = StandIns()
        more._names, more._methods = dict(self._names), dict(self._methods)
        for namespace, names in codes:
            found = {name for name in names if name in _STAND_INS and name not in namespace}
            found |= {name for name in names if namespace.get(name) is math and "sqrt" in names}
            if "numpy" in names or any(namespace.get(name) is numpy for name in names):
                found |= {name for name, held in namespace.items() if held is numpy}
                found |= {f"{name}." for name, held in namespace.items() if held is torch}
                more._methods |= arrays.TENSOR_METHODS
            more._names[id(namespace)] = more._names.get(id(namespace), frozenset()) | found
            more._methods |= {"tolist": _lazy_list} if "tolist" in names else {}
        return more

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(patched(_installed, "names", self._names))
            for name, method in self._methods.items():
                undo.enter_context(patched(FakeTensor, name, method))
            yield


@contextlib.contextmanager
def torchs_builtins_in_this_thread() -> Iterator[None]:
    """Inside torch.export, which replaces `max`, `min` and `math.pow` for every thread, give the others their own."""
    with contextlib.ExitStack() as undo:
        for (owner, name), real in _REPLACED_BY_TORCH.items():
            undo.enter_context(patched(owner, name, in_this_thread(getattr(owner, name), real)))
        yield
