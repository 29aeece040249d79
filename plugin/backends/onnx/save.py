"""From the portable graph to an ONNX file."""

import itertools
import logging
import warnings
from unittest import mock

import torch

from recexport.batch.schema import SCHEMA_FILE, Port, Schema, Size, identifiers
from recexport.files.atomic import PathLike
from recexport.ir.graph import Graph
from recexport.ops.errors import ExportError

try:
    import onnx_ir as ir
    from onnx_ir.passes import common as passes

    from recexport.backends.onnx.checks import enforce
    from recexport.backends.onnx.files import write_model
    from recexport.backends.onnx.lowering import lower
    from recexport.backends.onnx.operators import TRANSLATIONS
    from recexport.backends.onnx.pooling import DOMAIN, OPSET
except ModuleNotFoundError as missing:
    raise ExportError(f"saving as ONNX needs {missing.name}", hint='pip install "recexport[onnx]"') from missing


def _translate(graph: Graph) -> ir.Model:
    quiet = mock.patch.object(logging.getLogger("torch.onnx._internal.exporter._registration"), "disabled", True)
    try:
        with warnings.catch_warnings(), quiet:  # of torchvision's absence
            warnings.simplefilter("ignore", FutureWarning)
            # Its optimizer folds tables into wider ones, and takes minutes. A runtime has its own.
            program = torch.onnx.export(
                graph.to_exported(),
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        hint = "write it with other operators, or use save_torchscript or portable().compile()"
        raise ExportError(f"ONNX cannot express this graph: {str(cause).splitlines()[0]}", hint=hint) from error
    assert program is not None
    return program.model


def _axis(size: int | Size | None, port: Port, dim: int) -> int | str:
    if isinstance(size, Size):
        return (f"{size.scale}*" if size.scale != 1 else "") + size.name + (f"{size.offset:+}" if size.offset else "")
    return f"{port.name}_size_{dim}" if size is None else size


def _name_everything(graph: ir.Graph, schema: Schema) -> None:
    """Inputs and outputs as the schema has them. Nothing else keeps a shape, a source line or a name that may clash."""
    for number, node in enumerate(graph.all_nodes()):
        node.metadata_props.clear()
        if not (node.op_type == "Gather" and " " in (node.name or "")):  # a check
            node.name = f"{node.op_type}_{number}"
        for position, result in enumerate(node.outputs):
            result.name, result.shape = f"_{number}_{position}", None
    ports, weights = [*schema.inputs, *schema.outputs], list(graph.initializers.values())
    graph.initializers.clear()
    names = identifiers([[weight.name] for weight in weights], [port.name for port in ports])
    for weight, name in zip(weights, names):
        weight.name = name
        graph.register_initializer(weight)
    for port, tensor in zip(ports, itertools.chain(graph.inputs, graph.outputs), strict=True):
        tensor.name, tensor.shape = port.name, ir.Shape([_axis(size, port, dim) for dim, size in enumerate(port.shape)])
        tensor.metadata_props.clear()
    graph.metadata_props.clear()


def save_onnx(graph: Graph, schema: Schema, path: PathLike) -> None:
    """`graph` must be portable."""
    graph, messages, poolings = lower(graph)
    model = _translate(graph)
    for function in itertools.chain.from_iterable(pooling.functions() for pooling in poolings):
        defined = ir.serde.deserialize_function(function)
        model.functions[defined.identifier()] = defined
    enforce(model.graph, schema, messages)
    for rewrite in (passes.InlinePass(), passes.RemoveUnusedNodesPass(), passes.RemoveUnusedOpsetsPass()):
        rewrite(model)
    model.opset_imports.pop(DOMAIN, None)
    _name_everything(model.graph, schema)
    model.metadata_props[SCHEMA_FILE] = schema.dumps()
    write_model(model, path)
