"""Python code that reads the model's own tensors, as in `if self.flags[i]:` or `range(self.depth.item())`.

In a trace those tensors have no values. A read stays symbolic where the model can do with that, so that `update` can
change the tensor. If the capture fails, it is made again with such reads *frozen*: each is computed from the real
tensors, by running the part of the graph that leads to it, and `update` then refuses to change those tensors.
"""

import contextlib
import enum
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import sympy
import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from recexport.capture.errors.diagnosis import locate, paths_of
from recexport.capture.python.frames import stack_at
from recexport.capture.python.reach import TRACED
from recexport.capture.python.state import Attributes
from recexport.capture.sizes.guards import TESTS, required_answer
from recexport.capture.tracing.writes import memory_of, traced_node, written_by
from recexport.internals import expression_of, is_fake, is_from_data, outside_the_trace
from recexport.ir.nodes import aten_name, dtype_of, tensor_of
from recexport.ops.errors import ExportError

Result = TypeVar("Result")
Frozen = dict[Tensor, str]  # the real tensors behind the frozen reads, each with the place of its first read

_CONVERSIONS = ("item", "__int__", "__index__", "__float__", "tolist", "numpy", "__array__")


class Level(enum.IntEnum):
    """Which reads are frozen. Floats come last, since they are the ones that training changes."""

    NOTHING = 0
    FLAGS_AND_INTEGERS = 1
    FLOATS = 2


def _tensors_of(model: object) -> dict[str, Tensor]:
    if not isinstance(model, nn.Module):
        return {}
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def _read_for_its_type(node: fx.Node) -> object:
    """The argument of which a call uses only the type and the device, as `x` in `x.new_ones(3)`, if it has one."""
    name = aten_name(node)
    if name == "type_as" and node.args[0] is not node.args[1]:
        return node.args[1]
    return node.args[0] if name.startswith("new_") else None


def _real(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    """A node's value. One that is read only for its type has none, and an empty tensor stands for it."""
    return values[node] if node in values else torch.empty(0, dtype=dtype_of(node), device=tensor_of(node).device)


class _Reads(TorchFunctionMode):
    """Intercepts the reads of one trace."""

    def __init__(self, freezer: "_Freezer") -> None:
        super().__init__()
        self._freezer = freezer
        self._tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        fakes = {name: fake for name, fake in _tensors_of(freezer.model).items() if name in freezer.real}
        self._weights = {self._node_of(fake): freezer.real[name] for name, fake in fakes.items()}
        self._values: dict[fx.Node, Any] = {}
        self._written: dict[fx.Node, set[StorageWeakRef]] = {}
        self._scanned_to: fx.Node | None = None
        self._read_nodes: set[fx.Node] = set()  # those behind the frozen reads
        self.rebound: list[Tensor] = []  # the real tensors to whose `.data` the model has assigned

    @contextlib.contextmanager
    def later_call(self, attributes: Attributes) -> Iterator[None]:
        earlier = {node for node in self._tracer.graph.nodes if node.op == "call_function"}
        self._read_nodes.clear()
        yield
        if read := memory_of(list(self._read_nodes & earlier)):
            written = {each for node, own in self._writes().items() if node not in earlier for each in own}
            if read & written or any(self._steps([tensor]) is not None for tensor in attributes.new_tensors()):
                raise ExportError("the model's Python code reads a tensor that each call changes")

    def _node_of(self, tensor: Tensor) -> fx.Node | None:
        return traced_node(tensor, self._tracer)

    def _held_by(self, node: fx.Node) -> Any:
        """The real value of a node that is no call, or None if it is an input."""
        is_attribute = node.op == "get_attr"
        return operator.attrgetter(str(node.target))(self._tracer.root) if is_attribute else self._weights.get(node)

    def _is_variable(self, node: fx.Node) -> bool:
        if node.op != "call_function":
            return (held := self._held_by(node)) is None or is_fake(held)
        return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())

    def _writes(self) -> dict[fx.Node, set[StorageWeakRef]]:
        """The calls so far that write in place, and to what. Only nodes that are new since last time are scanned."""
        new = list(itertools.takewhile(lambda node: node is not self._scanned_to, reversed(self._tracer.graph.nodes)))
        self._written |= {node: memory_of(written) for node in new if (written := written_by(node))}
        self._scanned_to = new[0] if new else self._scanned_to
        return self._written

    def _steps(self, tensors: list[Tensor]) -> list[fx.Node] | None:
        """The nodes that decide these tensors' values, writes through views too. None if any is not constant."""
        needed: set[fx.Node] = set()
        waiting = [node for tensor in tensors if (node := self._node_of(tensor)) or is_fake(tensor)]
        while waiting:
            while waiting:
                if (node := waiting.pop()) is None or self._is_variable(node):
                    return None
                needed.add(node)
                waiting += (each for each in {*node.all_input_nodes} - {_read_for_its_type(node)} if each not in needed)
            memory = memory_of(list(needed))
            waiting = [node for node, written in self._writes().items() if node not in needed and memory & written]
        return sorted(needed)

    def _frozen(self, function: Callable[..., Any], given: Any, steps: list[fx.Node]) -> Any:
        """`function` of the real values of the arguments `given`, which `steps` compute."""
        self._read_nodes.update(steps)
        writes = any(map(written_by, steps))
        values: dict[Any, Any] = {} if writes else self._values
        with torch._C.DisableTorchFunction(), outside_the_trace():
            for node in steps:
                if node.op != "call_function":
                    held = self._held_by(node)
                    values[node] = held.clone() if writes and isinstance(held, Tensor) else held
                elif node not in values:
                    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: _real(each, values))
                    values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            args, kwargs = tree_map_only(Tensor, lambda tensor: values.get(self._node_of(tensor), tensor), given)
            result = function(*args, **kwargs)
        held = [*tree_leaves(given), *(self._held_by(node) for node in steps if node.op != "call_function")]
        self._freezer.record([each for each in held if isinstance(each, Tensor) and not is_fake(each)])
        return result

    def _is_frozen_at(self, level: Level) -> bool:
        self._freezer.useful.add(level)
        return level <= self._freezer.level

    def _read(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, tensors = func.__name__, [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        # An `assert` stays in the graph as a check on each call, and so holds for any weights.
        if (steps := self._steps(tensors)) is None or required_answer(sympy.true, name) is not None:
            return func(*args, **kwargs)
        is_float = name in _CONVERSIONS and tensors[0].is_floating_point()
        if not self._is_frozen_at(Level.FLOATS if is_float else Level.FLAGS_AND_INTEGERS):
            result = func(*args, **kwargs)
            # torch itself knows the values of a tensor that is not fake, and of a scalar that comes from one.
            if any(isinstance(each, TRACED) for each in tree_leaves(result)):
                return result
        return self._frozen(func, (args, kwargs), steps)

    def _as_index(self, index: Any) -> Any:
        """A constant scalar index as a number. torch would read it out of this mode's sight."""
        is_scalar = isinstance(index, Tensor) and not index.dim() and index.dtype in (torch.int32, torch.int64)
        if not is_scalar or (steps := self._steps([index])) is None:
            return index
        is_frozen = self._is_frozen_at(Level.FLAGS_AND_INTEGERS)
        return self._frozen(Tensor.item, ((index,), {}), steps) if is_frozen else index

    def _freeze_shape(self, tensor: Tensor) -> None:
        """Fix a size that depends on constants alone, as that of `self.mask.nonzero()` does."""
        if not any(is_from_data(expression_of(size)) for size in tensor.shape):
            return
        if (steps := self._steps([tensor])) is not None and self._is_frozen_at(Level.FLAGS_AND_INTEGERS):
            for size, number in zip(tensor.shape, self._frozen(Tensor.size, ((tensor,), {}), steps)):
                torch._check(size == number)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # a branch of torch.cond
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") in (*TESTS, *_CONVERSIONS):
            return self._read(func, args, kwargs)
        if func is Tensor.__getitem__:
            items = args[1] if type(args[1]) is tuple else None
            args = args[0], self._as_index(args[1]) if items is None else tuple(map(self._as_index, items))
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self.rebound.append(self._weights.get(self._node_of(args[0]), args[0]))
        result = func(*args, **kwargs)
        for tensor in filter(is_fake, result if isinstance(result, tuple) else [result]):
            if not tensor.is_nested:
                self._freeze_shape(tensor)
        return result


class _Freezer:
    """The state of all the traces of one capture."""

    def __init__(self, model: object) -> None:
        self.model, self.real, self._paths = model, _tensors_of(model), paths_of(model)
        self.level = Level.NOTHING
        self.useful: set[Level] = set()  # the levels that would freeze a read that has been seen
        self.frozen: Frozen = {}
        self.reads: _Reads | None = None  # of the current trace

    def record(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor not in self.frozen:
                self.frozen[tensor] = locate(stack_at(sys._getframe()), self._paths) or "the model"

    @contextlib.contextmanager
    def tracing(self, attributes: Attributes) -> Iterator[None]:
        if self.level:  # a flag that each call replaces is state
            attributes.include_weights()
        reads = self.reads = _Reads(self)
        with reads:
            yield
        if where := next((self.frozen[tensor] for tensor in reads.rebound if tensor in self.frozen), None):
            raise ExportError(
                "each call would change a tensor that the model's Python code reads",
                where=where,
                hint="pass the state in as an argument and return the new one, or move the update out of forward",
            )


class _Thread(threading.local):
    freezer: _Freezer | None = None


_thread = _Thread()


def constants_readable(attributes: Attributes) -> contextlib.AbstractContextManager[None]:
    """Around the calls of the model in one trace."""
    return contextlib.nullcontext() if _thread.freezer is None else _thread.freezer.tracing(attributes)


def refusing_tensor_counters(attributes: Attributes) -> contextlib.AbstractContextManager[None]:
    """Around a second call in one trace. Raises if it freezes a tensor that the first left, and leaves another.

    Its value would be right for these two calls only, as in `self.step = self.step + 1; if self.step > 100: ...`.
    """
    reads = _thread.freezer and _thread.freezer.reads
    return reads.later_call(attributes) if reads else contextlib.nullcontext()


def freezing_constants(model: object, capture: Callable[[], Result]) -> tuple[Result, Frozen]:
    """Call `capture` with as few reads frozen as it needs."""
    before, freezer = _thread.freezer, _Freezer(model)
    _thread.freezer = freezer
    try:
        while True:
            try:
                return capture(), freezer.frozen
            except ExportError:
                if not (higher := [level for level in freezer.useful if level > freezer.level]):
                    raise
            freezer.level = min(higher)
    finally:
        _thread.freezer = before
