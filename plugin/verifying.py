"""`verify`: compare a program with its model on the batches that tracing tends to get wrong, and on a user's own."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from recexport.backends.base import Settings
from recexport.batch.schema import Schema
from recexport.batch.tree import Leaf
from recexport.capture.reference.eager import as_reference, drops_padding, modules_of
from recexport.capture.reference.rounded_tables import tables_rounded
from recexport.capture.tracing.example import Example
from recexport.ops.errors import InputError
from recexport.verification.accuracy import spread_errors
from recexport.verification.comparison import (
    TOLERANCES,
    Mismatch,
    Output,
    coarsest,
    first_line,
    flattened,
    paired,
    precision_on_a_gpu,
    usual_scales,
)
from recexport.verification.given import Arguments, given_batches
from recexport.verification.ranking import Survival, survivals
from recexport.verification.synthetic import Generator, Impossible
from recexport.verification.ties import ties_explain, with_ties_turned

_CUDNN = (torch.nn.modules.conv._ConvNd, torch.nn.RNNBase)
_ENCODER_NOTE = (
    "nn.TransformerEncoder ran as in training, which the program follows: under no_grad, eager gives zeros at padded "
    "positions."
)


@dataclass
class BatchResult:
    """What happened on one batch. `program(*batch.args, **batch.kwargs)` runs it again."""

    name: str
    status: str  # "matches", "differs" or "skipped"
    error: float | None = None  # the largest absolute one, where the results could be compared
    reason: str = ""
    args: tuple[Any, ...] = field(default=(), repr=False)
    kwargs: dict[str, Any] = field(default_factory=dict, repr=False)
    is_given: bool = False  # whether it is one of the user's `batches`


@dataclass(repr=False)
class Report:
    """The result of `verify`. It is false if the program differs or exceeds `max_error`, or if nothing is known.

    `errors` and `top_k` have each output's figures on the user's batches, against the model with its own tables.
    """

    batches: list[BatchResult]
    tolerance: float
    notes: list[str]  # how the batches were narrowed to suit the model
    errors: dict[str, float] = field(default_factory=dict)  # root mean square, as a share of the standard deviation
    top_k: dict[str, Survival] = field(default_factory=dict)
    max_error: float | None = None

    @property
    def largest_error(self) -> float:
        return max((batch.error for batch in self.batches if batch.error is not None), default=0.0)

    @property
    def first_difference(self) -> BatchResult | None:
        return next((batch for batch in self.batches if batch.status == "differs"), None)

    def _count(self, status: str) -> int:
        return sum(batch.status == status for batch in self.batches)

    def _too_wrong(self) -> list[str]:
        return [name for name, error in self.errors.items() if self.max_error is not None and error > self.max_error]

    def __bool__(self) -> bool:
        return self.first_difference is None and self._count("matches") > 1 and not self._too_wrong()

    def _figures(self) -> Iterator[str]:
        if names := dict.fromkeys([*self.errors, *self.top_k]):
            given = sum(batch.is_given for batch in self.batches)
            yield f"On your {given:,} batch{'es' * (given != 1)}, against the model as it was given:"
        for name in names:
            if name in self.errors:
                yield f"  {name}: the error is {self.errors[name]:.2g} of its standard deviation"
            if name in self.top_k:
                yield f"  {name}: {self.top_k[name]}"

    def _rows(self) -> list[BatchResult]:
        """A user may give thousands of batches, so those that match share a row, and only a few others have one."""
        given = [batch for batch in self.batches if batch.is_given]
        rows = [batch for batch in self.batches if not batch.is_given]
        if matching := [batch.error for batch in given if batch.status == "matches"]:
            largest = max((error for error in matching if error is not None), default=None)
            rows.append(BatchResult(f"{len(matching):,} of yours", "matches", largest))
        return rows + [batch for batch in given if batch.status == "differs"][:8]

    def __repr__(self) -> str:
        compared, skipped = len(self.batches) - self._count("skipped"), self._count("skipped")
        if first := self.first_difference:
            verdict = f"The program differs on {self._count('differs')} of {compared} batches, first on {first.name!r}"
        elif names := self._too_wrong():
            verdict = f"The program exceeds max_error={self.max_error:g} in {_some(names)}, though no batch differs"
        elif self:
            verdict = f"The program matches on {compared} batches" + f" ({skipped} skipped)" * bool(skipped)
        else:
            verdict = "Nothing is known: no batch but the example could be compared"
        rows = self._rows()
        width = max(len(batch.name) for batch in rows)
        lines = [f"{verdict}. Largest error {self.largest_error:.2g}; relative tolerance {self.tolerance:g}."]
        for batch in rows:
            error = "" if batch.error is None else f"{batch.error:.2g}"
            lines.append(f"  {batch.name:{width}}  {batch.status}  {error:8} {batch.reason}".rstrip())
        return "\n".join([*lines, *self._figures(), *self.notes])


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:8])) + f" and {len(names) - 8} more" * (len(names) > 8)


def _notes(generator: Generator) -> Iterator[str]:
    restricted: dict[str, list[str]] = {}
    for feature in generator.features:
        if restriction := feature.restriction():
            restricted.setdefault(restriction, []).append(feature.name)
    for restriction, names in restricted.items():
        yield f"{_some(names)} had only {restriction}, as in the example: the model refuses others."
    if names := generator.without_range():
        yield f"{_some(names)} had only the example's ids: their range is unknown."


def _result(function: Callable[..., object], example: Example, tensors: list[Tensor]) -> list[Leaf]:
    args, kwargs = example.arguments(tensors)
    return flattened(function(*args, **kwargs))


class _Trial:
    """The model and the program, called on the same batches."""

    def __init__(self, program: Callable[..., object], model: Callable[..., object], example: Example) -> None:
        self._program, self._model, self._example = program, model, example
        self.batches: list[BatchResult] = []
        self.outputs: list[list[Output]] = []
        self._again: dict[str, Callable[[], list[Output]]] = {}  # by batch: the outputs, with the model called anew

    def refusal(self, tensors: list[Tensor]) -> Exception | None:
        try:
            _result(self._model, self._example, tensors)
        except Exception as error:
            return error
        return None

    def record(self, batch: BatchResult, outputs: Sequence[Output] = ()) -> None:
        self.batches.append(batch)
        self.outputs.append(list(outputs))

    def run(self, name: str, tensors: list[Tensor]) -> None:
        batch = BatchResult(name, "matches", None, "", *self._example.arguments(tensors))
        self._compare(batch, self._model, self._example, tensors)

    def run_given(self, name: str, model: Callable[..., object], call: Example) -> None:
        """One of the user's batches. The figures would be wrong without it, so it is never skipped."""
        batch = BatchResult(name, "matches", None, "", *call.arguments(call.tensors), is_given=True)
        self._compare(batch, model, call, call.tensors)

    def _compare(self, batch: BatchResult, model: Callable[..., object], call: Example, tensors: list[Tensor]) -> None:
        try:
            want = _result(model, call, tensors)
        except Exception as error:
            if batch.is_given:
                raise InputError(f"the model does not run on {batch.name}: {first_line(error)}") from error
            batch.status, batch.reason = "skipped", f"the model raises {first_line(error)}"
            return self.record(batch)
        try:
            outputs = paired(got := _result(self._program, call, tensors), want)
        except Exception as error:
            if batch.is_given and isinstance(error, InputError):
                raise InputError(f"the program refuses {batch.name}: {error}") from error
            batch.status = "differs"
            batch.reason = str(error) if isinstance(error, Mismatch) else f"the program raises {first_line(error)}"
            return self.record(batch)
        self._again[batch.name] = lambda: paired(got, _result(model, call, tensors))
        batch.error = max((output.largest_error() for output in outputs), default=0.0)
        self.record(batch, outputs)

    def measure(self, report: Report, top_k: int, were_rounded: bool) -> None:
        """Add the figures of the user's batches. The model must have its own tables again."""
        given = {batch.name: found for batch, found in zip(self.batches, self.outputs) if batch.is_given and found}
        unbounded: dict[str, float] = {}
        for name in list(given) if were_rounded else ():
            try:
                given[name] = self._again[name]()
            except Mismatch as why:  # as when a score crosses a threshold
                unbounded |= dict.fromkeys(spread_errors([given.pop(name)]), math.inf)
                report.notes.append(f"{name} has no figures: against the model's own tables, {why}.")
        runs = {id(output): self._again[name] for name, outputs in given.items() for output in outputs}

        def alternatives(output: Output) -> Iterator[Tensor]:
            with contextlib.suppress(Exception):  # as in `judge`
                for outputs in with_ties_turned(runs[id(output)]):
                    yield from (other.want for other in outputs if other.name == output.name)

        report.errors = spread_errors(list(given.values())) | unbounded
        report.top_k = survivals(list(given.values()), top_k, alternatives)

    def judge(self, tolerance: float | None, precision: str) -> float:
        """Mark the batches whose errors are too large. Returns the widest tolerance that an output had."""
        scales, usual = usual_scales(self.outputs), TOLERANCES[precision] if tolerance is None else tolerance

        def allowed(output: Output) -> float:
            return output.tolerance(precision) if tolerance is None else tolerance

        def too_far(output: Output) -> Tensor:
            return output.excess(allowed(output), scales[output.name]) > 0

        for batch, outputs in zip(self.batches, self.outputs):
            differences = (output.difference(allowed(output), scales[output.name]) for output in outputs)
            if difference := next(filter(None, differences), None):
                batch.status, batch.reason = "differs", difference
                with contextlib.suppress(Exception):  # another choice may lead the model to raise, or to other shapes
                    if ties_explain(self._again[batch.name], too_far, usual):
                        batch.status, batch.error, batch.reason = "matches", None, "but for near ties"
        return max([usual, *(allowed(output) for outputs in self.outputs for output in outputs)])


def _call_of(name: str, model: Callable[..., object], arguments: Arguments, schema: Schema | None) -> Example:
    try:
        return Example(model, *arguments, schema)
    except (RuntimeError, ValueError) as error:  # a sparse tensor, or lengths that do not divide among the keys
        raise InputError(f"{name} cannot be read: {first_line(error)}") from error


def verify(
    program: Callable[..., object],
    model: Callable[..., object],
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    batches: Iterable[Any] | None = None,
    top_k: int = 20,
    max_error: float | None = None,
) -> Report:
    """Compare `program` with `model` on the example `args`, and on edge batches made from it. Neither is changed.

    program: a Program, a compiled or a loaded one, or anything else that is called like the model.
    tolerance: an element may be off by this share of its own size plus its output's usual size. By default it
        suits the precision with which the program was compiled. Integers must be equal.
    batches: your own, in a list, a generator or a DataLoader. Each is a tuple like `args`, a pair (args, kwargs), a
        dict of keywords, or the model's only argument. They are compared too, and all stay in memory. One that the
        model or the program refuses raises `InputError`.
    top_k: how many of the best scores or ids of each list count for `report.top_k`.
    max_error: the report is false if one of `report.errors` is larger.

    To tell whether a batch differs, the model's float tables are rounded as the program's are. Indices from a top-k, a
    sort or an argmax, and what is gathered by them, may differ where the model's scores are within the tolerance of
    each other.

    The figures for `batches` are against the model as it is, so they show what quantized tables and narrowed layers
    cost. `report.errors` has each float output's root mean square error, as a share of its standard deviation.
    `report.top_k` has the share of the model's top k that the program keeps, where a tie is no loss. Scores are ranked
    along their last dimension. If that is no longer than `top_k` or 8, as for [batch, tasks], each column is ranked
    along the dimension before it, so a batch should be one request's candidates. Integers are ids, with the best first.

    The edge batches are the same in every run, and stay within the program's bounds. Where the model refuses other
    lengths of a feature than the example's, or needs two features' lengths to be equal, they are kept so.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the model's arguments, not a {type(args).__name__}")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be at least 0, not {tolerance}")
    if not isinstance(top_k, int) or top_k < 1:
        raise ValueError(f"top_k must be a whole number above 0, not {top_k!r}")
    if max_error is not None and not max_error >= 0:
        raise ValueError(f"max_error must be at least 0, not {max_error}")
    if max_error is not None and batches is None:
        raise ValueError("max_error needs batches to measure the error on")
    schema, settings = getattr(program, "_schema", None), getattr(program, "_settings", Settings())
    example = Example(model, tuple(args), kwargs or {}, schema)
    expands, formats = (schema.expand_sequences, schema.table_formats) if schema else (False, {})
    precision = settings.precision
    if any(tensor.is_cuda for tensor in example.tensors):
        precision = coarsest(precision, precision_on_a_gpu(any(isinstance(m, _CUDNN) for m in modules_of(model))))
    elif torch.device(settings.device or "cpu").type == "cuda":
        precision = coarsest(precision, precision_on_a_gpu())

    def afresh(call: Example) -> Callable[..., object]:
        """The model for one batch, since TorchRec's quantized modules keep the key order of their first call."""

        def reference(*args: object, **kwargs: object) -> object:
            with torch.no_grad(), as_reference(model, call.ports, expands) as function:
                return function(*args, **kwargs)

        return reference

    with (
        torch.no_grad(),
        as_reference(model, example.ports, expands) as reference,
        tables_rounded(model, formats) as rounded,
    ):
        trial = _Trial(program, reference, example)
        if error := trial.refusal(example.tensors):
            raise ValueError(f"the model does not run on the example: {first_line(error)}") from error
        bounds, derived = (schema.sizes, schema.derived) if schema else ({}, {})
        generator = Generator(example.ports, bounds, example.tensors, settings.max_batch, settings.max_length, derived)
        generator.fit(lambda tensors: trial.refusal(tensors) is None)
        trial.run("the example", example.tensors)
        for recipe in generator.edges():
            try:
                trial.run(recipe.name, generator.draw(recipe))
            except Impossible as why:
                trial.record(BatchResult(recipe.name, "skipped", reason=str(why)))
        for name, arguments in () if batches is None else given_batches(batches, args, kwargs or {}):
            call = _call_of(name, model, arguments, schema)
            trial.run_given(name, afresh(call), call)
        widest = trial.judge(tolerance, precision)
    notes = [*_notes(generator), *[_ENCODER_NOTE] * any(map(drops_padding, modules_of(model)))]
    but = (
        ", which hides what that costs: give your own batches to see it"
        if batches is None
        else ", but not for the figures"
    )
    notes += [f"The model's tables {_some(rounded)} were rounded as the program's are{but}."] * bool(rounded)
    report = Report(trial.batches, widest, notes, max_error=max_error)
    trial.measure(report, top_k, bool(rounded))
    if max_error is not None and report and not report.errors:
        raise ValueError("max_error bounds the float outputs, and the model has none: read report.top_k instead")
    return report
