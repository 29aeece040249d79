"""Reading by indices that depend on the request, and finding the best of a row."""

from collections.abc import Sequence

import torch
from torch import fx

from recexport.backends.native.tables import INDEX_TYPES
from recexport.backends.native.tensorwise.writer import NoKernel, Strided, Writer, computes, size_of
from recexport.ir.nodes import argument, dtype_of, operand, rank_of, shape_of
from recexport.ir.views import Size

aten = torch.ops.aten


def _gathered(
    writer: Writer, node: fx.Node, source: Strided, strides: Sequence[Size], indices: dict[int, Strided]
) -> Strided:
    """`strides` walk the source over the result's shape, and `indices` move along its other dimensions."""
    if any(index.dtype not in INDEX_TYPES for index in indices.values()):
        raise NoKernel("it indexes by a mask")
    shape, indexes = shape_of(node), []
    for dim, index in indices.items():
        along = {"size": writer.size(source.shape[dim]), "stride": writer.size(source.strides[dim])}
        indexes.append(writer.operand(index.expanded(shape)) | along)
    if source.space == "constant":
        writer.function.tables.constants_read.add(source.number)
    walked, wraps = writer.operand(source.restrided(shape, strides)), node.target is aten.index.Tensor
    return writer.call("gather", source.dtype, shape, source=walked, indexes=indexes, wraps=wraps)


def _followed_by(index: Strided, dims: int) -> Strided:
    return index.restrided((*index.shape, *[1] * dims), (*index.strides, *[0] * dims))


@computes(aten.gather.default, aten.index_select.default)
def gather(writer: Writer, node: fx.Node) -> Strided:
    source, index, rank = writer.view(operand(node)), writer.view(operand(node, "index")), rank_of(node)
    if not rank or len(source.shape) != rank:
        raise NoKernel("it has no dimensions")
    dim = argument(node, "dim") % rank
    if node.target is aten.index_select.default:
        index = _followed_by(index, rank - dim - 1)
    for other in range(rank):
        if other != dim and shape_of(node)[other] != source.shape[other]:
            writer.require_below(shape_of(node)[other], source.shape[other] + 1)
    strides = [0 if at == dim else stride for at, stride in enumerate(source.strides)]
    return _gathered(writer, node, source, strides, {dim: index})


@computes(aten.index.Tensor)
def index(writer: Writer, node: fx.Node) -> Strided:
    source = writer.view(operand(node))
    indices = {dim: writer.view(each) for dim, each in enumerate(argument(node, "indices")) if each is not None}
    strides = [stride for dim, stride in enumerate(source.strides) if dim not in indices]
    # Indices that are not neighbours move to the front.
    first = min(indices) if max(indices) - min(indices) < len(indices) else 0
    indices = {dim: _followed_by(each, len(strides) - first) for dim, each in indices.items()}
    strides[first:first] = [0] * (rank_of(node) - len(strides))
    return _gathered(writer, node, source, strides, indices)


@computes(aten.topk.default)
def top_k(writer: Writer, node: fx.Node) -> list[Strided]:
    dtype, dim, k = dtype_of(operand(node)), argument(node, "dim"), size_of(argument(node, "k"))
    if dtype not in (torch.float32, *INDEX_TYPES) or not rank_of(operand(node)):
        raise NoKernel(f"it compares {dtype}")
    rows = writer.cast(writer.view(operand(node)).moved(dim, -1), dtype if dtype == torch.float32 else torch.int64)
    call = {"call": "top_k", "source": writer.value(rows), "k": writer.size(k)}
    values, indices = (
        Strided.whole("value", writer.function.define(), each, (*rows.shape[:-1], k))
        for each in (rows.dtype, torch.int64)
    )
    options = {name: bool(argument(node, name)) for name in ("largest", "sorted")}
    writer.function.calls.append({**call, "values": values.number, "indices": indices.number, **options})
    return [writer.cast(values, dtype).moved(-1, dim), indices.moved(-1, dim)]
