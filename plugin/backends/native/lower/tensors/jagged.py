"""Jagged and padded tensors, and the fused layers that run over each sample's tokens."""

import json
from typing import Any

import torch
from torch import fx

from recexport.backends.native.lower.tensors.reductions import fold
from recexport.backends.native.lower.tensors.writer import NoKernel, Strided, Writer, computes, size_of
from recexport.backends.native.plan import calls
from recexport.backends.native.plan.views import Fields
from recexport.internals import expression_of
from recexport.ir.lookups import Batch
from recexport.ir.nodes import INDEX_TYPES, argument, dtype_of, operand, rank_of, shape_of, value
from recexport.ir.views import Size
from recexport.ops import fused
from recexport.ops.formulas import PairFormulas

aten, ops = torch.ops.aten, torch.ops.recexport


def _indices(writer: Writer, given: fx.Node | Strided) -> int:
    view = given if isinstance(given, Strided) else writer.view(given)
    if view.dtype.is_floating_point:
        raise NoKernel("its indices are floats")
    return writer.value(view if view.dtype in INDEX_TYPES else writer.cast(view, torch.int64))


def _filler(writer: Writer, number: float, dtype: torch.dtype) -> int:
    return writer.literal(number, dtype).number


@computes(ops.pad_by_offsets.default, ops.unpad_by_offsets.default)
def pad(writer: Writer, node: fx.Node) -> Strided:
    source, offsets = writer.value(writer.view(operand(node))), _indices(writer, operand(node, "offsets"))
    filler = _filler(writer, argument(node, "padding") or 0, dtype_of(node))
    record = calls.Pad if node.target is ops.pad_by_offsets.default else calls.Unpad
    return writer.call(record, dtype_of(node), shape_of(node), source, offsets, filler)


@computes(fused.take_rows)
def take_rows(writer: Writer, node: fx.Node) -> Strided:
    index, fill = writer.view(operand(node, "index")), argument(node, "fill")
    if fill is None:  # so that a negative index is refused
        is_negative = writer.map("lt", torch.int64, torch.int64, index.shape, index, writer.view(0))
        index = writer.map("where", torch.int64, torch.int64, index.shape, is_negative, writer.view(2**62), index)
    source = operand(node)
    rows = writer.function.table(source) if writer.is_constant(source) else writer.value(writer.view(source))
    filler = _filler(writer, fill or 0, dtype_of(node))
    return writer.call(calls.TakeRows, dtype_of(node), shape_of(node), rows, _indices(writer, index), filler)


def _differences(writer: Writer, offsets: Strided) -> Strided:
    shape, (step,) = [offsets.shape[0] - 1], offsets.strides
    return writer.map(
        "sub", torch.int64, torch.int64, shape, offsets.restrided(shape, [step], step), offsets.restrided(shape, [step])
    )


@computes(fused.run_mask)
def run_mask(writer: Writer, node: fx.Node) -> Strided:
    (runs, width), lengths = shape_of(node), _differences(writer, writer.view(operand(node)))
    return writer.map(
        "lt", torch.int64, torch.bool, (runs, width), writer.arange([width], 0), lengths.restrided((runs, 1), (1, 0))
    )


@computes(fused.mark)
def mark(writer: Writer, node: fx.Node) -> Strided:
    return writer.call(calls.Mark, torch.bool, shape_of(node), index=_indices(writer, operand(node)))


def _runs(writer: Writer, starts: Strided, counts: Strided, step: int, total: Size) -> Strided:
    out = writer.define(torch.int64, (total,))
    writer.emit(calls.Runs(out.number, _indices(writer, starts), _indices(writer, counts), step), out)
    return out


def _starts(writer: Writer, lengths: Strided, total: Size) -> Strided:
    """Where each run starts. A request is refused unless its lengths are valid and add up to `total`."""
    lengths = writer.dense(writer.cast(lengths, torch.int64))
    ends, found = fold(writer, "cumsum", lengths, 0, keeps_shape=True), fold(writer, "sum", lengths, 0)
    writer.require_equal({"element_of": found.number}, writer.size(total), "the lengths do not add up to their values")
    clamped = writer.map("minimum", torch.int64, torch.int64, lengths.shape, lengths, writer.view(2**31))
    clamped = writer.map("maximum", torch.int64, torch.int64, lengths.shape, clamped, writer.view(0))
    is_plain = writer.map("eq", torch.int64, torch.bool, lengths.shape, lengths, clamped)
    writer.function.require(is_plain.number, "a length is negative or too large")
    return writer.map("sub", torch.int64, torch.int64, lengths.shape, ends, lengths)


@computes(ops.segment_index.default)
def segment_index(writer: Writer, node: fx.Node) -> Strided:
    lengths, chosen = (writer.cast(writer.view(operand(node, name)), torch.int64) for name in ("lengths", "indices"))
    starts = _starts(writer, lengths, shape_of(operand(node))[0])
    return _runs(writer, writer.taken(starts, chosen), writer.taken(lengths, chosen), 1, shape_of(node)[0])


@computes(ops.split_by_lengths.default)
def split_by_lengths(writer: Writer, node: fx.Node) -> list[Strided]:
    values, lengths = writer.view(operand(node)), writer.view(operand(node, "lengths"))
    starts, pieces = _starts(writer, lengths, values.shape[0]), []
    for at, piece in enumerate(value(node)):
        start, length = (each.restrided([1], [0], at * each.strides[0]) for each in (starts, lengths))
        count, first = expression_of(piece.shape[0]), writer.number_in(start)
        writer.learn_number(count, length)
        pieces.append(values.restrided((count, *values.shape[1:]), values.strides, first * values.strides[0]))
    return pieces


@computes(ops.checked_lengths.default)
def checked_lengths(writer: Writer, node: fx.Node) -> Strided:
    """The call takes int32 or int64. It only counts the ids, so zeros stand in for values of another type or rank."""
    batch, function = Batch.of(node), writer.function
    others = [each for each in batch[1:] if each and dtype_of(each) not in INDEX_TYPES]
    stand_ins = {each: _indices(writer, each) for each in others}
    if dtype_of(batch.ids) not in INDEX_TYPES or rank_of(batch.ids) != 1:
        stand_ins[batch.ids] = writer.value(writer.literal(0, torch.int32).expanded(shape_of(batch.ids)[:1]))
    own = {each: function.value(each) for each in stand_ins}
    for each, number in stand_ins.items():
        function.alias(each, number)
    writer.emit(calls.CheckBatch(function.batch(batch, json.loads(argument(node, "keys")), ())))
    for each, number in own.items():
        function.alias(each, number)
    return writer.view(operand(node, "lengths"))


def _tokens(writer: Writer, width: object, places: fx.Node | None) -> calls.Tokens:
    return calls.Tokens(writer.size(size_of(width)), None if places is None else writer.value(writer.view(places)))


def _rows(writer: Writer, rows: fx.Node, index: fx.Node | None = None) -> calls.RowsByToken:
    return calls.RowsByToken(writer.value(writer.view(rows)), None if index is None else _indices(writer, index))


@computes(fused.recurrent)
def recurrent(writer: Writer, node: fx.Node) -> Strided:
    constants, state, bias = writer.function.constants, operand(node, "state"), argument(node, "bias")
    out = writer.define(torch.float32, shape_of(node))
    call = calls.Recurrent(
        out.number,
        cell=argument(node, "cell"),
        is_reversed=argument(node, "is_reversed"),
        weight=constants.of_node(operand(node, "weight")),
        bias=bias and constants.of_node(bias),
        layer=node.meta.get("layer"),
        precision=writer.function.precision,
        samples=writer.size(shape_of(state)[0]),
        tokens=_tokens(writer, argument(node, "width"), argument(node, "places")),
        gates=_rows(writer, operand(node), argument(node, "index")),
        state=_rows(writer, state),
    )
    writer.emit(call, out)
    return out


def _formulas(writer: Writer, node: fx.Node, heads: int, names: tuple[str, ...]) -> Fields:
    samples, queries, keys = map(size_of, argument(node, "grid"))

    def with_its_view(instruction: dict[str, Any]) -> Fields:
        if "tensor" not in instruction:
            return instruction
        view, fields = writer.view(argument(node, "tensors")[instruction.pop("tensor")]), instruction
        if instruction["kind"] == "lookup":
            fields |= {"size": writer.size(view.shape[4]), "stride": writer.size(view.strides[4])}
            view = view.restrided(view.shape[:4], view.strides[:4])
        return fields | {"view": writer.operand(view.expanded((samples, heads, keys, queries)))}

    programs = PairFormulas.parse(argument(node, "formulas")).programs
    return {
        name: program | {"instructions": list(map(with_its_view, program["instructions"]))}
        for name, program in programs.items()
        if name in names
    }


@computes(fused.attention)
def attention(writer: Writer, node: fx.Node) -> Strided:
    (samples, queries, keys), (_, heads, depth) = argument(node, "grid"), shape_of(operand(node))
    formulas = PairFormulas.parse(argument(node, "formulas"))
    out = writer.define(torch.float32, shape_of(node))
    call = calls.Attention(
        out.number,
        samples=writer.size(size_of(samples)),
        heads=int(heads),
        depth=int(depth),
        value_depth=int(shape_of(node)[2]),
        queries=_tokens(writer, queries, argument(node, "query_places")),
        keys=_tokens(writer, keys, argument(node, "key_places")),
        query=_rows(writer, operand(node, "query"), argument(node, "query_index")),
        key=_rows(writer, operand(node, "key"), argument(node, "key_index")),
        values=_rows(writer, operand(node, "values"), argument(node, "values_index")),
        softmax=formulas.softmax,
        floor=formulas.floor,
        **_formulas(writer, node, int(heads), ("keeps", "logits", "unmasked", "after")),
    )
    writer.emit(call, out)
    return out


@computes(fused.reach)
def reach(writer: Writer, node: fx.Node) -> Strided:
    queries = _tokens(writer, argument(node, "grid")[1], argument(node, "query_places"))
    is_soft = "unmasked" in PairFormulas.parse(argument(node, "formulas")).programs
    keeps = _formulas(writer, node, 1, ("keeps",))["keeps"]
    return writer.call(calls.Reach, torch.bool, shape_of(node), queries, keeps, is_soft)
