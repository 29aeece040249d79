"""Intercepts the model's calls of torch's functions during export, to rewrite a few and to know which is running."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from recexport.capture.modules.quantized import POOLS, pool_safely
from recexport.capture.modules.recurrent import Pieces
from recexport.capture.python.conversions import Listed
from recexport.capture.python.watch import unwatched
from recexport.capture.sizes.any_size import for_any_size
from recexport.capture.sizes.squeezes import Squeezes
from recexport.internals import below_autograd, expression_of, hint_of, is_fake, outside_the_trace
from recexport.ir.recurrent import RECURRENT

_RECURRENT = {operator.overloadpacket.__name__: operator for operator in RECURRENT}


def _position(bound: Any, size: Any) -> Any:
    """A slice's bound of unknown sign, such as one from the data or the `-k` of `x[-k:]`, as a position from 0."""
    bound = bound.item() if is_fake(bound) else bound
    if not isinstance(bound, torch.SymInt) or statically_known_true(bound >= 0) or statically_known_true(bound < 0):
        return bound
    if hint_of(bound) is not None:  # it is computed from the inputs' sizes, and so is the position
        is_negative = torch.sym_min(1, -bound if statically_known_true(bound <= 0) else torch.sym_max(-bound, 0))
        return torch.sym_max(bound + size * is_negative, 0)
    held = torch.scalar_tensor(bound, dtype=torch.int64)
    position = torch.where(held < 0, held + size, held).clamp(0, size).item()
    torch._check(position >= 0)
    torch._check(position <= size)
    return position


def _is_mask(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.bool


def _first_dims(tensor: Tensor, items: Sequence[Any]) -> Iterator[int]:
    """The dimension of `tensor` at which each item of an index starts."""
    widths = [x.dim() if _is_mask(x) else int(x is not None and x is not ...) for x in items]
    widths = [tensor.dim() - sum(widths) if x is ... else width for x, width in zip(items, widths)]
    return itertools.accumulate(widths, initial=0)


def _with_counted_masks(tensor: Tensor, index: Any) -> Any:
    """`index`, with positions for its masks if it has another count from the data, as `x[a > 0, ids[a > 0]]` has.

    torch would equate the two counts inside the operator, and then miss the one that it had just made.
    """
    items = index if isinstance(index, tuple) else ()
    counted = [x for x in items if is_fake(x) and (_is_mask(x) or any(hint_of(size) is None for size in x.shape))]
    if len(counted) < 2:
        return index
    found: list[Any] = []
    for item, dim in zip(items, _first_dims(tensor, items)):
        if not (is_fake(item) and _is_mask(item) and item.dim()):
            found.append(item)
            continue
        for at, size in enumerate(item.shape):
            torch._check_index(size == tensor.shape[dim + at], lambda: "the mask's shape is not that of the tensor")
        found += item.nonzero().unbind(1)
    return tuple(found)


def _with_known_slices(tensor: Tensor, index: Any) -> Any:
    """`index`, with slices that start and stop at positions.

    For a bound of unknown sign torch invents a size, which a second trace of the graph cannot find again.
    """
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(
        isinstance(x, slice) and any(isinstance(n, torch.SymInt | Tensor) for n in (x.start, x.stop)) for x in items
    ):
        return index
    for at, (item, dim) in enumerate(zip(items, _first_dims(tensor, items))):
        if isinstance(item, slice):
            start, stop = (_position(bound, tensor.shape[dim]) for bound in (item.start, item.stop))
            items[at] = slice(start, stop, item.step)
    return tuple(items)


class Interception(TorchFunctionMode):
    def __init__(
        self,
        on_squeeze: Callable[[sympy.Basic], None],
        on_slice: Callable[[sympy.Basic], None],
        where: Callable[[], str | None],
    ) -> None:
        """`on_squeeze` is called with `size != 1`, for each size of the inputs that a `squeeze` keeps.

        `on_slice` is called with each slice's length that is 1 in this trace but is not a constant, as in `x[-1:]`.
        `where` gives the model's current line.
        """
        super().__init__()
        self.function: str | None = None
        self.count = 0  # of the calls so far
        self.failed: set[int] = set()  # those that raised, by that count
        self.squeezes = Squeezes(on_squeeze, where)
        self._on_slice = on_slice

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a branch of torch.cond
            return func(*args, **(kwargs or {}))
        self.count += 1
        self.squeezes.notice(func, args)
        with unwatched():
            return self._call(func, args, kwargs)

    def _call(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        name = self.function = getattr(func, "__name__", "")
        try:
            if name in ("squeeze", "squeeze_"):
                return self.squeezes.call(func, *args, **(kwargs or {}))
            if (result := for_any_size(func, args, kwargs or {})) is not None:
                return result
            if func in POOLS:
                return pool_safely(func, *args, **(kwargs or {}))
            if func == Tensor.data.__get__:  # type: ignore[attr-defined]
                return args[0].detach()  # the trace would lose sight of it
            if name in _RECURRENT and not isinstance(args[3], Sequence):
                with below_autograd():  # so that it stays whole, and is not run step by step
                    return _RECURRENT[name](*args)
            if name in ("__getitem__", "__setitem__"):
                args = (args[0], _with_counted_masks(args[0], _with_known_slices(args[0], args[1])), *args[2:])
            if name in ("numpy", "__array__") and not is_fake(args[0]):
                with outside_the_trace():
                    return func(*args, **(kwargs or {}))
            if name == "split" and isinstance(args[1], Listed) and not (kwargs or {}).get("dim") and not any(args[2:]):
                return Pieces(args[0], args[1].tensor)
            result = func(*args, **(kwargs or {}))
            if isinstance(func, HigherOrderOperator):
                self.squeezes.rewrite_bodies(func)
            for size in result.shape if name == "__getitem__" and is_fake(result) else ():
                if hint_of(size) == 1 and not isinstance(length := expression_of(size), int):
                    self._on_slice(length)
            return result
        except Exception:
            self.failed.add(self.count)
            raise
        finally:
            self.function = None
