"""The notation of the table of axes: einsum's, with two more labels.

    self[..., m, k], other[..., k, n] -> [..., m, n]

Each term names a parameter, and labels its dimensions. After the arrow come the results.

| Label | Says of a dimension |
| --- | --- |
| A name in the result too | Mapped, as by `vmap`: index i of the result is one function of the operands' index i |
| A name in operands only | Reduced: the operands are paired index by index, and the order does not matter |
| `move` | The result holds copies of this operand's elements, or a filler, at other indices |
| `mix` | Nothing is known: any index may be read, in any way |
| `...` | Any number of mapped dimensions, which broadcast as torch's do |
| `dim=label` | This label for the dimensions that the argument `dim` names, or for all if it names none |

An operand that lacks a name, or has size 1 there, is the same at each index. With `keepdim`, a result keeps a `mix`.
A list of tensors shares one term, and `*` stands for every parameter. The last result's term serves for any further
ones. A tensor that has no term is `mix` throughout, but an equation with no operands, `-> [...]`, reads no tensor.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from recexport.ir.nodes import is_tensor, rank_of

MIX, MOVE, BATCH = "mix", "move", "..."
_SHAPES = ("size", "shape")  # parameters that only spell out the result's shape


class Labelled(NamedTuple):
    """An operand or the result of a call, with a label for each dimension. `...` stands for `...1, ...0`."""

    parameter: str
    node: fx.Node
    labels: tuple[str, ...]

    def is_named(self, dim: int) -> bool:
        """Whether a dimension is mapped or reduced, and so can be followed into the call's other tensors."""
        return self.labels[dim] not in (MIX, MOVE)

    def dim_of(self, label: str) -> int | None:
        """The dimension that has this name, if any."""
        return self.labels.index(label) if label in self.labels and label not in (MIX, MOVE) else None

    @property
    def batch_dims(self) -> list[int]:
        """The dimensions that `...` stands for."""
        return [dim for dim, label in enumerate(self.labels) if label.startswith(BATCH)]


class Rule(NamedTuple):
    """An equation, applied to one call. A node that is passed twice is two operands."""

    operands: list[Labelled]
    result: Labelled
    numbers: list[fx.Node]  # the other values that the result depends on, such as a size that it is divided by
    dims: dict[str, list[int]]  # the arguments that name dimensions, with those counted from the front
    is_batched: bool  # each `...` comes first in its term, so the call takes further dimensions in front

    def operand(self, parameter: str) -> Labelled:
        return next(each for each in self.operands if each.parameter == parameter)

    def uses_of(self, node: fx.Node) -> list[Labelled]:
        return [each for each in self.operands if each.node is node]

    @property
    def moved(self) -> list[Labelled]:
        """The operands whose elements the result copies. The others then only say which."""
        return [each for each in self.operands if MOVE in each.labels]


class _Term(NamedTuple):
    labels: tuple[str, ...] = ()
    argument: str | None = None  # the two sides of `dim=label`
    label: str = MIX


def _term(text: str) -> _Term:
    labels = text.replace(",", " ").split()
    chosen = next((each.split("=") for each in labels if "=" in each), ())
    return _Term(tuple(each for each in labels if "=" not in each), *chosen)


@functools.cache
def _parsed(equation: str) -> tuple[dict[str, _Term], list[_Term]]:
    operands, results = (re.findall(r"([\w*]*)\[(.*?)\]", side) for side in equation.split("->"))
    return {name: _term(text) for name, text in operands}, [_term(text) for _, text in results]


def _spread(labels: Sequence[str], rank: int, may_be_short: bool) -> list[str] | None:
    """One label for each of `rank` dimensions, or None if they do not fit."""
    if BATCH not in labels:
        return list(labels) if len(labels) == rank else None
    at, count = labels.index(BATCH), rank - len(labels) + 1
    if count < 0:
        return list(labels[len(labels) - rank :]) if may_be_short and at == 0 else None
    return [*labels[:at], *(f"{BATCH}{number}" for number in reversed(range(count))), *labels[at + 1 :]]


def _labels(term: _Term, rank: int, chosen: Sequence[int], may_be_short: bool) -> tuple[str, ...] | None:
    """`chosen` has the dimensions that `dim=` names, counted from the end, since operands broadcast."""
    own = [dim for dim in chosen if dim >= -rank] if term.argument else []
    if (labels := _spread(term.labels, rank - len(own), may_be_short)) is None:
        return None
    for dim in own:
        is_numbered = len(chosen) > 1 and term.label not in (MIX, MOVE)
        labels.insert(rank + dim, f"{term.label}{dim}" if is_numbered else term.label)
    return tuple(labels)


def rule_from(equation: str, arguments: Mapping[str, Any], result: fx.Node, index: int = 0) -> Rule | None:
    """The rule for result number `index` of a call with these arguments. None if the equation does not fit them."""
    terms, results = _parsed(equation)
    inputs = [
        (name, each, terms.get(name, terms.get("*")))
        for name, given in arguments.items()
        for each in (given if isinstance(given, list | tuple) else [given])
        if isinstance(each, fx.Node)
    ]
    of_result, dims, chosen = results[min(index, len(results) - 1)], {}, []
    if name := next((term.argument for term in terms.values() if term.argument), None):
        rank = max((rank_of(x) for _, x, term in inputs if term and term.argument and is_tensor(x)), default=0)
        given = [arguments[name]] if isinstance(arguments.get(name), int) else arguments.get(name) or range(rank)
        if name not in arguments or not rank or isinstance(given, fx.Node):
            return None
        dims = {name: sorted(dim % rank for dim in given)}
        chosen = [dim - rank for dim in dims[name]]
        of_result = of_result._replace(argument=name) if arguments.get("keepdim") else of_result
    if (own := _labels(of_result, rank_of(result), chosen, False)) is None:
        return None
    operands = []
    for name, x, term in inputs:
        if is_tensor(x) and terms:
            labels = _labels(term, rank_of(x), chosen, True) if term else (MIX,) * rank_of(x)
            if labels is None or any(label.startswith(BATCH) and label not in own for label in labels):
                return None
            operands.append(Labelled(name, x, labels))
    numbers = [x for name, x, _ in inputs if not is_tensor(x) and name not in _SHAPES]
    is_batched = all(BATCH not in term.labels[1:] for term in (*terms.values(), of_result))
    return Rule(operands, Labelled("", result, own), numbers, dims, is_batched)
