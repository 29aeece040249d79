"""The batches of a self-check, the most telling first, and how many of them it has time for."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from recexport.backends.base import Settings
from recexport.batch.schema import Schema, Size, jagged_inputs
from recexport.verification.synthetic import Generator, Impossible, is_batch, plain_example

Trial = TypeVar("Trial")
# It takes a batch's name and its flat inputs, and gives None if the reference refuses them.
Try = Callable[[str, Sequence[Tensor]], Trial | None]

TIME_SHARE = 0.25  # of the time of the step that is checked
_FEW_SAMPLES = 8
_EDGES_IN_ANY_CASE = 2


class Allowance:
    """The time that a check may take, from now. `checked` is the seconds of the step, or None for no limit."""

    def __init__(self, checked: float | None) -> None:
        self._end = math.inf if checked is None else time.perf_counter() + TIME_SHARE * checked

    def covers(self, seconds: float) -> bool:
        return time.perf_counter() + seconds < self._end


def _first_samples(schema: Schema, inputs: Sequence[Tensor], count: int) -> tuple[list[Tensor], float]:
    """`inputs` cut to at most `count` samples, and by what factor that has shrunk them."""
    sizes = [
        (at, dim, size.at(count), length)
        for at, (port, tensor) in enumerate(zip(schema.inputs, inputs))
        for dim, (size, length) in enumerate(zip(port.shape, tensor.shape))
        if isinstance(size, Size) and is_batch(size) and length > size.at(count)
    ]
    cut = list(inputs)
    for at, dim, kept, _ in sizes:
        cut[at] = cut[at].narrow(dim, 0, kept).contiguous()
    for roles in jagged_inputs(schema.inputs):
        lengths, bags = inputs[roles["lengths"]], cut[roles["lengths"]].shape[-1]
        if bags < lengths.shape[-1]:
            is_kept = (torch.arange(lengths.shape[-1], device=lengths.device) < bags).expand_as(lengths)
            ids_kept = is_kept.flatten().repeat_interleave(lengths.flatten())
            for at in (roles[role] for role in ("values", "weights") if role in roles):
                cut[at] = inputs[at][ids_kept]
    return cut, max((length / kept for _, _, kept, length in sizes), default=1)


def example_batches(
    schema: Schema, example: Sequence[Tensor], tried: Try[Trial], allowance: Allowance
) -> Iterator[Trial]:
    """The example. Of a large one, the first samples, and then the whole if there is time."""
    if not example:
        return
    start = time.perf_counter()
    try:
        few, factor = _first_samples(schema, example, _FEW_SAMPLES)
    except (RuntimeError, IndexError):  # its lengths do not add up
        return
    if factor > 1 and (trial := tried("the example's first samples", few)) is not None:
        yield trial
        if not allowance.covers((time.perf_counter() - start) * factor):
            return
    if (trial := tried("the example", example)) is not None:
        yield trial


def edge_batches(
    schema: Schema, example: Sequence[Tensor] | None, settings: Settings, tried: Try[Trial], allowance: Allowance
) -> Iterator[Trial]:
    """Made-up batches, like the example if that is known, until the time is up."""
    pattern = example or plain_example(schema, 4)
    try:
        generator = Generator(
            schema.inputs, schema.sizes, pattern, settings.max_batch, settings.max_length, schema.derived
        )
    except (RuntimeError, IndexError):  # the example is no valid batch
        return
    accepted, slowest, is_held = 0, 0.0, not generator.features
    for recipe in generator.hardest():
        if accepted >= _EDGES_IN_ANY_CASE and not allowance.covers(slowest):
            return
        start, name = time.perf_counter(), f"a made-up batch ({recipe.name})"
        try:
            trial = tried(name, generator.draw(recipe))
            if trial is None and not accepted and not is_held:
                is_held = True
                generator.hold_to_example()
                trial = tried(name, generator.draw(recipe))
        except Impossible:
            continue
        if trial is not None:
            accepted += 1
            yield trial
        slowest = max(slowest, time.perf_counter() - start)
