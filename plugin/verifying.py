"""`verify`: compare a program with its model on the batches that tracing tends to get wrong."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from recexport.backends.base import Settings
from recexport.batch.tree import Leaf
from recexport.capture.reference.eager import as_reference, drops_padding, modules_of
from recexport.capture.reference.rounded_tables import tables_rounded
from recexport.capture.tracing.example import Example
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
from recexport.verification.synthetic import Generator, Impossible
from recexport.verification.ties import ties_explain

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


@dataclass(repr=False)
class Report:
    """The result of `verify`. It is false if the program differs, or if only the example could be compared."""

    batches: list[BatchResult]
    tolerance: float
    notes: list[str]  # how the batches were narrowed to suit the model

    @property
    def largest_error(self) -> float:
        return max((batch.error for batch in self.batches if batch.error is not None), default=0.0)

    @property
    def first_difference(self) -> BatchResult | None:
        return next((batch for batch in self.batches if batch.status == "differs"), None)

    def _count(self, status: str) -> int:
        return sum(batch.status == status for batch in self.batches)

    def __bool__(self) -> bool:
        return self.first_difference is None and self._count("matches") > 1

    def __repr__(self) -> str:
        compared, skipped = len(self.batches) - self._count("skipped"), self._count("skipped")
        if first := self.first_difference:
            verdict = f"The program differs on {self._count('differs')} of {compared} batches, first on {first.name!r}"
        elif self:
            verdict = f"The program matches on {compared} batches" + f" ({skipped} skipped)" * bool(skipped)
        else:
            verdict = "Nothing is known: no batch but the example could be compared"
        width = max(len(batch.name) for batch in self.batches)
        lines = [f"{verdict}. Largest error {self.largest_error:.2g}; relative tolerance {self.tolerance:g}."]
        for batch in self.batches:
            error = "" if batch.error is None else f"{batch.error:.2g}"
            lines.append(f"  {batch.name:{width}}  {batch.status}  {error:8} {batch.reason}".rstrip())
        return "\n".join([*lines, *self.notes])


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


class _Trial:
    """The model and the program, called on the same batches."""

    def __init__(self, program: Callable[..., object], model: Callable[..., object], example: Example) -> None:
        self._program, self._model, self._example = program, model, example
        self.batches: list[BatchResult] = []
        self.outputs: list[list[Output]] = []
        self._again: dict[str, Callable[[], list[Output]]] = {}  # by batch: the outputs, with the model called anew

    def _result(self, function: Callable[..., object], tensors: list[Tensor]) -> list[Leaf]:
        args, kwargs = self._example.arguments(tensors)
        return flattened(function(*args, **kwargs))

    def refusal(self, tensors: list[Tensor]) -> Exception | None:
        try:
            self._result(self._model, tensors)
        except Exception as error:
            return error
        return None

    def record(self, batch: BatchResult, outputs: Sequence[Output] = ()) -> None:
        self.batches.append(batch)
        self.outputs.append(list(outputs))

    def run(self, name: str, tensors: list[Tensor]) -> None:
        arguments = self._example.arguments(tensors)
        try:
            want = self._result(self._model, tensors)
        except Exception as error:
            return self.record(BatchResult(name, "skipped", None, f"the model raises {first_line(error)}", *arguments))
        try:
            outputs = paired(got := self._result(self._program, tensors), want)
        except Exception as error:
            reason = str(error) if isinstance(error, Mismatch) else f"the program raises {first_line(error)}"
            return self.record(BatchResult(name, "differs", None, reason, *arguments))
        self._again[name] = lambda: paired(got, self._result(self._model, tensors))
        largest = max((output.largest_error() for output in outputs), default=0.0)
        self.record(BatchResult(name, "matches", largest, "", *arguments), outputs)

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


def verify(
    program: Callable[..., object],
    model: Callable[..., object],
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    tolerance: float | None = None,
) -> Report:
    """Compare `program` with `model` on the example `args`, and on edge batches made from it. Neither is changed.

    program: a Program, a compiled or a loaded one, or anything else that is called like the model.
    tolerance: an element may be off by this share of its own size plus its output's usual size. By default it
        suits the precision with which the program was compiled. Integers must be equal.

    The model's float tables are rounded as the program's are. Indices from a top-k, a sort or an argmax, and what is
    gathered by them, may differ where the model's scores are within the tolerance of each other.

    The batches are the same in every run, and stay within the program's bounds. Where the model refuses other lengths
    of a feature than the example's, or needs two features' lengths to be equal, they are kept so.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the model's arguments, not a {type(args).__name__}")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be at least 0, not {tolerance}")
    schema, settings = getattr(program, "_schema", None), getattr(program, "_settings", Settings())
    example = Example(model, tuple(args), kwargs or {}, schema)
    expands, formats = (schema.expand_sequences, schema.table_formats) if schema else (False, {})
    precision = settings.precision
    if any(tensor.is_cuda for tensor in example.tensors):
        precision = coarsest(precision, precision_on_a_gpu(any(isinstance(m, _CUDNN) for m in modules_of(model))))
    elif torch.device(settings.device or "cpu").type == "cuda":
        precision = coarsest(precision, precision_on_a_gpu())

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
        widest = trial.judge(tolerance, precision)
    notes = [*_notes(generator), *[_ENCODER_NOTE] * any(map(drops_padding, modules_of(model)))]
    notes += [f"The model's tables {_some(rounded)} were rounded as the program's are."] * bool(rounded)
    return Report(trial.batches, widest, notes)
