"""Writing a replacement as ordinary torch code, or taking torch's own decomposition as one."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.node import Argument
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from recexport.internals import (
    below_autograd,
    computing_fakes,
    expression_of,
    for_general_sizes,
    is_fake,
    rename_size,
    symbolic_fft_scales,
)
from recexport.ir.builder import Builder, CannotBuild, binds_a_size
from recexport.ir.nodes import outputs_of, value

aten = torch.ops.aten
Definition = Callable[..., Any]
_NUMBERS = torch.SymInt | torch.SymFloat | torch.SymBool
_MOST_NESTED = 3  # calls of one operator inside each other: torch's decompositions can go round in a circle
# How torch's code fails where it takes no symbolic size, or has no case for the arguments.
_DECLINES = (CannotBuild, RuntimeError, TypeError, ValueError, AssertionError, LookupError, ArithmeticError)


class Vocabulary(NamedTuple):
    """The operators that a replacement may hold, and the ways to write the others."""

    is_primitive: Callable[[OpOverload], bool]
    # For an operator, its `args` and its `kwargs`. They are tried in order, and a primitive stays if all decline.
    definitions_of: Callable[[OpOverload, Any, Any], Iterable[Definition]] = lambda *call: ()
    most_calls: int = 48  # a longer replacement is a loop that was unrolled
    is_for_the_engine: bool = False  # if so, a constant may use any operator, and a size may come from the data


class _Recorder(TorchDispatchMode):
    """Turns each operator that runs on the graph's fake tensors into a node, or into those of its definition."""

    def __init__(self, build: Builder, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._build, self._vocabulary, self._first = build, vocabulary, len(build.added)
        self._nodes: dict[int, fx.Node] = {}  # by the id of a fake tensor
        self._memory: dict[int, list[Tensor]] = {}  # likewise, the fakes that may share their memory with it
        self._given: set[int] = set()  # the fakes that the replacement was called with
        self._inside: list[OpOverload] = []
        self.sizes: set[Any] = set()  # of the results, and of all the fakes so far

    def argument(self, node: fx.Node) -> Any:
        self._given.add(id(fake := self._fake(node)))
        return fake

    def _fake(self, node: fx.Node, view_of: Tensor | None = None) -> Any:
        if not isinstance(fake := value(node), Tensor):
            return fake
        if id(fake) in self._memory:  # the builder merges equal calls, but each result may be written to on its own
            with computing_fakes(self._build.graph.fake_mode):
                fake = fake.detach()
        self._nodes[id(fake)] = node
        self.sizes.update(_sizes(fake))
        self._memory[id(fake)] = [] if view_of is None else self._memory[id(view_of)]
        self._memory[id(fake)].append(fake)
        return fake

    def node_of(self, given: object) -> Argument:
        if isinstance(given, _NUMBERS):
            return self._build.number(expression_of(given))
        if isinstance(given, Tensor) and id(given) not in self._nodes:
            raise CannotBuild
        return self._nodes[id(given)] if isinstance(given, Tensor) else given  # type: ignore[return-value]

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or func.__name__.startswith(("sym_", "is_contiguous")):
            return func(*args, **kwargs)  # a question about a device or a size
        if func in (aten.view.default, aten._unsafe_view.default):
            func = aten.reshape.default  # the fake's strides need not be the real ones
        if func is aten.lift_fresh.default and not is_fake(args[0]):
            return self._literal(args[0])
        if func._schema.is_mutable:
            return self._write(func, args, kwargs)
        is_primitive, is_constant = self._vocabulary.is_primitive(func), self._is_constant(args, kwargs)
        if not (is_primitive and is_constant) and self._inside.count(func) < _MOST_NESTED:
            self._inside.append(func)
            result = self.run(self._vocabulary.definitions_of(func, args, kwargs), args, kwargs)
            self._inside.pop()
            if result is not NotImplemented:
                count = len(func._schema.returns)  # a definition may leave out the last of several results
                return result if count == 1 else (*result, *[None] * (count - len(result))) if count else None
        if not is_primitive and not is_constant:
            raise CannotBuild
        return self._record(func, args, kwargs, must_be_constant=not is_primitive)

    def _is_constant(self, args: Any, kwargs: Any) -> bool:
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor | _NUMBERS)]
        is_constant = all(self._nodes.get(id(each)) in self._build.constants for each in given)
        return self._vocabulary.is_for_the_engine and is_constant

    def run(self, definitions: Iterable[Definition], args: Any, kwargs: Any) -> Any:
        """The result of the first definition that does not decline, or else NotImplemented."""
        added = self._build.added
        for definition in definitions:
            count, nodes = len(added), dict(self._nodes)
            try:
                with self, below_autograd():
                    if (result := definition(*args, **kwargs)) is not NotImplemented:
                        return result
            except _DECLINES:
                pass
            while len(added) > count:
                self._build.graph.module.graph.erase_node(added.pop())
            self._nodes = nodes
        return NotImplemented

    def _record(self, func: OpOverload, args: Any, kwargs: Any, must_be_constant: bool = False) -> Any:
        build, view_of = self._build, args[0] if func.is_view else None
        with _disable_current_modes():
            args, kwargs = tree_map(self.node_of, (args, kwargs))
            node = build.call(func, *args, **kwargs)
            is_too_long = len(build.added) - self._first > self._vocabulary.most_calls
            if is_too_long or (must_be_constant and node not in build.constants):
                raise CannotBuild
            if binds_a_size(node) and not self._vocabulary.is_for_the_engine:
                raise CannotBuild
            if not isinstance(value(node), list | tuple):
                return self._fake(node, view_of)
            return [self._fake(build.call(operator.getitem, node, at), view_of) for at in range(len(value(node)))]

    def _literal(self, tensor: Tensor) -> Tensor:
        """What `torch.tensor` made of numbers, since a pass cannot add a weight."""
        with _disable_current_modes():
            numbers = tensor.flatten().tolist()
        with self, below_autograd():
            parts = [torch.full((1,), number, dtype=tensor.dtype, device=tensor.device) for number in numbers]
            return torch.cat(parts).reshape(tensor.shape)

    def _write(self, func: OpOverload, args: Any, kwargs: Any) -> Tensor:
        """`x.add_(y)` is recorded as `x = x.add(y)`. Reading another view of x's memory then declines."""
        name = func._opname.replace("__i", "__") if func._opname.startswith("__i") else func._opname.removesuffix("_")
        packet = getattr(aten, name, None) if name != func._opname else None
        if (functional := getattr(packet, func._overloadname, packet)) is None:
            raise CannotBuild
        written, views = args[0], self._memory[id(args[0])]
        if not self._given.isdisjoint(map(id, views)):
            raise CannotBuild
        with self, below_autograd():
            result = functional(*args, **kwargs)
            node = self._nodes[id(result if result.dtype == written.dtype else result.to(written.dtype))]
        if torch.Tag.inplace_view in func.tags:  # such as `transpose_`, which changes only this fake's shape
            with _disable_current_modes(), computing_fakes(self._build.graph.fake_mode):
                if value(old := self._nodes[id(written)]) is written:
                    old.meta["val"] = written.detach()
                func(*args, **kwargs)
            self._nodes[id(written)] = node
            return written
        for view in views:
            self._nodes.pop(id(view), None)
        self._nodes[id(written)] = node
        return written


def _sizes(values: Any) -> list[Any]:
    return [expression_of(size) for each in tree_leaves(values) for size in getattr(each, "shape", [each])]


def _keep_bound_sizes(build: Builder, node: fx.Node, result: Any) -> None:
    """Give the sizes that the replacement reads from the data the symbols that the rest of the graph has for them."""
    binders = {symbol: new for new in build.added for symbol in new.meta.get("unbacked_bindings") or ()}
    # A result that nothing reads may differ: `unique` traces an inverse that is not asked for as an empty vector.
    pairs = [(node, result)] if isinstance(result, Tensor | _NUMBERS) else []
    pairs += [(picked, result[at]) for at, picked in outputs_of(node).items()]
    for traced, built in pairs:
        for at in range(min(len(_sizes(value(traced))), len(_sizes(built)))):
            old, new = sympy.sympify(_sizes(value(traced))[at]), sympy.sympify(_sizes(built)[at])
            if new in binders and old != new and rename_size(build.graph.fake_mode, new, old):
                bindings = binders[new].meta["unbacked_bindings"]
                bindings[old] = bindings.pop(new)
                build.graph.ranges.pop(new, None)
            elif old != new and old in node.meta.get("unbacked_bindings", ()):
                rename_size(build.graph.fake_mode, old, new)


def inlined(
    build: Builder, function: Definition, node: fx.Node, vocabulary: Vocabulary, args: Any = None
) -> fx.Node | Sequence[fx.Node]:
    """The nodes that `function` computes from `args`, or else from those of `node`, if it needs only primitives."""
    recorder, mode = _Recorder(build, vocabulary), build.graph.fake_mode
    args, kwargs = fx.node.map_arg((node.args, node.kwargs) if args is None else (args, {}), recorder.argument)
    recorder.sizes.update(_sizes([each for each in tree_leaves(value(node)) if isinstance(each, Tensor)]))
    with mode, for_general_sizes(mode, recorder.sizes), symbolic_fft_scales():
        result = recorder.run([function], args, kwargs)
    if result is NotImplemented:
        raise CannotBuild
    found = tree_map(recorder.node_of, result)
    if vocabulary.is_for_the_engine:
        _keep_bound_sizes(build, node, result)
    return found
