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
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_leaves

_AUTOGRAD_KEYS = (DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA)


@contextlib.contextmanager
def fake_replaced(operator: Any, fake: Callable[..., Any]) -> Iterator[None]:
    kernels, kernel = singleton.find(operator.name()).fake_impl.kernels, Kernel(fake, fake.__module__)
    kernels.append(kernel)
    try:
        yield
    finally:
        kernels.remove(kernel)


@contextlib.contextmanager
def _traced_as(operator: Any, key: DispatchKey, kernel: Callable[..., Any]) -> Iterator[None]:
    """Only tracers turn on the Python dispatcher, which is what reads these kernels."""
    before = dict(operator.py_kernels)
    operator.py_kernels[key] = kernel
    operator._dispatch_cache.clear()
    try:
        yield
    finally:
        operator.py_kernels.clear()
        operator.py_kernels.update(before)
        operator._dispatch_cache.clear()


def composite_replaced(operator: Any, composite: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    return _traced_as(operator, DispatchKey.CompositeImplicitAutograd, composite)


@contextlib.contextmanager
def kept_whole(operator: Any) -> Iterator[None]:
    """Trace past an autograd kernel in C++, which would fix sizes or call other operators, unless it is needed."""

    def kernel_for(key: DispatchKey) -> Callable[..., Any]:
        def kernel(*args: Any) -> Any:
            needs_grad = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tree_leaves(args))
            if needs_grad and not torch.compiler.is_exporting():
                return operator._op_dk(key, *args)
            with torch._C._AutoDispatchBelowAutograd():
                return operator(*args)

        return kernel

    with contextlib.ExitStack() as undo:
        if not operator._can_decompose():
            for key in _AUTOGRAD_KEYS:
                undo.enter_context(_traced_as(operator, key, kernel_for(key)))
        yield


@contextlib.contextmanager
def symbolic_hint_dropped(operator: Any, name: str) -> Iterator[None]:
    """Call without the optional argument `name` where it is symbolic: its schema says `int`, which fixes the size."""
    position = [argument.name for argument in operator._schema.arguments].index(name)

    def without_hint(call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            rows = args[position] if len(args) > position else kwargs.get(name)
            if not isinstance(rows, torch.SymInt):
                return call(*args, **kwargs)
            result = call(*args[:position], **{key: value for key, value in kwargs.items() if key != name})
            torch._check(tree_leaves(result)[0].shape[0] == rows)
            return result

        return wrapped

    calls = {owner: owner._op for owner in (operator, operator.overloadpacket)}
    for owner, call in calls.items():
        owner._op = without_hint(call)
    try:
        yield
    finally:
        for owner, call in calls.items():
            owner._op = call


def _decompositions_in_force() -> Any:
    mode = proxy_tensor.get_proxy_mode()
    return getattr(mode, "decomposition_table", None) or getattr(proxy_tensor, "CURRENT_DECOMPOSITION_TABLE", {})


@contextlib.contextmanager
def decomposed_early(operator: Any) -> Iterator[None]:
    """Let a table of decompositions reach an operator that mutates, which functionalization would wrap first."""

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (decomposition := _decompositions_in_force().get(func)) is None:
            return mode.__torch_dispatch__(func, types, args, kwargs)
        with mode:
            return decomposition(*args, **kwargs)

    handle = singleton.find(operator.name()).torch_dispatch_rules.register(FunctionalTensorMode, rule)
    try:
        yield
    finally:
        handle.destroy()
