"""A window that slides along one dimension, for convolutions and pooling."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from recexport.backends.native.fuse.definitions.registry import is_fixed, take

aten = torch.ops.aten
_MOST_SLICES = 64  # a larger window is gathered


def for_each(numbers: Sequence[int] | int, count: int) -> list[int]:
    """An option that may be given once for all of `count` dimensions."""
    numbers = [numbers] if isinstance(numbers, int) else list(numbers)
    return numbers * count if len(numbers) == 1 else numbers


def padded(x: Tensor, dim: int, before: Any, after: Any, filler: float) -> Tensor:
    def margin(width: Any) -> list[Tensor]:
        shape = (*x.shape[:dim], width, *x.shape[dim + 1 :])
        return [] if is_fixed(width) and not width else [torch.full((), filler, dtype=x.dtype).expand(shape)]

    parts = [*margin(before), x, *margin(after)]
    return torch.cat(parts, dim) if len(parts) > 1 else x


class Window(NamedTuple):
    """At each of `count` stops it has `size` taps. Tap j of stop i reads `i * stride + j * dilation - padding`."""

    count: Any  # type: ignore[assignment]
    size: Any
    stride: int = 1
    padding: Any = 0
    dilation: int = 1

    @property
    def span(self) -> Any:
        """How many places there are from the first tap of the first stop to the last tap of the last."""
        return (self.count - 1) * self.stride + (self.size - 1) * self.dilation + 1

    def places(self) -> Tensor:
        """[count, size]: where each tap reads. Those in the padding are out of range."""
        taps = torch.arange(self.size) * self.dilation - self.padding
        return taps.add(torch.arange(self.count).unsqueeze(1), alpha=self.stride)

    def pad(self, x: Tensor, dim: int, filler: float) -> Tensor:
        """`x` with all that the taps read beyond its ends."""
        reach = self.span - self.padding
        # With `ceil_mode`, the last stop reads less than a stride beyond the padding.
        after = max(reach - x.shape[dim], 0) if is_fixed(reach, x.shape[dim]) else self.padding + self.stride - 1
        return padded(x, dim, self.padding, after, filler)

    def unfold(self, x: Tensor, dim: int, filler: float = 0) -> Tensor:
        """What the taps read, with [count, size] in the place of `dim`."""
        x = self.pad(x, dim, filler)
        is_dense = is_fixed(self.count, self.size, x.shape[dim]) and self.dilation == 1
        if is_dense and (self.count == 1 or self.stride == self.size):
            return x.narrow(dim, 0, self.count * self.size).unflatten(dim, (self.count, self.size))
        return take(x, dim, self._replace(padding=0).places())


def sliding(lengths: Sequence[Any], sizes: Any, *options: Any, ceil_mode: bool = False) -> list[Window]:
    """The windows over dimensions of these lengths. `options` are torch's stride, padding and dilation."""
    windows = []
    for length, size, stride, padding, dilation in zip(
        lengths, *(for_each(x, len(lengths)) for x in (sizes, *options))
    ):
        last = (length + 2 * padding - dilation * (size - 1) - 1 + (stride - 1) * ceil_mode) // stride
        starts_beyond = ceil_mode and statically_known_true(last * stride >= length + padding)
        windows.append(Window(last if starts_beyond else last + 1, size, stride, padding, dilation))
    return windows


def can_slice(x: Tensor, first: int, windows: Sequence[Window]) -> bool:
    sizes = [window.size for window in windows]
    is_static = is_fixed(*sizes, *x.shape[first : first + len(windows)])
    return is_static and 0 < math.prod(sizes) <= _MOST_SLICES and all(window.count for window in windows)


def slices(x: Tensor, first: int, windows: Sequence[Window], filler: float = 0) -> list[Tensor]:
    """A view for each tap of the windows on the dimensions from `first` on: what it reads at every stop."""
    for dim, window in enumerate(windows, first):
        x = window.pad(x, dim, filler)

    def tap(offsets: Sequence[int]) -> Tensor:
        view = x
        for dim, (offset, (count, _, stride, _, dilation)) in enumerate(zip(offsets, windows), first):
            view = aten.slice.Tensor(view, dim, offset * dilation, offset * dilation + (count - 1) * stride + 1, stride)
        return view

    return [tap(offsets) for offsets in itertools.product(*(range(window.size) for window in windows))]


def unfolded(x: Tensor, first: int, windows: Sequence[Window], filler: float = 0) -> Tensor:
    """What the windows on the dimensions from `first` on read, with [*counts, *sizes] in the place of those."""
    for at, window in enumerate(windows):
        x = window.unfold(x, first + 2 * at, filler)
    stop = first + 2 * len(windows)
    return x.permute(*range(first), *range(first, stop, 2), *range(first + 1, stop, 2), *range(stop, x.dim()))


def overlap_added(taps: Tensor, first: int, windows: Sequence[Window], lengths: Sequence[Any]) -> Tensor:
    """The transpose of `unfolded`: each of [*counts, *sizes] is added to the place that it would be read from."""
    for at, (window, length) in enumerate(zip(windows, lengths)):
        dim, places = first + at, window.places().flatten()
        taps = taps.movedim(first + len(windows), dim + 1).flatten(dim, dim + 1)
        places = torch.where((places >= 0) & (places < length), places, length)  # a spare place takes the padding
        totals = taps.new_zeros(*taps.shape[:dim], length + 1, *taps.shape[dim + 1 :]).index_add(dim, places, taps)
        taps = totals.narrow(dim, 0, length) if is_fixed(length) else totals.index_select(dim, torch.arange(length))
    return taps
