"""From an FX graph to ONNX's nodes. An operator without a translation is decomposed until its parts have one."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from recexport.backends.onnx.builder import OnnxOps, Unsupported, Value, number, number_type
from recexport.backends.onnx.checks import unchecked_index
from recexport.backends.onnx.operators import DECOMPOSITIONS, TRANSLATIONS
from recexport.internals import expression_of, stock_decomposition, traced_call
from recexport.ir.nodes import Target, arguments, value
from recexport.ir.source import locate_node
from recexport.ops.errors import ExportError

# These change nothing in a file, or show in the type of the result.
_IGNORED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit", "sparse_grad"}
_signature = functools.cache(inspect.signature)


def _bound(node: fx.Node, found: dict[fx.Node, Any]) -> tuple[list[Any], dict[str, Any]]:
    """All of a call's arguments: by position, but for those that have only a name."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return fx.node.map_arg((list(node.args), node.kwargs), found.__getitem__)
    given: Any = fx.node.map_arg(arguments(node), found.__getitem__)
    parameters = [each for each in node.target._schema.arguments if each.name not in _IGNORED]
    named = {each.name: given[each.name] for each in parameters if each.kwarg_only}
    return [given[each.name] for each in parameters if not each.kwarg_only], named


def _like(result: Any, fake: Any) -> Any:
    """A translation's result, with the type and shape that torch gives it."""
    if isinstance(result, list | tuple):
        return [_like(*pair) for pair in zip(result, fake if isinstance(fake, list | tuple) else [fake])]
    if not isinstance(result, Value) or fake is None:
        return result
    if isinstance(fake, Tensor):
        return Value(result.op, result.to(fake.dtype).raw, fake.dtype, tuple(map(expression_of, fake.shape)))
    return number(result.to(number_type(fake)))


@dataclasses.dataclass
class _Translator:
    op: OnnxOps
    open_targets: tuple[Target, ...] = ()  # whose decompositions are being translated

    def graph(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        found: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                is_tensor = isinstance(held, Tensor)
                found[node] = self.op.weight([held]) if is_tensor else functools.partial(self.graph, held)
            elif node.op == "call_function":
                try:
                    found[node] = self._call(node, found)
                except Unsupported as why:
                    if self.open_targets:
                        raise
                    raise ExportError(
                        f"ONNX cannot express {getattr(node.target, '__name__', node.target)}: {why}",
                        where=locate_node(node),
                        hint="write it with other operators, or use save_torchscript or portable().compile()",
                    ) from why
        return fx.node.map_arg(module.graph.output_node().args[0], found.__getitem__)

    def _call(self, node: fx.Node, found: dict[fx.Node, Any]) -> Any:
        op, target = self.op, node.target
        assert callable(target)
        args, kwargs = _bound(node, found)
        if target is operator.getitem:
            if args[1] >= len(args[0]) or args[0][args[1]] is None:
                if node.users:
                    raise Unsupported(f"result {args[1]} of {node.all_input_nodes[0].target} has no translation")
                return None
            return args[0][args[1]]
        if (index := unchecked_index(node)) is not None:
            op.check((op.ReduceMin(found[index].wide(), keepdims=0) >= 0).shaped(()), "an index is negative")
        if translation := TRANSLATIONS.get(target) or TRANSLATIONS.get(getattr(target, "overloadpacket", None)):
            op.source = node
            try:
                _signature(translation).bind(op, *args, **kwargs)
            except TypeError:
                pass  # another overload
            else:
                if (result := translation(op, *args, **kwargs)) is not NotImplemented:
                    return _like(result, value(node))
        return _like(self._decomposed(node, target, found), value(node))

    def _decomposed(self, node: fx.Node, target: Target, found: dict[fx.Node, Any]) -> Any:
        decomposition = DECOMPOSITIONS.get(target) or stock_decomposition(target)
        missing = f"it needs {target}, which has no translation" if self.open_targets else "it has no translation"
        if decomposition is None or self.open_targets.count(target) > 1:
            raise Unsupported(missing)
        sources = [source for source in node.all_input_nodes if isinstance(found[source], Value)]

        def call(*given: Any) -> Any:
            known = found | dict(zip(sources, given))
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            if (result := decomposition(*args, **kwargs)) is NotImplemented:
                raise Unsupported(missing)
            return tuple(result) if isinstance(result, tuple) else result  # not a named one

        try:
            module, narrowing = traced_call(call, [value(source) for source in sources], value(node))
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(f"its decomposition fails: {str(error).strip().partition(chr(10))[0]}") from error
        if narrowing:
            raise Unsupported(f"its decomposition holds only for some sizes ({narrowing[0]})")
        return _Translator(self.op, (*self.open_targets, target)).graph(module, [found[source] for source in sources])


def translate(op: OnnxOps, module: fx.GraphModule, inputs: Sequence[Value]) -> list[Value]:
    """Add the nodes that compute `module`'s results."""
    return list(_Translator(op).graph(module, inputs))
