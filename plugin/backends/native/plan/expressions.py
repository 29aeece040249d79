"""Python's arithmetic on sizes and scalars, as the expressions that ops/native/runtime/expression.h evaluates.

A number comes as a node of the graph, which keeps the model's own order of operations, or as a sympy expression in a
tensor's shape.
"""

import math
import operator
import struct
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import fx

from recexport.backends.native.plan.calls import Expression
from recexport.backends.native.plan.function import Function
from recexport.ir.nodes import ITEMS, argument, is_call, is_number, operand, rank_of, value

aten = torch.ops.aten
_BINARY = ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "xor", "lshift", "rshift")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_MATH = ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh")
_CHAINED = ("add", "sub", "mul", "floordiv", "mod", "min", "max", "and", "or")  # these take any number of operands

# The operator for each function that torch puts into a graph. `applied` rewrites those that the library lacks.
FUNCTIONS: dict[Any, str] = {
    **{getattr(operator, name): name for name in (*_BINARY, *_COMPARISONS, "abs", "neg", "pos")},
    **{getattr(math, name): name for name in (*_MATH, "floor", "ceil", "trunc")},
    **{getattr(torch, f"_sym_{name}"): name for name in _MATH if hasattr(torch, f"_sym_{name}")},
    **{operator.and_: "and", operator.or_: "or", operator.not_: "not", round: "round"},
    **{torch.sym_min: "min", torch.sym_max: "max", torch.sym_not: "not", torch.sym_ite: "where", torch.sym_sum: "add"},
    **{torch.sym_int: "trunc", torch.sym_float: "float"},
}
# The same for sympy's and torch's functions on symbols, by the names of their classes.
_CLASSES = {
    **{name.capitalize(): name for name in ("add", "mul", "mod", "pow", "abs", "min", "max", "and", "or", "not")},
    **{"Equality": "eq", "Unequality": "ne", "LessThan": "le", "GreaterThan": "ge"},
    **{"StrictLessThan": "lt", "StrictGreaterThan": "gt", "Where": "where", "ITE": "where", "Identity": "pos"},
    **{"FloorDiv": "floordiv", "CleanDiv": "floordiv", "PythonMod": "mod", "ModularIndexing": "quotient_mod"},
    **{"IntTrueDiv": "truediv", "FloatTrueDiv": "truediv", "PowByNatural": "pow", "FloatPow": "pow"},
    **{"FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil", "TruncToInt": "trunc"},
    **{"RoundToInt": "round", "RoundDecimal": "round", "ToFloat": "float", "TruncToFloat": "whole_float"},
    **{f"OpaqueUnaryFn_{name}": name for name in _MATH},
    **{f"BitwiseFn_bitwise_{name}": name for name in ("and", "or", "xor")},
}


class UnknownSize(Exception):
    """No value that has been computed so far tells this size."""


def applied(name: str, *operands: Expression) -> Expression:
    """The operator, applied from the left. A chain of one operator stays flat, however long it is."""
    first, *rest = operands
    match name, rest:
        case "pos", []:
            return first
        case "neg", []:
            return applied("mul", first, -1)
        case "not", []:
            return applied("eq", first, 0)
        case "whole_float", []:
            return applied("float", applied("trunc", first))
        case "round", [digits]:
            return applied("round_decimal", first, digits)
        case "quotient_mod", [divisor, modulus]:
            return applied("mod", applied("floordiv", first, divisor), modulus)
    if name in _CHAINED and not rest:
        return first
    if name in _CHAINED and isinstance(first, dict) and first.get("operator") == name:
        return {"operator": name, "operands": [*first["operands"], *rest]}
    return {"operator": name, "operands": list(operands)}


def literal(number: float) -> Expression:
    """A float, or an integer that int64 cannot hold, goes as the bits of a float64. JSON has no infinity."""
    if isinstance(number, int) and -(2**63) <= number < 2**63:
        return int(number)
    return {"float64_bits": struct.unpack("q", struct.pack("d", number))[0]}


def element_of(number: int, is_float: bool = False) -> Expression:
    """The only element of the value with this number."""
    return {"element_of": number, "is_float": True} if is_float else {"element_of": number}


def of_symbols(size: int | sympy.Basic, known: Mapping[Any, Expression]) -> Expression:
    """A sympy expression, given some of its parts. Raises `UnknownSize` if they are too few."""
    size = sympy.sympify(size)
    if size.is_Integer or size in (sympy.true, sympy.false):
        return literal(int(size) if size.is_Integer else bool(size))
    if size.is_Number:
        return literal(float(size))
    if size in known:
        return known[size]
    if isinstance(size, sympy.Piecewise):
        *cases, (found, _) = ([of_symbols(part, known) for part in case.args] for case in size.args)
        for result, condition in reversed(cases):
            found = applied("where", condition, result, found)
        return found
    if size.is_Mul and (divisor := sympy.denom(size)) != 1:
        return applied("truediv", of_symbols(sympy.numer(size), known), of_symbols(divisor, known))
    if (name := _CLASSES.get(type(size).__name__)) is None:
        raise UnknownSize(size)
    return applied(name, *(of_symbols(part, known) for part in size.args))


def _is_read(node: fx.Node) -> bool:
    """Whether a number is an input, or is read from a tensor."""
    is_input = node.op == "placeholder" and is_number(node)
    return is_input or is_call(node, aten.sym_size.int, aten.sym_numel.default, *ITEMS)


def not_computable(number: object) -> list[fx.Node]:
    """The nodes behind a number that no expression can hold."""
    seen = dict.fromkeys([number] if isinstance(number, fx.Node) else [])
    waiting = list(seen)
    while waiting:
        if (node := waiting.pop()).target in FUNCTIONS:
            waiting += (new := [each for each in node.all_input_nodes if each not in seen])
            seen |= dict.fromkeys(new)
    return [node for node in seen if node.target not in FUNCTIONS and not _is_read(node)]


def expression(function: Function, number: Any) -> Expression:
    """A number, or a node that computes one. A size is measured on its tensor, whatever the trace has called it."""
    if not isinstance(number, fx.Node):
        return literal(number)
    if number.target in FUNCTIONS:
        operands = number.args[0] if isinstance(number.args[0], list | tuple) else number.args
        return applied(FUNCTIONS[number.target], *(expression(function, each) for each in operands if each is not None))
    source = function.value(operand(number) if number.args else number)
    if is_call(number, aten.sym_size.int):
        return {"value": source, "dim": argument(number, "dim") % rank_of(operand(number))}
    if is_call(number, aten.sym_numel.default):
        return applied("mul", 1, *({"value": source, "dim": dim} for dim in range(rank_of(operand(number)))))
    return element_of(source, isinstance(value(number), float | torch.SymFloat))
