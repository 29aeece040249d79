"""NumPy's arrays as the C library's tensors, and back. bfloat16, which NumPy lacks, is float32 on its side."""

import ctypes
from typing import Any

import numpy as np

from recexport.ops.errors import InputError
from recexport.ops.native.library import (
    DTYPES,
    MAX_RANK,
    NO_TENSOR,
    NUMPY_TYPES,
    PACK_INPUT,
    PACK_TENSOR,
    TENSOR,
    Change,
    Handle,
    allocated_array,
    error_of,
    library,
)

_BFLOAT16 = DTYPES.index("bfloat16")
_CODES = {dtype: code for code, dtype in enumerate(NUMPY_TYPES) if code != _BFLOAT16}


def _widened(bits: np.ndarray) -> np.ndarray:
    return np.array(bits.astype(np.uint32) << 16).view(np.float32)


def _narrowed(floats: np.ndarray) -> np.ndarray:
    """To the nearest bfloat16, and to the even one from a tie."""
    bits = np.where(np.isnan(floats), np.float32(np.nan), floats).view(np.uint32)
    return np.array((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)


def _compact(array: np.ndarray) -> np.ndarray:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")


def packed_input(array: np.ndarray, dtype: str) -> tuple[bytes, np.ndarray]:
    """A recexport_input of this type, and the array that it points into."""
    array = _compact(_narrowed(array) if dtype == "bfloat16" else array)
    code = _CODES.get(array.dtype, _BFLOAT16)
    return PACK_INPUT[array.ndim](array.ctypes.data, code, array.ndim, *array.shape), array


def result_of(outputs: Any, offset: int) -> np.ndarray:
    array = allocated_array(outputs, offset)
    return array if array.dtype in _CODES else _widened(array)


def change_of(
    weight: str | None, table: str | None, values: np.ndarray, rows: np.ndarray | None
) -> tuple[Change, object]:
    """A recexport_change, and the arrays that it points into."""
    name = str(table if weight is None else weight)
    if values.dtype not in _CODES or values.ndim > MAX_RANK or "\0" in name:
        raise InputError(f"{name!r} cannot take values of {values.dtype}{list(values.shape)}")
    values, encoded = _compact(values), name.encode(errors="backslashreplace")
    change = Change(table=encoded) if weight is None else Change(weight=encoded)
    packed = PACK_TENSOR[values.ndim](values.ctypes.data, _CODES[values.dtype], values.ndim, *values.shape)
    ctypes.memmove(change.values, packed, len(packed))
    if rows is not None:
        rows = _compact(rows)
        change.rows = rows.ctypes.data
    return change, (values, rows)


def copy_of_weight(handle: Handle, name: str) -> np.ndarray:
    def ask(tensor: bytes) -> tuple[Any, ...]:
        answer = ctypes.create_string_buffer(tensor)
        if status := library().recexport_weight(handle.address, name.encode(), answer):
            raise error_of(status)
        return TENSOR.unpack_from(answer)

    _, code, rank, *shape = ask(NO_TENSOR)
    array = np.empty(shape[:rank], NUMPY_TYPES[code])
    ask(TENSOR.pack(array.ctypes.data, code, rank, *shape))
    return _widened(array) if code == _BFLOAT16 else array
