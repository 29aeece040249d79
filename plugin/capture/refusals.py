"""Models that trace, but whose program would be wrong."""

import itertools

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from recexport.capture.diagnosis import UNUSUAL_TENSOR_HINT, module_place
from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, value, weight_name
from recexport.ir.source import is_machinery, locate_node, refuse_operators
from recexport.ops.errors import ExportError

_LOAD_HINT = "load real weights first, for example with load_state_dict(..., assign=True)"


def refuse_meta_weights(model: object) -> None:
    for path, module in model.named_modules() if isinstance(model, nn.Module) else ():
        for name, tensor in itertools.chain(
            module.named_parameters(recurse=False), module.named_buffers(recurse=False)
        ):
            if tensor.device.type == "meta" and tensor.numel():
                where = module_place(module, path)
                full = f"{path}.{name}".lstrip(".")
                raise ExportError(f"{full} is on the meta device, and has no values", where=where, hint=_LOAD_HINT)


def _modules_around(model: nn.Module, path: str) -> str:
    """A module, with the `forward` of the nearest of the user's classes that holds it."""
    module, parts = model.get_submodule(path), path.split(".")
    place = f"{getattr(module, 'original_name', type(module).__name__)} ({path or 'the model'})"
    for depth in reversed(range(len(parts))):
        holder = model.get_submodule(".".join(parts[:depth]))
        code = None if isinstance(holder, torch.jit.ScriptModule) else getattr(holder.forward, "__code__", None)
        if code is not None and not is_machinery(code.co_filename):
            return f"{place}, {code.co_filename}:{code.co_firstlineno}"
    return place


def refuse_untraceable_modules(model: object) -> None:
    for path, module in model.named_modules() if isinstance(model, nn.Module) else ():
        assert isinstance(model, nn.Module)
        if isinstance(module, torch.jit.ScriptModule):
            raise ExportError(
                "this module is compiled by TorchScript, and has no Python to trace",
                where=_modules_around(model, path),
                hint="put the module back as it was before torch.jit.script or torch.jit.trace",
            )
        if type(module).__module__.startswith("torch.ao.nn.quantized") and any(map(_is_packed, module.modules())):
            raise ExportError(
                "this module has weights packed by torch.ao, as quantize_dynamic does, which cannot be traced",
                where=_modules_around(model, path),
                hint='export the float model, and call compile(precision="int8")',
            )


def _is_packed(module: nn.Module) -> bool:
    return any(isinstance(held, torch.ScriptObject) for held in vars(module).values())


def refuse_unusual_tensors(program: ExportedProgram) -> None:
    for node in program.graph.nodes:
        found = value(node)
        if isinstance(found, torch.Tensor) and node.users and (found.is_nested or found.layout != torch.strided):
            kind = "nested" if found.is_nested else "sparse"
            raise ExportError(
                f"the model computes with a {kind} tensor, which a program cannot hold",
                where=locate_node(node) or locate_node(next(iter(node.users))),
                hint=UNUSUAL_TENSOR_HINT,
            )


def refuse_randomness(program: ExportedProgram) -> None:
    for node in program.graph.nodes:
        is_dropout = "dropout" in getattr(node.target, "__name__", "") and callable(node.target)
        if is_dropout and argument(node, "p") and argument(node, "train"):
            raise ExportError(
                "dropout is in training mode, so each call would score differently",
                where=locate_node(node),
                hint="call model.eval() first",
            )


def refuse_mutation(program: ExportedProgram) -> None:
    nodes = {node.name: node for node in program.graph.nodes}
    for spec in program.graph_signature.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION, OutputKind.TOKEN):
            raise ExportError(
                f"each call would change the model's {str(spec.target).removeprefix('model.')}, as in training mode",
                where=locate_node(nodes[spec.arg.name]),
                hint="call model.eval() first, or move the update out of forward",
            )


def refuse_unlowered(graph: Graph) -> None:
    refuse_operators(graph, lambda namespace: namespace == "fbgemm", "is not among those that recexport lowers")
    for node in graph.placeholders:
        name = weight_name(node)
        if name is not None and graph.weights[name].device.type == "meta":
            where = locate_node(next(iter(node.users)))
            raise ExportError("a weight is on the meta device, and has no values", where=where, hint=_LOAD_HINT)
