"""The two tables of operators, and the decorators that fill them."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

TRANSLATIONS: dict[Any, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def _registering(table: dict[Any, Callable[..., Any]], targets: tuple[Any, ...]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(targets, function))
        return function

    return register


def translates(*targets: Any) -> Callable[[Function], Function]:
    """Register a function that adds ONNX's nodes for these overloads, or for all of an operator's that fit it.

    It takes the builder, and then the operator's arguments less `dtype`, `device` and the like. Its result is cast to
    the type that torch gives. If it returns NotImplemented, the operator is decomposed.
    """
    return _registering(TRANSLATIONS, targets)


def decomposes(*targets: Any) -> Callable[[Function], Function]:
    """Register a function that writes these overloads in torch's other operators, ahead of torch's own."""
    return _registering(DECOMPOSITIONS, targets)
