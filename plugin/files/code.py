"""An FX graph without its fake tensors, as JSON. It may call only what `vetting` lets a saved graph call."""

import functools
import keyword
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from recexport.files.vetting import is_operator

Functions = Mapping[str, Callable[..., Any]]  # that the code may also call, by the names that it has for them
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)


class UnsavableCode(Exception):
    """The graph holds a target or an argument that JSON cannot."""


def _name_of(target: Any, functions: Functions) -> str:
    for name, function in functions.items():
        if target is function:
            return name
    if isinstance(target, torch._ops.OpOverload):
        name = f"torch.ops.{target}"
    elif isinstance(target, torch._ops.HigherOrderOperator):
        name = f"torch.ops.higher_order.{target.name()}"
    else:
        name = f"{getattr(target, '__module__', None)}.{getattr(target, '__name__', None)}"
    if not is_operator(name):
        raise UnsavableCode(name)
    return name


def _target_named(name: str, functions: Functions) -> Any:
    if name in functions:
        return functions[name]
    if not is_operator(name):
        raise ValueError(f"saved code may not call {name[:200]!r}")
    module, *path = name.split(".")
    return functools.reduce(getattr, path, sys.modules[module])


def _dumped(argument: object, numbers: dict[fx.Node, int]) -> object:
    if isinstance(argument, fx.Node):
        return {"node": numbers[argument]}
    if isinstance(argument, list | tuple):
        items = [_dumped(each, numbers) for each in argument]
        return items if isinstance(argument, list) else {"tuple": items}
    if isinstance(argument, complex) or (isinstance(argument, float) and not math.isfinite(argument)):
        return {"complex" if isinstance(argument, complex) else "float": str(argument)}
    if isinstance(argument, torch.device):
        return {"device": str(argument)}
    if isinstance(argument, _ENUMS):
        return {"torch": str(argument).removeprefix("torch.")}
    if argument is None or isinstance(argument, int | float | str):
        return argument
    raise UnsavableCode(type(argument).__name__)


def _parsed(argument: Any, nodes: list[fx.Node]) -> Any:
    if isinstance(argument, list):
        return [_parsed(each, nodes) for each in argument]
    if not isinstance(argument, dict):
        return argument
    ((kind, content),) = argument.items()
    if kind == "torch" and isinstance(found := vars(torch)[content], _ENUMS):
        return found
    if kind == "tuple":
        return tuple(_parsed(each, nodes) for each in content)
    readers: dict[str, Any] = {"node": nodes.__getitem__, "float": float, "complex": complex, "device": torch.device}
    return readers[kind](content)


def dump_code(module: fx.GraphModule, functions: Functions) -> dict[str, Any]:
    """Nodes are numbered in order, after the inputs."""
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    others = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    numbers = {node: number for number, node in enumerate([*inputs, *others])}

    def dumped(node: fx.Node) -> dict[str, object]:
        if node.op == "get_attr" and isinstance(branch := getattr(module, str(node.target), None), fx.GraphModule):
            return {"graph": dump_code(branch, functions)}
        return {
            "call": _name_of(node.target, functions),
            "args": _dumped(list(node.args), numbers),
            "kwargs": {name: _dumped(argument, numbers) for name, argument in node.kwargs.items()},
        }

    result = _dumped(module.graph.output_node().args[0], numbers)
    return {"inputs": len(inputs), "nodes": list(map(dumped, others)), "result": result}


def parse_code(fields: dict[str, Any], functions: Functions) -> fx.GraphModule:
    if fields["inputs"] > 1 << 20:
        raise ValueError("saved code has too many inputs")
    code, branches = fx.Graph(), {}
    nodes = [code.placeholder(f"input_{number}") for number in range(fields["inputs"])]
    for each in fields["nodes"]:
        if "graph" in each:
            branches[name := f"graph_{len(nodes)}"] = parse_code(each["graph"], functions)
            nodes.append(code.get_attr(name))
            continue
        # FX pastes these into Python.
        if not all(name.isascii() and name.isidentifier() and not keyword.iskeyword(name) for name in each["kwargs"]):
            raise ValueError("saved code has a keyword that is no name")
        kwargs = {name: _parsed(argument, nodes) for name, argument in each["kwargs"].items()}
        nodes.append(
            code.call_function(_target_named(each["call"], functions), tuple(_parsed(each["args"], nodes)), kwargs)
        )
    code.output(_parsed(fields["result"], nodes))
    return fx.GraphModule(branches, code)
