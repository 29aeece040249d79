"""The rows that belong together, for `--group-by`."""

import contextlib
import itertools
import json
import reprlib
import sqlite3
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

from recexport.batch.cells import is_null
from recexport.cli.rows import ABSENT, Chunk, joined, listed


def _text(cell: Any) -> str:
    """The same for equal keys. JSON may write one number as 7 and as 7.0."""
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return str(cell) if type(cell) is int else json.dumps(cell, sort_keys=True, default=str)


def _keys(chunk: Chunk, name: str) -> Iterator[str]:
    for at, cell in enumerate(listed(chunk.columns.get(name, [ABSENT]))):
        if cell is ABSENT or is_null(cell):
            why = f"it is {'missing' if cell is ABSENT else 'null'}, so --group-by cannot tell the {chunk.unit}'s group"
            raise chunk.refusal(at, name, why)
        yield _text(cell)


def _runs(chunks: Iterable[Chunk], names: Sequence[str]) -> Iterator[tuple[str, Chunk]]:
    """Each chunk's runs of rows with one key."""
    for chunk in chunks:
        start = 0
        for key, rows in itertools.groupby(zip(*(_keys(chunk, name) for name in names))):
            yield ",".join(key), chunk.take(range(start, start := start + len(list(rows))))


def groups_of(chunks: Iterable[Chunk], names: Sequence[str]) -> Generator[Chunk, None, None]:
    """A chunk for each group, in the file's order. A group whose rows are not all adjacent is refused."""
    # A database without a name is a temporary file, so memory does not grow with the number of groups.
    with contextlib.closing(sqlite3.connect("")) as seen:
        seen.execute("create table groups (key text primary key, first integer) without rowid")
        for key, runs in itertools.groupby(_runs(chunks, names), lambda run: run[0]):
            group = joined([rows for _, rows in runs])
            if not seen.execute("insert or ignore into groups values (?, ?)", (key, group.numbers[0])).rowcount:
                (first,) = seen.execute("select first from groups where key = ?", (key,)).fetchone()
                shown = ", ".join(reprlib.repr(listed(group.columns[name])[0]) for name in names)
                why = f"group {shown} began at {group.unit} {first}, and other groups lie between"
                raise group.refusal(0, None, f"{why}: sort the file by {', '.join(names)}")
            yield group
