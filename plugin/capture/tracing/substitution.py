"""The table of functions that are traced in place of TorchRec's, FBGEMM's and torch's own, and its scope."""

import contextlib
import dataclasses
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Substitution:
    owner: type | types.ModuleType
    name: str
    stock: Callable[..., object]
    code: types.CodeType | None  # of `stock`, unless that is native
    replacement: Callable[..., object]
    in_export: bool  # or only under torch.compile


SUBSTITUTIONS: list[Substitution] = []
_ONLY_IN_EXPORT: list[Substitution] = []
STATIC: set[Callable[..., object]] = set()


def substitutes(owner: type | types.ModuleType, name: str, *, in_export: bool = True) -> Callable[[Function], Function]:
    def register(replacement: Function) -> Function:
        found = getattr(owner, name)
        SUBSTITUTIONS.append(Substitution(owner, name, found, getattr(found, "__code__", None), replacement, in_export))
        return replacement

    return register


def substitutes_in_export(owner: type | types.ModuleType, name: str) -> Callable[[Function], Function]:
    """As `substitutes`, for `recexport.export` alone."""

    def register(replacement: Function) -> Function:
        _ONLY_IN_EXPORT.append(Substitution(owner, name, getattr(owner, name), None, replacement, True))
        return replacement

    return register


def stock(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of a Python function that no substitution touches, for its replacement to fall back on."""
    code = function.__code__.replace()  # Dynamo knows a frame by its code object
    copy = types.FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def static(function: Function) -> Function:
    """Mark a function of a module's configuration. Dynamo runs it rather than tracing it."""
    STATIC.add(function)
    return torch.compiler.assume_constant_result(function)


@torch.compiler.disable
def eagerly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Under torch.compile, end the graph here and call `function` as plain Python."""
    return function(*args, **kwargs)


@dataclass(frozen=True)
class Options:
    expand_sequences: bool = False
    on_bad_id: str = "raise"
    exporting: bool = True  # otherwise torch.compile traces, which can leave a part of the model to Python
    views: bool = False  # a batch's features share its memory, as in TorchRec, since the model writes to them

    def __post_init__(self) -> None:
        if self.on_bad_id not in ("raise", "skip"):
            raise ValueError(f"on_bad_id must be 'raise' or 'skip', not {self.on_bad_id!r}")


class _Thread(threading.local):
    options: Options | None = None


_thread = _Thread()


@contextlib.contextmanager
def using(options: Options) -> Iterator[None]:
    before, _thread.options = _thread.options, options
    try:
        yield
    finally:
        _thread.options = before


@static
def expands_sequences() -> bool:
    return _thread.options is not None and _thread.options.expand_sequences


@static
def skips_bad_ids() -> bool:
    return _thread.options is not None and _thread.options.on_bad_id == "skip"


@static
def is_exporting() -> bool:
    return _thread.options is not None and _thread.options.exporting


def is_tracing_python() -> bool:
    """Whether this thread exports by running Python, and not by Dynamo, as it does in a branch of torch.cond."""
    return not torch.compiler.is_dynamo_compiling() and is_exporting()


@static
def keeps_views() -> bool:
    """torch.jit.trace has no second try, and no passes that would gain from copies."""
    return _thread.options is not None and (_thread.options.views or torch.jit.is_tracing())


def with_views() -> contextlib.AbstractContextManager[None]:
    assert _thread.options is not None
    return using(dataclasses.replace(_thread.options, views=True))


@static
def is_capturing() -> bool:
    return _thread.options is not None


@contextlib.contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    own, before = name in getattr(owner, "__dict__", ()), inspect.getattr_static(owner, name)
    if isinstance(owner, types.FunctionType):
        own, before = True, getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before) if own else delattr(owner, name)


def _trampoline(*args: object, _target: Callable[..., object], **kwargs: object) -> object:
    return _target(*args, **kwargs)


def in_this_thread(replacement: Callable[..., object], original: Callable[..., object]) -> Callable[..., object]:
    """Other threads may be serving or training meanwhile, and get the stock function."""

    def either(*args: object, **kwargs: object) -> object:
        return replacement(*args, **kwargs) if is_capturing() else original(*args, **kwargs)

    return either


def _install(entry: Substitution, undo: contextlib.ExitStack) -> None:
    is_python = isinstance(entry.stock, types.FunctionType)
    either = in_this_thread(entry.replacement, stock(entry.stock) if is_python else entry.stock)
    if is_python and inspect.ismodule(entry.owner) and not entry.stock.__closure__:
        # Others hold the function by `from ... import`, so the function itself must change.
        undo.enter_context(patched(entry.stock, "__code__", _trampoline.__code__))
        undo.enter_context(patched(entry.stock, "__kwdefaults__", {"_target": either}))
    else:
        is_static = isinstance(inspect.getattr_static(entry.owner, entry.name), staticmethod)
        value = staticmethod(either) if is_static else either
        undo.enter_context(patched(entry.owner, entry.name, value))


# Tracing changes torch's global configuration, so one thread does it at a time.
TRACING = threading.RLock()
_installed = False


@contextlib.contextmanager
def substituted(options: Options) -> Iterator[None]:
    """Call the replacements in this thread. It may be nested."""
    global _installed
    with TRACING, using(options), contextlib.ExitStack() as undo:
        if not _installed:
            _installed = True
            undo.callback(globals().__setitem__, "_installed", False)
            for entry in SUBSTITUTIONS:
                if entry.in_export:
                    _install(entry, undo)
        yield


@contextlib.contextmanager
def substituted_in_export() -> Iterator[None]:
    """Inside `substituted`, call the replacements of `substitutes_in_export` too."""
    with contextlib.ExitStack() as undo:
        for entry in _ONLY_IN_EXPORT:
            _install(entry, undo)
        yield
