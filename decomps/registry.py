"""The table of decompositions, and the decorator that fills it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

TABLE: dict[Any, Callable[..., Any]] = {}


def decomposes(*names: str) -> Callable[[Function], Function]:
    """Register the function for each operator, named as "namespace.name". Those that this stack lacks are skipped."""

    def register(function: Function) -> Function:
        for name in names:
            namespace, operator = name.split(".")
            if (packet := getattr(getattr(torch.ops, namespace), operator, None)) is not None:
                TABLE[packet.default] = function
        return function

    return register
