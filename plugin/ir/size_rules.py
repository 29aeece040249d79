"""What the sizes of a request's tensors must satisfy. Every route checks these rules, each in its own language.

To add a rule, yield it from `_rules`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sympy
from torch.utils._sympy.value_ranges import ValueRanges

from recexport.batch.schema import Schema, Size, value_of
from recexport.ops.checks import BAD_BATCH

_NO_LIMIT = 2**63 - 1
# A relation may come from a file, and goes into source code.
_RELATIONS = {relation: relation for relation in ("==", "!=", ">=", "<=")}


class Dimension(NamedTuple):
    input: str
    dim: int


class Term(NamedTuple):
    """A factor times the product of some sizes."""

    factor: int
    dimensions: tuple[Dimension, ...]


class Bounds(NamedTuple):
    least: int = 0
    most: int | None = None

    def clipped(self, number: int) -> int:
        return max(self.least, number if self.most is None else min(number, self.most))


@dataclass(frozen=True)
class SizeRule:
    """`sum(terms) % modulus <relation> number`. The first term starts with the size in question."""

    terms: tuple[Term, ...]
    relation: str  # "==", "!=", ">=" or "<="
    number: int
    requirement: str  # completes "dimension 1 of x ..."
    detail: str | None = None  # a fuller one for Python's errors, in which {expected} is the size that would fit
    modulus: Term | None = None

    @property
    def subject(self) -> Dimension:
        return self.terms[0].dimensions[0]

    @property
    def is_fixed_size(self) -> bool:
        return [len(term.dimensions) for term in self.terms] == [1] and self.relation == "==" and self.modulus is None

    @property
    def otherwise(self) -> str:
        """The error message in a file that runs without recexport, such as an ONNX model."""
        return f"{BAD_BATCH}dimension {self.subject.dim} of {self.subject.input} {self.requirement}"

    def code(self, size_of: Callable[[Dimension], str]) -> str:
        """The condition as an expression of Python, TorchScript and C++ alike, given one for each size."""

        def product(term: Term) -> str:
            return " * ".join([f"{term.factor:d}"] * (term.factor != 1) + list(map(size_of, term.dimensions))) or "1"

        total = " + ".join(map(product, self.terms))
        total = total if self.modulus is None else f"({total}) % ({product(self.modulus)})"
        return f"{total} {_RELATIONS[self.relation]} {self.number:d}"

    def complaint(self, size_of: Callable[[Dimension], int]) -> str:
        """What is wrong with the subject, for sizes that break the rule."""
        own, *others = self.terms
        rest = sum(factor * math.prod(map(size_of, dimensions)) for factor, dimensions in others)
        return (self.detail or self.requirement).replace("{expected}", str((self.number - rest) // own.factor))


def _range_rules(subject: Dimension, size: Size, bounds: Bounds) -> Iterator[SizeRule]:
    """The rules for the dimension from which a named size is read."""
    own, (least, most) = (Term(1, (subject,)),), bounds
    detail = f"is {size}, with {size.name} {f'at least {least}' if most is None else f'from {least} to {most}'}"
    if (low := size.at(least)) > 0:
        yield SizeRule(own, ">=", low, f"must be at least {low}", detail)
    if most is not None and (high := size.at(most)) < _NO_LIMIT:
        yield SizeRule(own, "<=", high, f"must be at most {high}", detail)
    if size.scale > 1:
        rest = size.offset % size.scale
        multiple = f"must be {f'{rest} more than ' if rest else ''}a multiple of {size.scale}"
        yield SizeRule(own, "==", rest, multiple, modulus=Term(size.scale, ()))


def linear_form(size: sympy.Expr) -> Size | None:
    offset, term = size.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    is_linear = symbol.is_Symbol and offset.is_Integer and scale.is_Integer and scale > 0
    return Size(symbol.name, int(scale), int(offset)) if is_linear else None


def _listed(dimensions: Iterable[Dimension]) -> str:
    return " and ".join(f"dimension {dim} of {name}" for name, dim in dimensions)


class _Sources:
    """How each named size is read from the inputs' dimensions."""

    def __init__(self) -> None:
        self.read: dict[sympy.Symbol, sympy.Expr] = {}
        self._dimensions: dict[sympy.Symbol, Dimension] = {}

    def symbol(self, dimension: Dimension) -> sympy.Symbol:
        self._dimensions[symbol := sympy.Symbol(str(dimension))] = dimension
        return symbol

    def terms(self, size: sympy.Expr) -> tuple[list[Term], int]:
        """The terms and the constant of a size times its denominator, which is positive."""
        numerator = sympy.fraction(sympy.together(size.xreplace(self.read)))[0]
        symbols = [symbol for symbol in self._dimensions if symbol in numerator.free_symbols]
        terms, constant = [], 0
        for powers, factor in sympy.Poly(numerator, *symbols).clear_denoms()[1].terms():
            if product := tuple(self._dimensions[each] for each, power in zip(symbols, powers) for _ in range(power)):
                terms.append(Term(int(factor), product))
            else:
                constant = int(factor)
        return terms, constant


def _equation(subject: Dimension, size: sympy.Expr, sources: _Sources) -> SizeRule:
    """The rule that a dimension equals a polynomial in named sizes."""
    terms, constant = sources.terms(sources.symbol(subject) - size)
    (own,) = (term for term in terms if subject in term.dimensions)
    others = [term for term in terms if term is not own]
    dimensions = list(dict.fromkeys(each for term in terms for each in term.dimensions if each != subject))
    own = Term(own.factor, (subject, *(each for each in own.dimensions if each != subject)))
    fitted = " and ".join(dict.fromkeys(name for name, _ in dimensions))
    detail = f"({size}) must be {{expected}} to fit {fitted}" if len(own.dimensions) == 1 else None
    return SizeRule((own, *others), "==", -constant, f"does not fit {_listed(dimensions)}", detail)


def _condition(size: sympy.Expr, relation: str, sources: _Sources) -> SizeRule:
    """The rule that a polynomial in named sizes has this relation to 0."""
    terms, constant = sources.terms(size)
    _, *others = dict.fromkeys(each for term in terms for each in term.dimensions)
    requirement = f"does not fit {_listed(others)}" if others else "is not one that the model takes"
    return SizeRule(tuple(terms), relation, -constant, requirement, f"{requirement}: {size} {relation} 0 must hold")


def _quotient_rules(
    subject: Dimension, size: sympy.Expr, quotient: sympy.Symbol, bounds: Bounds, sources: _Sources
) -> Iterator[SizeRule]:
    """The rules for a dimension that is other sizes times one that no dimension holds alone."""
    divisor = size / quotient
    (modulus,), _ = sources.terms(divisor)
    own = Term(int(sympy.fraction(sympy.together(divisor.xreplace(sources.read)))[1]), (subject,))
    times = f"{modulus.factor} times " * (modulus.factor != 1)
    yield SizeRule((own,), "==", 0, f"must be a multiple of {times}{_listed(modulus.dimensions)}", modulus=modulus)
    sources.read[quotient] = sources.symbol(subject) / divisor.xreplace(sources.read)
    if bounds.least > 0:
        yield _condition(quotient - bounds.least, ">=", sources)
    if bounds.most is not None and bounds.most < 2**31:
        yield _condition(quotient - bounds.most, "<=", sources)


def _rules(
    shapes: Mapping[str, Sequence[int | sympy.Expr | None]],
    bounds: Mapping[sympy.Symbol, Bounds],
    conditions: Iterable[tuple[sympy.Expr, str]] = (),
) -> Iterator[SizeRule]:
    sizes = {Dimension(name, dim): size for name, shape in shapes.items() for dim, size in enumerate(shape)}
    sources, derived = _Sources(), {}
    for subject, size in sizes.items():
        if isinstance(size, int):
            yield SizeRule((Term(1, (subject,)),), "==", size, f"must be {size}")
        elif size is not None and (form := linear_form(size)) and size.free_symbols.isdisjoint(sources.read):
            (symbol,) = size.free_symbols
            sources.read[symbol] = (sources.symbol(subject) - form.offset) / form.scale
            yield from _range_rules(subject, form, bounds.get(symbol, Bounds()))
        elif size is not None and size.is_polynomial():
            derived[subject] = size
    for subject in sorted(derived, key=lambda each: len(derived[each].free_symbols - sources.read.keys())):
        size = derived[subject]
        if not (unread := size.free_symbols - sources.read.keys()):
            yield _equation(subject, size, sources)
        elif len(unread) == 1 and size.is_Mul:
            (quotient,) = unread
            yield from _quotient_rules(subject, size, quotient, bounds.get(quotient, Bounds()), sources)
    for size, relation in conditions:
        yield _condition(size, relation, sources)


def size_rules(schema: Schema) -> Iterator[SizeRule]:
    """The rules for a program's inputs."""
    named = {name: sympy.Symbol(name) for name in schema.sizes}
    bounds = {named[name]: Bounds(least or 0, most) for name, (least, most) in schema.sizes.items()}
    named |= {name: value_of(terms, named) for name, terms in schema.derived.items()}
    shapes = {
        port.name: [size.at(named[size.name]) if isinstance(size, Size) else size for size in port.shape]
        for port in schema.inputs
    }
    return _rules(shapes, bounds, [(value_of(each.terms, named), each.relation) for each in schema.conditions])


def traced_size_rules(
    shapes: Mapping[str, Sequence[int | sympy.Expr]], ranges: Mapping[sympy.Expr, ValueRanges]
) -> Iterator[SizeRule]:
    """The rules for the inputs of a graph that has no schema of its own, such as a stage."""

    def finite(bound: sympy.Basic) -> int | None:
        return int(bound) if isinstance(bound, sympy.Integer) else None

    return _rules(shapes, {size: Bounds(finite(span.lower) or 0, finite(span.upper)) for size, span in ranges.items()})
