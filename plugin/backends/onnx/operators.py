"""Operators that torch's exporter lacks, or translates wrongly for empty tensors and large integers, or slowly."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset18
from torch import Tensor

aten = torch.ops.aten
op: Any = opset18  # its annotations admit no Python lists
_LONGEST_SEARCH = 2**32

# In torch's operators, before the exporter sees the graph. One that returns NotImplemented stays as it is.
REWRITES: dict[Any, Callable[..., Any]] = {}
# In ONNX's.
TRANSLATIONS: dict[Any, Callable[..., Any]] = {}


def _entry(table: dict[Any, Any], *targets: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        table.update(dict.fromkeys(targets, function))
        return function

    return register


def _is_integer(*operands: Any) -> bool:
    return not any(isinstance(x, float) or (isinstance(x, Tensor) and x.is_floating_point()) for x in operands)


@_entry(REWRITES, aten.searchsorted.Tensor)
def _searchsorted(
    ordered: Tensor,
    sought: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Tensor:
    """A binary search, unrolled."""
    ordered, size = ordered if sorter is None else ordered.gather(-1, sorter), ordered.shape[-1]
    ordered = torch.nn.functional.pad(ordered, (1, 0))  # element i is the last of the first i
    flat = sought.flatten() if ordered.dim() == 1 else sought
    before = torch.zeros_like(flat, dtype=torch.int64)
    for bit in reversed(range((size if isinstance(size, int) else _LONGEST_SEARCH - 1).bit_length())):
        probe = before + 2**bit
        found = ordered.gather(-1, probe.clamp(max=size))
        stops = found > flat if right or side == "right" else found >= flat
        before = before + (~stops & (probe <= size)).long() * 2**bit
    return before.view(sought.shape).to(torch.int32 if out_int32 else torch.int64)


@_entry(REWRITES, aten.bucketize.Tensor)
def _bucketize(sought: Tensor, boundaries: Tensor, **options: bool) -> Tensor:
    return _searchsorted(boundaries, sought, **options)


@_entry(REWRITES, aten.isin.Tensor_Tensor)
def _isin(sought: Tensor, among: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    ordered = among.flatten().sort()[0]
    at = _searchsorted(ordered, sought)
    found = (torch.nn.functional.pad(ordered, (0, 1))[at] == sought) & (at < ordered.shape[0])
    return ~found if invert else found


@_entry(REWRITES, aten.div.Tensor_mode, aten.div.Scalar_mode)
def _rounded_division(dividend: Tensor, divisor: Any, *, rounding_mode: str | None) -> Any:
    """The exporter divides integers as float32."""
    if rounding_mode is None or not _is_integer(dividend, divisor):
        return NotImplemented
    quotient = torch.floor_divide(dividend, divisor)
    if rounding_mode == "floor":
        return quotient
    return quotient + ((quotient < 0) & (quotient * divisor != dividend)).to(quotient.dtype)


@_entry(REWRITES, aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(dividend: Tensor, divisor: Any) -> Any:
    if not _is_integer(dividend, divisor):
        return NotImplemented
    return dividend - _rounded_division(dividend, divisor, rounding_mode="trunc") * divisor


@_entry(REWRITES, aten.__lshift__.Tensor)
def _left_shift(bits: Tensor, by: Tensor) -> Tensor:
    return torch.bitwise_left_shift(bits, by)


@_entry(REWRITES, aten.__rshift__.Tensor)
def _right_shift(bits: Tensor, by: Tensor) -> Tensor:
    return torch.bitwise_right_shift(bits, by)


@_entry(REWRITES, aten.sum.default, aten.sum.dim_IntList)
def _sum(terms: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """ONNX Runtime adds integers as doubles, but for a running sum."""
    if not _is_integer(terms) or (dtype is not None and dtype.is_floating_point):
        return NotImplemented
    total = terms.long()
    for dim in sorted({dim % terms.dim() for dim in dims or range(terms.dim())} if terms.dim() else (), reverse=True):
        total = torch.nn.functional.pad(total, (0, 0) * (total.dim() - 1 - dim) + (1, 0)).cumsum(dim).select(dim, -1)
        total = total.unsqueeze(dim) if keepdim else total
    return total.to(dtype or torch.int64, copy=True)


@_entry(REWRITES, aten.where.self)
def _where(condition: Tensor, then: Tensor, otherwise: Tensor) -> Any:
    if torch.result_type(then, otherwise) != torch.bool:
        return NotImplemented
    return (condition & then) | (~condition & otherwise)


@_entry(REWRITES, aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(tensor: Tensor, mask: Tensor, filling: Any) -> Any:
    return torch.masked_fill(tensor.byte(), mask, filling).bool() if tensor.dtype == torch.bool else NotImplemented


@_entry(REWRITES, aten.flatten.using_ints)
def _flatten(tensor: Tensor, start: int = 0, end: int = -1) -> Tensor:
    sizes = list(tensor.shape) or [1]
    start, end = start % len(sizes), end % len(sizes) + 1
    return tensor.reshape(*sizes[:start], math.prod(sizes[start:end]), *sizes[end:])


@_entry(TRANSLATIONS, aten.reshape.default)
def _reshape(tensor: Any, shape: Sequence[Any]) -> Any:
    sizes = [op.Constant(value_ints=[size]) if isinstance(size, int) else op.Reshape(size, [1]) for size in shape]
    return op.Reshape(tensor, op.Concat(*sizes, axis=0), allowzero=1) if sizes else op.Squeeze(tensor)


@_entry(TRANSLATIONS, aten.index_select.default)
def _index_select(tensor: Any, dim: int, index: Any) -> Any:
    if len(tensor.shape) == 0:
        return op.Identity(tensor)
    index = index if len(index.shape) == 1 else op.Reshape(index, [1])
    # Gather makes a call for each element.
    return op.GatherElements(tensor, index) if len(tensor.shape) == 1 else op.Gather(tensor, index, axis=dim)


def _logical_reduction(name: str) -> Callable[..., Any]:
    """As bytes, whose least value is false: the result for no elements is then right too."""

    def reduce(tensor: Any, dim: Any = None, keepdim: bool = False) -> Any:
        flags = op.Cast(op.Cast(tensor, to=TensorProto.BOOL), to=TensorProto.UINT8)
        if len(tensor.shape) and dim != []:
            axes = None if dim is None else op.Constant(value_ints=[at % len(tensor.shape) for at in _listed(dim)])
            flags = getattr(op, name)(flags, axes, keepdims=int(keepdim))
        return op.Cast(flags, to=TensorProto.BOOL)

    return reduce


def _listed(dim: int | Sequence[int]) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim


_entry(TRANSLATIONS, aten.all.default, aten.all.dim, aten.all.dims)(_logical_reduction("ReduceMin"))
_entry(TRANSLATIONS, aten.any.default, aten.any.dim, aten.any.dims)(_logical_reduction("ReduceMax"))


@_entry(TRANSLATIONS, operator.floordiv)
def _floor_division(dividend: Any, divisor: Any) -> Any:
    return op.Div(op.Sub(dividend, op.Mod(dividend, divisor)), divisor)
