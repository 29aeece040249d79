"""NumPy's arrays as the C library's tensors, and back. bfloat16 and float8 are float32 on NumPy's side."""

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

_CODES = {dtype: code for code, dtype in enumerate(NUMPY_TYPES) if dtype.name == DTYPES[code]}
_NOT_IN_NUMPY = {name: code for code, name in enumerate(DTYPES) if name != NUMPY_TYPES[code].name}
_FLOAT32 = DTYPES.index("float32")


def _compact(array: np.ndarray) -> np.ndarray:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")


def _converted(array: np.ndarray, old: int, new: int) -> np.ndarray:
    """From one recexport_dtype to another."""
    array, result = _compact(array), np.empty(array.shape, NUMPY_TYPES[new])
    library().recexport_hosted_convert(array.ctypes.data, old, result.ctypes.data, new, array.size)
    return result


def _for_numpy(array: np.ndarray, code: int) -> np.ndarray:
    return _converted(array, code, _FLOAT32) if DTYPES[code] in _NOT_IN_NUMPY else array


def packed_input(array: np.ndarray, dtype: str) -> tuple[bytes, np.ndarray]:
    """A recexport_input of this type, and the array that it points into."""
    array, code = _compact(array), _CODES[array.dtype]
    if dtype in _NOT_IN_NUMPY:
        array, code = _converted(array, code, _NOT_IN_NUMPY[dtype]), _NOT_IN_NUMPY[dtype]
    return PACK_INPUT[array.ndim](array.ctypes.data, code, array.ndim, *array.shape), array


def result_of(outputs: Any, offset: int) -> np.ndarray:
    array = allocated_array(outputs, offset)
    return _for_numpy(array, TENSOR.unpack_from(outputs, offset)[1]) if array.dtype.kind == "u" else array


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
    return _for_numpy(array, code)
