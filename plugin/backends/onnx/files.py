"""Writing an ONNX model atomically. Weights go from their tensors to the disk a block at a time."""

import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from torch import Tensor

from recexport.files.atomic import PathLike, replacing

MOST_INLINE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes
_LEAST_STREAMED_BYTES, _PAGE, _BLOCK_BYTES = 4096, 4096, 2**22


class Weight(ir.LazyTensor):
    """The concatenation of tensors, which may be views with any strides."""

    def __init__(self, pieces: Sequence[Tensor]) -> None:
        first = pieces[0]
        shape = [sum(len(piece) for piece in pieces), *first.shape[1:]] if first.dim() else []
        super().__init__(lambda: TorchTensor(self.whole()), from_torch_dtype(first.dtype), ir.Shape(shape))
        self.pieces = pieces

    def whole(self) -> Tensor:
        return torch.cat(list(self.pieces)) if len(self.pieces) > 1 else self.pieces[0]

    def stream(self, file: BinaryIO) -> None:
        for piece in self.pieces:
            for block in piece.split(max(1, _BLOCK_BYTES * len(piece) // max(piece.nbytes, 1))):
                dense = torch.empty(block.shape, dtype=block.dtype).copy_(block)
                file.write(dense.view(-1).view(torch.uint8).numpy().data)


def without_weights(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, Weight]]:
    """The model less its large initializers, and those."""
    large = {}
    for name, held in list(model.graph.initializers.items()):
        if isinstance(weight := held.const_value, Weight) and weight.nbytes >= _LEAST_STREAMED_BYTES:
            large[name] = weight
            del model.graph.initializers[name]
    return ir.to_proto(model), large


def _header(name: str, weight: Weight) -> onnx.TensorProto:
    return onnx.TensorProto(name=name, data_type=weight.dtype, dims=weight.shape.numpy())


def _field(number: int, start: bytes, more: int) -> bytes:
    """The beginning of a protobuf field that holds `start` and then `more` bytes."""
    encoded, length = [number << 3 | 2], len(start) + more
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length]) + start


def _write_inline(file: BinaryIO, model: onnx.ModelProto, weights: dict[str, Weight]) -> None:
    """Protobuf would copy each weight twice. A message's fields may come in any order, so these come last."""
    starts = []
    for name, weight in weights.items():
        tensor = _header(name, weight).SerializeToString()
        tensor += _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, b"", weight.nbytes)
        starts.append(_field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, tensor, weight.nbytes))
    graph, rest = model.graph.SerializeToString(), onnx.ModelProto()
    rest.CopyFrom(model)
    rest.ClearField("graph")
    more = sum(map(len, starts)) + sum(weight.nbytes for weight in weights.values())
    file.write(rest.SerializeToString() + _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph, more))
    for start, weight in zip(starts, weights.values()):
        file.write(start)
        weight.stream(file)


def _write_beside(path: Path, model: onnx.ModelProto, weights: dict[str, Weight]) -> None:
    with replacing(path) as draft, open(draft, "wb") as file:
        for name, weight in weights.items():
            file.write(bytes(-file.tell() % _PAGE))  # so that a runtime can map it
            tensor = _header(name, weight)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, entry in {"location": path.name, "offset": file.tell(), "length": weight.nbytes}.items():
                tensor.external_data.add(key=key, value=str(entry))
            model.graph.initializer.append(tensor)
            weight.stream(file)


def write_model(model: onnx.ModelProto, weights: dict[str, Weight], path: PathLike) -> None:
    """Each save's weights have a file of a new name, so the model on disk always names weights that are its own."""
    target = Path(os.path.realpath(path))
    ours = re.compile(re.escape(target.name) + r"\.[0-9a-f]{12}\.data")
    superseded = [file for file in target.parent.iterdir() if ours.fullmatch(file.name)]
    beside = target.with_name(f"{target.name}.{secrets.token_hex(6)}.data")
    try:
        if model.ByteSize() + sum(weight.nbytes for weight in weights.values()) > MOST_INLINE_BYTES:
            _write_beside(beside, model, weights)
            weights = {}
        with replacing(target) as draft, open(draft, "wb") as file:
            _write_inline(file, model, weights)
    except Exception:
        beside.unlink(missing_ok=True)
        raise
    for old in superseded:
        old.unlink(missing_ok=True)
