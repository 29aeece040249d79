"""Which pairs of a query and a key have no weight, whatever their scores.

A softmax weighs a logit against the query's others. So a finite mask takes a key's weight only while the query has a
key that no mask covers, which is why all masks must be followed together: two added masks of -1e9 give -2e9, and a
key under one of them then outweighs a key under both.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, fx

from recexport.ir.builder import Builder
from recexport.ir.constants import value_of
from recexport.ir.nodes import shape_of
from recexport.ir.views import Size
from recexport.passes.sequences.masks.bounds import (
    ONE,
    ORDINARY,
    UNDERFLOW,
    ZERO,
    KnownRanges,
    Range,
    bounds,
    hull,
    simplified,
)
from recexport.passes.sequences.masks.pairs import laid_out
from recexport.passes.sequences.masks.terms import SCORE, PairTerm, apply, negated, number, parts_of_term

aten = torch.ops.aten
_FAR_BELOW, _FAR_ABOVE = Range(-math.inf, -1e9), Range(1e9, math.inf)  # a float that masks by a sum, or a difference
_MINUS_INFINITY = Range(-math.inf, -math.inf)
_WEAKEST = -1e3  # the highest logit of a masked pair. Above it, too many queries would be computed twice.


class MaskCondition(NamedTuple):
    """One mask. It covers a pair where `term` is in the range `masked`, and keeps it where it is in `clear`.

    A float mask from a request or a weight may be in neither range, so `clear` must be checked at run time.
    """

    term: PairTerm
    masked: Range
    clear: Range

    @property
    def is_by_key(self) -> bool:
        return self.term.function == "load" and "query" not in self.term.varies

    def keeps(self) -> PairTerm:
        """Whether a pair is not covered."""
        if self.term.dtype == torch.bool:
            return self.term if self.masked == ZERO else negated(self.term)
        name, limit = _comparison(self.masked)
        return negated(apply(name, self.term, number(limit)))


def _comparison(masked: Range) -> tuple[str, float]:
    return ("eq", 0) if masked == ZERO else ("le", masked.high) if masked.high < 0 else ("ge", masked.low)


class Masking(NamedTuple):
    """A pair that any of the `conditions` covers has no weight, if there is no `floor`.

    Otherwise that holds for a query that has a logit above the floor. If `is_proven`, each pair that is clear of all
    conditions has one, so keys can be left out before any score is known.
    """

    conditions: list[MaskCondition]
    floor: float | None = None
    is_proven: bool = True


class Logits:
    """Finds the masks in the term that a model applies to each score before any softmax."""

    def __init__(self, build: Builder, term: PairTerm) -> None:
        self.term = term
        self._constants: dict[PairTerm, Tensor] = {
            part: value_of(part.source.node, build.graph.weights).detach()
            for part in parts_of_term(term)
            if part.source and part.dtype == torch.float32 and part.source.node in build.constants
        }
        self._facts = {part: _ordinary_or(values) for part, values in self._constants.items()}
        self.range = self._bounds({})

    def _bounds(self, facts: KnownRanges) -> Range:
        return bounds(self.term, {**self._facts, **facts})

    def _candidates(self, term: PairTerm) -> Iterator[MaskCondition]:
        if term.dtype == torch.bool:
            yield from (MaskCondition(term, ZERO, ONE), MaskCondition(term, ONE, ZERO))
        elif term.function == "load" and term in self._constants:
            values = self._constants[term]
            is_only_infinite = not (values.isfinite() & (values <= _FAR_BELOW.high)).any()
            for masked in (ZERO, _MINUS_INFINITY if is_only_infinite else _FAR_BELOW, _FAR_ABOVE):
                if (is_masked := (masked.low <= values) & (values <= masked.high)).any():
                    others = values[~is_masked]
                    yield MaskCondition(term, masked, _range_of(others) if masked == ZERO else _ordinary_or(others))
        elif term.function == "load" and term.dtype == torch.float32:
            yield MaskCondition(term, ZERO, ONE)
            yield from (MaskCondition(term, masked, ORDINARY) for masked in (_FAR_BELOW, _FAR_ABOVE))

    def _masks(self, drops: Callable[[Range], bool]) -> dict[MaskCondition, Range]:
        """The innermost conditions that put the logits in a range that `drops` a pair, each with that range."""

        @functools.cache
        def found_in(term: PairTerm) -> dict[MaskCondition, Range]:
            if found := {each: left for part in term.operands for each, left in found_in(part).items()}:
                return found
            for each in () if "score" in term.varies else self._candidates(term):
                if drops(left := self._bounds({term: each.masked})):
                    return {each: left}
            return {}

        return {} if drops(self.range) else found_in(self.term)

    @functools.cached_property
    def _low_masks(self) -> dict[MaskCondition, Range]:
        return self._masks(lambda left: left.high <= _WEAKEST)

    @functools.cached_property
    def _either_way(self) -> KnownRanges:
        """The ranges of the masks, where they may or may not cover a pair."""
        return {each.term: hull((*each.masked, *each.clear)) for each in self._low_masks}

    @functools.cached_property
    def _in_any_batch(self) -> KnownRanges:
        """Ranges that hold whatever a float mask contains, so that a formula may be simplified by them."""
        floats = {part: known for part, known in self._either_way.items() if part.dtype != torch.bool}
        return {**self._facts, **{part: hull((*known, *ORDINARY)) for part, known in floats.items()}}

    def as_weights(self) -> Masking:
        """With no softmax, a pair is dropped where the result is zero."""
        return Masking(list(filter(_can_be_skipped, self._masks(lambda left: left == ZERO))))

    def under_a_softmax(self, has_a_function_after: bool = False) -> Masking:
        """The masks that can be skipped. A function after the softmax must see a fully masked query's NaNs."""
        ceilings = {each: left.high for each, left in self._low_masks.items() if _can_be_skipped(each)}
        strongest = sorted(ceilings, key=ceilings.__getitem__)

        def masking(count: int) -> Masking:
            chosen, ceiling = strongest[:count], ceilings[strongest[count - 1]]
            if ceiling == -math.inf and not has_a_function_after:
                return Masking(chosen)
            floor = max(ceiling + UNDERFLOW, torch.finfo(torch.float32).min)
            kept = self._bounds({**self._either_way, **{each.term: each.clear for each in chosen}})
            return Masking(chosen, floor, kept.low > floor)

        options = [masking(count) for count in range(len(strongest), 0, -1)] or [Masking([])]
        return next((each for each in options if each.is_proven), options[0])

    def where_kept(self, conditions: list[MaskCondition]) -> PairTerm:
        """The logits of the pairs that none of these covers."""
        kept = {each.term: each.clear for each in conditions if each.term.dtype == torch.bool}
        return simplified(self.term, {**self._in_any_batch, **kept})

    def weak_mask(self) -> float | None:
        """The constant of a mask that a score could outweigh, such as -1e4, if there is one."""
        lowest = self._bounds({SCORE: ZERO}).low
        return lowest if ORDINARY.low < lowest <= -UNDERFLOW / 2 else None

    def above_minus_infinity(self) -> PairTerm | None:
        """Whether a pair's logit is above -inf in all heads, or None if every pair's is."""
        if self._bounds(self._either_way).low > -math.inf:
            return None
        masks = {part for part, known in self._in_any_batch.items() if not known.is_ordinary}
        biases = [part for part in parts_of_term(self.term) if part.source and part.dtype == torch.float32]
        neutral = {part: ONE for part in biases if "head" in part.varies and part not in masks}
        term = simplified(self.term, {**self._in_any_batch, **neutral, SCORE: ZERO})
        return number(0, torch.bool) if "head" in term.varies else apply("gt", term, number(-math.inf))


def _can_be_skipped(condition: MaskCondition) -> bool:
    return "head" not in condition.term.varies and not condition.term.varies.isdisjoint(("key", "query"))


def _range_of(values: Tensor) -> Range:
    return hull([values.min().item(), values.max().item()]) if values.numel() else ONE


def _ordinary_or(values: Tensor) -> Range:
    return hull((*ORDINARY, *_range_of(values)))


class KeyMasks(NamedTuple):
    """Of [samples, keys]. A sample needs only the keys that are `kept`, if it has one that is `clear`."""

    kept: fx.Node
    clear: fx.Node


def key_masks(build: Builder, conditions: list[MaskCondition], grid: tuple[Size, Size]) -> KeyMasks:
    """The nodes that compute these conditions, none of which depends on the query or the head."""
    kept, clear = [], []
    for term, masked, expected in conditions:
        assert term.source is not None
        x = laid_out(build, term.source)
        x = build.expand(build.reshape(x, shape_of(x)[0:3:2]), grid)
        if term.dtype == torch.bool:
            kept.append(x if masked == ZERO else build.call(aten.logical_not.default, x))
            clear.append(kept[-1])
        else:
            name, limit = _comparison(masked)
            kept.append(build.call(aten.logical_not.default, build.call(getattr(aten, name).Scalar, x, limit)))
            clear += [
                kept[-1],
                build.call(aten.ge.Scalar, x, expected.low),
                build.call(aten.le.Scalar, x, expected.high),
            ]
    both = functools.partial(build.call, aten.logical_and.default)
    return KeyMasks(functools.reduce(both, kept), functools.reduce(both, clear))
