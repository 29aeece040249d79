"""Operators whose definition in torch cannot be inlined: it writes in place, reads strides or asks about sizes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import linear

from recexport.backends.native.fuse.decompose import VOCABULARY, decompose_for_kernels, has_native_types
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.inlining import inlined
from recexport.ir.nodes import arguments
from recexport.ir.patterns import Call, Replacement
from recexport.ir.recurrent import CELLS, Cell

aten = torch.ops.aten
Definition = Callable[..., Any]
# These definitions store each pair or each window, which past these limits costs more than a step in torch.
_MOST_POINTS, _MOST_COMPARED, _MOST_OVERLAP = 256, 8, 4


def _defines(*targets: Any) -> Callable[[Definition], Definition]:
    """Register torch code that takes the operator's arguments, in order. It raises CannotBuild to decline."""

    def register(definition: Definition) -> Definition:
        @decompose_for_kernels.rule(Call(targets, when=has_native_types))
        def replace(build: Builder, node: fx.Node) -> Replacement:
            if node in build.constants:
                return None
            return inlined(build, definition, node, VOCABULARY, tuple(arguments(node).values()))

        return definition

    return register


def _fixed(size: int | torch.SymInt, most: float = math.inf) -> int:
    """Declines unless `size` is fixed, and from 1 to `most`."""
    if not isinstance(size, int) or not 0 < size <= most:
        raise CannotBuild
    return size


def _norm(x: Tensor, p: float, dim: int, keepdim: bool) -> Tensor:
    if p not in (1, 2) or x.dtype != torch.float32 or not x.dim():
        raise CannotBuild
    return x.abs().sum(dim, keepdim) if p == 1 else (x * x).sum(dim, keepdim).sqrt()


@_defines(aten.cosine_similarity.default)
def _cosine_similarity(a: Tensor, b: Tensor, dim: int, eps: float) -> Tensor:
    """Each side is normalized before it is broadcast, except along `dim`, where that changes its norm."""
    if not a.dim() or not b.dim():
        raise CannotBuild
    rank = max(a.dim(), b.dim())
    a, b = (x[(None,) * (rank - x.dim())] for x in (a, b))
    if _fixed(a.shape[dim]) != _fixed(b.shape[dim]):
        a, b = torch.broadcast_tensors(a, b)
    a, b = (x / _norm(x, 2, dim, True).clamp_min(eps) for x in (a, b))
    return (a * b).sum(dim)


@_defines(aten.pairwise_distance.default)
def _pairwise_distance(a: Tensor, b: Tensor, p: float, eps: float, keepdim: bool) -> Tensor:
    return _norm(a - b + eps, p, -1, keepdim)


@_defines(aten.cdist.default, aten._cdist_forward.default)
def _cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    _fixed(b.shape[-2], _MOST_POINTS)
    return _norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1, False)


@_defines(aten.one_hot.default)
def _one_hot(ids: Tensor, count: int) -> Tensor:
    """The scatter refuses a class that is out of range, as torch does."""
    return ids.new_zeros(*ids.shape, _fixed(count)).scatter(-1, ids.unsqueeze(-1), 1)


@_defines(aten.isin.Tensor_Tensor)
def _isin(x: Tensor, wanted: Tensor, assume_unique: bool, invert: bool) -> Tensor:
    if not x.dim() or x.dtype.is_floating_point != wanted.dtype.is_floating_point:
        raise CannotBuild
    if (count := _fixed(wanted.numel())) <= _MOST_COMPARED or x.dtype.is_floating_point:  # a NaN has no place in order
        found = (x.unsqueeze(-1) == wanted.reshape(_fixed(count, _MOST_COMPARED))).any(-1)
    else:
        ordered, x = wanted.reshape(count).long().sort().values, x.long()
        places = torch.searchsorted(ordered, x).clamp_max(count - 1)
        found = ordered.index_select(0, places.flatten()).reshape(x.shape) == x
    return found.logical_not() if invert else found


@_defines(aten.diagonal.default)
def _diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    rows, columns = _fixed(x.shape[first]), _fixed(x.shape[second])
    count = _fixed(min(rows, columns - offset) if offset >= 0 else min(rows + offset, columns))
    start = offset if offset >= 0 else -offset * columns
    flat = x.movedim((first, second), (-2, -1)).flatten(-2)
    return aten.slice.Tensor(flat, -1, start, start + (count - 1) * (columns + 1) + 1, columns + 1)


@_defines(aten.unfold.default)
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.dim():
        raise CannotBuild
    dim, span = dim % x.dim(), _fixed(x.shape[dim]) - _fixed(size, _MOST_OVERLAP * _fixed(step)) + 1
    taps = [aten.slice.Tensor(x, dim, at, at + span, step).unsqueeze(dim) for at in range(size)]
    return torch.cat(taps, dim).movedim(dim, -1)


def _one_step(cell: Cell) -> Definition:
    def step(
        x: Tensor, state: Tensor | list[Tensor], weight: Tensor, own: Tensor, bias: Tensor, own_bias: Tensor
    ) -> Tensor | list[Tensor]:
        states = [state] if isinstance(state, Tensor) else state
        found = cell(linear(x, weight, bias), linear(states[0], own, own_bias), *states)
        return found[0] if isinstance(state, Tensor) else found

    return step


for _target, _cell in zip((aten.gru_cell, aten.lstm_cell, aten.rnn_tanh_cell, aten.rnn_relu_cell), CELLS):
    _defines(_target.default)(_one_step(_cell))
