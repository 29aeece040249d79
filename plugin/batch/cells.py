"""One column of a request, from lists, NumPy, Arrow, pandas or torch, as NumPy arrays. Nothing here imports torch."""

import functools
import itertools
import numbers
import reprlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recexport.ops.errors import InputError

Cells = Any  # a list, an Arrow array, or a NumPy array that holds no objects
Place = Callable[[int], str]  # says where in the request a cell is
_LISTS = (list, tuple, range, np.ndarray)


def _is_arrow(column: object) -> bool:
    arrow = sys.modules.get("pyarrow")
    return arrow is not None and isinstance(column, arrow.Array | arrow.ChunkedArray)


def as_numpy(value: Any) -> Any:
    """A torch tensor as an array, with bfloat16 and float8 widened. Anything else stays as it is."""
    if not hasattr(value, "detach"):
        return value
    return (value.float() if str(value.dtype).startswith(("torch.bfloat", "torch.float8")) else value).numpy(force=True)


def _array_of(value: Any) -> np.ndarray | None:
    """None for what is no array, or is one whose elements cannot be read, such as a sparse tensor."""
    try:
        return np.asanyarray(as_numpy(value)) if hasattr(value, "__array__") else None
    except (TypeError, RuntimeError):
        return None


def _plain(cell: Any) -> Any:
    """A tensor, a pandas series or an Arrow array in a cell, as an array."""
    return cell if isinstance(cell, np.generic) or (array := _array_of(cell)) is None else array


def cells_of(column: Any, where: str) -> Cells:
    if isinstance(column, list):
        return column
    if hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        column = sys.modules["pyarrow"].array(column)
    if _is_arrow(column):
        if hasattr(column, "combine_chunks"):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        return (
            column.dictionary_decode() if hasattr(column, "dictionary_decode") else getattr(column, "storage", column)
        )
    if isinstance(column, tuple | range):
        return list(column)
    if getattr(column, "is_nested", False):
        return list(column.unbind())
    if (array := _array_of(column)) is None or not array.ndim:
        raise InputError(
            f"{where} must be a list or an array, with an entry for each sample, not {reprlib.repr(column)}"
        )
    return array.tolist() if array.dtype == object or type(array) is not np.ndarray else array


def is_null(cell: object) -> bool:
    pandas = sys.modules.get("pandas")
    return cell is None or (isinstance(cell, float) and cell != cell) or (pandas is not None and cell is pandas.NA)


def _is_list(cell: object) -> bool:
    return bool(cell.ndim) if isinstance(cell, np.ndarray) else isinstance(cell, _LISTS)


def _unnested_list(cells: list[Any]) -> tuple[Cells, list[int]]:
    kinds = set(map(type, cells))
    if kinds <= {int, float}:
        return cells, [1] * len(cells)
    if kinds != {list}:
        cells = list(map(_plain, cells))
        if not any(map(_is_list, cells)) and not all(map(is_null, cells)):
            return cells, [1] * len(cells)  # a null among single ids is a null id
        cells = [cell if _is_list(cell) else () if is_null(cell) else (cell,) for cell in cells]
        filled = [cell for cell in cells if len(cell)]
        forms = {(cell.dtype, cell.shape[1:]) if type(cell) is np.ndarray else None for cell in filled}
        if len(forms) == 1 and None not in forms:
            return cells_of(np.concatenate(filled), ""), list(map(len, cells))
    return list(itertools.chain.from_iterable(cells)), list(map(len, cells))


def unnested(cells: Cells) -> tuple[Cells, np.ndarray]:
    """The items of all the cells, and how many each has. A null list has none, and a single value is one."""
    if isinstance(cells, list):
        items, lengths = _unnested_list(cells)
        return items, np.array(lengths, np.int64)
    if isinstance(cells, np.ndarray):
        width = cells.shape[1] if cells.ndim > 1 else 1
        return cells.reshape(len(cells) * width, *cells.shape[2:]), np.full(len(cells), width, np.int64)
    if hasattr(cells.type, "value_field"):
        return cells_of(cells.flatten(), ""), cells.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    if str(cells.type) == "null":
        return [], np.zeros(len(cells), np.int64)
    return cells, np.ones(len(cells), np.int64)


def bags_in(cells: Cells, are_weights: bool) -> tuple[Cells, np.ndarray]:
    """`unnested`, for a feature's column. One of only nulls is empty bags, though pandas makes floats of them."""
    if isinstance(cells, np.ndarray):
        if cells.ndim == 1 and cells.dtype.kind == "f" and np.isnan(cells).any():
            cells = cells.tolist()
        else:
            return unnested(cells)
    if isinstance(cells, list) and (are_weights or all(map(is_null, cells))):
        cells = [[] if is_null(cell) else cell for cell in cells]
    return unnested(cells)


def _refuse(bad: np.ndarray, values: np.ndarray, place: Place, why: str) -> None:
    if bad.any():
        raise InputError(f"{place(at := int(bad.argmax()))}: {values[at]} {why}")


def _whole(values: np.ndarray, place: Place) -> np.ndarray:
    _refuse(np.isnan(values), values, place, "is null, where a whole number is needed")
    _refuse(values != np.rint(values), values, place, "is not a whole number")
    exact_below = 2.0 ** (np.finfo(values.dtype).nmant + 1)
    _refuse(np.abs(values) >= exact_below, values, place, f"is too large to be exact in {values.dtype}: send integers")
    return values.astype(np.int64)


@functools.cache
def numpy_type(dtype: str) -> np.dtype:
    """NumPy has no bfloat16 or float8, which go as float32."""
    return np.dtype("float32" if dtype.startswith(("bfloat", "float8")) else dtype)


class Numbers:
    """Reads cells as numbers of one type. It refuses what would change its meaning, and rounds only floats.

    `are_ids` refuses truth values. With `skips`, an id that does not fit becomes -1, which the program skips.
    """

    def __init__(self, dtype: str, are_ids: bool = False, skips: bool = False) -> None:
        self.dtype = numpy_type(dtype)
        self._is_float = self.dtype.kind in "fc"
        self._kinds = ("iuf" if are_ids else "biuf") + "c" * (self.dtype.kind == "c")
        self._skips = skips and self.dtype.kind == "i"
        self._integers = np.iinfo(np.uint64 if self.dtype == np.uint64 else np.int64)  # that hold any cell that fits

    def rows(self, cells: Cells, widths: Sequence[int | None], place: Place) -> np.ndarray:
        """An array with a row for each cell. `widths` is the shape of a row, with None for a size that varies."""
        if not widths:
            return self.cast(self._array(cells, place), place)
        items, lengths = unnested(cells)
        width = widths[0] if widths[0] is not None else int(lengths[0]) if len(lengths) else 0
        if (ragged := lengths != width).any():
            source = "the model takes" if widths[0] is not None else "the first has"
            raise InputError(
                f"{place(at := int(ragged.argmax()))}: a row has {lengths[at]} entries, but {source} {width}"
            )
        inner = self.rows(items, widths[1:], lambda at: place(at // width))
        return inner.reshape(len(lengths), width, *inner.shape[1:])

    def _array(self, cells: Cells, place: Place) -> np.ndarray:
        if isinstance(cells, list):
            kinds = set(map(type, cells))
            if kinds <= ({int, float} if self._is_float else {int}):
                try:
                    return np.array(cells, np.float64 if self._is_float else np.int64)
                except OverflowError:
                    pass
        elif not isinstance(cells, np.ndarray):
            if cells.null_count:
                raise InputError(f"{place(cells.is_null().index(True).as_py())}: null is not a number")
            cells = cells.to_pylist() if cells.type.num_fields else cells.to_numpy(zero_copy_only=False)
        if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in self._kinds:
            return cells
        found = [self._number(cell, at, place) for at, cell in enumerate(cells)]
        return np.array(found, np.result_type(self.dtype, np.float64) if self._is_float else self._integers.dtype)

    def _number(self, cell: Any, at: int, place: Place) -> Any:
        cell = cell[()] if isinstance(cell := _plain(cell), np.ndarray) else cell
        is_truth = isinstance(cell, bool | np.bool_)
        known = (numbers.Integral, float, np.floating, *(complex, np.complexfloating) * ("c" in self._kinds))
        if not ("b" in self._kinds if is_truth else isinstance(cell, known) and not isinstance(cell, np.timedelta64)):
            shown = "null" if is_null(cell) else reprlib.repr(cell.tolist() if hasattr(cell, "tolist") else cell)
            raise InputError(f"{place(at)}: {shown} is not {'a number' if 'b' in self._kinds else 'an id'}")
        if not (is_truth or isinstance(cell, numbers.Integral)):
            if self._is_float:
                return cell
            cell = _whole(np.array([cell], None if isinstance(cell, np.floating) else float), lambda _: place(at))[0]
        number = int(cell)
        if abs(number) < 2**1023 if self._is_float else self._integers.min <= number <= self._integers.max:
            return number
        if self._skips:
            return -1
        raise InputError(f"{place(at)}: a number of {number.bit_length()} bits does not fit {self.dtype}")

    def cast(self, values: np.ndarray, place: Place) -> np.ndarray:
        if values.dtype == self.dtype:
            return values
        if self._is_float:
            with np.errstate(over="ignore"):
                cast = values.astype(self.dtype)
            if (infinite := np.isinf(cast)).any():
                _refuse(infinite & np.isfinite(values), values, place, f"does not fit {self.dtype}")
            return cast
        values = _whole(values, place) if values.dtype.kind == "f" else values
        cast = values.astype(self.dtype)
        if not np.can_cast(values.dtype, self.dtype):
            unfit = (cast != values) | ((cast < 0) != (values < 0))
            if self._skips:
                cast[unfit] = -1
            else:
                _refuse(unfit, values, place, f"does not fit {self.dtype}")
        return cast
