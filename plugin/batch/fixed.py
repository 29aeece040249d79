"""The columns that name what export fixed, and that a program would otherwise ignore. Nothing here imports torch."""

import enum
import math
import reprlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recexport.batch.cells import cells_of, is_null
from recexport.batch.names import identifier
from recexport.ops.errors import InputError

Fields = dict[str, Any]  # a part of the schema, as its JSON has it
_JAGGED_ROLES = ("values", "weights", "lengths", "strides", "inverse")
_UNKNOWN = object()  # a default that the schema does not hold, and that no cell equals


def _as_python(value: Any) -> Any:
    """Lists, dicts and plain scalars, whichever library holds the value."""
    if isinstance(value, enum.Enum):
        return str(value)
    for method in ("as_py", "to_pylist", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    return value


def _equals(cell: Any, fixed: Any) -> bool:
    cell = _as_python(cell)
    if isinstance(fixed, list):
        return isinstance(cell, list | tuple) and len(cell) == len(fixed) and all(map(_equals, cell, fixed))
    if isinstance(fixed, dict):
        return isinstance(cell, dict) and all(_equals(cell[name], fixed[name]) for name in fixed if name in cell)
    if isinstance(cell, float) and isinstance(fixed, float) and math.isclose(cell, fixed, rel_tol=1e-7):
        return cell == fixed or cell == float(np.float32(fixed))  # as a float32 column holds it
    return fixed is None if is_null(cell) else isinstance(cell, bool | int | float | str) and cell == fixed


def _cells(column: Any) -> list[Any] | None:
    """None for a single value."""
    try:
        return _as_python(cells_of(column, ""))
    except InputError:
        return None


@dataclass(frozen=True)
class _Argument:
    """A column may repeat the fixed value, once or for each sample."""

    where: str
    value: Any

    def check(self, name: str, column: Any) -> None:
        if _equals(column, self.value):
            return
        cells = _cells(column)
        for at, cell in enumerate([column] if cells is None else cells):
            if not _equals(cell, self.value):
                was = "left at its default" if self.value is _UNKNOWN else reprlib.repr(self.value)
                raise InputError(
                    f"column {name!r}{f', sample {at}' * (cells is not None)}: {self.where} was {was} at export, which "
                    f"fixed it, and is now {reprlib.repr(_as_python(cell))}. Export with that value or with a tensor, "
                    "or leave the column out"
                )


@dataclass(frozen=True)
class _Field:
    """A field that a jagged container lacked at export. Its column may hold only nulls and empty lists."""

    where: str
    role: str

    def check(self, name: str, column: Any) -> None:
        for at, cell in enumerate(_cells(column) or ()):
            if not (_equals(cell, None) or _equals(cell, [])):
                raise InputError(
                    f"column {name!r}, sample {at}: {self.where} had no {self.role} at export, so the program cannot "
                    "use these. Export with them, or leave the column out"
                )


def detail_of(tree: Fields) -> Any:
    """A tree's `detail`. JSON has no infinity, so such a constant is written as `{"float": "inf"}`."""
    detail = tree["detail"]
    return float(detail["float"]) if tree["kind"] == "constant" and isinstance(detail, dict) else detail


def _left_out(tree: Fields) -> dict[str, Any]:
    """The entries of a dict that the example lacked, and the values that stood in for them."""
    recorded = tree["detail"] if tree["kind"] == "dict" and tree["detail"] else {}
    return {name: held[0] if held else _UNKNOWN for name, held in recorded.items()}


def _constant(tree: Fields) -> Any:
    """The value of a tree that holds no tensor, or else `_UNKNOWN`. A dict has only the entries that are read."""
    if tree["kind"] in ("dict", "dataclass"):
        entries = zip(tree["names"], tree["children"])
        read = {name: _constant(child) for name, child in entries if child["kind"] != "unread"}
        return _UNKNOWN if _UNKNOWN in read.values() else read | _left_out(tree) or _UNKNOWN
    if tree["kind"] in ("tuple", "list", "namedtuple"):
        return _UNKNOWN if _UNKNOWN in (items := list(map(_constant, tree["children"]))) else items
    return detail_of(tree) if tree["kind"] == "constant" else _UNKNOWN


def _fixed(tree: Fields, path: list[str]) -> Iterator[tuple[list[str], Any]]:
    if (value := _constant(tree)) is not _UNKNOWN and path:
        yield path, value
    for name, child in zip(tree["names"], tree["children"]):
        yield from _fixed(child, [*path, str(name)])
    for name, default in _left_out(tree).items():
        yield [*path, name], default


class FixedColumns:
    """A column that an input may `read` is never one of these."""

    def __init__(self, schema: Fields, read: set[str]) -> None:
        self._read, self._checks = read, dict[str, _Argument | _Field]()
        self._absent: dict[str, _Argument] = {}  # by the start of the columns that a container there would have
        arguments = schema["arguments"]
        # An older file knows the arguments that the example left out only by name.
        left_out = [name for name in schema["positional"] if name not in arguments["names"]]
        fixed = [*_fixed(arguments, []), *(([name], _UNKNOWN) for name in left_out)]
        for path, value in sorted(fixed, key=lambda entry: len(entry[0])):
            argument = _Argument(".".join(path), value)
            self._add([argument.where, identifier(path), path[-1]], argument)
            if value is None or value is _UNKNOWN:
                self._add([identifier([*path, role]) for role in _JAGGED_ROLES], argument)
                self._absent.setdefault(f"{argument.where}.", argument)
        self._starts = tuple(self._absent)

    def _add(self, names: Sequence[str], check: _Argument | _Field) -> None:
        for name in names:
            if name not in self._read:
                self._checks.setdefault(name, check)

    def add_field(self, names: Sequence[str], where: str, role: str) -> None:
        """Refuse these columns, for a field that the jagged container at `where` lacked."""
        self._add(names, _Field(where, role))

    def _check_of(self, name: object) -> _Argument | _Field | None:
        if name in self._read or not isinstance(name, str):
            return None
        if name in self._checks or not name.startswith(self._starts):
            return self._checks.get(name)
        return next(argument for start, argument in self._absent.items() if name.startswith(start))

    def __contains__(self, name: object) -> bool:
        return self._check_of(name) is not None

    def check(self, names: Collection[Any], column_of: Callable[[str], Any]) -> None:
        """Raise if one of these columns holds something that export did not fix."""
        if self._read.issuperset(names) or (not self._starts and self._checks.keys().isdisjoint(names)):
            return
        for name in names:
            if (check := self._check_of(name)) is not None:
                check.check(name, column_of(name))
