"""Max and average pooling, plain and adaptive. Each pools one dimension after another."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import along, defines, in_float32, is_fixed, take
from recexport.backends.native.fuse.definitions.windows import Window, can_slice, for_each, padded, slices, sliding

aten = torch.ops.aten
_MOST_FOLDED = 8  # the taps of a larger window are reduced together, and not one by one


class _Adaptive(NamedTuple):
    """Stop i of `count` reads from `floor(i * length / count)` to `ceil((i + 1) * length / count)`."""

    count: Any  # type: ignore[assignment]
    length: Any

    def places(self) -> Tensor:
        """As a `Window`'s. The spare taps of a short stop are out of range."""
        stops = torch.arange(self.count)[:, None]
        places = stops * self.length // self.count + torch.arange((self.length + self.count - 1) // self.count + 1)
        return torch.where(places * self.count < (stops + 1) * self.length, places, -1)

    def unfold(self, x: Tensor, dim: int, filler: float) -> Tensor:
        places = self.places()
        is_spare = (places < 0).reshape(*places.shape, *[1] * (x.dim() - dim - 1))
        return take(x, dim, places.clamp_min(0)).masked_fill(is_spare, filler)


_Windows = Sequence[Window | _Adaptive]


def _adaptive(x: Tensor, counts: Sequence[Any]) -> _Windows:
    return [
        Window(count, length // count, length // count)
        if is_fixed(count, length) and count and length % count == 0
        else _Adaptive(count, length)
        for count, length in zip(counts, x.shape[-len(counts) :])
    ]


def _pooled(x: Tensor, windows: _Windows, filler: float, reduce: Callable[..., Tensor], fold: Any) -> Tensor:
    for dim, window in enumerate(windows, x.dim() - len(windows)):
        if isinstance(window, _Adaptive) and is_fixed(window.count) and window.count == 1:
            x = reduce(x, dim, True)
        elif isinstance(window, Window) and can_slice(x, dim, [window]) and window.size <= _MOST_FOLDED:
            x = functools.reduce(fold, slices(x, dim, [window], filler))
        else:
            x = reduce(window.unfold(x, dim, filler), dim + 1)
    return x


def _least(x: Tensor) -> float:
    return -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min


def _max_pool(x: Tensor, windows: _Windows) -> Tensor:
    return _pooled(x, windows, _least(x), torch.amax, torch.maximum)


def _max_pool_with_indices(x: Tensor, windows: _Windows) -> tuple[Tensor, Tensor]:
    """An index counts through the pooled dimensions. It is that of the last NaN, or else of the first maximum."""
    rank, lengths = len(windows), x.shape[-len(windows) :]
    flat, padding, places = x.flatten(-rank), math.prod(lengths), None  # padding reads one more element, at the end
    for dim, (window, length) in enumerate(zip(windows, lengths)):
        own = window.places()
        own = own.masked_fill(own != own.clamp(0, length - 1), padding)
        own = own.reshape(own.shape[0], *[1] * (rank - 1), own.shape[1], *[1] * (rank - dim - 1))
        places = own if places is None else own.add(places, alpha=length).clamp_max(padding)
    assert places is not None
    taps = take(padded(flat, flat.dim() - 1, 0, 1, _least(x)), -1, places := places.flatten(rank))
    best = taps.amax(-1, keepdim=True)
    indices = torch.where(taps == best, places, padding).amin(-1)
    if x.is_floating_point():
        last_nan = torch.where(taps != taps, places, -1).amax(-1)
        indices = torch.where(last_nan < 0, indices, last_nan)
    return best.squeeze(-1), indices


def _average_pool(x: Tensor, windows: _Windows, margins: Sequence[int], divisor: Any = None) -> Tensor:
    """A tap counts if it reads at most its dimension's margin beyond the ends."""
    if divisor is None:
        divisor = 1
        for dim, (window, margin) in enumerate(zip(windows, margins), x.dim() - len(windows)):
            places = window.places()
            divisor = divisor * along(((places >= -margin) & (places < x.shape[dim] + margin)).sum(1), dim, x.dim())
        divisor = divisor.to(x.dtype)
    totals = _pooled(x, windows, 0, torch.sum, torch.add)
    return totals / divisor if x.is_floating_point() else totals.div(divisor, rounding_mode="trunc")


def _define(rank: int) -> None:
    def windows_of(x: Tensor, sizes: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> _Windows:
        return sliding(x.shape[-rank:], sizes, stride or sizes, padding, dilation, ceil_mode=ceil_mode)

    @defines(getattr(aten, f"max_pool{rank}d").default)
    def _max(x: Tensor, *options: Any) -> Tensor:
        return _max_pool(x, windows_of(x, *options))

    @defines(getattr(aten, f"max_pool{rank}d_with_indices").default)
    def _max_with_indices(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        return _max_pool_with_indices(x, windows_of(x, *options))

    @defines(getattr(aten, f"avg_pool{rank}d").default)
    @in_float32
    def _average(x: Tensor, sizes: Any, stride: Any, padding: Any, ceil_mode: bool, *counting: Any) -> Tensor:
        counts_padding, *divisor = counting
        margins = for_each(padding if counts_padding else 0, rank)
        return _average_pool(x, windows_of(x, sizes, stride, padding, 1, ceil_mode), margins, *divisor)


for _rank in (1, 2, 3):
    _define(_rank)


@defines(aten.adaptive_max_pool1d.default, aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(x: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    """Models seldom read the indices, and the values alone need no gather."""
    return _max_pool(x, windows := _adaptive(x, counts)), _max_pool_with_indices(x, windows)[1]


@defines(aten.adaptive_avg_pool1d.default, aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
@in_float32
def _adaptive_average_pool(x: Tensor, counts: list[int]) -> Tensor:
    if is_fixed(*counts) and set(counts) == {1}:
        return x.mean(list(range(-len(counts), 0)), keepdim=True)
    return _average_pool(x, _adaptive(x, counts), [0] * len(counts))
