"""The batches of `precision="auto"`, and the error that a narrowed program has on them."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from recexport.backends.base import Calibration
from recexport.batch.schema import Schema
from recexport.ir.partition import Run
from recexport.ops.errors import InputError
from recexport.verification.accuracy import spread_errors
from recexport.verification.comparison import Mismatch, paired
from recexport.verification.given import given_batches
from recexport.verification.reference import Reference
from recexport.verification.selfcheck import without_side_effects
from recexport.verification.synthetic import call_of, plain_example

_LEAST_SCORES = 16  # of an output. The spread of fewer says little.


def read_calibration(
    batches: Iterable[object],
    schema: Schema,
    example: Sequence[Tensor] | None,
    flatten: Callable[..., Sequence[Tensor]],
) -> list[Sequence[Tensor]]:
    """The flat inputs of each batch."""
    found: list[Sequence[Tensor]] = []
    for name, (args, kwargs) in given_batches(
        batches, *call_of(schema, example or plain_example(schema, 4)), "calibration"
    ):
        try:
            found.append([tensor.detach().clone() for tensor in flatten(*args, **kwargs)])  # a loader may reuse them
        except (InputError, TypeError) as error:
            raise InputError(f"{name} does not fit the program: {error}") from error
    return found


def _results(run: Run, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    with without_side_effects():
        torch.default_generator.manual_seed(0)  # a model that draws numbers gets the same ones each time
        return run(*inputs)


def calibration_of(reference: Reference, exact: Run, batches: list[Sequence[Tensor]], max_error: float) -> Calibration:
    """Errors are measured against `exact`, which is the program in fp32."""
    wanted = []
    for number, inputs in enumerate(batches):
        try:
            wanted.append(reference.leaves(_results(exact, inputs)))
        except InputError as error:
            raise InputError(f"calibration[{number}] does not fit the program: {error}") from error
    for leaves in zip(*wanted):
        count = sum(int(leaf.tensor.isfinite().sum()) for leaf in leaves)
        if count < _LEAST_SCORES and leaves[0].tensor.is_floating_point():
            name = ".".join(map(str, ("output", *leaves[0].path)))
            raise InputError(
                f"the calibration batches give {count} finite values of {name}, and its spread needs {_LEAST_SCORES}"
            )

    def errors_of(run: Run) -> dict[str, float]:
        try:
            found = (reference.leaves(_results(run, inputs)) for inputs in batches)
            return spread_errors(list(map(paired, found, wanted)))
        except (Mismatch, InputError):  # rounding has moved a score across a threshold
            return {"output": math.inf}

    return Calibration(batches, errors_of, max_error)
