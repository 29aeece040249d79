"""What a subcommand says: its report, its progress, and its errors."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from recexport.ops.errors import ExportError, InputError


class CommandError(Exception):
    """A mistake in what the command was given, worded for the user."""


class Outcome(NamedTuple):
    text: str
    data: Mapping[str, object]  # the same, for --json
    ok: bool = True


def describe_error(error: BaseException) -> str:
    """The text to show for an error: ours in full, and the first line of any other."""
    if isinstance(error, CommandError | ExportError | InputError | ImportError):
        return str(error).strip()
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    said = str(error).strip().partition("\n")[0][:300]
    return said if type(error) is ValueError else f"{type(error).__name__}: {said} (--verbose shows the traceback)"


@contextlib.contextmanager
def needing_predict_extra(what: str) -> Iterator[None]:
    """For the imports of the modules that read rows."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in ("pyarrow", "tqdm"):
            raise
        raise CommandError(f'{what} needs {package}: pip install "recexport[predict]"') from error


@contextlib.contextmanager
def step(what: str) -> Iterator[None]:
    """Say on stderr what is going on. On a terminal the seconds count up."""
    start, done, stream = time.monotonic(), threading.Event(), sys.stderr
    if not stream.isatty():
        print(f"{what} ...", file=stream, flush=True)
        yield
        return

    def count() -> None:
        while True:
            print(f"\r{what} ... {time.monotonic() - start:.0f} s", end="", file=stream, flush=True)
            if done.wait(1):
                return

    (counter := threading.Thread(target=count, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        counter.join()
        print(f"\r{what} ... {time.monotonic() - start:.1f} s", file=stream, flush=True)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(cell.rjust(width) for cell, width in zip(row, widths)) for row in rows)
