"""torch's pooling kernels as `recexport::onnx_pool`, and their tables as it reads them. No table is copied."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from recexport.backends.onnx.builder import OnnxOps, Value
from recexport.backends.onnx.operators.registry import translates
from recexport.backends.onnx.pooling.methods import Pooling
from recexport.backends.onnx.pooling.prefetch import gather_rows
from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, dtype_of, is_call, operand, rank_of, shape_of, weight_name
from recexport.ir.patterns import Call, match
from recexport.ops.checks import BAD_BATCH
from recexport.ops.tables.formats import TORCH_INT8
from recexport.passes.canonicalize.simplify import simplify
from recexport.passes.tables.bags import drop_unused_sizes, find_bags

aten = torch.ops.aten

_library = torch.library.Library("recexport", "FRAGMENT")
_library.define(
    "onnx_pool(Tensor[] tables, Tensor ids, Tensor starts, Tensor lengths, Tensor? weights, bool maximum) -> Tensor"
)
_library.define("onnx_rows(Tensor table, Tensor ids, Tensor wanted) -> Tensor")
_POOL, _ROWS = torch.ops.recexport.onnx_pool.default, torch.ops.recexport.onnx_rows.default
_GATHERED = Call(aten.index_select.default, "table", 0, "ids", alone=True)
_MASKED = Call(aten.where.ScalarOther, "wanted", Call(aten.view.default, _GATHERED, alone=True), "padding")


@torch.library.register_fake("recexport::onnx_pool", lib=_library)
def _(tables: list[Tensor], ids: Tensor, starts: Tensor, *others: object) -> Tensor:
    dtype = tables[0].dtype if len(tables) == 1 else torch.float32
    return ids.new_empty(starts.shape[1], starts.shape[0], tables[0].shape[1], dtype=dtype)


@translates(_POOL)
def _(
    op: OnnxOps, tables: list[Value], ids: Value, starts: Value, lengths: Value, weights: Value | None, maximum: bool
) -> Value:
    return Pooling(op, tables[0], tables[1] if len(tables) > 1 else None, ids, weights, maximum)(starts, lengths)


@torch.library.register_fake("recexport::onnx_rows", lib=_library)
def _(table: Tensor, ids: Tensor, wanted: Tensor) -> Tensor:
    return table.new_empty(*wanted.shape[:-1], table.shape[1])


@translates(_ROWS)
def _(op: OnnxOps, table: Value, ids: Value, wanted: Value) -> Value:
    """The rows of `ids`, and the table's last row where they are not `wanted`."""
    last = int(table.shape[0]) - 1
    op.check((ids >= 0) & (ids < last), "an index is outside its table")
    ids = ids.to(torch.int32 if last < 2**31 else torch.int64)
    rows = (ids - last) * op.Reshape(wanted, [-1]).to(ids.dtype) + last
    return gather_rows(op, table, rows, op.Shape(wanted, end=-1))


def pieces_of(graph: Graph, weight: fx.Node) -> Sequence[Tensor]:
    """The tensors whose concatenation is this weight."""
    return weight.meta.get("pieces") or [graph.weights[weight.meta["weight"]]]


def add_pieces(graph: Graph, name: str, pieces: Sequence[Tensor]) -> fx.Node:
    """A weight that is the concatenation of `pieces`. They are joined only in the file."""
    shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
    node = graph.add_weight(name, pieces[0].new_zeros(()).expand(shape))
    node.meta.update(pieces=pieces, val=graph.fake(node.meta["val"], shape))
    return node


def _zero_row(matrix: Tensor) -> Tensor:
    return matrix.new_zeros(1, matrix.shape[1])


def _with_zero_row(graph: Graph, table: fx.Node, before: fx.Node) -> fx.Node:
    if is_call(table, aten.pad.default, aten.constant_pad_nd.default) and table.args[1:] == ([0, 0, 0, 1],):
        return table
    if (name := weight_name(table)) is None:
        return graph.call(before, aten.constant_pad_nd.default, table, [0, 0, 0, 1])
    if "with_zero_row" not in table.meta:
        matrix = graph.weights[name]
        table.meta["with_zero_row"] = add_pieces(graph, f"{name}_padded", [matrix, _zero_row(matrix)])
    return table.meta["with_zero_row"]


def _codes_and_scales(graph: Graph, name: str) -> list[fx.Node]:
    """ONNX cannot read bytes as floats, so the scales and biases get a tensor of their own."""
    codes, tails = graph.weights[name].tensor_split([-TORCH_INT8.scale_bias_bytes], 1)
    scales = torch.nn.functional.pad(tails, (0, 0, 0, 1)).view(torch.float32).flatten()
    scales = scales.half() if torch.equal(scales.half().float(), scales) else scales
    return [add_pieces(graph, f"{name}_codes", [codes, _zero_row(codes)]), graph.add_weight(f"{name}_scales", scales)]


def _mark_padded_rows(graph: Graph) -> None:
    """Padding reads the row of zeros. A Where over the gathered rows would take longer than gathering them."""
    for node in graph.calls(aten.where.ScalarOther):
        if not (found := match(_MASKED, node)) or repr(found["padding"]) != "0.0":
            continue
        table, ids, wanted = found["table"], found["ids"], found["wanted"]
        is_table = weight_name(table) is not None and rank_of(table) == 2 and dtype_of(table) == dtype_of(node)
        by_row = shape_of(wanted) == (*shape_of(node)[:-1], 1) and shape_of(node)[-1] == shape_of(table)[-1]
        if is_table and by_row and rank_of(ids) == 1 and all(map(_is_looked_up, table.users)):
            node.replace_all_uses_with(graph.call(node, _ROWS, _with_zero_row(graph, table, node), ids, wanted))


def _is_looked_up(user: fx.Node) -> bool:
    return "embedding_bag" in str(user.target) or (
        is_call(user, aten.index_select.default) and argument(user, "dim") == 0
    )


def _share_tables(graph: Graph) -> None:
    """Make other lookups read the copy of a table that has the row of zeros, so that the file holds only that."""
    for node in graph.calls(aten.index_select.default):
        table = operand(node)
        if "with_zero_row" in table.meta and argument(node, "dim") == 0:
            inside = graph.call(node, aten.lt.Scalar, operand(node, "index"), shape_of(table)[0])
            graph.call(node, aten._assert_async.msg, inside, BAD_BATCH + "an index is outside its table")
            node.replace_input_with(table, table.meta["with_zero_row"])


def mark_pooling(graph: Graph) -> None:
    _mark_padded_rows(graph)
    parts: dict[str, list[fx.Node]] = {}
    for bags in find_bags(graph):
        if not shape_of(bags.table)[1]:
            continue
        if bags.quantized and (name := weight_name(bags.table)) is not None:
            tables = parts[name] = parts.get(name) or _codes_and_scales(graph, name)
        elif dtype_of(bags.table) in (torch.float32, torch.float64):
            tables = [_with_zero_row(graph, bags.table, bags.result)]
        else:
            continue
        given = bags.ids, bags.starts, bags.lengths, bags.weights, bags.maximum
        bags.replace(graph, graph.call(bags.result, _POOL, tables, *given))
    drop_unused_sizes(graph)
    _share_tables(graph)
    simplify(graph)
    graph.prune()
