"""torch's pooling kernels as `recexport::onnx_pool`, and their tables as it reads them. No table is copied."""

from collections.abc import Sequence

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor, fx

from recexport.backends.onnx.builder import Builder, Value
from recexport.backends.onnx.operators.registry import translates
from recexport.backends.onnx.pooling import DOMAIN, Pooling
from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, arguments, dtype_of, is_call, operand, outputs_of, weight_name
from recexport.ops.checks import BAD_BATCH
from recexport.ops.tables.formats import TORCH_INT8

aten = torch.ops.aten
_MEAN, _MAX = 1, 2  # embedding_bag's modes

_library = torch.library.Library("recexport", "FRAGMENT")
_library.define("onnx_pool(Tensor[] tables, Tensor ids, Tensor offsets, Tensor? weights, bool maximum) -> Tensor")
_POOL = torch.ops.recexport.onnx_pool.default


@torch.library.register_fake("recexport::onnx_pool", lib=_library)
def _(tables: list[Tensor], ids: Tensor, offsets: Tensor, weights: Tensor | None, maximum: bool) -> Tensor:
    dtype = tables[0].dtype if len(tables) == 1 else torch.float32
    return ids.new_empty(offsets.shape[0] - 1, tables[0].shape[1], dtype=dtype)


@translates(_POOL)
def _pool(op: Builder, tables: list[Value], ids: Value, offsets: Value, weights: Value | None, maximum: bool) -> Value:
    dim, dtype = int(tables[0].shape[1]), int(from_torch_dtype(op.dtype))
    kind = Pooling(dim, dtype, len(tables) > 1, weights is not None, maximum)
    if (DOMAIN, kind.name, "") not in op.functions:
        for function in map(ir.serde.deserialize_function, kind.functions()):
            op.functions[function.identifier()] = function
    inputs = [*tables, ids.to(torch.int64), offsets.to(torch.int64), *([] if weights is None else [weights])]
    return op.node(kind.name, inputs, [op.dtype], DOMAIN)[0]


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
        padded = table.meta["with_zero_row"] = add_pieces(graph, f"{name}_padded", [matrix, _zero_row(matrix)])
        # Other lookups read it too, so that the file holds the table once.
        for user in list(table.users):
            if is_call(user, aten.index_select.default) and argument(user, "dim") == 0:
                inside = graph.call(user, aten.lt.Scalar, operand(user, "index"), len(matrix))
                graph.call(user, aten._assert_async.msg, inside, BAD_BATCH + "an index is outside its table")
                user.replace_input_with(table, padded)
    return table.meta["with_zero_row"]


def _mark_float_pooling(graph: Graph) -> None:
    for node in graph.calls(aten._embedding_bag_forward_only.default, aten._embedding_bag.default):
        given, results = arguments(node), outputs_of(node)
        plain = given["include_last_offset"] and given["mode"] != _MEAN and given["padding_idx"] < 0
        if plain and set(results) == {0} and dtype_of(given["weight"]) in (torch.float32, torch.float64):
            bags = given["indices"], given["offsets"], given["per_sample_weights"]
            table = _with_zero_row(graph, given["weight"], node)
            results[0].replace_all_uses_with(graph.call(node, _POOL, [table], *bags, given["mode"] == _MAX))


def _mark_int8_pooling(graph: Graph) -> None:
    """ONNX cannot read bytes as floats, so the scales and biases get a tensor of their own."""
    parts: dict[str, list[fx.Node]] = {}
    for node in graph.calls(torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default):
        given = arguments(node)
        name = weight_name(given["weight"])
        if name is None or given["pruned_weights"] or not given["include_last_offset"] or given["offsets"] is None:
            continue
        if name not in parts:
            codes, tails = graph.weights[name].tensor_split([-TORCH_INT8.scale_bias_bytes], 1)
            scales = torch.nn.functional.pad(tails, (0, 0, 0, 1)).view(torch.float32).flatten()
            scales = scales.half() if torch.equal(scales.half().float(), scales) else scales
            parts[name] = [
                add_pieces(graph, f"{name}_codes", [codes, _zero_row(codes)]),
                graph.add_weight(f"{name}_scales", scales),
            ]
        bags = given["indices"], given["offsets"], given["per_sample_weights"]
        node.replace_all_uses_with(graph.call(node, _POOL, parts[name], *bags, False))


def mark_pooling(graph: Graph) -> None:
    _mark_float_pooling(graph)
    _mark_int8_pooling(graph)
    graph.prune()
