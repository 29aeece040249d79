"""The functions of include/recexport.h and runtime/hosted.h, through ctypes. Nothing here imports torch."""

import ctypes
import functools
import os
import struct
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from recexport.ops.errors import ExportError, InputError

PATH = Path(__file__).with_name("librecexport.so")
# In the order of recexport_dtype.
DTYPES = (
    *("float32", "int64", "int32", "bool", "float64", "float16", "bfloat16", "int16", "int8", "uint8"),
    *("uint16", "uint32", "uint64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
)
MAX_RANK = 8
VECTOR_BITS = {"plain": 128, "avx2": 256, "avx512": 512}
_BAD_INPUT, _IO_ERROR, _NO_MEMORY = 1, 4, 5
_TRUST_TABLES = 2


def _packers(after: str) -> list[Any]:
    return [struct.Struct(f"=Qii{rank}q{8 * (MAX_RANK - rank)}x{after}").pack for rank in range(MAX_RANK + 1)]


# By rank. Each takes an address, a type, the rank and the sizes, several times as fast as a ctypes structure does.
PACK_TENSOR, PACK_INPUT, PACK_KEYED_INPUT = _packers(""), _packers("16x"), _packers("Qii")
TENSOR = struct.Struct(f"=Qii{MAX_RANK}q")
NO_TENSOR = bytes(TENSOR.size)
# NumPy has no bfloat16 or float8, whose bits it holds as unsigned integers.
NUMPY_TYPES = [np.dtype("uint16" if name == "bfloat16" else "uint8" if "float8" in name else name) for name in DTYPES]


class Change(ctypes.Structure):
    _fields_ = (("weight", c_char_p), ("table", c_char_p), ("values", c_int64 * (TENSOR.size // 8)), ("rows", c_void_p))


_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "last_error": (c_char_p,),
    "instruction_set": (c_char_p,),
    "usable_cpus": (c_int32,),
    "open": (c_int, c_char_p, c_uint32, POINTER(c_void_p)),
    "close": (None, c_void_p),
    "schema": (c_char_p, c_void_p),
    "weight_count": (c_size_t, c_void_p),
    "weight_name": (c_char_p, c_void_p, c_size_t),
    "weight": (c_int, c_void_p, c_char_p, c_char_p),
    "run": (c_int, c_void_p, c_char_p, c_size_t, c_char_p, c_size_t, c_int32),
    "free": (None, c_void_p),
    "update": (c_int, c_void_p, POINTER(Change), c_size_t),
    "hosted_open": (
        c_int,
        c_char_p,
        c_char_p,
        c_size_t,
        c_char_p,
        c_char_p,
        c_size_t,
        c_char_p,
        c_size_t,
        POINTER(c_void_p),
    ),
    "hosted_map": (c_int, c_int, POINTER(c_void_p), POINTER(c_void_p), POINTER(c_size_t)),
    "hosted_unmap": (None, c_void_p),
    "hosted_unchanged": (c_int, c_void_p),
    "hosted_first_damaged": (c_int, c_void_p, POINTER(c_uint64), c_size_t, POINTER(c_size_t)),
    "hosted_convert": (None, c_void_p, c_int32, c_void_p, c_int32, c_size_t),
    "hosted_check_update": (c_int, c_char_p, c_char_p, c_char_p, POINTER(Change), c_size_t, c_void_p),
    "hosted_run": (c_int, c_char_p),
}


class LibraryError(ExportError):
    """The library is not installed, or does not load."""


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(str(PATH), use_errno=True)
        for name, (result, *parameters) in _FUNCTIONS.items():
            function = getattr(loaded, f"recexport_{name}")
            function.restype, function.argtypes = result, parameters
    except (OSError, AttributeError) as error:
        raise LibraryError(f"the native library does not load: {error}", hint="install recexport again") from None
    return loaded


def instruction_set() -> str:
    return library().recexport_instruction_set().decode()


def usable_cpus() -> int:
    """The CPUs in this process's affinity mask, or its container's quota, rounded up, if that is less."""
    return library().recexport_usable_cpus()


def error_of(status: int, path: str | None = None) -> Exception:
    """The exception for the call that has just failed in this thread."""
    number, message = ctypes.get_errno(), library().recexport_last_error().decode(errors="backslashreplace")
    if status == _IO_ERROR:
        return OSError(number, os.strerror(number), path)
    return {_BAD_INPUT: InputError, _NO_MEMORY: MemoryError}.get(status, ExportError)(message)


class Handle:
    """A recexport_model, which closes when it is collected. `held` keeps alive the memory that it reads."""

    def __init__(self, opener: Any, *arguments: object, path: str | None = None, held: object = None) -> None:
        if status := opener(*arguments, made := c_void_p()):
            raise error_of(status, path)
        self.address, self._held = made.value, held
        # Not at exit, when a daemon thread may still be inside it.
        weakref.finalize(self, library().recexport_close, self.address).atexit = False

    @staticmethod
    def of_file(path: str, verify_tables: bool) -> "Handle":
        if "\0" in path:
            raise ValueError("embedded null byte")
        return Handle(library().recexport_open, os.fsencode(path), 0 if verify_tables else _TRUST_TABLES, path=path)

    @staticmethod
    def of_plan(
        plan: bytes, literals: bytes, schema: str, weights: Sequence[bytes], held: object, files: Sequence[int] = ()
    ) -> "Handle":
        """`weights` are packed tensors, and `files` the addresses of those that hold any. `schema` may be empty."""
        mapped = struct.pack(f"{len(files)}P", *files), len(files)
        arguments = plan, literals, len(literals), schema.encode(), b"".join(weights), len(weights)
        return Handle(library().recexport_hosted_open, *arguments, *mapped, held=held)


class _Allocation:
    """Memory from the library, which NumPy keeps alive."""

    __slots__ = ("__array_interface__", "_address", "_free")

    def __init__(self, address: int, dtype: int, shape: tuple[int, ...]) -> None:
        self._address, self._free = address, library().recexport_free
        typestr = NUMPY_TYPES[dtype].str
        self.__array_interface__ = {"data": (address, False), "typestr": typestr, "shape": shape, "version": 3}

    def __del__(self) -> None:
        self._free(self._address)


def allocated_array(tensors: Any, offset: int) -> np.ndarray:
    """Take over the output at this offset of a buffer of packed tensors, whose data the library has allocated."""
    address, dtype, rank, *shape = TENSOR.unpack_from(tensors, offset)
    return np.asarray(_Allocation(address, dtype, tuple(shape[:rank])))
