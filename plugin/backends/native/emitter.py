"""Writing a plan: buffers, views of them, and steps. ops/native/runtime/plan.h reads the result."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recexport.ops.native.library import Library

_FLOATS_PER_LINE = 16


@dataclass(eq=False)
class Buffer:
    space: str  # "s"cratch, "a"rgument or "c"onstant
    pitch: int  # floats from one sample to the next, or 0 where all samples see the same
    place: int = 0  # a scratch offset, an argument's number, or an address


@dataclass(frozen=True)
class View:
    """One sample's part of a buffer. A meta tensor holds its shape and strides, so that torch does the algebra."""

    buffer: Buffer
    meta: Tensor

    @property
    def shape(self) -> list[int]:
        return list(self.meta.shape)

    def seen(self, how: Callable[[Tensor], Tensor]) -> "View":
        return View(self.buffer, how(self.meta))

    def expand(self, shape: Sequence[int]) -> "View":
        return self.seen(lambda meta: meta.expand(shape))

    def viewed(self, shape: Sequence[int]) -> "View | None":
        try:
            return self.seen(lambda meta: meta.view(shape))
        except (RuntimeError, ValueError):
            return None

    def is_dense_along(self, dim: int) -> bool:
        return self.meta.shape[dim] == 1 or self.meta.stride(dim) == 1

    def is_same(self, other: "View") -> bool:
        def places(view: View) -> Any:
            steps = [(size, stride) for size, stride in zip(view.shape, view.meta.stride()) if size > 1]
            return view.buffer, view.meta.storage_offset(), steps

        return places(self) == places(other)


def view_of(buffer: Buffer, shape: Sequence[int]) -> View:
    return View(buffer, torch.empty(shape, dtype=torch.float32, device="meta"))


@dataclass(frozen=True)
class Operand:
    """A view as a step walks it. The first stride goes from sample to sample."""

    view: View | None
    strides: Sequence[int]


def unmerged(view: View | None, rank: int | None = None) -> Operand:
    """With a stride for each of the first `rank` dimensions."""
    if view is None:
        return Operand(None, [0] * (1 + (rank or 0)))
    return Operand(view, [view.buffer.pitch, *view.meta.stride()[:rank]])


def merged(shape: Sequence[int], *views: View | None) -> list[Any]:
    """The loops over `shape`, the leading dimensions of `views`, with neighbours joined where all views allow."""
    each = [unmerged(view, len(shape)).strides for view in views]
    loops = [(1, [strides[0] for strides in each])]
    for dim, size in enumerate(shape, 1):
        steps = [strides[dim] for strides in each]
        if size > 1 and all(outer == size * inner for outer, inner in zip(loops[-1][1], steps)):
            loops[-1] = (loops[-1][0] * size, steps)
        elif size > 1:
            loops.append((size, steps))
    operands = [Operand(view, [steps[index] for _, steps in loops]) for index, view in enumerate(views)]
    return [[size for size, _ in loops], *operands]


def bits_of(number: float) -> int:
    return struct.unpack("I", torch.tensor(number, dtype=torch.float32, device="cpu").numpy().tobytes())[0]


def words(item: Any) -> Iterator[str]:
    """A list is written with its length, a tuple without."""
    if isinstance(item, Operand):
        buffer, offset = (item.view.buffer, item.view.meta.storage_offset()) if item.view else (Buffer("n", 0), 0)
        item = (buffer.space, buffer.place, offset, buffer.pitch, list(item.strides))
    if isinstance(item, list):
        item = (len(item), *item)
    if isinstance(item, tuple):
        for part in item:
            yield from words(part)
    else:
        yield item if isinstance(item, str) else str(int(item))


def _scratch_buffers(item: Any) -> Iterator[Buffer]:
    if isinstance(item, Operand) and item.view and item.view.buffer.space == "s":
        yield item.view.buffer
    elif isinstance(item, list | tuple):
        for part in item:
            yield from _scratch_buffers(part)


class Emitter:
    def __init__(self, library: Library, precision: str) -> None:
        self.library, self.precision = library, precision
        self.steps: list[tuple[Any, ...]] = []
        self.held: list[Tensor] = []
        self.work = 0  # multiply-adds for each sample
        self.weight_bytes = 0  # that a tile reads whatever its size

    def address(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        assert tensor.is_cpu and tensor.is_contiguous()
        self.held.append(tensor)
        return tensor.data_ptr()

    def scratch(self, shape: Sequence[int]) -> View:
        return view_of(Buffer("s", math.prod(shape)), shape)

    def constant(self, values: Tensor | float) -> View:
        tensor = torch.as_tensor(values, device="cpu").to(torch.float32).contiguous()
        return view_of(Buffer("c", 0, self.address(tensor)), tensor.shape)

    def map(self, function: str, *operands: View | float, out: View | None = None) -> View:
        views = [operand if isinstance(operand, View) else self.constant(operand) for operand in operands]
        out = out or self.scratch(torch.broadcast_shapes(*(view.shape for view in views)))
        shape, *walked = merged(out.shape, *(view.expand(out.shape) for view in views), out)
        self.steps.append(("map", function, shape, walked))
        self.work += 4 * math.prod(out.shape)
        return out

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        return view.viewed(shape) or self.map("copy", view).seen(lambda meta: meta.view(shape))

    def dense_along_last(self, view: View) -> View:
        return view if view.is_dense_along(-1) else self.map("copy", view)

    def place_scratch(self) -> int:
        """Give buffers whose lives do not overlap the same memory. Returns the floats that a sample needs."""
        last = {buffer: index for index, step in enumerate(self.steps) for buffer in _scratch_buffers(step)}
        live: list[Buffer] = []
        placed, top = set(), 0

        def end(buffer: Buffer) -> int:
            return buffer.place + -(-buffer.pitch // _FLOATS_PER_LINE) * _FLOATS_PER_LINE

        for index, step in enumerate(self.steps):
            live = [buffer for buffer in live if last[buffer] >= index]
            for buffer in _scratch_buffers(step):
                if buffer not in placed:
                    buffer.place = 0
                    for other in sorted(live, key=lambda other: other.place):
                        if end(buffer) > other.place:
                            buffer.place = max(buffer.place, end(other))
                    placed.add(buffer)
                    live.append(buffer)
                    top = max(top, end(buffer))
        return top

    def text(self, batches: list[tuple[Any, ...]]) -> str:
        scratch = self.place_scratch()
        # A tile's values should fit half of a core's L2 cache, but large weights want many rows for each reading.
        most_rows = min(max(512 * 1024 // (4 * scratch + 1), 48 if self.weight_bytes > 256 * 1024 else 1), 192)
        most_rows = max(1, min(most_rows, 16 * 1024 * 1024 // (4 * scratch + 1)))
        least_rows = 4 if self.weight_bytes * 2 > self.work else 1
        return " ".join(words((scratch, self.work, most_rows, least_rows, batches, self.steps)))
