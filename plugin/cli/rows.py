"""A Parquet or JSON Lines file of requests, read a chunk of rows at a time."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Container, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from recexport.batch.cells import Cells
from recexport.cli.console import CommandError

ABSENT = object()  # the cell of a line that lacks a column which other lines have


def is_parquet(path: str) -> bool:
    """Tell the two kinds apart by suffix, and refuse any other."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in (".parquet", ".jsonl", ".ndjson"):
        raise CommandError(f"{path}: the name must end in .parquet for Parquet, or in .jsonl or .ndjson for JSON Lines")
    return suffix == ".parquet"


def listed(cells: Cells) -> list[Any]:
    return cells if isinstance(cells, list) else cells.to_pylist()


def _filled(cell: Any, number: int) -> Any:
    if isinstance(cell, list):
        return [_filled(item, number) for item in cell]
    return cell if cell is ABSENT or cell is None else number


@dataclass
class Chunk:
    """Some rows of a file, by column."""

    path: str
    unit: str  # "line" or "row"
    numbers: Sequence[int]  # each row's place in the file, from 1
    columns: dict[str, Cells]  # of those that were asked for
    others: Collection[str]  # names that the file also has, to suggest for a missing one

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: Sequence[int]) -> "Chunk":
        def taken(cells: Cells) -> Cells:
            if isinstance(rows, range) and rows.step == 1:
                return cells[rows.start : rows.stop]
            return cells.take(list(rows)) if isinstance(cells, pa.Array) else [cells[at] for at in rows]

        columns = {name: taken(cells) for name, cells in self.columns.items()}
        return Chunk(self.path, self.unit, taken(self.numbers), columns, self.others)

    def filled(self, names: Container[str], number: int) -> "Chunk":
        """The same rows, with this number for each value in these columns."""
        columns = {name: _filled(listed(cells), number) for name, cells in self.columns.items() if name in names}
        return Chunk(self.path, self.unit, self.numbers, self.columns | columns, self.others)

    def refusal(self, at: int, column: str | None, why: str) -> CommandError:
        where = f"{self.path}, {self.unit} {self.numbers[at]}" + f", column {column!r}" * (column is not None)
        return CommandError(f"{where}: {why}")

    def span(self) -> str:
        return f"{self.path}, {self.unit}s {self.numbers[0]} to {self.numbers[-1]}"

    def kept(self, name: str) -> Cells:
        """A column that goes to the output, which every row must have."""
        cells = self.columns.get(name, [ABSENT])
        if isinstance(cells, list) and ABSENT in cells:
            raise self.refusal(cells.index(ABSENT), name, "it is missing, and --keep names it")
        return cells


def joined(chunks: Sequence[Chunk]) -> Chunk:
    """The rows of these chunks, which are of one file."""
    if len(chunks) == 1:
        return chunks[0]

    def column(name: str) -> Cells:
        parts = [chunk.columns.get(name, [ABSENT] * len(chunk)) for chunk in chunks]
        if any(isinstance(cells, list) for cells in parts):
            return [cell for cells in parts for cell in listed(cells)]
        return pa.concat_arrays(parts)

    columns = {name: column(name) for name in dict.fromkeys(name for chunk in chunks for name in chunk.columns)}
    numbers, others = [at for chunk in chunks for at in chunk.numbers], (chunk.others for chunk in chunks)
    return Chunk(chunks[0].path, chunks[0].unit, numbers, columns, set[str]().union(*others))


class ParquetRows:
    def __init__(self, path: str, file: BinaryIO, is_wanted: Callable[[str], bool]) -> None:
        self.path = path
        with self._reading():
            # Without a buffer, a whole row group's bytes would be read at once.
            self._file = pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True)
            self.schema = self._file.schema_arrow
        self._names = [name for name in self.schema.names if is_wanted(name)]
        if repeated := [name for name, copies in Counter(self._names).items() if copies > 1]:
            raise CommandError(f"{path} has several columns named {repeated[0]!r}")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise CommandError(f"{self.path} cannot be read as Parquet: {error}") from error

    def chunks(self, size: int, doing: str) -> Generator[Chunk, None, None]:
        total, first, others = self._file.metadata.num_rows, 1, self.schema.names
        with tqdm(desc=doing, total=total, unit=" rows", unit_scale=True, **_pace()) as bar, self._reading():
            for batch in self._file.iter_batches(min(size, total or 1), columns=self._names, use_threads=False):
                columns = {name: batch.column(name) for name in self._names}
                yield Chunk(self.path, "row", range(first, first := first + len(batch)), columns, others)
                bar.update(len(batch))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) != len(pairs):
        raise ValueError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0]!r} is given more than once")
    return row


class JsonRows:
    """Lines go through `json`. Arrow's reader needs one type for each column, and does not count lines."""

    def __init__(self, path: str, file: BinaryIO, is_wanted: Callable[[str], bool]) -> None:
        self.path, self._file, self._is_wanted = path, file, is_wanted
        self._decode = json.JSONDecoder(object_pairs_hook=_without_repeats).decode

    def _row(self, line: bytes, number: int) -> dict[str, Any] | None:
        """None stands for a blank line."""
        try:
            if not (text := line.decode("utf-8-sig").rstrip()):
                return None
            if isinstance(row := self._decode(text), dict):
                return row
            why = "each line must be one JSON object, with a key for each column"
        except UnicodeDecodeError:
            why = "it is not UTF-8 text"
        except json.JSONDecodeError as error:
            near = error.doc[max(0, error.pos - 20) : error.pos + 20]
            why = f"each line must be one JSON object. {error.msg}: character {error.pos + 1}, near {near!r}"
        except RecursionError:
            why = "it is nested too deeply"
        except ValueError as error:
            why = str(error)
        raise CommandError(f"{self.path}, line {number}: {why}")

    def _chunk(self, rows: dict[int, dict[str, Any]]) -> Chunk:
        names = set[str]().union(*rows.values())
        wanted = sorted(filter(self._is_wanted, names))
        columns = {name: [row.get(name, ABSENT) for row in rows.values()] for name in wanted}
        return Chunk(self.path, "line", list(rows), columns, names)

    def chunks(self, size: int, doing: str) -> Generator[Chunk, None, None]:
        self._file.seek(0)
        rows: dict[int, dict[str, Any]] = {}
        with tqdm(desc=doing, total=os.path.getsize(self.path), unit="B", unit_scale=True, **_pace()) as bar:
            for number, line in enumerate(self._file, 1):
                if (row := self._row(line, number)) is not None:
                    rows[number] = row
                if len(rows) == size:
                    yield self._chunk(rows)
                    rows = {}
                    bar.update(self._file.tell() - bar.n)
            if rows:
                yield self._chunk(rows)
            bar.update(self._file.tell() - bar.n)


def _pace() -> dict[str, float]:
    """How often to draw the progress bar: rarely unless on a terminal, since a log keeps each drawing."""
    return {} if os.isatty(2) else {"mininterval": 30, "maxinterval": 60}
