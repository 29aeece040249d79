"""Padding with a tensor's own values: each place of the result reads one place of the input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines, is_fixed

aten = torch.ops.aten


def _reflect(places: Tensor, length: Any, before: Any, after: Any) -> Tensor:
    return length - 1 - (length - 1 - places.abs()).abs()


def _replicate(places: Tensor, length: Any, before: Any, after: Any) -> Tensor:
    return places.clamp(0, length - 1)


def _circular(places: Tensor, length: Any, before: Any, after: Any) -> Tensor:
    """A negative width crops the input before it wraps."""
    first, stop = torch.sym_max(-before, 0), length - torch.sym_max(-after, 0)
    return (places - first) % (stop - first) + first


_MODES: dict[str, Callable[..., Tensor]] = {"reflect": _reflect, "replicate": _replicate, "circular": _circular}


@defines(aten.pad.default, when=lambda x, widths, mode, value: mode in _MODES)
def _pad(x: Tensor, widths: list[Any], mode: str, value: float | None = None) -> Tensor:
    for dim, before, after in zip(reversed(range(x.dim())), widths[::2], widths[1::2]):
        if not is_fixed(before, after) or before or after:
            places = torch.arange(x.shape[dim] + before + after) - before
            x = x.index_select(dim, _MODES[mode](places, x.shape[dim], before, after))
    return x


@defines(aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default)
def _reflection_pad(x: Tensor, widths: list[Any]) -> Tensor:
    return _pad(x, widths, "reflect")


@defines(aten.replication_pad1d.default, aten.replication_pad2d.default, aten.replication_pad3d.default)
def _replication_pad(x: Tensor, widths: list[Any]) -> Tensor:
    return _pad(x, widths, "replicate")
