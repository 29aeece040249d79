"""`recexport verify`."""

import argparse
import dataclasses
import math
from typing import TYPE_CHECKING, Any

import recexport
from recexport.cli import source
from recexport.cli.artifacts import Foreign, device_of, open_artifact
from recexport.cli.console import CommandError, Outcome, step
from recexport.runtime.program import Program
from recexport.verification.synthetic import call_of, plain_example

if TYPE_CHECKING:
    from recexport.verifying import Report


def _number(error: float | None) -> float | str | None:
    """A number that JSON can hold, which infinity is not."""
    return error if error is None or math.isfinite(error) else str(error)


def _outcome(report: "Report", reference: str, preface: str = "") -> Outcome:
    first = report.first_difference
    data: dict[str, Any] = {
        "ok": bool(report),
        "reference": reference,
        "largest_error": _number(report.largest_error),
        "tolerance": report.tolerance,
        "first_difference": first and first.name,
        "batches": [
            {"name": batch.name, "status": batch.status, "error": _number(batch.error), "reason": batch.reason}
            for batch in report.batches
        ],
        "errors": {name: _number(error) for name, error in report.errors.items()},
        "max_error": _number(report.max_error),
        "top_k": {name: dataclasses.asdict(survival) for name, survival in report.top_k.items()},
        "notes": report.notes,
    }
    return Outcome(f"{preface}{report}", data, bool(report))


def against_model(path: str, given: source.UserModel, tolerance: float | None = None) -> Outcome:
    with step(f"Loading {path}"):
        program = open_artifact(path)
    with step("Comparing with the model"):
        return _outcome(recexport.verify(program, *given, tolerance=tolerance), "model")


def _against_graph(path: str, tolerance: float | None) -> Outcome:
    """Compare a compiled file with its own graph. This checks the compiler and this machine, but not the export."""
    with step(f"Loading {path}"):
        program = open_artifact(path)
    if isinstance(program, Foreign):
        raise CommandError(f"{path} holds nothing to compare it with: give its model, as module:function")
    graph, verify = Program(program._graph, program._schema), recexport.verify
    if isinstance(program, Program):
        with step("Compiling"):
            program = program.compile()
    with step("Comparing with the graph"):
        example = plain_example(graph._schema, 4, device=device_of(graph))
        report = verify(program, graph, *call_of(graph._schema, example), tolerance=tolerance)
    return _outcome(report, "graph", "No model was given, so compiled code is compared with the file's own graph.\n")


def _on_requests(options: argparse.Namespace) -> Outcome:
    from recexport.cli.batches import read_batches  # needs an extra

    with step(f"Loading {options.file}"):
        program = open_artifact(options.file)
    if not (batches := list(read_batches(options, program._schema, device_of(program)))):
        raise CommandError(f"{options.requests} has no rows")
    chosen = {name: value for name in ("tolerance", "top_k", "max_error") if (value := vars(options)[name]) is not None}
    given = source.build(options.source)
    with step("Comparing with the model"):
        return _outcome(recexport.verify(program, *given, batches=batches, **chosen), "model")


def run(options: argparse.Namespace) -> Outcome:
    if options.requests is not None:
        if options.source is None:
            raise CommandError("--requests needs SOURCE: the file's own graph lacks the tables as they were trained")
        return _on_requests(options)
    for name in ("batch", "group_by", "top_k", "max_error"):
        if vars(options)[name] not in (None, []):
            raise CommandError(f"--{name.replace('_', '-')} needs --requests")
    if options.source is None:
        return _against_graph(options.file, options.tolerance)
    open(options.file, "rb").close()  # before a model that may take minutes to build
    return against_model(options.file, source.build(options.source), options.tolerance)
