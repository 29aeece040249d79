"""Buffers, strided views of one sample's part of them, and the loops that walk those views."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Fields = dict[str, Any]  # a part of a plan, as JSON holds it


def real(number: float) -> float | str:
    """A float for JSON, which has infinity and NaN only as strings."""
    return number if math.isfinite(number) else str(number)


@dataclass(eq=False)
class Buffer:
    space: str  # "scratch", "input", "output" or "constant"
    pitch: int  # floats from one sample to the next, or 0 where all samples see the same
    fields: Fields  # where in that space it is


@dataclass(frozen=True)
class View:
    """One sample's part of a buffer. A meta tensor holds its shape and strides, so that torch does the algebra."""

    buffer: Buffer
    meta: Tensor

    @property
    def shape(self) -> list[int]:
        return list(self.meta.shape)

    def transformed(self, how: Callable[[Tensor], Tensor]) -> "View":
        return View(self.buffer, how(self.meta))

    def expand(self, shape: Sequence[int]) -> "View":
        return self.transformed(lambda meta: meta.expand(shape))

    def viewed(self, shape: Sequence[int]) -> "View | None":
        try:
            return self.transformed(lambda meta: meta.view(shape))
        except (RuntimeError, ValueError):
            return None

    def is_dense_along(self, dim: int) -> bool:
        return self.meta.shape[dim] == 1 or self.meta.stride(dim) == 1

    def is_same(self, other: "View") -> bool:
        def places(view: View) -> tuple[Buffer, int | torch.SymInt, list[tuple[int, int]]]:
            steps = [(size, stride) for size, stride in zip(view.shape, view.meta.stride()) if size > 1]
            return view.buffer, view.meta.storage_offset(), steps

        return places(self) == places(other)


def view_of(buffer: Buffer, shape: Sequence[int]) -> View:
    return View(buffer, torch.empty(shape, dtype=torch.float32, device="meta"))


@dataclass(frozen=True)
class LoopOperand:
    """A view as a step walks it. The first stride goes from sample to sample."""

    view: View | None
    strides: Sequence[int]


def unmerged(view: View | None, rank: int | None = None) -> LoopOperand:
    """The operand that walks the first `rank` dimensions of a view, each in a loop of its own."""
    if view is None:
        return LoopOperand(None, [0] * (1 + (rank or 0)))
    return LoopOperand(view, [view.buffer.pitch, *view.meta.stride()[:rank]])


class Loops(NamedTuple):
    shape: list[int]
    operands: list[LoopOperand]


def merged(shape: Sequence[int], *views: View | None) -> Loops:
    """The loops over `shape`, the leading dimensions of `views`, with neighbours joined where all views allow."""
    each = [unmerged(view, len(shape)).strides for view in views]
    loops = [(1, [strides[0] for strides in each])]
    for dim, size in enumerate(shape, 1):
        steps = [strides[dim] for strides in each]
        if size > 1 and all(outer == size * inner for outer, inner in zip(loops[-1][1], steps)):
            loops[-1] = (loops[-1][0] * size, steps)
        elif size > 1:
            loops.append((size, steps))
    operands = [LoopOperand(view, [steps[index] for _, steps in loops]) for index, view in enumerate(views)]
    return Loops([size for size, _ in loops], operands)
