"""Writing a replacement as ordinary torch code, or taking torch's own decomposition as one."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.node import Argument
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map

from recexport.internals import (
    below_autograd,
    expression_of,
    fake_mode_of,
    for_general_sizes,
)
from recexport.ir.builder import Builder, CannotBuild, binds_a_size
from recexport.ir.nodes import value

aten = torch.ops.aten
_MOST_CALLS = 48  # a longer one is a loop that was unrolled


class Vocabulary(NamedTuple):
    """The operators that a replacement may hold, and the way to write any other."""

    is_primitive: Callable[[OpOverload], bool]
    definition_of: Callable[[OpOverload], Callable[..., Any] | None]


class _Recorder(TorchDispatchMode):
    """Turns each operator that runs on the graph's fake tensors into a node, or into those of its decomposition."""

    def __init__(self, build: Builder, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._build, self._vocabulary, self._count = build, vocabulary, 0
        self._nodes: dict[int, fx.Node] = {}
        self._inside: list[OpOverload] = []

    def value_of(self, node: fx.Node) -> Any:
        self._nodes[id(value(node))] = node
        return value(node)

    def node_of(self, given: object) -> Argument:
        if isinstance(given, torch.SymInt):
            return self._build.size(expression_of(given))
        if isinstance(given, torch.SymFloat | torch.SymBool) or (
            isinstance(given, Tensor) and id(given) not in self._nodes
        ):
            raise CannotBuild
        return self._nodes[id(given)] if isinstance(given, Tensor) else given  # type: ignore[return-value]

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or func.__name__.startswith(("sym_", "is_contiguous")):
            return func(*args, **kwargs)  # a question about a device or a size
        if func in (aten.view.default, aten._unsafe_view.default):
            func = aten.reshape.default  # the fake's strides need not be the real ones
        if func._schema.is_mutable or func in self._inside:
            raise CannotBuild
        if self._vocabulary.is_primitive(func):
            return self._record(func, args, kwargs)
        if (decomposition := self._vocabulary.definition_of(func)) is None:
            raise CannotBuild
        self._inside.append(func)
        with self, below_autograd():
            result = decomposition(*args, **kwargs)
        self._inside.pop()
        return result

    def _record(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        self._count += 1
        with _disable_current_modes():
            args, kwargs = tree_map(self.node_of, (args, kwargs))
            node = self._build.call(func, *args, **kwargs)
            if binds_a_size(node) or self._count > _MOST_CALLS:
                raise CannotBuild
            if isinstance(value(node), Tensor):
                return self.value_of(node)
            return [self.value_of(self._build.call(operator.getitem, node, at)) for at in range(len(value(node)))]


def inlined(
    build: Builder, function: Callable[..., Any], node: fx.Node, vocabulary: Vocabulary, args: Any = None
) -> fx.Node | Sequence[fx.Node]:
    """The nodes that `function` computes from `args`, or else from those of `node`, if it needs only primitives."""
    recorder = _Recorder(build, vocabulary)
    args, kwargs = fx.node.map_arg((node.args, node.kwargs) if args is None else (args, {}), recorder.value_of)
    mode = fake_mode_of(value(node))
    try:
        with mode, for_general_sizes(mode), recorder, below_autograd():
            result = function(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:  # torch's code takes no symbol here
        raise CannotBuild from error
    if result is NotImplemented:
        raise CannotBuild
    return tree_map(recorder.node_of, result)
