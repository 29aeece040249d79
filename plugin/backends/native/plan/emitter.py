"""Writing a region: its buffers and its steps. ops/native/runtime/region.cpp reads the result."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from recexport.backends.native.plan import steps
from recexport.backends.native.plan.constants import Constants
from recexport.backends.native.plan.views import Buffer, Fields, LoopOperand, View, merged, real, view_of
from recexport.batch.schema import dtype_name
from recexport.ir.rows import Axis

_FLOATS_PER_LINE = 16


def _name_of(step: steps.Step) -> str:
    return steps.SAVED_NAMES.get(type(step)) or re.sub(r"\B([A-Z])", r"_\1", type(step).__name__).lower()


def _scratch_buffers(item: object) -> Iterator[Buffer]:
    if isinstance(item, LoopOperand) and item.view and item.view.buffer.space == "scratch":
        yield item.view.buffer
    elif isinstance(item, list | tuple):
        for part in item:
            yield from _scratch_buffers(part)


def _for_transposing(source: View, out: View) -> list[int]:
    """For a copy that transposes, a loop order that ends with the source's and the result's contiguous dimensions."""
    dims = range(len(out.shape))
    ends = [
        next((dim for dim in dims if view.shape[dim] > 1 and view.meta.stride(dim) == 1), None)
        for view in (source, out)
    ]
    last = [dim for dim in dict.fromkeys(ends) if dim is not None]
    return [dim for dim in dims if dim not in last] + last if len(last) == 2 else []


class Emitter:
    """Collects the steps and the buffers of one region."""

    def __init__(self, constants: Constants) -> None:
        self.rows: Fields | None = None  # where the number of rows comes from; None for a region of one row
        self._constants = constants
        self.label = ""  # of the steps that are added next
        self._steps: list[steps.Step] = []
        self._labels: list[str] = []
        self._work = 0  # multiply-adds for each sample
        self._buffers: dict[Buffer, int] = {}
        self._constant_buffers: dict[int, Buffer] = {}

    def add(self, step: steps.Step, work: int = 0) -> None:
        """Append a step, which costs about `work` multiply-adds for each sample."""
        self._steps.append(step)
        self._labels.append(self.label)
        self._work += work

    def argument(self, space: str, value: int, dtype: torch.dtype, shape: list[int], axis: Axis | None) -> View:
        """A value as the region's "input" or "output". `shape` is one sample's. With no axis, all samples share it."""
        fields: Fields = {"value": value, "dtype": dtype_name(dtype), "shape": shape}
        if axis is not None:
            fields |= {"dim": axis.dim, "inner": axis.inner}
        buffer = Buffer(space, 0 if axis is None and space == "input" else math.prod(shape), fields)
        self._buffers[buffer] = len(self._buffers)  # its shape is checked even if no step reads it
        return view_of(buffer, shape)

    def scratch(self, shape: Sequence[int]) -> View:
        return view_of(Buffer("scratch", math.prod(shape), {"size": math.prod(shape)}), shape)

    def numbered_constant(self, number: int, shape: Sequence[int]) -> View:
        return view_of(self._constant_buffers.setdefault(number, Buffer("constant", 0, {"constant": number})), shape)

    def constant(self, values: Tensor | float) -> View:
        tensor = torch.as_tensor(values, device="cpu").to(torch.float32)
        return self.numbered_constant(self._constants.of_literal(tensor), tensor.shape)

    def map(self, function: str, *operands: View | float, out: View | None = None) -> View:
        views = [operand if isinstance(operand, View) else self.constant(operand) for operand in operands]
        out = out or self.scratch(torch.broadcast_shapes(*(view.shape for view in views)))
        views = [*(view.expand(out.shape) for view in views), out]
        if function == "copy" and (order := _for_transposing(*views)):
            views = [view.transformed(lambda meta: meta.permute(order)) for view in views]
        shape, walked = merged(views[-1].shape, *views)
        self.add(
            steps.Map(function=function, shape=shape, operands=walked[:-1], out=walked[-1]),
            work=4 * math.prod(out.shape),
        )
        return out

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        return view.viewed(shape) or self.map("copy", view).transformed(lambda meta: meta.view(shape))

    def dense_along_last(self, view: View) -> View:
        return view if view.is_dense_along(-1) else self.map("copy", view)

    def _place_scratch(self) -> None:
        """Give buffers whose lives do not overlap the same memory."""
        last = {buffer: index for index, step in enumerate(self._steps) for buffer in _scratch_buffers(step)}
        live: list[Buffer] = []

        def lines(buffer: Buffer) -> int:
            return -(-buffer.pitch // _FLOATS_PER_LINE) * _FLOATS_PER_LINE

        for index, step in enumerate(self._steps):
            live = [buffer for buffer in live if last[buffer] >= index]
            for buffer in _scratch_buffers(step):
                if "place" not in buffer.fields:
                    place = 0
                    for other in sorted(live, key=lambda other: other.fields["place"]):
                        if place + lines(buffer) > other.fields["place"]:
                            place = max(place, other.fields["place"] + lines(other))
                    buffer.fields["place"] = place
                    live.append(buffer)

    def _json(self, item: object) -> object:
        if isinstance(item, LoopOperand):
            if item.view is None:
                return None
            buffer = self._buffers.setdefault(item.view.buffer, len(self._buffers))
            return {"buffer": buffer, "offset": item.view.meta.storage_offset(), "strides": list(item.strides)}
        if isinstance(item, list):
            return list(map(self._json, item))
        if hasattr(item, "_asdict"):
            return {name: found for name, part in item._asdict().items() if (found := self._json(part)) is not None}
        return real(item) if isinstance(item, float) else item

    def fields(self) -> Fields:
        self._place_scratch()
        written = [
            {"step": _name_of(step), **cast(Fields, self._json(step)), "label": label}
            for step, label in zip(self._steps, self._labels)
        ]
        buffers = [{"space": buffer.space, **buffer.fields} for buffer in self._buffers]
        rows = {} if self.rows is None else {"rows": self.rows}
        return {"call": "region", **rows, "work_per_row": self._work, "buffers": buffers, "steps": written}
