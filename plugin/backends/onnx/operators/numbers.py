"""Sizes and other Python numbers, assertions, and branches."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from recexport.backends.onnx.builder import END, OnnxOps, Operand, Size, Value, number, number_type
from recexport.backends.onnx.operators import arithmetic
from recexport.backends.onnx.operators.elementary import FUNCTIONS
from recexport.backends.onnx.operators.registry import translates

aten = torch.ops.aten


@translates(aten.sym_size.int)
def _(op: OnnxOps, x: Value, dim: int) -> Size:
    return op.size(x, dim)


@translates(aten.sym_numel)
def _(op: OnnxOps, x: Value) -> Value:
    return op.Unsqueeze(op.Size(x), [0])


@translates(aten.item, aten._local_scalar_dense, torch.ops.prims.item)
def _(op: OnnxOps, x: Value) -> Value:
    return x if x.shape == (1,) else op.reshape(x, [1])


def _on_numbers(target: Callable[..., Any], translation: Callable[..., Value]) -> None:
    @translates(target)
    def _(op: OnnxOps, *operands: Operand) -> Any:
        if not any(isinstance(x, Value) for x in operands):
            return target(*operands)
        # A model's own bound on a size may pass int64.
        operands = tuple(float(x) if isinstance(x, int) and abs(x) > END else x for x in operands)
        vectors = (x if isinstance(x, Value) else op.constant([x], number_type(x)) for x in operands)
        return translation(op, *(Value(op, x.raw, x.dtype, (1,)) for x in vectors))


def _floor_division(op: OnnxOps, x: Value, y: Value) -> Value:
    if op.dtype.is_floating_point:
        return arithmetic.floor_divide(op, x, y)
    return (x - op.Mod(x, y)) / y


def _as_float(name: str) -> Callable[[OnnxOps, Value], Value]:
    return lambda op, x: op.call(name, x) if x.dtype.is_floating_point else x


_OPERATORS: dict[Any, Callable[..., Value]] = {
    operator.add: arithmetic.add,
    operator.sub: arithmetic.sub,
    operator.mul: arithmetic.mul,
    operator.truediv: arithmetic.div,
    operator.floordiv: _floor_division,
    operator.mod: arithmetic.remainder,
    operator.pow: arithmetic.power,
    operator.lshift: arithmetic.left_shift,
    operator.rshift: arithmetic.right_shift,
    operator.neg: arithmetic.in_result_type("Neg"),
    operator.abs: arithmetic.in_result_type("Abs"),
    operator.and_: functools.partial(arithmetic.bitwise, "And"),
    operator.or_: functools.partial(arithmetic.bitwise, "Or"),
    operator.xor: functools.partial(arithmetic.bitwise, "Xor"),
    **dict.fromkeys([operator.not_, torch.sym_not], functools.partial(arithmetic.bitwise, "Not")),
    **dict.fromkeys([operator.pos, torch.sym_float, torch.sym_int, math.trunc], lambda op, x: x),
    **dict.fromkeys([max, torch.sym_max], arithmetic.in_result_type("Max")),
    **dict.fromkeys([min, torch.sym_min], arithmetic.in_result_type("Min")),
    torch.sym_ite: arithmetic.where,
    math.floor: _as_float("Floor"),
    math.ceil: _as_float("Ceil"),
    **{getattr(operator, k): functools.partial(arithmetic.compare, v) for k, v in arithmetic.COMPARISONS.items()},
}
for _target, _translation in _OPERATORS.items():
    _on_numbers(_target, _translation)
for _name in ("sqrt", "log2", "sin", "cos", "tanh"):
    _on_numbers(getattr(torch, f"_sym_{_name}"), lambda op, x, f=FUNCTIONS[_name]: f(op, x.to(torch.float64)))


@translates(round)
def _(op: OnnxOps, x: Value, digits: int | None = None) -> Value:
    return _as_float("Round")(op, x) if digits is None else NotImplemented


@translates(torch.sym_sum)
def _(op: OnnxOps, *terms: Any) -> Size:
    return functools.reduce(operator.add, terms[0] if isinstance(terms[0], list | tuple) else terms)


@translates(aten._assert_async, aten._assert_scalar)
def _(op: OnnxOps, condition: Operand, message: str = "an assertion failed") -> None:
    if isinstance(condition, Value):
        op.check(condition.to(torch.bool), message)
    elif not condition:
        op.check(op.constant(False, torch.bool), message)


@translates(aten.sym_constrain_range, aten.sym_constrain_range_for_size)
def _(op: OnnxOps, size: Size, *, min: int | None, max: int | None) -> None:
    if isinstance(size, Value):
        for holds in ([] if min is None else [size >= min]) + ([] if max is None else [size <= max]):
            op.check(number(holds), "a size is outside its range")


@translates(aten._assert_tensor_metadata)
def _(op: OnnxOps, *known_when_tracing: object) -> None:
    return None


@translates(torch.ops.higher_order.cond)
def _(op: OnnxOps, condition: Operand, then: Any, otherwise: Any, operands: list[Value]) -> list[Value]:
    if not isinstance(condition, Value):
        return (then if condition else otherwise)(operands)
    return op.branch(condition.to(torch.bool), lambda: then(operands), lambda: otherwise(operands))
