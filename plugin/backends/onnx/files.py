"""Writing an ONNX model atomically, also when its weights need a second file."""

import os
import re
import secrets
from pathlib import Path

import numpy
import onnx_ir as ir

from recexport.files.atomic import PathLike, replacing

MOST_INLINE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes
_LEAST_EXTERNAL_BYTES, _PAGE = 1024, 4096


def _move_weights(model: ir.Model, path: Path) -> None:
    with replacing(path) as draft, open(draft, "wb") as file:
        for name, weight in model.graph.initializers.items():
            tensor = weight.const_value
            if tensor is None or tensor.nbytes < _LEAST_EXTERNAL_BYTES:
                continue
            file.write(bytes(-file.tell() % _PAGE))  # so that a runtime can map it
            place = (path.name, file.tell(), tensor.nbytes)
            file.write(numpy.ascontiguousarray(tensor.numpy()).reshape(-1).view(numpy.uint8).data)
            weight.const_value = ir.ExternalTensor(
                *place, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=name
            )


def write_model(model: ir.Model, path: PathLike) -> None:
    """Each save's weights have a file of a new name, so the model on disk always names weights that are its own."""
    target = Path(os.path.realpath(path))
    ours = re.compile(re.escape(target.name) + r"\.[0-9a-f]{12}\.data")
    superseded = [file for file in target.parent.iterdir() if ours.fullmatch(file.name)]
    weights = target.with_name(f"{target.name}.{secrets.token_hex(6)}.data")
    size = sum(
        weight.const_value.nbytes for weight in model.graph.initializers.values() if weight.const_value is not None
    )
    try:
        if size > MOST_INLINE_BYTES:
            _move_weights(model, weights)
        with replacing(target) as draft:
            draft.write_bytes(ir.to_proto(model).SerializeToString())
    except Exception:
        weights.unlink(missing_ok=True)
        raise
    for file in superseded:
        file.unlink(missing_ok=True)
