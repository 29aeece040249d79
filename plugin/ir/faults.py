"""Internal errors that a compilation survives, by going without the pass or the kernel that raised them."""

import contextlib
import traceback
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import torch

from recexport.ops.errors import ExportError, InputError, SelfCheckWarning

# These say something about the model or the machine, and are for the caller.
DELIBERATE = (ExportError, InputError, OSError, MemoryError, torch.OutOfMemoryError, Warning)
Faults = dict[str, Exception]  # each error, by its line for `explain()`
_faults: ContextVar[Faults | None] = ContextVar("faults", default=None)


@contextlib.contextmanager
def collecting_faults() -> Iterator[Faults]:
    """Let `recover` succeed inside the block, and warn of each fault once the block has ended."""
    faults: Faults = {}
    token = _faults.set(faults)
    try:
        yield faults
    finally:
        _faults.reset(token)
    for line, error in faults.items():
        warn_of_fault(line, error)


def warn_of_fault(line: str, error: Exception) -> None:
    warning = SelfCheckWarning(f"{line}. The results are right, but this is a fault in recexport: please report it")
    warning.__cause__ = error  # its traceback shows where warnings are errors
    warnings.warn(warning, stacklevel=2)


def fault_line(error: Exception, doing: str) -> str:
    said, frame = str(error).strip().partition("\n")[0][:200], traceback.extract_tb(error.__traceback__)[-1]
    return f"Internal error in {doing}: {type(error).__name__}: {said} ({Path(frame.filename).name}:{frame.lineno})"


def recover(error: Exception, doing: str) -> str:
    """Record an internal error, and return it as a reason, such as "it met an internal error (KeyError)".

    Raises `error` again if it is deliberate, or if nothing collects faults.
    """
    if isinstance(error, DELIBERATE) or (faults := _faults.get()) is None:
        raise error
    faults.setdefault(fault_line(error, doing), error)
    return f"it met an internal error ({type(error).__name__})"
