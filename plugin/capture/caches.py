"""Tensors that a model may have computed from its weights before export, and that an update would leave stale.

The trace sees such a cache as one more weight, and nothing in a tensor says where it came from. So this reads the
methods that assign it.
"""

import ast
import functools
import inspect
import numbers
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_LIBRARIES = ("torchrec", "fbgemm_gpu", "recexport")  # whose modules cache only their configuration
_METADATA = {"device", "dtype", "shape", "size", "ndim", "dim", "numel", "embedding_dim", "num_embeddings"}
_FILLS = {"append", "extend", "insert", "setdefault", "update"}
_MOST_IN_A_LITERAL = 64
_MASKED = 1e4  # the weakest constant that a mask adds to a score


@dataclass(frozen=True)
class Cache:
    """A weight of the graph that is not in the model's `state_dict`, and may depend on what is."""

    sources: set[str]  # the paths of the submodules and tensors that its own statements read
    is_built_once: bool  # whether a constructor gives it its only value


def _assignments(function: ast.AST) -> Iterator[tuple[ast.expr, list[ast.expr]]]:
    """Each expression that a function writes to, by any spelling, and those that the new value comes from."""
    for node in ast.walk(function):
        match node:
            case ast.Assign(targets=targets, value=given):
                yield from ((each, [given]) for target in targets for each in getattr(target, "elts", [target]))
            case ast.AugAssign(target=target, value=given) | ast.AnnAssign(target=target, value=ast.expr() as given):
                yield target, [given]
            case ast.For(target=target, iter=given) | ast.NamedExpr(target=target, value=given):
                yield from ((each, [given]) for each in getattr(target, "elts", [target]))
            case (
                ast.Call(func=ast.Attribute(value=owner, attr="register_buffer"), args=[ast.Constant(name), given, *_])
                | ast.Call(func=ast.Name("setattr"), args=[owner, ast.Constant(name), given])
            ):
                yield ast.Attribute(owner, str(name)), [given]
            case ast.Call(func=ast.Attribute(value=target, attr=method), args=args):
                if method in _FILLS or (method.endswith("_") and not method.endswith("__")):
                    yield target, args


def _written(target: ast.expr) -> str | None:
    """The variable, or ".attribute", that a write to `target` changes."""
    match target:
        case ast.Subscript(value=whole) | ast.Attribute(value=whole, attr="data") | ast.Starred(value=whole):
            return _written(whole)
        case ast.Attribute(attr=name):
            return f".{name}"
        case ast.Name(name):
            return name
    return None


def _read(node: ast.AST) -> Iterator[str]:
    """The variables, and the ".attributes" of `self`, whose values an expression reads."""
    match node:
        case ast.Attribute(attr=name) if name in _METADATA:
            pass
        case ast.Attribute(value=ast.Name("self"), attr=name):
            yield f".{name}"
        case ast.Name(name):
            yield name
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _read(child)


@functools.lru_cache(maxsize=256)
def _methods_of_class(kind: type) -> list[tuple[str, ast.AST]]:
    """A class's methods and those of its bases, but for torch's and for any without source."""
    found: list[tuple[str, ast.AST]] = []
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] in ("torch", "builtins", *_LIBRARIES):
            continue
        for name, member in vars(base).items():
            try:
                source = inspect.getsource(getattr(member, "fget", getattr(member, "func", member)))
                found.append((name, ast.parse(textwrap.dedent(source))))
            except (OSError, TypeError, SyntaxError):
                continue
    return found


def _methods(module: nn.Module) -> list[tuple[str, ast.AST]]:
    kind: type = type(module)
    return _methods_of_class(kind)


def _behind(module: nn.Module, method: ast.AST, values: list[ast.expr]) -> set[str]:
    """The variables and ".attributes" that these values may come from, also through calls of methods."""
    found: set[str] = set()
    waiting = [name for value in values for name in _read(value)]
    while waiting:
        if (name := waiting.pop()) in found:
            continue
        found.add(name)
        given = [value for target, own in _assignments(method) if _written(target) == name for value in own]
        waiting += [each for value in given for each in _read(value)]
        called = [body for own, body in _methods(module) if f".{own}" == name]
        waiting += [each for body in called for each in _read(body) if each.startswith(".")]
    return found


def _paths(module: str, names: set[str]) -> set[str]:
    return {f"{module}{name}".lstrip(".") for name in names if name.startswith(".")}


def _cache(model: nn.Module, holder: nn.Module, attribute: str) -> Cache:
    sources, is_built, is_written = set[str](), False, False
    for path, module in nn.Module.named_modules(model):
        for name, method in _methods(module):
            writes = [values for target, values in _assignments(method) if _written(target) == f".{attribute}"]
            if name == attribute and module is holder:  # a cached property
                writes.append([ast.Attribute(ast.Name("self"), name)])
            if not writes or not any(each is holder for each in nn.Module.modules(module)):
                continue
            values = [value for own in writes for value in own if not isinstance(value, ast.Constant)]
            sources |= _paths(path, _behind(module, method, values))
            is_built |= name == "__init__" and bool(values)
            is_written |= name != "__init__"
    return Cache(sources, is_built and not is_written)


def _is_structure(weight: Tensor) -> bool:
    """Whether it is a mask or a range of positions, which no weight decides."""
    flat = weight.detach().flatten()
    for some in (flat[:_MOST_IN_A_LITERAL].double(), flat):  # the first few settle it for nearly every other
        is_mask = some.dtype == torch.bool or ((some == 0) | (some == 1) | (some.abs() >= _MASKED)).all()
        if not (is_mask or (some.diff() == 1).all()):
            return False
    return True


def _held(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """The tensors in the modules' buffers and attributes, and in the containers and objects that those hold."""
    for module in nn.Module.modules(model):
        for name, held in (vars(module) | module._buffers).items():
            if name in ("_parameters", "_buffers", "_modules") or isinstance(held, nn.Module):
                continue
            contents = held if isinstance(held, Tensor | dict | list | tuple) else getattr(held, "__dict__", {})
            yield from ((module, name, leaf) for leaf in tree_leaves(contents) if type(leaf) is Tensor)


def cached_numbers(model: nn.Module) -> dict[str, set[str]]:
    """The attributes that hold plain numbers which a method computes from the model alone, each with its sources.

    The trace writes these into the graph, so no update can replace them.
    """
    found: dict[str, set[str]] = {}
    for path, module in nn.Module.named_modules(model):
        for name, method in _methods(module):
            parameters = {node.arg for node in ast.walk(method) if isinstance(node, ast.arg)} - {"self"}
            for target, values in _assignments(method) if name != "__init__" else ():
                if not (attribute := _written(target) or "").startswith("."):
                    continue
                leaves = tree_leaves(vars(module).get(attribute[1:]))
                if leaves and isinstance(leaves[0], numbers.Number | np.ndarray):
                    behind = _behind(module, method, values)
                    if parameters.isdisjoint(behind):
                        found.setdefault(f"{path}{attribute}".lstrip("."), set()).update(_paths(path, behind))
    return found


def caches_of(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Cache]:
    """Those that may be caches, of these weights of the graph, which the `state_dict` does not hold."""
    if not weights:
        return {}
    places = {
        held.untyped_storage(): (module, name, held)
        for module, name, held in _held(model)
        if held.layout == torch.strided
    }
    caches = {}
    for name, weight in weights.items():
        if (place := places.get(weight.untyped_storage())) is None:  # a literal, or a global
            if weight.is_floating_point() and weight.numel() > _MOST_IN_A_LITERAL and not _is_structure(weight):
                caches[name] = Cache(set(), is_built_once=False)
        elif type(place[0]).__module__.partition(".")[0] not in _LIBRARIES:
            cache = _cache(model, *place[:2])
            if (cache.sources and not cache.is_built_once) or not _is_structure(weight):
                caches[name] = Cache(cache.sources, cache.is_built_once and place[2].grad_fn is None)
    return caches
