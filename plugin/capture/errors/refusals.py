"""Models that trace, but whose program would be wrong."""

import itertools
from collections.abc import Iterator

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from recexport.capture.distributed.wrappers import refuse_fsdp
from recexport.capture.errors.diagnosis import UNUSUAL_TENSOR_HINT, module_place
from recexport.ir.graph import Graph
from recexport.ir.nodes import arguments, value, weight_name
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
        refuse_fsdp(module, path)
        if isinstance(module, torch.jit.ScriptModule):
            raise ExportError(
                "this module is compiled by TorchScript, and has no Python to trace",
                where=_modules_around(model, path),
                hint="put the module back as it was before torch.jit.script or torch.jit.trace",
            )
        home = type(module).__module__
        is_embedding = home.endswith(".embedding_ops")  # modules/quantized.py unpacks those
        if home.startswith("torch.ao.nn.quantized") and not is_embedding and any(map(_is_packed, module.modules())):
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


def _nodes(program: ExportedProgram) -> Iterator[fx.Node]:
    """Its calls of operators, also those in a branch of `cond` or under another gradient mode."""
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            yield from (node for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload))


def _dropout_cure(node: fx.Node) -> str | None:
    """What turns off the dropout that this call applies, if it applies any."""
    name, given = str(node.target), arguments(node)
    if given.get("dropout_p"):
        return "pass dropout_p=0 to scaled_dot_product_attention unless self.training"
    if "dropout" in name and given.get("p") and given.get("train") is not False:
        return "pass training=self.training to a dropout function, whose default may be True"
    if "rrelu" in name and given.get("training") and given.get("lower") != given.get("upper"):
        return "pass training=self.training to rrelu"
    if given.get("dropout") and given.get("train") and given.get("num_layers", 2) > 1:
        return "leave the recurrent layers in that mode"
    return None


def refuse_dropout(program: ExportedProgram) -> None:
    for node in _nodes(program):
        if cure := _dropout_cure(node):
            raise ExportError(
                "dropout is in training mode, so each call would score differently",
                where=locate_node(node),
                hint=f"call model.eval() first, and {cure}",
            )


def draws_in(program: ExportedProgram) -> list[fx.Node]:
    """Its calls that draw random numbers. Those that only may, for dropout, do not once it is refused."""
    seeded = [node for node in _nodes(program) if torch.Tag.nondeterministic_seeded in node.target.tags]  # type: ignore[union-attr]
    return [node for node in seeded if {"train", "training", "dropout_p"}.isdisjoint(arguments(node))]


def refuse_seeded_draws(program: ExportedProgram, seeded_at: str | None) -> None:
    if seeded_at and draws_in(program):
        raise ExportError(
            "the model seeds torch's random numbers, and a program would draw others on each call",
            where=seeded_at,
            hint="draw them once in __init__, and keep them in a buffer",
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
