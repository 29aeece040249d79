"""`recexport predict`."""

import argparse
import contextlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator

import numpy as np

from recexport.cli.console import CommandError, Outcome, step
from recexport.files.atomic import replacing

try:
    from recexport.cli.results import Scored, kept_types, write_json, write_parquet
    from recexport.cli.rows import JsonRows, ParquetRows, is_parquet
    from recexport.cli.scoring import Scorer, finite_rows
except ModuleNotFoundError as error:
    if (package := (error.name or "").partition(".")[0]) not in ("pyarrow", "tqdm"):
        raise
    raise CommandError(f'predict needs {package}: pip install "recexport[predict]"') from error


def _output_of(options: argparse.Namespace) -> str:
    stem, suffix = os.path.splitext(options.requests)
    output = f"{stem}.predictions{suffix}" if options.output is None else options.output
    for path, what in ((options.requests, "the requests"), (options.file, "the model")):
        if os.path.exists(output) and os.path.samefile(output, path):
            raise CommandError(f"writing {output} would replace {what}: give another --output")
    return output


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends Python on the spot, which would leave the draft behind."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


def _score(options: argparse.Namespace, output: str, stack: contextlib.ExitStack) -> Outcome:
    reader, to_parquet = ParquetRows if is_parquet(options.requests) else JsonRows, is_parquet(output)
    source, keep = stack.enter_context(open(options.requests, "rb")), list(dict.fromkeys(options.keep))  # noqa: SIM115
    target = stack.enter_context(open(stack.enter_context(replacing(output)), "wb"))  # noqa: SIM115
    with step(f"Loading {options.file}"):
        scorer = Scorer(options.file, finite=not to_parquet)
    rows, names = reader(options.requests, source, {*scorer.columns, *keep}), [port["name"] for port in scorer.outputs]
    for name in keep:
        if name in names:
            raise CommandError(f"--keep {name}: the model has an output of that name")
        if isinstance(rows, ParquetRows) and name not in rows.schema.names:
            raise CommandError(f"--keep {name}: {options.requests} has no such column")
    batch = min(options.batch, scorer.most or options.batch)
    chunks = stack.enter_context(contextlib.closing(rows.chunks(batch, "Scoring")))  # ends the bar before an error
    count = not_finite = 0

    def scored() -> Scored:
        nonlocal count, not_finite
        for chunk in chunks:
            yield chunk, (results := scorer(chunk))
            count += len(chunk)
            not_finite += len(chunk) - int(np.all([finite_rows(array) for array in results.values()], 0).sum())

    if to_parquet:
        write_parquet(target, scored(), kept_types(rows, keep), scorer.outputs)
    else:
        write_json(target, scored(), keep, scorer.outputs)
    if not_finite:
        warnings.warn(f"an output is NaN or infinite in {not_finite:,} of {count:,} rows", stacklevel=1)
    text = f"Wrote {output}: {count:,} row{'s' * (count != 1)} of {', '.join(keep + names)}"
    return Outcome(text, {"path": output, "rows": count, "columns": keep + names, "rows_not_finite": not_finite})


def run(options: argparse.Namespace) -> Outcome:
    if os.path.isdir(options.requests):
        raise CommandError(f"{options.requests} is a folder, and predict reads one file: run it on each part")
    output = _output_of(options)
    try:
        with _unwinding_on_sigterm(), contextlib.ExitStack() as stack:
            return _score(options, output, stack)
    except OSError as error:
        # A failed write names no file, and a failed open names the draft.
        if error.errno and error.filename not in (options.requests, options.file):
            raise CommandError(f"{output} was not written: {error.strerror}") from error
        raise
