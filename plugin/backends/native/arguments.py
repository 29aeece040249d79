"""A native call's arguments, and the generated Python that checks tensors and passes their addresses."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from recexport.backends.native import steps
from recexport.backends.native.views import Buffer, View, view_of
from recexport.ir.lookups import Batch
from recexport.ir.nodes import shape_of, value
from recexport.ir.rows import Axis, sample_shape
from recexport.ops.checks import MAX_ELEMENTS
from recexport.ops.native.library import Plan


class Refused(Exception):
    """The kernels do not take this batch. torch then runs it, or says what is wrong with it."""


def _by_sample(tensor: Tensor, rows: int, shape: list[int], dim: int, inner: int) -> Tensor:
    """Move a tensor's samples from dimension `dim` to the front."""
    return tensor.reshape(*shape[:dim], shape[dim] // inner, rows, inner, *shape[dim + 1 :]).movedim(dim + 1, 0)


def _by_axis(tensor: Tensor, rows: int, shape: list[int], dim: int, inner: int) -> Tensor:
    """The inverse of `_by_sample`."""
    opened = tensor.view(rows, *shape[:dim], shape[dim] // inner, inner, *shape[dim + 1 :])
    return opened.movedim(0, dim + 1).reshape(*shape[:dim], rows * shape[dim], *shape[dim + 1 :])


class Arguments:
    """Generates the function that calls a plan. It checks every tensor, since the kernels trust addresses and sizes."""

    def __init__(self, inputs: Sequence[fx.Node]) -> None:
        self._names = {node: f"t{index}" for index, node in enumerate(inputs)}
        self._slots = ["rows", "threads()"]
        self._rows: str | None = None
        self._checks: dict[str, None] = {}
        self._lines: list[str] = []
        self._results: list[str] = []
        self._batches: dict[Batch, steps.Batch] = {}
        self._id_limits: dict[Batch, dict[int, int]] = {}

    def _slot(self, *expressions: str) -> int:
        self._slots += expressions
        return len(self._slots) - len(expressions)

    def _address(self, node: fx.Node, shape: Sequence[object], form: str = "{}") -> int:
        """Pass a tensor by address, checked against `shape` (numbers or code) and converted by the code `form`."""
        name, held = self._names[node], f"a{len(self._slots)}"
        sizes = "".join(f"{size}, " for size in shape)
        self._checks[f"{name}.dtype is {value(node).dtype} and {name}.is_cpu and {name}.shape == ({sizes})"] = None
        self._lines.append(f"{held} = {form.format(name)}.contiguous()")
        return self._slot(f"{held}.data_ptr()")

    def _count_rows(self, expression: str) -> None:
        self._rows = self._rows or expression

    def _first_size(self, node: fx.Node) -> str:
        return f"{self._names[node]}.shape[0]"

    def values(self, node: fx.Node, axis: Axis | None) -> View:
        """An input that steps read as floats. Without an axis, it is the same for each sample."""
        form = "{}" if value(node).dtype == torch.float32 else "{}.float()"
        if axis is None:
            return view_of(Buffer("a", 0, self._address(node, shape_of(node), form)), shape_of(node))
        shape = sample_shape(node, axis)
        self._count_rows(f"{self._names[node]}.shape[{axis.dim}] // {shape[axis.dim]}")
        if (axis.dim, axis.inner) != (0, shape[0]):
            form = f"by_sample({form}, rows, {shape}, {axis.dim}, {axis.inner})"
        sizes = [f"rows * {size}" if dim == axis.dim else size for dim, size in enumerate(shape)]
        return view_of(Buffer("a", math.prod(shape), self._address(node, sizes, form)), shape)

    def _integers(self, node: fx.Node | None, shape: Sequence[object]) -> steps.Integers:
        if node is None:
            return steps.Integers()
        return steps.Integers(argument=self._address(node, shape), bytes=value(node).element_size())

    def integers_by_sample(self, node: fx.Node) -> steps.Integers:
        self._count_rows(self._first_size(node))
        return self._integers(node, ["rows", *shape_of(node)[1:]])

    def rows_to_gather(self, node: fx.Node) -> int:
        form = "{}" if value(node).dtype == torch.float32 else "{}.float()"
        address = self._address(node, [self._first_size(node), *shape_of(node)[1:]], form)
        self._slot(self._first_size(node))
        return address

    def weights_of(self, node: fx.Node | None, ids: fx.Node) -> int:
        return -1 if node is None else self._address(node, [self._first_size(ids)], "{}.float()")

    def batch(self, batch: Batch, limits: dict[int, int], by_sample: bool = True) -> int:
        """The number of a jagged batch among the plan's. All ids of the keys in `limits` are checked."""
        if batch not in self._batches:
            self._batches[batch], self._id_limits[batch] = self._new_batch(batch, by_sample), {}
        known = self._id_limits[batch]
        known.update({key: min(limit, known.get(key, limit)) for key, limit in limits.items()})
        return list(self._batches).index(batch)

    def _new_batch(self, batch: Batch, by_sample: bool) -> steps.Batch:
        ids, lengths, strides, inverse = batch
        assert lengths is not None
        keys = int(shape_of(strides or lengths)[0])
        samples = "0" if strides is not None and inverse is None else f"{self._names[inverse or lengths]}.shape[1]"
        if by_sample:
            self._count_rows(samples)
            samples = "rows"
        return steps.Batch(
            keys=keys,
            ids=self._integers(ids, [self._first_size(ids)]),
            lengths=self._integers(lengths, [keys, samples] if strides is None else [self._first_size(lengths)]),
            strides=self._integers(strides, [keys]),
            inverse=self._integers(inverse, [keys, samples]),
            sizes=self._slot(self._first_size(ids), f"{self._names[lengths]}.numel()", samples),
            limits=[],
        )

    def batches(self) -> list[steps.Batch]:
        return [
            batch._replace(limits=[limits.get(key, 0) for key in range(batch.keys)]) if limits else batch
            for batch, limits in zip(self._batches.values(), self._id_limits.values())
        ]

    def result(self, shape: list[int], dtype: torch.dtype, axis: Axis) -> View:
        name, size = f"r{len(self._results)}", math.prod(shape)
        self._checks[f"rows * {size} <= {MAX_ELEMENTS}"] = None
        sizes = ", ".join(map(str, [f"rows * {shape[0]}", *shape[1:]]))
        self._lines.append(f"{name} = empty({sizes}, dtype=float32, device=cpu)")
        result = (
            name
            if (axis.dim, axis.inner) == (0, shape[0])
            else f"by_axis({name}, rows, {shape}, {axis.dim}, {axis.inner})"
        )
        self._results.append(result if dtype == torch.float32 else f"{result}.to({dtype})")
        return view_of(Buffer("a", size, self._slot(f"{name}.data_ptr()")), shape)

    def function(self, plan: Plan) -> Callable[..., tuple[Tensor, ...]]:
        """Build the Python function. It takes the inputs, and then the number of rows if no input has that."""
        lines = [
            f"def native({', '.join([*self._names.values(), *['rows'] * (self._rows is None)])}):",
            f"rows = {self._rows or 'rows'}",
            f"if not ({' and '.join(self._checks)}): raise Refused",
            *self._lines,
            f"if not run(plan.handle, pack({', '.join(self._slots)})): raise Refused",
            f"return ({', '.join(self._results)},)",
        ]
        scope: dict[str, Any] = {
            "Refused": Refused,
            "by_axis": _by_axis,
            "by_sample": _by_sample,
            "cpu": torch.device("cpu"),
            "empty": torch.empty,
            "float32": torch.float32,
            "pack": struct.Struct(f"{len(self._slots)}q").pack,
            "plan": plan,
            "run": plan.run,
            "threads": torch.get_num_threads,
            "torch": torch,
        }
        exec("\n    ".join(lines), scope)  # numbers and fixed names only: nothing of the user's is in it
        return scope.pop("native")
