"""From the portable graph to an ONNX file."""

import torch
from torch import Tensor

from recexport.batch.schema import SCHEMA_FILE, Port, Schema, Size
from recexport.files.atomic import PathLike
from recexport.ir.graph import Graph
from recexport.ir.nodes import dtype_of, operand, shape_of, weight_name
from recexport.ir.partition import Run
from recexport.ir.source import locate_node
from recexport.ops.errors import ExportError
from recexport.passes.fold_constants import fold_constants

try:
    import onnx
    import onnx_ir as ir
    import onnxruntime
    from onnx_ir.passes import common as passes
    from onnx_ir.tensor_adapters import from_torch_dtype

    from recexport.backends.onnx.builder import OnnxOps
    from recexport.backends.onnx.checks import check_sizes
    from recexport.backends.onnx.files import Weight, without_weights, write_model
    from recexport.backends.onnx.pooling.tables import mark_pooling, pieces_of
    from recexport.backends.onnx.products import fuse_addends
    from recexport.backends.onnx.translator import translate
except ModuleNotFoundError as missing:
    raise ExportError(f"saving as ONNX needs {missing.name}", hint='pip install "recexport[onnx]"') from missing

_IR_VERSION = 8  # the oldest that has our opset


def _axis(size: int | Size | None, port: Port, dim: int) -> int | str:
    if isinstance(size, Size):
        return str(size)
    return f"{port.name}_size_{dim}" if size is None else size


def _without_complex_weights(graph: Graph) -> None:
    for node in graph.calls(torch.ops.aten.view_as_real.default):
        if (name := weight_name(operand(node))) is not None:
            node.replace_all_uses_with(graph.add_weight(name, torch.view_as_real(graph.weights[name])))
    graph.prune()
    for node in graph.placeholders:
        if dtype_of(node).is_complex:
            raise ExportError(
                f"ONNX cannot express {weight_name(node) or node.name}: ONNX Runtime has no complex numbers",
                where=next(filter(None, map(locate_node, node.users)), None),
                hint="keep it as torch.view_as_real gives it, or use save_torchscript",
            )


def _built(graph: Graph, schema: Schema) -> ir.Model:
    op = OnnxOps()
    given = {node: op.input(dtype_of(node), shape_of(node)) for node in graph.inputs}
    check_sizes(op, schema, list(given.values()))
    for node in graph.placeholders:
        if (name := weight_name(node)) is not None:
            given[node] = op.weight(pieces_of(graph, node), name)
    main = op.finish(translate(op, graph.module, [given[node] for node in graph.placeholders]))
    for port, tensor in zip([*schema.inputs, *schema.outputs], [*main.inputs, *main.outputs], strict=True):
        tensor.name, tensor.shape = port.name, ir.Shape([_axis(size, port, dim) for dim, size in enumerate(port.shape)])
    return assembled(op, {SCHEMA_FILE: schema.dumps()})


def assembled(op: OnnxOps, metadata: dict[str, str]) -> ir.Model:
    """The finished graph as a model, without unused nodes, and with a name of its own for everything."""
    model = ir.Model(op.graph, ir_version=_IR_VERSION, producer_name="recexport", metadata_props=metadata)
    passes.RemoveUnusedNodesPass()(model)
    for graph in model.graphs():
        for name in [name for name, held in graph.initializers.items() if not held.uses()]:
            del graph.initializers[name]
    for number, node in enumerate(model.graph.all_nodes()):
        if " " not in (node.name or ""):  # a check has its message
            node.name = f"{node.op_type}_{number}"
        for position, result in enumerate(node.outputs):
            if result.name and not (result.is_graph_output() and node.graph is model.graph):
                result.name = f"/{number}.{position}"
                result.type = result.type if result.is_graph_output() else None
    return model


def _session(model: onnx.ModelProto, weights: dict[str, Weight]) -> onnxruntime.InferenceSession:
    """Raises unless ONNX Runtime loads the model. Inputs stand in for the large weights, so that none is copied."""
    trial = onnx.ModelProto()
    trial.CopyFrom(model)
    for name, weight in weights.items():
        trial.graph.input.append(onnx.helper.make_tensor_value_info(name, weight.dtype, weight.shape.numpy()))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        return onnxruntime.InferenceSession(trial.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        hint = "use save_torchscript or portable().compile()"
        raise ExportError(f"ONNX Runtime could not load this graph: {error}", hint=hint) from error


def _lent(tensor: Tensor) -> onnxruntime.OrtValue:
    """The tensor as ONNX Runtime takes it, also in a type that NumPy lacks."""
    tensor = tensor.detach().cpu().contiguous()
    array = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.numpy(), from_torch_dtype(tensor.dtype))


def _tensor(result: onnxruntime.OrtValue) -> Tensor:
    is_bfloat16 = result.element_type() == onnx.TensorProto.BFLOAT16
    return torch.from_dlpack(result) if is_bfloat16 else torch.from_numpy(result.numpy())


class OnnxModel:
    """A portable graph in ONNX, which can be run before it is saved."""

    def __init__(self, graph: Graph, schema: Schema) -> None:
        graph = graph.copy()
        fold_constants(graph)
        _without_complex_weights(graph)
        fuse_addends(graph)
        mark_pooling(graph)
        self._model, self._weights = without_weights(_built(graph, schema))
        self._session, self._names = _session(self._model, self._weights), [port.name for port in schema.inputs]

    def runner(self) -> Run:
        """The function from flat inputs to flat outputs. It holds a copy of each weight that lies in pieces."""
        weights = {name: _lent(weight.whole()) for name, weight in self._weights.items()}

        def run(*inputs: Tensor) -> list[Tensor]:
            feed = weights | dict(zip(self._names, map(_lent, inputs)))
            return list(map(_tensor, self._session.run_with_ort_values(None, feed)))

        return run

    def save(self, path: PathLike) -> None:
        write_model(self._model, self._weights, path)
