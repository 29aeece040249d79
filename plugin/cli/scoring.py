"""A model's outputs for a chunk of rows, or the row and the column that it refuses."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

import recexport
from recexport.batch.cells import Cells
from recexport.batch.columns import ColumnReader, Fields
from recexport.cli.console import CommandError
from recexport.cli.rows import ABSENT, Chunk, listed
from recexport.ops.errors import ExportError, InputError

_PLACED = re.compile(r"column '(.*?)', (?:sample|position) (\d+): (.*)", re.DOTALL)
_MISSING = re.compile(r"column '(.*?)' is missing from the request(.*)", re.DOTALL)


def _open(path: str) -> Any:
    try:
        return recexport.Predictor(path)
    except ExportError:  # it needs torch, or `load` says what else is wrong
        return recexport.load(path)


def _sample_sizes(schema: Fields) -> list[Fields]:
    """The inputs' dimensions that count samples."""
    ports = [port for port in schema["inputs"] if port["shape"]]
    sizes = [port["shape"][0] for port in ports if port["role"] == "tensor"]
    sizes += [port["shape"][-1] for port in ports if port["role"] in ("lengths", "inverse")]
    return [size for size in sizes if isinstance(size, dict)]


def _as_bags(cells: Cells) -> Cells:
    """Make each null an empty bag. `predict` refuses one among single ids, which would depend on the chunk."""
    if not isinstance(cells, list):
        if pa.types.is_nested(cells.type) or not cells.is_null(nan_is_null=True).true_count:
            return cells
        cells = cells.to_pylist()
    return [[] if cell is None or cell != cell else cell for cell in cells]


def _zeroed(cell: Any) -> Any:
    return [_zeroed(item) for item in cell] if isinstance(cell, list) else None if cell is None else 0


def finite_rows(array: np.ndarray) -> np.ndarray:
    return np.isfinite(array).all(tuple(range(1, array.ndim)))


class Scorer:
    """With `finite`, a row whose output is NaN or infinite is refused."""

    def __init__(self, path: str, finite: bool) -> None:
        self._model, self._finite = _open(path), finite
        schema = self._model.schema
        self.outputs: list[Fields] = schema["outputs"]
        self.columns = ColumnReader(schema).column_names()
        self._flat = {port["name"] for port in schema["inputs"]}
        samples = _sample_sizes(schema)
        for port in self.outputs:
            first, *rest = port["shape"] or [None]
            if first not in samples or any(size in samples for size in rest):
                raise CommandError(
                    f"{path}: output {port['name']!r} does not have one row of its own for each sample, in a batch "
                    "of any size, so it cannot be a column. `recexport inspect` shows its shape"
                )
        bounds = [schema["sizes"][size["name"]] for size in samples if (size["scale"], size["offset"]) == (1, 0)]
        self._fewest = max((least or 1 for least, _ in bounds), default=1)
        self.most = min((most for _, most in bounds if most is not None), default=None)

    def _predict(self, chunk: Chunk) -> dict[str, np.ndarray]:
        count = len(chunk)
        if count < self._fewest:
            chunk = chunk.take([at % count for at in range(self._fewest)])
        request = {name: None for name in chunk.others if name not in self._flat and name not in self.columns}
        for name, cells in chunk.columns.items():
            if name in self.columns and not (isinstance(cells, list) and ABSENT in cells):
                request[name] = _as_bags(cells) if self.columns[name] else cells
        results = {name: array[:count] for name, array in self._model.predict(request).items()}
        for name, array in results.items() if self._finite else ():
            if not finite_rows(array).all():
                raise InputError(f"output {name!r} is NaN or infinite, which JSON cannot hold; a .parquet output can")
        return results

    def _error(self, chunk: Chunk) -> InputError | None:
        try:
            self._predict(chunk)
        except InputError as error:
            return error
        return None

    def __call__(self, chunk: Chunk) -> dict[str, np.ndarray]:
        try:
            return self._predict(chunk)
        except InputError as error:
            raise self._refusal(*_narrowed(chunk, error, self._error)) from error

    def _refusal(self, chunk: Chunk, error: InputError) -> CommandError:
        if placed := _PLACED.fullmatch(str(error)):
            return chunk.refusal(int(placed[2]) % len(chunk), placed[1], placed[3])
        if len(chunk) == 1 and (missing := _MISSING.fullmatch(str(error))):
            hint = "; a bag with no ids is [] or null" * self.columns.get(missing[1], False)
            return chunk.refusal(0, missing[1], f"it is missing from the {chunk.unit}{missing[2]}{hint}")
        if len(chunk) == 1:
            return chunk.refusal(0, self._column_at_fault(chunk), str(error))
        where = f"{chunk.path}, {chunk.unit}s {chunk.numbers[0]} to {chunk.numbers[-1]}"
        return CommandError(f"{where} cannot be scored in one call, so try a smaller --batch: {error}")

    def _column_at_fault(self, row: Chunk) -> str | None:
        """The one column whose values, set to 0, make the row good."""
        found = []
        for name in row.columns.keys() & self.columns.keys():
            (trial := row.take([0])).columns[name] = _zeroed(listed(row.columns[name]))
            if self._error(trial) is None:
                found.append(name)
        return found[0] if len(found) == 1 else None


def _narrowed(
    chunk: Chunk, error: InputError, error_of: Callable[[Chunk], InputError | None]
) -> tuple[Chunk, InputError]:
    """By bisection, the first bad row and its error; or rows that are bad only together."""
    middle = len(chunk) // 2
    for rows in (range(middle), range(middle, len(chunk))) if middle else ():
        if (found := error_of(half := chunk.take(rows))) is not None:
            return _narrowed(half, found, error_of)
    return chunk, error
