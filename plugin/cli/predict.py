"""`recexport predict`."""

import argparse
import contextlib
import itertools
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator

import numpy as np

from recexport.cli.console import CommandError, Outcome, needing_predict_extra, step
from recexport.files.atomic import replacing

with needing_predict_extra("predict"):
    from recexport.cli.groups import groups_of
    from recexport.cli.model import Model
    from recexport.cli.results import Scored, kept_types, write_json, write_parquet
    from recexport.cli.rows import JsonRows, ParquetRows, is_parquet
    from recexport.cli.scoring import Scorer, finite_rows


def _check_paths(options: argparse.Namespace) -> None:
    if os.path.isdir(options.requests):
        raise CommandError(
            f"{options.requests} is a folder, and predict reads one file: run it on each part, "
            "each with an --output of its own outside that folder"
        )
    for path, what in ((options.requests, "the requests"), (options.file, "the model")):
        if os.path.exists(options.output) and os.path.samefile(options.output, path):
            raise CommandError(f"writing {options.output} would replace {what}: give another --output")


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends Python on the spot, which would leave the draft behind."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


def _check_columns(options: argparse.Namespace, model: Model, rows: ParquetRows | JsonRows) -> None:
    for name in options.keep:
        if any(port["name"] == name for port in model.outputs):
            raise CommandError(f"--keep {name}: the model has an output of that name")
    for name in options.ignore:
        if name in model.columns:
            raise CommandError(f"--ignore {name}: it is one of the model's inputs")
    for option, names in (("--keep", options.keep), ("--group-by", options.group_by)):
        for name in names:
            if isinstance(rows, ParquetRows) and name not in rows.schema.names:
                raise CommandError(f"{option} {name}: {options.requests} has no such column")


def _score(options: argparse.Namespace, output: str, stack: contextlib.ExitStack) -> Outcome:
    reader, to_parquet = ParquetRows if is_parquet(options.requests) else JsonRows, is_parquet(output)
    source, keep = stack.enter_context(open(options.requests, "rb")), list(dict.fromkeys(options.keep))  # noqa: SIM115
    target = stack.enter_context(open(stack.enter_context(replacing(output)), "wb"))  # noqa: SIM115
    with step(f"Loading {options.file}"):
        scorer = Scorer(options.file, not to_parquet, bool(options.group_by), options.ignore)
    model, named = scorer.model, {*scorer.model.columns, *keep, *options.group_by}
    rows = reader(options.requests, source, lambda name: name in named or scorer.is_fixed(name))
    _check_columns(options, model, rows)
    # Closing it ends the bar before an error.
    chunks = stack.enter_context(contextlib.closing(rows.chunks(scorer.rows_in_a_chunk(options.batch), "Scoring")))
    if options.group_by:
        chunks = stack.enter_context(contextlib.closing(groups_of(chunks, options.group_by)))
    names, count, not_finite = [port["name"] for port in model.outputs], 0, 0

    def scored() -> Scored:
        nonlocal count, not_finite
        for chunk, results in itertools.chain.from_iterable(map(scorer, chunks)):
            yield chunk, results
            count += len(chunk)
            not_finite += len(chunk) - int(np.all([finite_rows(array) for array in results.values()], 0).sum())

    if to_parquet:
        write_parquet(target, scored(), kept_types(rows, keep), model.outputs)
    else:
        write_json(target, scored(), keep, model.outputs)
    if not_finite:
        warnings.warn(f"an output is NaN or infinite in {not_finite:,} of {count:,} rows", stacklevel=1)
    text = f"Wrote {output}: {count:,} row{'s' * (count != 1)} of {', '.join(keep + names)}"
    return Outcome(text, {"path": output, "rows": count, "columns": keep + names, "rows_not_finite": not_finite})


def run(options: argparse.Namespace) -> Outcome:
    _check_paths(options)
    try:
        with _unwinding_on_sigterm(), contextlib.ExitStack() as stack:
            return _score(options, options.output, stack)
    except OSError as error:
        # A failed write names no file, and a failed open names the draft.
        if error.errno and error.filename not in (options.requests, options.file):
            raise CommandError(f"{options.output} was not written: {error.strerror}") from error
        raise
