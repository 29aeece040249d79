"""The portable graph, rewritten so that torch's exporter translates it faithfully."""

from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor, fx

from recexport.backends.onnx.operators import REWRITES
from recexport.backends.onnx.pooling import DOMAIN, Pooling
from recexport.ir.graph import Graph
from recexport.ir.nodes import is_call, outputs_of, value, weight_name
from recexport.ops.checks import BAD_BATCH
from recexport.ops.errors import ExportError
from recexport.ops.tables.formats import TORCH_INT8

aten = torch.ops.aten
_ASSERTIONS = (aten._assert_async.msg, aten._assert_scalar.default)
_RESULT_TYPES = {torch.float32: TensorProto.FLOAT, torch.float64: TensorProto.DOUBLE}
# Where each takes an index that torch requires to be at least 0, and that ONNX would count from the end.
_INDEX_AT: dict[Any, int] = {
    aten.embedding.default: 1,
    **dict.fromkeys([aten.index_select.default, aten.gather.default, aten.index_add.default], 2),
    **dict.fromkeys([aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.scatter_reduce.two], 2),
}

_library = torch.library.Library("recexport", "FRAGMENT")
_library.define("onnx_pool(Tensor[] tables, Tensor ids, Tensor offsets, Tensor? weights, bool maximum) -> Tensor")
_POOL = torch.ops.recexport.onnx_pool.default


def _result_type(tables: list[Tensor]) -> torch.dtype:
    return tables[0].dtype if len(tables) == 1 else torch.float32


@torch.library.register_fake("recexport::onnx_pool", lib=_library)
def _(tables: list[Tensor], ids: Tensor, offsets: Tensor, weights: Tensor | None, maximum: bool) -> Tensor:
    return ids.new_empty(offsets.shape[0] - 1, tables[0].shape[1], dtype=_result_type(tables))


def _with_zero_row(graph: Graph, table: Any, before: fx.Node) -> fx.Node:
    if is_call(table, aten.pad.default, aten.constant_pad_nd.default) and table.args[1:] == ([0, 0, 0, 1],):
        return table
    if (name := weight_name(table)) is None:
        return graph.call(before, aten.constant_pad_nd.default, table, [0, 0, 0, 1])
    if "with_zero_row" not in table.meta:
        padded = graph.add_weight(f"{name}_padded", torch.nn.functional.pad(graph.weights[name], (0, 0, 0, 1)))
        table.meta["with_zero_row"] = padded
        # Sequence lookups, which check their own ids, read it too: the file then holds the table once.
        table.replace_all_uses_with(padded, lambda user: is_call(user, aten.index_select.default) and user.args[1] == 0)
    return table.meta["with_zero_row"]


def _mark_float_pooling(graph: Graph) -> None:
    for node in graph.calls(aten._embedding_bag_forward_only.default, aten._embedding_bag.default):
        args: Any = node.args
        as_ours = len(args) == 8 and args[7] and args[4] != 1 and set(results := outputs_of(node)) == {0}
        if as_ours and value(args[0]).dtype in _RESULT_TYPES:
            table = _with_zero_row(graph, args[0], node)
            results[0].replace_all_uses_with(graph.call(node, _POOL, [table], args[1], args[2], args[6], args[4] == 2))


def _mark_int8_pooling(graph: Graph) -> None:
    """ONNX cannot read bytes as floats, so the scales and biases get a tensor of their own."""
    parts: dict[str, list[fx.Node]] = {}
    for node in graph.calls(torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default):
        args: Any = node.args
        if (name := weight_name(args[0])) is None or len(args) != 9 or args[5] or not args[8]:
            continue
        if name not in parts:
            split = graph.weights[name].tensor_split([-TORCH_INT8.scale_bias_bytes], 1)
            codes, tails = (torch.nn.functional.pad(part, (0, 0, 0, 1)) for part in split)
            scales = tails.view(torch.float32).flatten()
            scales = scales.half() if torch.equal(scales.half().float(), scales) else scales
            parts[name] = [graph.add_weight(f"{name}_codes", codes), graph.add_weight(f"{name}_scales", scales)]
        node.replace_all_uses_with(graph.call(node, _POOL, parts[name], args[1], args[2], args[6], False))


def _is_never_negative(graph: Graph, index: Any) -> bool:
    if (name := weight_name(index)) is not None:
        return bool((graph.weights[name] >= 0).all())
    return is_call(index, aten.clamp.default) and index.args[1:2] == (0,)


def _refuse_negative_indices(graph: Graph) -> None:
    checked = set()
    for node in graph.calls(*_INDEX_AT):
        index = node.args[_INDEX_AT[node.target]]
        if index not in checked and not _is_never_negative(graph, index):
            checked.add(index)
            holds = graph.call(node, aten.all.default, graph.call(node, aten.ge.Scalar, index, 0))
            graph.call(node, aten._assert_async.msg, holds, BAD_BATCH + "an index is negative")


def _return_conditions(graph: Graph) -> list[str]:
    """The exporter drops assertions, so each one's condition becomes one more output. Returns their messages."""
    for branch in list(graph.module.modules())[1:]:
        if any(is_call(node, aten._assert_async.msg) for node in getattr(branch, "graph", fx.Graph()).nodes):
            raise ExportError("ONNX would lose a check inside torch.cond", hint="move the lookup out of the branch")
    conditions, messages = [], []
    for node in graph.calls(*_ASSERTIONS):
        condition, message = node.args
        if node.target is aten._assert_scalar.default:
            if not isinstance(value(condition), torch.SymBool):
                continue
            condition = graph.call(node, aten.scalar_tensor.default, condition, dtype=torch.bool)
        conditions.append(graph.call(node, aten.all.default, condition))
        messages.append(str(message))
    graph.output.args = ((*graph.output.args[0], *conditions),)  # type: ignore[misc]
    return messages


def lower(graph: Graph) -> tuple[Graph, list[str], set[Pooling]]:
    """A graph whose last outputs must be true, what it means if one is not, and the functions that it calls."""
    poolings = set()

    def pool(tables: list[Tensor], ids: Tensor, offsets: Tensor, weights: Tensor | None, maximum: bool) -> Tensor:
        dim, dtype = tables[0].shape[1], _result_type(tables)
        poolings.add(kind := Pooling(dim, _RESULT_TYPES[dtype], len(tables) > 1, weights is not None, maximum))
        inputs = [*tables, ids.long(), offsets.long(), *([] if weights is None else [weights])]
        shape = [offsets.shape[0] - 1, dim]
        return torch.onnx.ops.symbolic(f"{DOMAIN}::{kind.name}", inputs, dtype=dtype, shape=shape, version=1)

    graph = graph.copy()
    _mark_float_pooling(graph)
    _mark_int8_pooling(graph)
    _refuse_negative_indices(graph)
    messages = _return_conditions(graph)
    graph.prune()
    return graph.decomposed({**REWRITES, _POOL: pool}), messages, poolings
