"""NumPy inside a forward. What holds a tensor or a size that varies goes to torch's NumPy, as it does in Dynamo."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from recexport.internals import traced_numpy

_LEGACY_TYPES = ("FloatTensor", "DoubleTensor", "HalfTensor", "LongTensor", "IntTensor", "BoolTensor", "ByteTensor")
FROM_ARRAYS = ("from_numpy", "tensor", "as_tensor", "asarray", *_LEGACY_TYPES)  # torch's functions that take one


class _StandIn:
    """`real`, but for its calls and some attributes."""

    def __init__(self, real: Any, call: Callable[..., Any] | None, attribute: Callable[[str], Any]) -> None:
        self._real, self._call, self._attribute = real, call or real, attribute

    def __getattr__(self, name: str) -> Any:
        return self._attribute(name) or getattr(self._real, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._real)


def _is_traced(*given: object) -> bool:
    return any(isinstance(each, torch.SymInt | torch.SymFloat | traced_numpy().ndarray) for each in tree_leaves(given))


def _numpy_function(name: str) -> _StandIn | None:
    real = getattr(numpy, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        if name in ("ceil", "floor", "trunc") and [*map(type, args)] == [torch.SymFloat] and not kwargs:
            return torch.sym_float(getattr(math, name)(args[0]))  # torch's NumPy would fix the sizes in it
        return (getattr(traced_numpy(), name) if _is_traced(args, kwargs) else real)(*args, **kwargs)

    computes = callable(real) and not isinstance(real, type) and real is not numpy.isscalar
    return _StandIn(real, call, lambda _: None) if computes else None


def _torch_function(name: str) -> _StandIn:
    real = getattr(torch, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not args or not isinstance(args[0], traced_numpy().ndarray):
            return real(*args, **kwargs)
        dtype = getattr(real, "dtype", kwargs.get("dtype"))
        return args[0].tensor.to(device=kwargs.get("device"), dtype=dtype, copy=name not in ("from_numpy", "as_tensor"))

    return _StandIn(real, call, lambda _: None)


def stand_in(module: Any) -> Any:
    """For NumPy or torch."""
    if module is not numpy and module is not torch:
        return module
    return _StandIn(module, None, _numpy_function if module is numpy else _torch_function)


def _with_an_array(name: str) -> Callable[[Tensor, Any], Any]:
    """Eager lets NumPy compute `tensor * array`, by its rules for types."""

    def method(tensor: Tensor, other: Any) -> Any:
        if not isinstance(other, numpy.ndarray | traced_numpy().ndarray):
            return getattr(Tensor, f"__{name}__")(tensor, other)
        return getattr(operator, name)(traced_numpy().ndarray(tensor), traced_numpy().asarray(other)).tensor

    return method


TENSOR_METHODS: dict[str, object] = {
    "numpy": lambda tensor, force=False: traced_numpy().ndarray(tensor),
    **{f"__{name}__": _with_an_array(name) for name in ("add", "sub", "mul", "truediv")},
}
