"""The primitives behind masks, `unique` and `bincount`. fuse/definitions has those operators as torch code."""

import contextlib
from collections.abc import Callable

import torch
from torch import fx

import recexport.ops.ordering  # noqa: F401
from recexport.backends.native.lower.tensors.writer import NoKernel, Strided, Writer, computes
from recexport.backends.native.plan import calls
from recexport.internals import expression_of
from recexport.ir.nodes import dtype_of, operand, outputs_of, shape_of, value
from recexport.ir.views import Size
from recexport.ops import fused
from recexport.ops.checks import DOES_NOT_FIT

aten = torch.ops.aten


def _of_unknown_length(writer: Writer, length: Size, call: Callable[[calls.Value], calls.Call]) -> Strided:
    """The int64 vector of a call that finds its own length.

    Where a model needs that to equal another size, the trace has given it the other's name. It must then be checked.
    """
    expected = None
    with contextlib.suppress(NoKernel):
        expected = writer.size(length)
    out = writer.define(torch.int64, (length,))
    writer.emit(call(out.number), out)
    if expected is not None:
        message = f"{DOES_NOT_FIT}a mask or a list of repeats gives another number of elements than the model needs"
        writer.require_equal({"value": out.number, "dim": 0}, expected, message)
    return out


@computes(fused.compact)
def compact(writer: Writer, node: fx.Node) -> list[Strided]:
    (count,), shape = (tuple(map(expression_of, each.shape)) for each in value(node))
    mask = writer.value(writer.view(operand(node)))
    numbers = [writer.define(torch.int64, shape)] if 1 in outputs_of(node) else []
    places = _of_unknown_length(writer, count, lambda out: calls.Compact(out, mask, *(each.number for each in numbers)))
    writer.learn_shapes(numbers)
    return [places, *numbers]


@computes(aten.nonzero.default)
def nonzero(writer: Writer, node: fx.Node) -> Strided:
    mask, (count, rank) = writer.dense(writer.cast(writer.view(operand(node)), torch.bool)), shape_of(node)
    places = _of_unknown_length(writer, count, lambda out: calls.Compact(out, mask.number))
    if rank < 2:
        return places.restrided((count, rank), (1, 1))
    columns = []
    for size in reversed(mask.shape[1:]):
        divisor = writer.arange((), size)
        columns.append(writer.map("remainder", torch.int64, torch.int64, (count,), places, divisor))
        places = writer.map("floor_div", torch.int64, torch.int64, (count,), places, divisor)
    return writer.joined([writer.reshape(each, (count, 1)) for each in (places, *reversed(columns))], 1, (count, rank))


@computes(aten.repeat_interleave.Tensor)
def repeat_interleave(writer: Writer, node: fx.Node) -> Strided:
    repeats = writer.dense(writer.cast(writer.view(operand(node)), torch.int64))
    starts = writer.arange(repeats.shape, 0)
    found = _of_unknown_length(writer, shape_of(node)[0], lambda out: calls.Runs(out, starts.number, repeats.number, 0))
    return writer.cast(found, dtype_of(node))


@computes(torch.ops.recexport.row_order.default)
def row_order(writer: Writer, node: fx.Node) -> Strided:
    rows, out = writer.view(operand(node)), writer.define(torch.int64, shape_of(node))
    rows = writer.cast(rows, torch.float64 if rows.dtype.is_floating_point else torch.int64)
    writer.emit(calls.RowOrder(out.number, writer.value(rows)), out)
    return out
