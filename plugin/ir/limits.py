"""The native engine's limit on a tensor's size, for operators that run in torch. It is checked before they allocate."""

import functools
import math
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from recexport.internals import computed, expression_of
from recexport.ir.graph import Graph
from recexport.ir.nodes import is_view, operand, value
from recexport.ops.checks import check_size

aten = torch.ops.aten


def check_elements(count: int) -> None:
    check_size(count, "a result")


def check_repeats(source: Tensor, repeats: Tensor) -> None:
    if repeats.numel():
        check_elements(round(float(repeats.double().mean()) * source.numel()))


def check_bins(ids: Tensor) -> None:
    if ids.numel():
        check_elements(int(ids.max()) + 1)


SIZE_CHECKS = (check_elements, check_repeats, check_bins)
# For operators whose result's size is not known until they run: the check, and the arguments that it takes.
_BY_VALUES: dict[object, tuple[Callable[..., None], tuple[str, ...]]] = {
    aten.repeat_interleave.Tensor: (check_repeats, ("repeats", "repeats")),
    aten.repeat_interleave.self_Tensor: (check_repeats, ("self", "repeats")),
    aten.bincount.default: (check_bins, ("self",)),
}


class SizeChecks:
    """Adds checks on the sizes of results to `code`, while the caller copies a graph's nodes there in order."""

    def __init__(self, code: fx.Graph) -> None:
        self._code, self._tracer = code, fx.proxy.GraphAppendingTracer(code)
        self._sources: dict[sympy.Expr, Callable[[], fx.Node]] = {}
        self._known: dict[Any, fx.Proxy] = {}
        self._checked: set[sympy.Expr] = set()

    def learn(self, node: fx.Node, copy: fx.Node) -> None:
        """Note that later checks can read the symbolic sizes of `node` from `copy`."""
        if isinstance(held := value(node), torch.SymInt):
            self._sources.setdefault(expression_of(held), lambda: copy)
        for dim, size in enumerate(held.shape if isinstance(held, Tensor) else ()):
            read = functools.partial(self._code.call_function, aten.sym_size.int, (copy, dim))
            self._sources.setdefault(expression_of(size), read)

    def check(self, node: fx.Node, copy_of: Callable[[fx.Node], fx.Node]) -> None:
        """Append the checks that must come before `node`."""
        if node.op != "call_function" or is_view(node):
            return
        if node.target in _BY_VALUES:
            check, names = _BY_VALUES[node.target]
            self._code.call_function(check, tuple(copy_of(operand(node, name)) for name in names))
        for result in tree_leaves(value(node)):
            if isinstance(result, Tensor):
                self._check_count(math.prod(map(expression_of, result.shape)))

    def _check_count(self, count: int | sympy.Expr) -> None:
        if isinstance(count, int) or count.is_number or count in self._checked:
            return
        if (found := self._computed(count)) is not None:
            self._checked.add(count)
            self._code.call_function(check_elements, (found.node,))

    def _computed(self, size: sympy.Expr) -> Any:
        """A proxy that computes a size, or None. A term that is rounded from a float must be some node's value."""
        if size.is_Integer:
            return int(size)
        if size not in self._known and size in self._sources:
            self._known[size] = fx.Proxy(self._sources[size](), self._tracer)
        if size in self._known or not getattr(size, "is_integer", False) or not size.args:
            return self._known.get(size)
        terms = [self._computed(each) for each in size.args]
        if any(term is None for term in terms):
            return None
        names = [sympy.Dummy(integer=True) if isinstance(term, fx.Proxy) else term for term in terms]
        return computed(size.func(*names), dict(zip(names, terms)))


def _limited(module: fx.GraphModule) -> fx.GraphModule:
    code, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    checks = SizeChecks(code)
    for node in module.graph.nodes:
        checks.check(node, copies.__getitem__)
        copies[node] = code.node_copy(node, copies.__getitem__)
        checks.learn(node, copies[node])
    limited = fx.GraphModule(module, code)
    for name, branch in list(limited.named_children()):
        if isinstance(branch, fx.GraphModule):
            setattr(limited, name, _limited(branch))
    return limited


def size_limited(graph: Graph) -> Graph:
    """A copy that raises `InputError` rather than make too large a tensor. It is only to be run."""
    return Graph(_limited(graph.module), graph.weights, graph.ranges)
