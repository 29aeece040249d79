"""Arithmetic, comparisons and logic, which are exact in int64; and sums and extremes of integers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from recexport.backends.native.tensorwise.writer import NoKernel, Strided, Writer, computes
from recexport.ir.nodes import argument, dtype_of, is_tensor, operand, rank_of, shape_of, value
from recexport.ir.source import locate_node
from recexport.ops.checks import BAD_BATCH

aten = torch.ops.aten
_DOMAINS = (torch.bool, torch.int32, torch.int64, torch.float32)
_OVERLOADS = ("default", "Tensor", "Scalar", "self", "ScalarSelf", "ScalarOther", "Tensor_mode", "Scalar_mode")
_OF_INTEGERS = ("floor_div", "trunc_div", "remainder", "and", "or", "xor")


class Call(NamedTuple):
    function: str
    operands: tuple[Any, ...]  # calls, nodes and numbers


def _call(function: str, *operands: object) -> Call:
    return Call(function, operands)


def _common_type(node: fx.Node) -> torch.dtype:
    """The type in which torch compares the node's two operands."""

    def like(each: object) -> Any:
        if is_tensor(each):
            return torch.empty([1] * min(rank_of(each), 1), dtype=dtype_of(each), device="meta")
        return 0 if isinstance(value(each), torch.SymInt) else 0.0 if isinstance(each, fx.Node) else each

    return torch.result_type(like(node.args[0]), like(node.args[1]))


def _evaluate(writer: Writer, formula: Any, domain: torch.dtype, node: fx.Node, dtype: torch.dtype) -> Strided:
    if not isinstance(formula, Call):
        view = writer.view(formula, domain)
        # An integer is read in int64, so one that torch would narrow must be narrowed first.
        is_narrowed = domain != torch.float32 and torch.promote_types(view.dtype, domain) != domain
        return writer.cast(view, domain) if is_narrowed else view
    if formula.function in _OF_INTEGERS and domain == torch.float32:
        raise NoKernel("it rounds floats")
    views = [_evaluate(writer, each, domain, node, domain) for each in formula.operands]
    return writer.map(formula.function.removeprefix("trunc_"), domain, dtype, shape_of(node), *views)


def _elementwise(
    packet: Any, formula: Callable[..., Call], domain_of: Callable[[fx.Node], torch.dtype] = dtype_of
) -> None:
    """Register an operator's ordinary overloads. `formula` takes the operator's own arguments."""

    @computes(*(getattr(packet, name) for name in packet.overloads() if name in _OVERLOADS))
    def lower(writer: Writer, node: fx.Node) -> Strided:
        if (domain := domain_of(node)) not in _DOMAINS:
            raise NoKernel(f"it computes in {domain}")
        return _evaluate(writer, formula(*node.args, **node.kwargs), domain, node, dtype_of(node))


def _scaled(x: object, factor: object) -> object:
    return x if factor == 1 else _call("mul", x, factor)


def _clamped(x: Any, min: object = None, max: object = None) -> Call:
    x = x if min is None else _call("maximum", x, min)
    return x if max is None else _call("minimum", x, max)


def _in_bool(node: fx.Node) -> torch.dtype:
    return torch.bool


_elementwise(aten.add, lambda x, y, alpha=1: _call("add", x, _scaled(y, alpha)))
_elementwise(aten.sub, lambda x, y, alpha=1: _call("sub", x, _scaled(y, alpha)))
_elementwise(aten.rsub, lambda x, y, alpha=1: _call("sub", y, _scaled(x, alpha)))
_elementwise(aten.neg, lambda x: _call("mul", x, -1))
_elementwise(aten.abs, lambda x: _call("add", _call("maximum", x, _call("mul", x, -1)), 0))
_elementwise(aten.div, lambda x, y, rounding_mode=None: _call(f"{rounding_mode}_div" if rounding_mode else "div", x, y))
_elementwise(aten.floor_divide, functools.partial(_call, "floor_div"))
_elementwise(aten.bitwise_not, lambda x: _call("xor", x, -1))  # as a Boolean, -1 is true
_elementwise(aten.clamp, _clamped)
_elementwise(aten.clamp_min, functools.partial(_call, "maximum"))
_elementwise(aten.clamp_max, functools.partial(_call, "minimum"))
_elementwise(aten.masked_fill, lambda x, mask, value: _call("where", mask, value, x))
_elementwise(aten.gt, lambda x, y: _call("lt", y, x), _common_type)
_elementwise(aten.ge, lambda x, y: _call("le", y, x), _common_type)
_elementwise(aten.logical_not, lambda x: _call("xor", x, 1), _in_bool)
for _name in ("mul", "remainder", "minimum", "maximum", "where"):
    _elementwise(getattr(aten, _name), functools.partial(_call, _name))
for _name in ("eq", "ne", "lt", "le"):
    _elementwise(getattr(aten, _name), functools.partial(_call, _name), _common_type)
for _name in ("and", "or", "xor"):
    _elementwise(getattr(aten, f"bitwise_{_name}"), functools.partial(_call, _name))
    _elementwise(getattr(aten, f"__{_name}__"), functools.partial(_call, _name))
    _elementwise(getattr(aten, f"logical_{_name}"), functools.partial(_call, _name), _in_bool)


def _fold(writer: Writer, function: str, rows: Strided) -> Strided:
    source, number = writer.value(rows), writer.function.define()
    writer.function.calls.append({"call": "fold", "function": function, "source": source, "value": number})
    return Strided.whole("value", number, rows.dtype, rows.shape if function == "cumsum" else rows.shape[:-1])


_REDUCTIONS: dict[Any, str] = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), "sum"),
    **dict.fromkeys((aten.any.default, aten.any.dim), "any"),
    **dict.fromkeys((aten.amax.default, aten.max.default), "amax"),
    **dict.fromkeys((aten.amin.default, aten.min.default), "amin"),
    **dict.fromkeys((aten.all.default, aten.all.dim), "all"),
}


@computes(*_REDUCTIONS)
def reduce(writer: Writer, node: fx.Node) -> Strided:
    if dtype_of(node).is_floating_point:
        raise NoKernel("it reduces floats")
    source, function, given = writer.view(operand(node)), _REDUCTIONS[node.target], argument(node, "dim")
    is_logic, rank = dtype_of(node) == torch.bool or function in ("any", "all"), len(source.shape)
    source = writer.cast(source, torch.bool if is_logic else dtype_of(node))
    if function == "all":  # none is false
        source = writer.map("xor", torch.bool, torch.int64, source.shape, source, writer.view(1))
    dims = [dim % rank for dim in ([given] if isinstance(given, int) else given or range(rank))] if rank else []
    kept = [dim for dim in range(rank) if dim not in dims]
    shape = (*(source.shape[dim] for dim in kept), sympy.prod(source.shape[dim] for dim in dims))
    rows = writer.reshape(writer.cast(source.permuted(kept + dims), torch.int64), shape)
    found = _fold(writer, "sum" if function in ("any", "all") else function, rows)
    if is_logic:
        found = writer.map(
            "eq" if function == "all" else "ne", torch.int64, dtype_of(node), found.shape, found, writer.view(0)
        )
    return writer.reshape(writer.cast(found, dtype_of(node)), shape_of(node))


@computes(aten.cumsum.default)
def cumsum(writer: Writer, node: fx.Node) -> Strided:
    if (dtype := dtype_of(node)) not in _DOMAINS[1:] or not rank_of(node):
        raise NoKernel(f"it computes in {dtype}")
    rows = writer.cast(writer.view(operand(node)).moved(dim := argument(node, "dim"), -1), dtype)
    totals = _fold(writer, "cumsum", rows if dtype == torch.float32 else writer.cast(rows, torch.int64))
    return writer.cast(totals, dtype).moved(-1, dim)


@computes(aten._assert_async.msg)
def require(writer: Writer, node: fx.Node) -> list[Strided]:
    where = f"\n  Where: {place}" if (place := locate_node(node)) else ""
    said = str(node.args[1]).partition("\n")[0]
    message = (
        said.removeprefix(BAD_BATCH) if said.startswith(BAD_BATCH) else f"the batch fails a check of the model: {said}"
    )
    source = writer.value(writer.cast(writer.view(operand(node)), torch.bool))
    writer.function.calls.append({"call": "require", "source": source, "message": message + where})
    return []
