"""Interval arithmetic on terms.

It assumes that a score is finite and at most `LARGEST_SCORE` in size, also after scaling and biases. That is the
`ORDINARY` range. Only a larger constant, such as a mask's -1e9, takes a term out of it.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch

from recexport.ops.formulas import applied
from recexport.passes.sequences.masks.terms import PairTerm, kernel_of, number

LARGEST_SCORE = 1e8
UNDERFLOW = 128  # exp(-128) is 0 in float32


class Range(NamedTuple):
    low: float
    high: float

    @property
    def is_point(self) -> bool:
        return self.low == self.high

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def is_ordinary(self) -> bool:
        return self.low >= -LARGEST_SCORE and self.high <= LARGEST_SCORE


ZERO, ONE, BOOLEAN = Range(0, 0), Range(1, 1), Range(0, 1)
ORDINARY, ANY = Range(-LARGEST_SCORE, LARGEST_SCORE), Range(-math.inf, math.inf)  # only the last may be NaN
KnownRanges = Mapping[PairTerm, Range]

# Each of these has its extremes at the ends of its operands' ranges.
_BY_ENDS: dict[str, Callable[..., float]] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_BY_ENDS |= {"div": operator.truediv, "maximum": max, "minimum": min}
_RISING = ("copy", "exp", "erf", "relu", "sigmoid", "tanh")
_GATES = ("silu", "gelu", "gelu_tanh")  # x times a function that is 0 far below zero


def hull(numbers: Iterable[float]) -> Range:
    """The least range that holds these, once they are rounded to float32."""
    rounded = torch.tensor(list(numbers), dtype=torch.float32, device="cpu")
    return ANY if rounded.isnan().any() else Range(rounded.min().item(), rounded.max().item())


def _evaluated(term: PairTerm, operands: Iterable[float]) -> float | None:
    types = (each.dtype if each.dtype == torch.int64 else torch.float32 for each in term.operands)
    tensors = [torch.tensor(each, dtype=dtype, device="cpu") for each, dtype in zip(operands, types)]
    try:
        return applied(kernel_of(term), *tensors).item()
    except RuntimeError:  # a division by zero, for a case that no batch need have
        return None


def _of_floats(term: PairTerm, operands: list[Range]) -> Range:
    name, first = term.function, operands[0]
    are_ordinary = all(each.is_ordinary for each in operands)
    if ANY in operands:
        return ANY
    if name == "div" and operands[1].low <= 0 <= operands[1].high:  # `leaks` finds a divisor that is zero
        return ZERO if first == ZERO else ORDINARY if are_ordinary else ANY
    if name in _BY_ENDS:
        found = hull(itertools.starmap(_BY_ENDS[name], itertools.product(*operands)))
    elif name in _RISING:
        found = hull(applied(name, torch.tensor(first, dtype=torch.float32, device="cpu")).tolist())
    elif name in _GATES and first.is_finite:
        found = ZERO if first.high <= -UNDERFLOW else Range(-1, max(first.high, 0))
    else:
        found = ANY
    is_a_score = are_ordinary and found.low <= 0 <= found.high
    return Range(max(found.low, ORDINARY.low), min(found.high, ORDINARY.high)) if is_a_score else found


def _of_a_function(term: PairTerm, operands: list[Range]) -> Range:
    if term.function == "float":
        return operands[0]
    if term.function == "where":
        choice, a, b = operands
        if choice.is_point:
            return a if choice.low else b
        return Range(min(a.low, b.low), max(a.high, b.high))
    if all(each.is_point for each in operands):
        found = _evaluated(term, (each.low for each in operands))
        return ANY if found is None or math.isnan(found) else Range(found, found)
    if term.dtype == torch.bool:
        is_logic = term.operands[-1].dtype == torch.bool and kernel_of(term) in ("mul", "minimum", "maximum")
        return hull(itertools.starmap(_BY_ENDS[kernel_of(term)], itertools.product(*operands))) if is_logic else BOOLEAN
    return _of_floats(term, operands) if term.dtype == torch.float32 and term.function != "cast" else ORDINARY


def bounds(whole: PairTerm, facts: KnownRanges) -> Range:
    """The range of a term, given those of some of its parts."""

    @functools.cache
    def of(term: PairTerm) -> Range:
        if term in facts:
            return facts[term]
        if term.number is not None:
            return ANY if math.isnan(term.number) else Range(term.number, term.number)
        if term.function in ("score", "load", "lookup"):
            return BOOLEAN if term.dtype == torch.bool else ORDINARY
        return _of_a_function(term, list(map(of, term.operands)))

    return of(whole)


def simplified(term: PairTerm, facts: KnownRanges) -> PairTerm:
    """`term` with fewer operations, where the facts hold."""
    if (known := bounds(term, facts)).is_point:
        return number(known.low, term.dtype)
    operands = tuple(simplified(each, facts) for each in term.operands)
    name, numbers = term.function, [each.number for each in operands]
    if name == "where" and numbers[0] is not None:
        return operands[1 if numbers[0] else 2]
    for own, other in ((0, 1), (1, 0)) if len(operands) == 2 else ():
        is_neutral = (name, numbers[own]) in (("mul", 1), ("add", 0), ("or", 0))
        is_neutral |= term.dtype == torch.bool and (name, numbers[own]) == ("and", 1)
        if is_neutral or (name, numbers[own], own) in (("div", 1, 1), ("sub", 0, 1)):
            return operands[other]
    return PairTerm(name, term.dtype, operands, term.source, term.detail)
