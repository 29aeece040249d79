"""Which of the user's lines a node comes from."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType

import numpy
import sympy
import torch
from torch import fx
from torch.fx.traceback import NodeSource

from recexport import decomps, ops
from recexport.ir.graph import Graph
from recexport.ops.errors import ExportError, InputError


def _folders(*packages: ModuleType) -> tuple[str, ...]:
    return tuple(f"{Path(str(package.__file__)).parent}{os.sep}" for package in packages)


# Code that Python, torch.fx, sympy and NumPy make. Any other name in brackets is a console's, a notebook's or exec's.
_GENERATED = ("<frozen ", "<eval_with_key>", "<lambdifygenerated", "<__array_function__")
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_MACHINERY = (*_folders(torch, numpy, sympy, ops, decomps), _PACKAGE, contextlib.__file__, *_GENERATED)
_LIBRARIES = (f"{os.sep}torchrec{os.sep}", f"{os.sep}fbgemm_gpu{os.sep}")


def is_machinery(file: str) -> bool:
    return file.startswith(_MACHINERY)


def is_library(file: str) -> bool:
    return any(part in file for part in _LIBRARIES)


def _users_line(stack_trace: str) -> str | None:
    lines = re.findall(r'File "(.*)", line (\d+), in \S+(?:\n(?!\s*File ")\s*(.*))?', stack_trace)
    theirs = [line for line in lines if not is_machinery(line[0])]
    own = [line for line in theirs if not is_library(line[0])] or theirs
    return "{}:{}: {}".format(*own[-1]).removesuffix(": ") if own else None


def module_of(node: fx.Node) -> str | None:
    """The class and the path of the user's module that made a node."""
    modules = (node.meta.get("nn_module_stack") or {}).values()
    stack = [(path, getattr(kind, "__name__", kind)) for path, kind in modules if path]  # Dynamo gives classes
    return f"{stack[-1][1].rpartition('.')[2]} ({stack[-1][0].partition('.')[2] or 'the model'})" if stack else None


def locate_node(node: fx.Node) -> str | None:
    """The user's module and line that made a node."""
    return ", ".join(filter(None, (module_of(node), _users_line(node.meta.get("stack_trace") or "")))) or None


def where_line(node: fx.Node) -> str:
    """What an error's message ends with, if the node's place is known."""
    return f"\n  Where: {place}" if (place := locate_node(node)) else ""


def refuse_operators(graph: Graph, is_refused: Callable[[str], bool], why: str) -> None:
    for module in graph.module.modules():
        for node in module.graph.nodes:  # type: ignore[union-attr]
            # An operator that writes to its arguments is wrapped in one that does not.
            for target in (node.target, *node.args[:2]):
                if isinstance(target, torch._ops.OpOverload) and is_refused(target.namespace):
                    raise ExportError(
                        f"the operator {target.name()} {why}",
                        where=locate_node(node),
                        hint="write it with torch's operators, or with those in docs/operators.md",
                    )


@contextlib.contextmanager
def failures_explained(step: str, hint: str) -> Iterator[None]:
    """Turn what torch raises while it rewrites or writes out a graph into an ExportError, which has it as context."""
    try:
        yield
    except (ExportError, InputError, OSError, MemoryError, torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:
        said = str(error).strip().partition("\n")[0][:300]
        raise ExportError(
            f"{step} failed with {type(error).__name__}: {said}", where=_users_line(str(error)), hint=hint
        ) from None


def _came_from(sources: Iterable[NodeSource], prefix: str) -> bool:
    return any(source.target.startswith(prefix) or _came_from(source.from_node, prefix) for source in sources)


def is_or_was(node: fx.Node, prefix: str) -> bool:
    """Whether it calls an operator whose full name starts like this, or is part of the decomposition of one."""
    sources = node.meta.get("from_node") or ()
    return node.op == "call_function" and (str(node.target).startswith(prefix) or _came_from(sources, prefix))
