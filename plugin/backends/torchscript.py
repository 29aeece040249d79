"""TorchScript, written out from the graph. Nothing is traced, so no size is baked in."""

import itertools
import json
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from recexport.backends.devices import devices_of
from recexport.batch.names import quotable
from recexport.batch.schema import SCHEMA_FILE, Schema, identifiers
from recexport.files.atomic import PathLike, replacing
from recexport.ir.constants import constants, value_of, weights_behind
from recexport.ir.graph import Graph
from recexport.ir.nodes import Target, dtype_of, is_tensor, value, weight_name
from recexport.ir.partition import Run
from recexport.ir.size_rules import size_rules
from recexport.ir.source import locate_node
from recexport.ops.checks import BAD_BATCH
from recexport.ops.errors import ExportError
from recexport.passes.fold_constants import base_of, fold_constants

aten = torch.ops.aten

# fmt: off
_FORMS: dict[Target | str, str] = {
    operator.add: "{} + {}", operator.sub: "{} - {}", operator.mul: "{} * {}", operator.truediv: "{} / {}",
    operator.floordiv: "{} // {}", operator.mod: "{} % {}", operator.pow: "{} ** {}",
    operator.lshift: "{} << {}", operator.rshift: "{} >> {}", operator.and_: "{} & {}", operator.or_: "{} | {}",
    operator.eq: "{} == {}", operator.ne: "{} != {}", operator.lt: "{} < {}", operator.le: "{} <= {}",
    operator.gt: "{} > {}", operator.ge: "{} >= {}",
    operator.neg: "-{}", operator.pos: "{}", operator.abs: "abs({})", operator.getitem: "{}[{}]",
    math.floor: "torch.floor({})", math.ceil: "torch.ceil({})", math.trunc: "int({})", round: "torch.round({})",
    torch.sym_int: "int({})", torch.sym_float: "float({})", torch.sym_not: "not {}", torch.sym_sqrt: "torch.sqrt({})",
    torch.sym_max: "max({}, {})", torch.sym_min: "min({}, {})", torch.sym_ite: "{1} if {0} else {2}",
    torch.sym_sum: "sum({})",
    aten.sym_size.int: "{}.size({})", aten.sym_stride.int: "{}.stride({})", aten.sym_numel.default: "{}.numel()",
    aten.sym_storage_offset.default: "{}.storage_offset()", aten._local_scalar_dense.default: "{}.item()",
    # TorchScript would take the number of a type for a size.
    aten.view.dtype: "torch.ops.aten.view_copy({}, dtype={})",
}
# fmt: on
_NUMBER_TYPES = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}
_NO_EFFECT = (aten.sym_constrain_range_for_size.default, aten._assert_tensor_metadata.default)


def _survives_as_text(number: float | complex) -> bool:
    """TorchScript saves 1e10 as an int, merges -0.0 with 0.0, and cannot read every float or complex number back."""
    return isinstance(number, float) and (repr(number) == "0.0" or 1e-300 < abs(number) < 1e10)


def _in_64_bits(node: fx.Node) -> tuple[Any, Any]:
    """A call's arguments, with each integer beyond int64 as the number that torch would compute with."""
    tensors = [each for each in tree_leaves([value(node), *map(value, node.all_input_nodes)]) if torch.is_tensor(each)]
    wraps = tensors and not any(each.is_floating_point() or each.is_complex() for each in tensors)

    def fitted(number: int) -> int | float:
        if -(2**63) <= number < 2**63:
            return number
        if not tensors and isinstance(value(node), int | torch.SymInt):
            hint = "compute it on a tensor, or use compile()"
            raise ExportError(f"TorchScript's integers cannot hold {number}", where=locate_node(node), hint=hint)
        return number - 2**64 if wraps else float(number)

    return fx.node.map_aggregate((node.args, node.kwargs), lambda x: fitted(x) if isinstance(x, int) else x)


def _refusal(unless: str, message: str) -> list[str]:
    return [f"if not ({unless}):", f'    raise ValueError("{quotable(message)}")']


class _Writer:
    """Writes a graph's nodes as statements."""

    def __init__(self) -> None:
        self.names: dict[fx.Node, str] = {}
        self.attributes: dict[str, float | complex] = {}  # which a file holds as bits
        self.devices: dict[torch.device, str] = {}  # those that are not named, but read from a tensor
        self._numbers = itertools.count()

    def literal(self, given: object, kind: str = "") -> str:
        """Write an argument as source. `kind` is the type of its parameter, which a list may need as an annotation."""
        if isinstance(given, fx.Node):
            return self.names[given]
        if isinstance(given, list | tuple):
            items = f"[{', '.join(map(self.literal, given))}]"
            kind = kind.removeprefix("Optional[")[:-1] if kind.startswith("Optional[") else kind
            needs_type = kind.startswith("List[") and (not given or "Optional" in kind)
            return f"torch.jit.annotate({kind}, {items})" if needs_type else items
        if isinstance(given, torch.device):
            return self.devices.get(given, f'torch.device("{given}")')
        if isinstance(given, float | complex) and not _survives_as_text(given):
            self.attributes[name := f"_number{len(self.attributes)}"] = given
            return f"self.{name}"
        if isinstance(given, int | float) and given < 0:
            return f"({given + 1} - 1)" if given == -(2**63) else f"({given})"
        return json.dumps(given) if isinstance(given, str) else repr(given)

    def _operator(self, node: fx.Node) -> str:
        target = node.target
        assert isinstance(target, OpOverload)
        parameters = target._schema.arguments
        kinds = {parameter.name: str(parameter.type) for parameter in parameters}
        args, kwargs = _in_64_bits(node)
        given = [*zip(kinds, args), *kwargs.items()]
        arguments, retyped = [], False
        for position, (name, argument) in enumerate(given):
            text = self.literal(argument, kinds[name])
            if isinstance(value(argument), bool | torch.SymBool) and "bool" not in kinds[name]:
                text, retyped = f"int({text})", True  # TorchScript's scalars are never bool
            if position == 0 and kinds[name] == "Tensor" and not isinstance(value(argument), torch.Tensor):
                text = f"torch.scalar_tensor({text}, dtype={value(node).dtype})"
            arguments.append(text if position < len(node.args) else f"{name}={text}")
        call = f"torch.ops.{target._schema.name.replace('::', '.')}({', '.join(arguments)})"
        return f"{call}.to({value(node).dtype})" if retyped else call

    def _expression(self, node: fx.Node) -> str:
        if node.target in _FORMS:
            text = _FORMS[node.target].format(*map(self.literal, _in_64_bits(node)[0]))
        elif getattr(node.target, "namespace", None) in ("aten", "quantized", "_quantized"):
            text = self._operator(node)
        else:
            where = (node.meta.get("stack_trace") or "").strip().rpartition("File ")[2] or None
            raise ExportError(f"TorchScript has no {node.target}", where=where, hint="use portable().compile()")
        kind = _NUMBER_TYPES.get(type(value(node)), type(value(node)).__name__)
        return f"{kind}({text})" if kind in _NUMBER_TYPES.values() else text

    def _branch(self, module: fx.GraphModule, operands: Sequence[object], result: str) -> Iterator[str]:
        placeholders = module.graph.find_nodes(op="placeholder")
        self.names.update(zip(placeholders, map(self.literal, operands)))
        yield from (f"    {line}" for line in self.statements(module, f"{result} = "))

    def statements(self, module: fx.GraphModule, ending: str) -> Iterator[str]:
        for node in module.graph.nodes:
            if node.op == "output":
                yield f"{ending}({''.join(self.literal(result) + ', ' for result in Graph(module, {}).results)})"
            elif node.op != "call_function" or node.target in _NO_EFFECT:
                continue
            elif node.target in (aten._assert_async.msg, aten._assert_scalar.default):
                holds, message = node.args
                where = "" if BAD_BATCH in message or not (place := locate_node(node)) else f", at {place}"
                yield from _refusal(f"bool({self.literal(holds)})", message + where)
            else:
                self.names[node] = name = f"_v{next(self._numbers)}"
                if node.target is torch.ops.higher_order.cond:
                    condition, then, otherwise, operands = node.args
                    yield f"if bool({self.literal(condition)}):"
                    yield from self._branch(getattr(module, then.target), operands, name)
                    yield "else:"
                    yield from self._branch(getattr(module, otherwise.target), operands, name)
                else:
                    yield f"{name} = {self._expression(node)}"


def _input_checks(schema: Schema) -> Iterator[str]:
    for port in schema.inputs:
        name, rank = port.name, len(port.shape)
        holds = f"{name}.dtype == torch.{port.dtype} and {name}.dim() == {rank}"
        yield from _refusal(holds, f"{BAD_BATCH}{name} must be {port.dtype}, of {rank} dimensions")
        yield f"{name} = {name}.contiguous()"
    for rule in size_rules(schema):
        yield from _refusal(rule.code(lambda size: f"{size.input}.size({size.dim})"), rule.otherwise)


def _guard_against_the_optimizer(graph: Graph) -> None:
    """TorchScript drops `x + 0`, which turns -0.0 into 0.0, and shares a result that no input feeds among all calls."""
    for node in graph.calls(aten.add.Tensor):
        if type(node.args[1]) is int and node.args[1] == 0 and dtype_of(node).is_floating_point:
            node.update_arg(1, 0.0)
    known = constants(graph)
    for node in dict.fromkeys(base_of(result) for result in graph.results if result in known):
        if is_tensor(node) and not weights_behind(node):
            weight = graph.add_weight("result", value_of(node, {}))
            node.replace_all_uses_with(graph.call(node, aten.clone.default, weight))
    graph.prune()


def scripted_module(graph: Graph, schema: Schema) -> torch.jit.ScriptModule:
    """A portable graph in TorchScript."""
    fold_constants(graph := graph.copy())
    _guard_against_the_optimizer(graph)
    # TorchScript keeps one type for each class, and a type has one `forward`.
    holder, writer = type("Program", (nn.Module,), {})(), _Writer()
    held = [node for node in graph.placeholders if weight_name(node) is not None]
    for node, name in zip(
        held, identifiers([[weight_name(node)] for node in held], dir(torch.jit.script(type(holder)())))
    ):
        weight = graph.weights[node.meta["weight"]].detach()
        # A view would be saved with the whole of its storage.
        holder.register_buffer(name, weight if weight.untyped_storage().nbytes() <= weight.nbytes else weight.clone())
        writer.names[node] = f"self.{name}"
    names = [port.name for port in schema.inputs]
    writer.names.update(zip(graph.inputs, names, strict=True))
    if held and len(devices := set(devices_of(graph))) == 1:  # so that `map_location` and `to` move all of it
        writer.devices[devices.pop()] = f"{writer.names[held[0]]}.device"
    body = [*_input_checks(schema), *writer.statements(graph.module, "return ")]
    vars(holder).update(writer.attributes)
    scripted = torch.jit.script(holder.eval())
    try:
        scripted.define("\n    ".join([f"def forward(self, {', '.join(names)}):", *body]) + "\n")
    except RuntimeError as error:
        raise ExportError(f"TorchScript cannot express this graph: {error}", hint="use portable().compile()") from None
    return scripted


def runner(scripted: torch.jit.ScriptModule) -> Run:
    """Call it without TorchScript's optimizer, which takes far longer than a few small batches."""

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        with torch.jit.optimized_execution(False):
            return scripted(*inputs)

    return run


def save_torchscript(scripted: torch.jit.ScriptModule, schema: Schema, path: PathLike) -> None:
    # Given a path, torch aborts the process when the disk fills up.
    with replacing(path) as draft, open(draft, "wb") as file:
        torch.jit.save(scripted, file, {SCHEMA_FILE: schema.dumps()})
