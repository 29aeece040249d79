"""`recexport bench`."""

import argparse
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from recexport.backends.base import Settings
from recexport.cli import source
from recexport.cli.artifacts import Foreign, device_of, open_artifact
from recexport.cli.console import CommandError, Outcome, step, table
from recexport.ops.errors import InputError
from recexport.ops.fbgemm.loading import require_fbgemm
from recexport.runtime.program import Program
from recexport.runtime.runnable import Runnable
from recexport.verification.features import hold_to_example
from recexport.verification.synthetic import Generator, Impossible, Recipe, call_of, plain_example

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Request = Callable[[], Arguments]

_BATCHES = (1, 32, 512)
# Requests differ, so that the caches do not hold one request's rows.
_REQUESTS, _WARM_UP, _FEWEST_CALLS = 16, 3, 10


def _latencies(function: Callable[..., object], requests: Sequence[Request], seconds: float) -> list[float]:
    """Sorted latencies in microseconds. Each call gets new containers, as in a server, with no cached fields."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    found: list[float] = []
    with torch.no_grad():
        for request in itertools.cycle(requests):
            args, kwargs = request()
            wait()
            start = time.perf_counter()
            function(*args, **kwargs)
            wait()
            found.append(((now := time.perf_counter()) - start) * 1e6)
            if len(found) <= _WARM_UP:
                deadline = now + seconds
            elif now >= deadline and len(found) >= _WARM_UP + _FEWEST_CALLS:
                break
    return sorted(found[_WARM_UP:])


def _drawn(generator: Generator, batch: int) -> list[list[torch.Tensor]]:
    recipe = Recipe(batch=batch, bags="like the example")
    if (nearest := generator.batch_size(recipe)) != batch:
        raise Impossible(f"the nearest that can be made is {nearest}")
    return [generator.draw(recipe) for _ in range(_REQUESTS)]


class _Bench:
    def __init__(
        self, artifact: Runnable | Foreign, given: source.UserModel | None, options: argparse.Namespace
    ) -> None:
        self._artifact, self._given, self._options, self._schema = artifact, given, options, artifact._schema
        self.notes: dict[str, None] = {}

    def _like_the_example(self, given: source.UserModel, batch: int) -> list[Request]:
        from recexport.capture.tracing.example import Example

        example = Example(*given, self._schema)
        generator = Generator(example.ports, self._schema.sizes, example.tensors, derived=self._schema.derived)
        hold_to_example(generator.features)
        return [functools.partial(example.arguments, tensors) for tensors in _drawn(generator, batch)]

    def _made_up(self, batch: int) -> list[Request]:
        schema, length = self._schema, self._options.length or 1
        example = plain_example(schema, batch, length, device_of(self._artifact))
        generator = Generator(schema.inputs, schema.sizes, example, derived=schema.derived)
        if generator.features:
            self.notes[f"Each bag has {length} id{'s' * (length > 1)}: set --length, or give the model."] = None
        if names := generator.without_range():
            self.notes[f"The ids of {len(names)} features are all 0, since their range is unknown."] = None
        return [functools.partial(call_of, schema, tensors) for tensors in _drawn(generator, batch)]

    def measure(self, batch: int) -> dict[str, Any]:
        try:
            requests = self._like_the_example(self._given, batch) if self._given else self._made_up(batch)
            found = _latencies(self._artifact, requests, self._options.seconds)
        except (InputError, Impossible) as error:
            hint = "" if self._given else "\n  Hint: try another --length, or give the model, as module:function"
            raise CommandError(f"a batch of {batch} cannot be timed: {error}{hint}") from error
        median = found[len(found) // 2]
        row = {"batch": batch, "calls": len(found), "p50_us": median, "p99_us": found[len(found) * 99 // 100]}
        row["samples_per_second"] = batch * len(found) / sum(found) * 1e6
        if self._given:
            from recexport.capture.reference.variable_batches import corrected

            model = corrected(self._given.model, self._schema.inputs, self._schema.expand_sequences)
            eager = _latencies(model, requests, self._options.seconds)
            row["model_p50_us"] = eager[len(eager) // 2]
            row["speedup"] = row["model_p50_us"] / median
        return row


_COLUMNS = {
    "batch": ("batch", "{:,}"),
    "p50_us": ("p50 us", "{:,.1f}"),
    "p99_us": ("p99 us", "{:,.1f}"),
    "samples_per_second": ("samples/s", "{:,.0f}"),
    "model_p50_us": ("model p50 us", "{:,.1f}"),
    "speedup": ("speedup", "{:.2f}x"),
}


def run(options: argparse.Namespace) -> Outcome:
    if options.source and options.length:
        raise CommandError("--length is for a file alone: with a model, the lengths are like its example's")
    if options.threads:
        torch.set_num_threads(options.threads)
    with step(f"Loading {options.file}"):
        artifact = open_artifact(options.file, options.threads)
        require_fbgemm()  # requests are built from TorchRec's containers
    bench = _Bench(artifact, source.build(options.source) if options.source else None, options)
    most = getattr(artifact, "_settings", Settings()).max_batch
    rows = []
    for batch in options.batch or sorted({min(batch, most or batch) for batch in _BATCHES}):
        with step(f"Timing a batch of {batch}"):
            rows.append(bench.measure(batch))

    notes = list(bench.notes)
    if isinstance(artifact, Program):
        notes.append("This file is not compiled: export with --format compiled for the fast way.")
    shown = {key: column for key, column in _COLUMNS.items() if key in rows[0]}
    cells = [[form.format(row[key]) for key, (_, form) in shown.items()] for row in rows]
    threads = torch.get_num_threads()
    title, header = f"{options.file}, on {threads} thread{'s' * (threads > 1)}", [name for name, _ in shown.values()]
    text = "\n".join([title, table([header, *cells]), *notes])
    return Outcome(text, {"path": options.file, "threads": threads, "results": rows, "notes": notes})
