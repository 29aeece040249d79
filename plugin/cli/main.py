"""The `recexport` command. It imports a subcommand only to run it, so that `--help` needs no torch."""

import contextlib
import importlib
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

from recexport.cli.arguments import parser
from recexport.cli.console import Outcome, describe_error
from recexport.ops.errors import ExportError


@contextlib.contextmanager
def _stdout_reserved() -> Iterator[None]:
    """Keep stdout for the report, whatever the user's code or a native library prints."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@contextlib.contextmanager
def _libraries_quiet() -> Iterator[None]:
    """Hide the libraries' logs and deprecation warnings. Warnings for the user still show, in one line."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for category in (DeprecationWarning, FutureWarning):
                warnings.simplefilter("ignore", category)
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            yield
    finally:
        logging.disable(logging.NOTSET)


def _fit_torch_to_the_quota() -> None:
    """torch's own default ignores a container's CPU quota. It reads this variable as it is imported, if it ever is."""
    with contextlib.suppress(ImportError, ExportError):  # `doctor` must run on a broken install
        from recexport.ops.native.library import usable_cpus

        if sys.platform == "linux" and (cpus := usable_cpus()) < len(os.sched_getaffinity(0)):
            os.environ.setdefault("OMP_NUM_THREADS", str(cpus))


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 for success, 1 for a failed check or an error. Bad usage exits with 2."""
    options = parser().parse_args(argv)
    _fit_torch_to_the_quota()
    try:
        with _stdout_reserved(), contextlib.nullcontext() if options.verbose else _libraries_quiet():
            outcome: Outcome = importlib.import_module(f"recexport.cli.{options.command}").run(options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if options.verbose:
            raise
        print(f"recexport: error: {describe_error(error)}", file=sys.stderr)
        return 1
    try:
        print(json.dumps(outcome.data, indent=2) if options.json else outcome.text.rstrip(), flush=True)
    except BrokenPipeError:  # as under `head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return int(not outcome.ok)
