"""Changing how torch traces an operator that is not ours, for the length of a `with`.

`torch.library` has no way to: it refuses fakes for operators tied to another module, and its kernels reach eager
calls. So this is the one place that knows torch's private registries.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._library.simple_registry import singleton
from torch._library.utils import Kernel
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_leaves

_AUTOGRAD_KEYS = (DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA)


@contextlib.contextmanager
def fake_replaced(operator: OpOverload, fake: Callable[..., object]) -> Iterator[None]:
    kernels, kernel = singleton.find(operator.name()).fake_impl.kernels, Kernel(fake, fake.__module__)
    kernels.append(kernel)
    try:
        yield
    finally:
        kernels.remove(kernel)


@contextlib.contextmanager
def _traced_as(operator: OpOverload, key: DispatchKey, kernel: Callable[..., object]) -> Iterator[None]:
    """Give an operator a kernel for the Python dispatcher, which only tracers turn on."""
    before = dict(operator.py_kernels)
    operator.py_kernels[key] = kernel
    operator._dispatch_cache.clear()
    try:
        yield
    finally:
        operator.py_kernels.clear()
        operator.py_kernels.update(before)
        operator._dispatch_cache.clear()


@contextlib.contextmanager
def kept_whole(operator: OpOverload) -> Iterator[None]:
    """Trace an operator as one node. Its C++ autograd kernel would fix sizes, and so runs only for gradients."""

    def kernel_for(key: DispatchKey) -> Callable[..., object]:
        # If the key has no kernel of its own, the dispatcher would run the fallback, and not the Autograd kernel.
        own = next((each for each in (key, DispatchKey.Autograd) if operator.has_kernel_for_dispatch_key(each)), key)

        def kernel(*args: object) -> object:
            needs_grad = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tree_leaves(args))
            if needs_grad and not torch.compiler.is_exporting():
                return operator._op_dk(own, *args)
            with torch._C._AutoDispatchBelowAutograd():
                return operator(*args)

        return kernel

    with contextlib.ExitStack() as undo:
        if not operator._can_decompose():
            for key in _AUTOGRAD_KEYS:
                undo.enter_context(_traced_as(operator, key, kernel_for(key)))
        yield


class _WithoutHint:
    def __init__(self, call: Callable[..., object], name: str, position: int) -> None:
        self.call, self.name, self.position = call, name, position

    def __hash__(self) -> int:
        return hash(self.call)  # the operator's hash is this one, and must not change

    def __getattr__(self, attribute: str) -> object:
        return getattr(self.call, attribute)

    def __call__(self, *args: object, **kwargs: object) -> object:
        rows = args[self.position] if len(args) > self.position else kwargs.get(self.name)
        if not isinstance(rows, torch.SymInt):
            return self.call(*args, **kwargs)
        kwargs.pop(self.name, None)
        result = self.call(*args[: self.position], **kwargs)
        torch._check(tree_leaves(result)[0].shape[0] == rows)
        return result


@contextlib.contextmanager
def symbolic_hint_dropped(operator: OpOverload, name: str) -> Iterator[None]:
    """Omit the last argument, a row count, where it is symbolic: its schema says `int`, which would fix the size."""
    position = [argument.name for argument in operator._schema.arguments].index(name)
    calls = {owner: owner._op for owner in (operator, operator.overloadpacket)}
    for owner, call in calls.items():
        owner._op = _WithoutHint(call, name, position)
    try:
        yield
    finally:
        for owner, call in calls.items():
            owner._op = call


def _decompositions_in_force() -> dict[OpOverload, Callable[..., object]]:
    mode = proxy_tensor.get_proxy_mode()
    return getattr(mode, "decomposition_table", None) or getattr(proxy_tensor, "CURRENT_DECOMPOSITION_TABLE", {})


@contextlib.contextmanager
def decomposed_early(operator: OpOverload) -> Iterator[None]:
    """Let a table of decompositions reach an operator that mutates, which functionalization would wrap first."""

    def rule(
        mode: FunctionalTensorMode,
        func: OpOverload,
        types: tuple[type, ...],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        if (decomposition := _decompositions_in_force().get(func)) is None:
            return mode.__torch_dispatch__(func, types, args, kwargs)
        with mode:
            return decomposition(*args, **kwargs)

    handle = singleton.find(operator.name()).torch_dispatch_rules.register(FunctionalTensorMode, rule)
    try:
        yield
    finally:
        handle.destroy()


@contextlib.contextmanager
def data_traced() -> Iterator[None]:
    """Trace `tensor.data` as `detach()`. Export in torch 2.11 loses track of it, and takes it for a fake constant."""
    stock: Any = torch.Tensor.data

    def data(tensor: FakeTensor) -> torch.Tensor:
        return stock.__get__(tensor) if proxy_tensor.get_proxy_mode() is None else tensor.detach()

    FakeTensor.data = property(data, stock.__set__)  # type: ignore[assignment]
    try:
        yield
    finally:
        del FakeTensor.data
