"""The table of decompositions, and the decorator that fills it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload

Function = TypeVar("Function", bound=Callable[..., Any])

Decompositions = dict[OpOverload, Callable[..., Any]]

TABLE: Decompositions = {}


def decomposes(*names: str) -> Callable[[Function], Function]:
    """Register the function for each operator, named as "namespace.name". Those that this stack lacks are skipped."""

    def register(function: Function) -> Function:
        for name in names:
            namespace, operator = name.split(".")
            if (packet := getattr(getattr(torch.ops, namespace), operator, None)) is not None:
                TABLE[packet.default] = function
        return function

    return register
