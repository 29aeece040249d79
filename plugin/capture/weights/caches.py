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
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_LIBRARIES = ("torchrec", "fbgemm_gpu", "recexport")  # whose modules cache only their configuration
_METADATA = {"device", "dtype", "shape", "size", "ndim", "dim", "numel", "embedding_dim", "num_embeddings"}
_CASTS = {"to", "type", "type_as", "cpu", "cuda", "float", "double", "half", "bfloat16", "contiguous", "detach"}
_ALLOCATIONS = {"empty", "zeros", "ones", "empty_like", "zeros_like", "ones_like"}
_TO_NUMBERS = {"item", "tolist", "numpy", "float", "int", "array", "asarray"}
_FILLS = {"append", "extend", "insert", "setdefault", "update"}
_OUTSIDE = "<outside>"
_MOST_IN_A_LITERAL = 64
_MASKED = 1e4  # the weakest constant that a mask adds to a score


@dataclass(frozen=True)
class Cache:
    """A weight of the graph that is not in the model's `state_dict`, and may depend on what is."""

    sources: set[str]  # the paths of the submodules and tensors that its own statements read
    is_built_once: bool  # whether a constructor gives it its only value
    is_given: bool = False  # whether its value came from outside the class, and so from any weight
    may_be_given: bool = False  # whether the class only allocates it, or does not show how it is filled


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
            case ast.Call(func=ast.Attribute(value=owner), args=[target, *_]) if ast.unparse(owner).endswith("nn.init"):
                yield target, [owner]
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
        case ast.Call(func=ast.Name("len") | ast.Attribute(attr="arange")):
            pass
        case ast.Call(func=ast.Attribute(value=tensor, attr=method)) if method in _CASTS:
            yield from _read(tensor)
        case ast.Name(name):
            yield name
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _read(child)


def syntax_of(function: Any) -> ast.AST | None:
    """None for what has no source."""
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return None


def _parameters(method: ast.AST) -> list[str]:
    return [node.arg for node in ast.walk(method) if isinstance(node, ast.arg) and node.arg != "self"]


def _name_it_self(method: ast.AST) -> None:
    """Rename a method's first parameter, which is `self` only by convention."""
    first = [node.arg for node in ast.walk(method) if isinstance(node, ast.arg)][:1]
    for node in ast.walk(method):
        if isinstance(node, ast.Name) and node.id in first:
            node.id = "self"


@functools.lru_cache(maxsize=256)
def _methods_of_class(kind: type) -> list[tuple[str, ast.AST]]:
    """A class's methods and those of its bases, but for torch's and for any without source."""
    found: list[tuple[str, ast.AST]] = []
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] in ("torch", "builtins", *_LIBRARIES):
            continue
        for name, member in vars(base).items():
            if method := syntax_of(getattr(member, "fget", getattr(member, "func", member))):
                if not isinstance(member, staticmethod):
                    _name_it_self(method)
                found.append((name, method))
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


def _calls(method: ast.AST, callee: str) -> list[ast.Call]:
    return [node for node in ast.walk(method) if isinstance(node, ast.Call) and ast.unparse(node.func) == callee]


def _origins(module: nn.Module, name: str, method: ast.AST, values: list[ast.expr], seen: set[str]) -> set[str]:
    """`_behind`, also through the class's own calls of this method. `_OUTSIDE` stands for any other caller."""
    found = _behind(module, method, values)
    if name in ("__init__", *seen) or found.isdisjoint(_parameters(method)):
        return found
    calls = [(own, body, call) for own, body in _methods(module) for call in _calls(body, f"self.{name}")]
    for own, body, call in calls:
        found |= _origins(module, own, body, [*call.args, *(each.value for each in call.keywords)], seen | {name})
    return found if calls else found | {_OUTSIDE}


def _only_moves(module: nn.Module, method: ast.AST, target: ast.expr, values: list[ast.expr]) -> bool:
    """Whether a write has no source but what it replaces, as `self.x = self.x.to(device)`."""
    match values:
        case [ast.Call(func=ast.Attribute(value=tensor, attr=cast))] if cast in _CASTS:
            return ast.unparse(tensor) == ast.unparse(target) or _only_moves(module, method, target, [tensor])
    behind = _behind(module, method, values)
    return {name for name in behind if name.startswith(".") or name in _parameters(method)} == {_written(target)}


def _is_allocation(value: ast.expr) -> bool:
    match value:
        case ast.Call(func=ast.Attribute(attr=name)):
            return name in _ALLOCATIONS
    return ast.unparse(value) in ("{}", "[]")


def _hides_writes(module: nn.Module) -> bool:
    """Whether its class has no source, extends a library's, or sets attributes in ways that cannot be read."""
    if not _methods(module) or any(base.__module__.partition(".")[0] in _LIBRARIES for base in type(module).__mro__):
        return True
    return any(
        len(call.args) < at + 2 or not isinstance(call.args[at], ast.Constant)
        for _, method in _methods(module)
        for callee, at in (("self.register_buffer", 0), ("setattr", 1))
        for call in _calls(method, callee)
    )


def _cache(model: nn.Module, holder: nn.Module, attribute: str, held: Tensor) -> Cache:
    sources, built, is_written, is_given = set[str](), list[ast.expr](), False, False
    for path, module in nn.Module.named_modules(model):
        for name, method in _methods(module):
            writes = [
                values
                for target, values in _assignments(method)
                if _written(target) == f".{attribute}" and not _only_moves(module, method, target, values)
            ]
            if name == attribute and module is holder:  # a cached property
                writes.append([ast.Attribute(ast.Name("self"), name)])
            # `_apply` is how `to` and `half` reach a module's tensors.
            if not writes or name == "_apply" or not any(each is holder for each in nn.Module.modules(module)):
                continue
            values = [value for own in writes for value in own if not isinstance(value, ast.Constant)]
            origins = _origins(module, name, method, values, set() if path else {"forward"})
            sources |= _paths(path, origins)
            built += values if name == "__init__" else []
            is_written |= name != "__init__" and bool(values)
            is_given |= _OUTSIDE in origins
    is_given |= not (built or is_written or _hides_writes(holder))
    may_be_given = not is_written and (all(map(_is_allocation, built)) or held.grad_fn is not None)
    return Cache(sources, bool(built) and not is_written and held.grad_fn is None, is_given, may_be_given)


def _is_sinusoids(weight: Tensor) -> bool:
    """Whether it is a sinusoidal or rotary table, whose first column is the sine or cosine of the position."""
    if weight.dim() < 2 or not weight.numel() or not weight.is_floating_point():
        return False
    column = weight.detach()[..., 0].flatten()[:_MOST_IN_A_LITERAL].cpu().float()
    positions = torch.arange(len(column))
    return len(column) > 2 and any(torch.allclose(column, of(positions), atol=1e-2) for of in (torch.sin, torch.cos))


def _is_structure(weight: Tensor) -> bool:
    """Whether it is a mask, or a range or a table of positions, which no weight decides."""
    if _is_sinusoids(weight):
        return True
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


def _mentioned(model: nn.Module, start: list[ast.AST]) -> set[str]:
    """The names that this code reads, and that the model's methods of those names read in turn."""
    methods = {each for module in nn.Module.modules(model) for each in _methods(module)}
    found: set[str] = set()
    waiting = list(start)
    while waiting:
        for node in ast.walk(waiting.pop()):
            match node:
                case (
                    ast.Attribute(attr=name, ctx=ast.Load()) | ast.Name(name, ast.Load()) | ast.Constant(str(name))
                ) if name not in found:
                    found.add(name)
                    waiting += [body for own, body in methods if own == name]
    return found


def cached_numbers(model: nn.Module, *, likely_only: bool) -> dict[str, set[str]]:
    """The attributes that hold plain numbers which a method computes from the model alone, each with its sources.

    The trace writes these into the graph, so no update can replace them.

    likely_only: leave out settings, which no tensor is converted to, and statistics, which `forward` does not read.
    """
    found: dict[str, set[str]] = {}
    in_forward = _mentioned(model, [ast.Constant("forward")]) if likely_only else set()
    for path, module in nn.Module.named_modules(model):
        for name, method in _methods(module):
            for target, values in _assignments(method) if name != "__init__" else ():
                if not (attribute := _written(target) or "").startswith("."):
                    continue
                leaves = tree_leaves(vars(module).get(attribute[1:]))
                if not leaves or not isinstance(leaves[0], numbers.Number | np.ndarray):
                    continue
                if not (behind := _behind(module, method, values)).isdisjoint(_parameters(method)):
                    continue
                steps = [value for other, own in _assignments(method) if _written(other) in behind for value in own]
                if not likely_only or (
                    attribute[1:] in in_forward and _TO_NUMBERS & _mentioned(model, [*values, *steps])
                ):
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
            cache = _cache(model, *place)
            if (cache.sources and not cache.is_built_once) or not _is_structure(weight):
                caches[name] = cache
    return caches
