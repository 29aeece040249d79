"""What the sizes of a request's tensors must satisfy. Every route checks these rules, each in its own language.

To add a rule, yield it from `_rules`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import sympy
from torch.utils._sympy.value_ranges import ValueRanges

from recexport.batch.schema import Schema, Size
from recexport.ops.checks import BAD_BATCH

_NO_LIMIT = 2**63 - 1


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


@dataclass(frozen=True)
class SizeRule:
    """`sum(terms) % modulus <relation> number`. The first term is a positive multiple of the size in question."""

    terms: tuple[Term, ...]
    relation: Literal["==", ">=", "<="]
    number: int
    requirement: str  # completes "dimension 1 of x ..."
    detail: str | None = None  # a fuller one for Python's errors, in which {expected} is the size that would fit
    modulus: int | None = None

    @property
    def subject(self) -> Dimension:
        return self.terms[0].dimensions[0]

    @property
    def is_fixed_size(self) -> bool:
        return len(self.terms) == 1 and self.relation == "==" and self.modulus is None

    @property
    def otherwise(self) -> str:
        """The message of a file that runs without us."""
        return f"{BAD_BATCH}dimension {self.subject.dim} of {self.subject.input} {self.requirement}"

    def code(self, size_of: Callable[[Dimension], str]) -> str:
        """The condition as an expression of Python, TorchScript and C++ alike, given one for each size."""
        total = " + ".join(
            " * ".join([f"{factor:d}"] * (factor != 1) + list(map(size_of, dimensions)))
            for factor, dimensions in self.terms
        )
        return f"{total if self.modulus is None else f'({total}) % {self.modulus:d}'} {self.relation} {self.number:d}"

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
        yield SizeRule(own, "==", rest, multiple, modulus=size.scale)


def _equation(subject: Dimension, size: sympy.Expr, sources: Mapping[sympy.Symbol, tuple[Dimension, Size]]) -> SizeRule:
    """The rule that a dimension equals a polynomial in named sizes, each of which is read from its source."""
    symbols = sorted(size.free_symbols, key=str)
    dimensions, forms = zip(*(sources[symbol] for symbol in symbols))
    # From here on a symbol stands for the size of its source.
    solved = {symbol: (symbol - form.offset) / form.scale for symbol, form in zip(symbols, forms)}
    denominator, polynomial = sympy.Poly(size.xreplace(solved), *symbols).clear_denoms()
    terms, number = [Term(int(denominator), (subject,))], 0
    for powers, factor in polynomial.terms():
        if product := tuple(each for each, power in zip(dimensions, powers) for _ in range(power)):
            terms.append(Term(-int(factor), product))
        else:
            number = int(factor)
    requirement = "does not fit " + " and ".join(f"dimension {dim} of {name}" for name, dim in dimensions)
    detail = f"({size}) must be {{expected}} to fit {' and '.join(dict.fromkeys(name for name, _ in dimensions))}"
    return SizeRule(tuple(terms), "==", number, requirement, detail)


def _linear(size: sympy.Expr) -> Size | None:
    offset, term = size.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    is_linear = symbol.is_Symbol and offset.is_Integer and scale.is_Integer and scale > 0
    return Size(symbol.name, int(scale), int(offset)) if is_linear else None


def _rules(
    shapes: Mapping[str, Sequence[int | sympy.Expr | None]], bounds: Mapping[sympy.Symbol, Bounds]
) -> Iterator[SizeRule]:
    sizes = {Dimension(name, dim): size for name, shape in shapes.items() for dim, size in enumerate(shape)}
    sources: dict[sympy.Symbol, tuple[Dimension, Size]] = {}
    derived: dict[Dimension, sympy.Expr] = {}
    for subject, size in sizes.items():
        if isinstance(size, int):
            yield SizeRule((Term(1, (subject,)),), "==", size, f"must be {size}")
        elif size is not None and (form := _linear(size)) and size.free_symbols.isdisjoint(sources):
            (symbol,) = size.free_symbols
            sources[symbol] = subject, form
            yield from _range_rules(subject, form, bounds.get(symbol, Bounds()))
        elif size is not None:
            derived[subject] = size
    for subject, size in derived.items():
        if size.is_polynomial() and size.free_symbols <= sources.keys():
            yield _equation(subject, size, sources)


def size_rules(schema: Schema) -> Iterator[SizeRule]:
    """The rules for a program's inputs."""
    shapes = {
        port.name: [size.at(sympy.Symbol(size.name)) if isinstance(size, Size) else size for size in port.shape]
        for port in schema.inputs
    }
    return _rules(
        shapes, {sympy.Symbol(name): Bounds(least or 0, most) for name, (least, most) in schema.sizes.items()}
    )


def traced_size_rules(
    shapes: Mapping[str, Sequence[int | sympy.Expr]], ranges: Mapping[sympy.Expr, ValueRanges]
) -> Iterator[SizeRule]:
    """The rules for the inputs of a graph that has no schema of its own, such as a stage."""

    def finite(bound: sympy.Basic) -> int | None:
        return int(bound) if isinstance(bound, sympy.Integer) else None

    return _rules(shapes, {size: Bounds(finite(span.lower) or 0, finite(span.upper)) for size, span in ranges.items()})
