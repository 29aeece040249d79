"""Calling the kernels. They take addresses and sizes, and know nothing of torch or Python."""

import ctypes
import functools
import struct
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recexport.ops.native.build import BuildError, built, cached_path


class Library:
    def __init__(self, path: Path) -> None:
        try:
            # torch is loaded by now, so the kernels bind to its OpenMP and share its threads.
            self.functions = functions = ctypes.CDLL(str(path))
        except OSError as error:
            raise BuildError(f"the kernels do not load: {error}") from error
        self.code = path.read_bytes()
        self.lanes: int = functions.recexport_lanes()
        self.panel_width: int = functions.recexport_panel_width()
        parameters: Any
        for function, result, parameters in (
            (functions.recexport_create, ctypes.c_void_p, [ctypes.c_char_p]),
            (functions.recexport_destroy, None, [ctypes.c_void_p]),
            (functions.recexport_run, ctypes.c_bool, [ctypes.c_void_p, ctypes.c_char_p]),
            (functions.recexport_distinct, ctypes.c_int64, [ctypes.c_char_p, ctypes.c_int64]),
        ):
            function.restype, function.argtypes = result, parameters

    def distinct_samples(self, inverse: Tensor, keys: Sequence[int]) -> tuple[Tensor, Tensor] | None:
        """The operator `recexport::distinct_samples`, or None for indices that the kernel does not take."""
        if not inverse.is_cpu or inverse.dtype not in (torch.int32, torch.int64) or max(keys) >= inverse.shape[0]:
            return None
        inverse = inverse.contiguous()
        height, samples = inverse.shape
        index, distinct = inverse.new_empty(samples, dtype=torch.int64), inverse.new_empty(height * samples)
        addresses = inverse.data_ptr(), index.data_ptr(), distinct.data_ptr()
        arguments = struct.pack(f"{6 + len(keys)}q", inverse.element_size(), height, samples, *addresses, *keys)
        count = self.functions.recexport_distinct(arguments, len(keys))
        return None if count < 0 else (distinct.as_strided((height, count), (count, 1)), index)


@functools.cache
def _opened(path: Path) -> Library:
    return Library(path)


@functools.cache
def _from_code(code: bytes) -> Library:
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(code)
        file.flush()
        return Library(Path(file.name))


def load_library(saved_code: bytes | None = None) -> Library:
    """This machine's kernels. A file's own copy spares a server the compiler, and never enters the cache."""
    if saved_code is not None and not cached_path().exists():
        try:
            return _from_code(saved_code)
        except (BuildError, OSError):
            pass
    return _opened(built())


class Plan:
    """A plan that the kernels have read. `held` are the tensors whose addresses its text has."""

    def __init__(self, library: Library, text: str, held: Sequence[object]) -> None:
        self.handle = library.functions.recexport_create(text.encode())
        if not self.handle:
            raise RuntimeError(f"the kernels cannot read this plan: {text[:500]}")
        self.run, self._held = library.functions.recexport_run, held
        # Not at exit, when a daemon thread may still be inside it.
        weakref.finalize(self, library.functions.recexport_destroy, self.handle).atexit = False
