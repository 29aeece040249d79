"""The model's calls of torch's functions while it is exported: a few are changed, and the current one is known."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from recexport.capture.conversions import Listed
from recexport.capture.modules.recurrent import Pieces
from recexport.internals import below_autograd, expression_of, hint_of
from recexport.ir.recurrent import RECURRENT

_RECURRENT = {operator.overloadpacket.__name__: operator for operator in RECURRENT}


class Interception(TorchFunctionMode):
    def __init__(self, on_squeeze: Callable[[sympy.Basic], None], lists_lazily: bool) -> None:
        """`on_squeeze` hears of each varying size that a `squeeze` takes not to be 1."""
        super().__init__()
        self.function: str | None = None
        self._on_squeeze, self._lists_lazily = on_squeeze, lists_lazily

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a branch of torch.cond
            return func(*args, **(kwargs or {}))
        name = self.function = getattr(func, "__name__", "")
        try:
            if name in ("squeeze", "squeeze_"):
                return self._squeeze(func, *args, **(kwargs or {}))
            if name in _RECURRENT and not isinstance(args[3], Sequence):
                with below_autograd():  # so that it stays whole, and is not run step by step
                    return _RECURRENT[name](*args)
            if name == "tolist" and self._lists_lazily and args[0].dim() == 1:
                return func(*args) if isinstance(expression_of(args[0].shape[0]), int) else Listed(args[0])
            if name == "split" and isinstance(args[1], Listed) and not (kwargs or {}).get("dim") and not any(args[2:]):
                return Pieces(args[0], args[1].tensor)
            return func(*args, **(kwargs or {}))
        finally:
            self.function = None

    def _squeeze(self, func: Any, input: Tensor, *dims: Any, **keywords: Any) -> Tensor:
        """Name the dimensions that go, so that no route's rank depends on a size."""
        asked = tree_leaves((dims, keywords)) or range(input.dim())
        sizes = [input.shape[dim] for dim in asked] if input.dim() else []
        if all(isinstance(expression_of(size), int) for size in sizes) or any(hint_of(size) is None for size in sizes):
            return func(input, *dims, **keywords)
        for size in map(expression_of, sizes):
            if not isinstance(size, int):
                self._on_squeeze(sympy.Ne(size, 1))
        return func(input, [dim for dim, size in zip(asked, sizes) if expression_of(size) == 1])
