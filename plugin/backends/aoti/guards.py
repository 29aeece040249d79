"""The guards of a library: what its code assumes of its inputs' sizes, because that held for the hints.

torch.compile would check them and compile again, but AOTInductor drops them. `lowering.py` does away with those that
it knows. For any other, the library refuses a batch that breaks it, and a program runs that batch in torch.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.utils._sympy import functions
from torch.utils._sympy.printers import CppPrinter

from recexport.internals import computed, expression_of
from recexport.ir.graph import Graph
from recexport.ir.nodes import value, weight_name
from recexport.ir.partition import Run
from recexport.ir.size_rules import linear_form
from recexport.ops.errors import ExportError

_REMEMBERED_SHAPES = 1024


def _dimension(index: int, dim: int) -> sympy.Symbol:
    """It is named as `source.input_checks` names that size in C++."""
    return sympy.Symbol(f"sizes_{index}[{dim}]", integer=True, nonnegative=True)


def on_dimensions(guards: Iterable[sympy.Basic], shapes: Sequence[Sequence[Any]]) -> list[sympy.Basic]:
    """The guards in terms of the dimensions of inputs with these shapes."""
    read: dict[sympy.Basic, sympy.Expr] = {}
    for index, shape in enumerate(shapes):
        for dim, size in enumerate(map(expression_of, shape)):
            if not isinstance(size, int):
                read.setdefault(size, _dimension(index, dim))
                if form := linear_form(size):
                    root = functions.FloorDiv(_dimension(index, dim) - form.offset, form.scale)
                    read.setdefault(next(iter(size.free_symbols)), root)
    found = []
    for guard in dict.fromkeys(guards):
        found.append(guard.xreplace(read))
        if not guard.free_symbols.isdisjoint(found[-1].free_symbols):
            raise ExportError(f"Inductor's code holds only while {guard}", hint="use another back end")
    return found


def guard_checks(guards: Iterable[sympy.Basic]) -> list[str]:
    """C++ that refuses a batch which breaks one of them."""
    conditions = map(CppPrinter().doprint, guards)
    return [f'recexport::expect({holds}, "Inductor\'s code holds only while {holds}");' for holds in conditions]


def encoded(term: sympy.Basic) -> Any:
    """As JSON, which can be read back with no `eval`."""
    if term.is_Symbol:
        return str(term)
    if term.is_Integer or term.is_Float:
        return int(term) if term.is_Integer else float(term)
    return [type(term).__name__, *map(encoded, (term.p, term.q) if term.is_Rational else term.args)]


def _decoded(term: Any) -> Any:
    if isinstance(term, str):
        return sympy.Symbol(term, integer=True, nonnegative=True)
    if not isinstance(term, list):
        return sympy.Number(term)
    kind = getattr(functions, term[0], None) or getattr(sympy, term[0])
    if not (isinstance(kind, type) and issubclass(kind, sympy.Basic)):
        raise ValueError(f"{term[0]!r} is no function of sizes")
    return kind(*map(_decoded, term[1:]))


def guarded(run: Run, saved: Sequence[Any], graph: Graph, weights: Mapping[str, Tensor]) -> Run:
    """`run` for the inputs that meet these `encoded` guards, and the graph's own operators for the others."""
    guards = list(map(_decoded, saved))
    devices = {name: value(node).device for node in graph.placeholders if (name := weight_name(node))}
    in_torch = torch.no_grad()(graph.bound({name: weights[name].to(device) for name, device in devices.items()}))

    @functools.lru_cache(_REMEMBERED_SHAPES)
    def hold(*shapes: Sequence[int]) -> bool:
        sizes = {_dimension(index, dim): size for index, shape in enumerate(shapes) for dim, size in enumerate(shape)}
        return all(computed(guard, sizes) for guard in guards)

    return lambda *inputs: (run if hold(*(tensor.shape for tensor in inputs)) else in_torch)(*inputs)
