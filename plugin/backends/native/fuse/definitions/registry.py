"""The table of definitions, and the helpers that every family uses."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from recexport.ir.builder import CannotBuild
from recexport.ir.inlining import Definition
from recexport.ir.nodes import parameters_of

Function = TypeVar("Function", bound=Definition)
# For operators whose kernels work only inside regions, where a call is outside any. Each has its own parameters.
LAST_RESORTS: dict[OpOverload, Definition] = {}
_DEFINITIONS: dict[OpOverload, list[tuple[Definition, Callable[..., object] | None]]] = defaultdict(list)


def defines(*targets: OpOverload, when: Callable[..., object] | None = None) -> Callable[[Function], Function]:
    """Register torch code that computes these operators. It gets all their arguments by position, with defaults.

    It may call any operator, and a size that varies is a SymInt: compute with it, but do not branch on it.
    It declines by raising `CannotBuild`, and the next definition or the operator's own kernel is then used.
    `when` takes the same arguments, and picks the calls that it is for, such as those that a kernel cannot take.
    """

    def register(definition: Function) -> Function:
        for target in targets:
            _DEFINITIONS[target].append((definition, when))
        return definition

    return register


def last_resort(target: OpOverload) -> Callable[[Function], Function]:
    return lambda definition: LAST_RESORTS.setdefault(target, definition)  # type: ignore[return-value]


def own_definitions(target: OpOverload, args: Any, kwargs: Any) -> list[Definition]:
    """The definitions for a call, as functions of its `args` and `kwargs`."""

    def by_position(function: Definition, *args: Any, **kwargs: Any) -> Any:
        parameters = parameters_of(target)
        return function(*(parameters | dict(zip(parameters, args)) | kwargs).values())

    return [
        functools.partial(by_position, definition)
        for definition, when in _DEFINITIONS.get(target, ())
        if when is None or by_position(when, *args, **kwargs)
    ]


def in_float32(definition: Definition) -> Definition:
    """Compute 16-bit floats in float32 and round once, as torch's kernels do. The first tensor decides."""

    def cast(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
        return tree_map_only(Tensor, lambda x: x.to(new) if x.dtype == old else x, values)

    @functools.wraps(definition)
    def widened(*args: Any, **kwargs: Any) -> Any:
        dtype = next(each.dtype for each in tree_leaves(args) if isinstance(each, Tensor))
        if dtype not in (torch.float16, torch.bfloat16):
            return definition(*args, **kwargs)
        args, kwargs = cast((args, kwargs), dtype, torch.float32)
        return cast(definition(*args, **kwargs), torch.float32, dtype)

    return widened


def is_fixed(*sizes: int | torch.SymInt) -> bool:
    return all(isinstance(size, int) for size in sizes)


def fixed(size: int | torch.SymInt, most: float = math.inf) -> int:
    """Declines unless `size` is fixed, and at most `most`."""
    if not isinstance(size, int) or size > most:
        raise CannotBuild
    return size


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along `dim` of a tensor of this rank."""
    return vector.reshape(vector.shape[0], *[1] * (rank - dim % rank - 1))


def take(x: Tensor, dim: int, places: Tensor) -> Tensor:
    """`index_select` by a tensor of any shape, whose dimensions take the place of `dim`."""
    dim %= x.dim()
    return x.index_select(dim, places.reshape(places.numel())).reshape(
        *x.shape[:dim], *places.shape, *x.shape[dim + 1 :]
    )
