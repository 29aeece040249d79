"""Writing a plan: its steps, its constants and its scratch memory. ops/native/runtime/plan.h reads the result."""

import math
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from recexport.backends.native import steps
from recexport.backends.native.views import Buffer, Operand, View, merged, view_of
from recexport.ops.native.library import Library

_FLOATS_PER_LINE = 16


def _words(item: object) -> Iterator[str]:
    """Serialize part of a plan. A list is written with its length, a record without."""
    if isinstance(item, Operand):
        buffer, offset = (item.view.buffer, item.view.meta.storage_offset()) if item.view else (Buffer("n", 0), 0)
        item = (buffer.space, buffer.place, offset, buffer.pitch, list(item.strides))
    if isinstance(item, list):
        item = (len(item), *item)
    if isinstance(item, tuple):
        for part in item:
            yield from _words(part)
    elif isinstance(item, str):
        yield item
    else:
        assert isinstance(item, int | steps.Real), item
        yield str(int(item))


def _name_of(step: steps.Step) -> str:
    return re.sub(r"\B([A-Z])", r"_\1", type(step).__name__).lower()


def _scratch_buffers(item: object) -> Iterator[Buffer]:
    if isinstance(item, Operand) and item.view and item.view.buffer.space == "s":
        yield item.view.buffer
    elif isinstance(item, list | tuple):
        for part in item:
            yield from _scratch_buffers(part)


class Emitter:
    def __init__(self, library: Library, precision: str) -> None:
        self.library, self.precision = library, precision
        self.steps: list[steps.Step] = []
        self.held: list[Tensor] = []
        self.work = 0  # multiply-adds for each sample
        self.weight_bytes = 0  # that a tile reads whatever its size

    def add(self, step: steps.Step, work: int = 0) -> None:
        """Append a step, which costs about `work` multiply-adds for each sample."""
        self.steps.append(step)
        self.work += work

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
        shape, walked = merged(out.shape, *(view.expand(out.shape) for view in views), out)
        self.add(steps.Map(function=function, shape=shape, views=walked), work=4 * math.prod(out.shape))
        return out

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        return view.viewed(shape) or self.map("copy", view).transformed(lambda meta: meta.view(shape))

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

    def text(self, batches: list[steps.Batch]) -> str:
        scratch = self.place_scratch()
        # A tile's values should fit half of a core's L2 cache, but large weights want many rows for each reading.
        most_rows = min(max(512 * 1024 // (4 * scratch + 1), 48 if self.weight_bytes > 256 * 1024 else 1), 192)
        most_rows = max(1, min(most_rows, 16 * 1024 * 1024 // (4 * scratch + 1)))
        least_rows = 4 if self.weight_bytes * 2 > self.work else 1
        plan = steps.Plan(
            scratch_per_row=scratch,
            work_per_row=self.work,
            most_rows=most_rows,
            least_rows=least_rows,
            batches=batches,
            steps=[(_name_of(step), step) for step in self.steps],
        )
        return " ".join(_words(plan))
