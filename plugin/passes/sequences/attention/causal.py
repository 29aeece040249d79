"""Whether attention keeps the queries of a prefix from all later keys, as a causal mask does, on any batch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, fx

from recexport.ir.builder import Builder
from recexport.ir.constants import value_of, weights_behind
from recexport.ir.formulas import COMPARISONS
from recexport.ir.loops import loops_over
from recexport.ir.nodes import argument, dtype_of, is_call, operand, rank_of
from recexport.ir.patterns import Miss
from recexport.ir.views import Size
from recexport.ops.formulas import applied
from recexport.passes.sequences.attention.skipping import AttentionParts
from recexport.passes.sequences.masks.bounds import LARGEST_SCORE, UNDERFLOW, ZERO, KnownRanges, Range, bounds, hull
from recexport.passes.sequences.masks.logits import Logits, MaskCondition
from recexport.passes.sequences.masks.pairs import laid_out
from recexport.passes.sequences.masks.terms import KEY, QUERY, SCORE, PairTerm, parts_of_term

aten = torch.ops.aten
_ANY_LATER, _ANY_DISTANCE = (1, 1 << 40), (-1 << 40, 1 << 40)
KeyPadding = tuple[MaskCondition, ...]
_Pairs = Callable[[Tensor, Tensor], Tensor]  # picks pairs by the positions of their keys and of their queries


def _offset(x: fx.Node) -> int | None:
    """`n`, if `x` is `arange(size) + n`."""
    if is_call(x, aten.add.Tensor) and isinstance(x.args[1], int) and argument(x, "alpha") == 1:
        return None if (inner := _offset(operand(x))) is None else inner + x.args[1]
    return 0 if is_call(x, aten.arange.default) and dtype_of(x) == torch.int64 else None


def _position(term: PairTerm, role: int) -> int | None:
    """`n`, if the term is the position of the key or of the query, plus `n`."""
    if term.function != "load" or term.source is None or rank_of(x := term.source.node) != 1:
        return None
    return _offset(x) if term.source.loops[role] == loops_over(x, [0]) else None


def _compared(term: PairTerm, distances: tuple[int, int]) -> Range | None:
    """The range of a comparison of positions, where the key comes after the query by a distance in this range."""
    if term.function not in COMPARISONS:
        return None
    for sign, roles in ((1, (KEY, QUERY)), (-1, (QUERY, KEY))):
        a, b = map(_position, term.operands, roles)
        if a is not None and b is not None:
            low, high = sorted(sign * distance + a - b for distance in distances)
            differences = torch.tensor([low, min(max(0, low), high), high], device="cpu")
            return hull(applied(term.function, differences, torch.zeros_like(differences)).tolist())
    return None


def _constant(build: Builder, term: PairTerm) -> tuple[Tensor, set[str]] | None:
    """The constant that a term loads, or whose top left corner it loads, as [..., keys, queries], and its weights."""
    if term.function != "load" or term.source is None or not term.varies >= {"key", "query"}:
        return None
    x, loops = term.source
    if x in build.constants:
        x = laid_out(build, term.source)
        return value_of(x, build.graph.weights).movedim(-1, 0), weights_behind(x)
    if (loops[QUERY], loops[KEY]) != tuple(loops_over(x, [rank_of(x) - at]) for at in (2, 1)):
        return None
    while is_call(x, aten.slice.Tensor) and not argument(x, "start") and argument(x, "step") == 1:
        x = operand(x)
    return (value_of(x, build.graph.weights).mT, weights_behind(x)) if x in build.constants else None


@dataclass
class _Proof:
    """What follows about attention's logits from its formula and from the values of some of its `constants`."""

    found: AttentionParts
    prefix: Size
    constants: Mapping[PairTerm, Tensor]

    def always_hides(self) -> bool:
        """Whether later keys have no weight whatever else the logits hold."""
        return self._later() == ZERO if self.found.softmax == "none" else self._later().high == -math.inf

    def holds(self, padding: KeyPadding) -> bool:
        if self.always_hides() and not padding:
            return True
        # A finite mask takes a key's weight only while the query has a key that no mask covers, such as its own.
        own = self._logits(torch.eq, (0, 0), {each.term: each.clear for each in padding})
        padded = [self._logits(_all_pairs, _ANY_DISTANCE, {each.term: each.masked}).high for each in padding]
        is_finite = self.found.softmax != "none" and self._logits(torch.eq, (0, 0), {}).low > -math.inf
        return is_finite and max([self._later().high, *padded]) + UNDERFLOW < own.low

    def without(self, term: PairTerm) -> "_Proof":
        return replace(self, constants={each: values for each, values in self.constants.items() if each != term})

    def _later(self) -> Range:
        def pairs(keys: Tensor, queries: Tensor) -> Tensor:
            return (keys >= self.prefix) & (queries < self.prefix) if isinstance(self.prefix, int) else keys > queries

        return self._logits(pairs, _ANY_LATER, {})

    def _logits(self, pairs: _Pairs, distances: tuple[int, int], given: KnownRanges) -> Range:
        """Their range at some pairs, whose keys come after their queries by these distances."""
        facts = {term: known for term in parts_of_term(self.found.logits) if (known := _compared(term, distances))}
        for term, values in self.constants.items():
            keys, queries = (torch.arange(size, device="cpu") for size in values.shape[-2:])
            if (chosen := values[..., pairs(keys[:, None], queries)].float()).numel():
                facts[term] = hull([chosen.min().item(), chosen.max().item()])
        return bounds(self.found.logits, {**facts, **given})


class Causality(NamedTuple):
    """The queries of a prefix give no weight to any later key, with two exceptions that only a finite mask has."""

    padding: KeyPadding  # at the positions that these cover. Those are masked as keys too, so they reach no other.
    biases: frozenset[fx.Node]  # anywhere, if a request or an update puts a mask's value into one of these


def causality(
    build: Builder, found: AttentionParts, prefix: Size, fixed: set[str], so_far: KeyPadding
) -> Causality | None:
    """How the first `prefix` queries are kept from later keys, if they are. The keys of `so_far` must stay masked.

    The weights that the answer relies on are added to `fixed`.
    """
    if bounds(found.after, {SCORE: ZERO}) != ZERO:
        return None
    constants = {term: own for term in parts_of_term(found.logits) if (own := _constant(build, term))}
    proof = _Proof(found, prefix, {term: values for term, (values, _) in constants.items()})
    if (padding := next(filter(proof.holds, [so_far] if so_far else [(), _padding(build, found)]), None)) is None:
        if found.softmax != "none" and (weak := Logits(build, found.logits).weak_mask()):
            raise Miss(f"a score could outweigh its mask of {weak:g}, and so see the candidate: use -1e9 or -inf")
        return None
    for term, (_, weights) in constants.items():  # a learned bias must stay free to change
        if weights and proof.without(term).holds(padding):
            proof = proof.without(term)
    fixed.update(*(constants[term][1] for term in proof.constants))
    loads = () if proof.always_hides() and not padding else _numbers_in(found.logits) - proof.constants.keys()
    biases = (term.source.node for term in loads if term.source)
    return Causality(padding, frozenset(x for x in biases if not _is_ordinary_for_good(build, x)))


def _numbers_in(term: PairTerm) -> set[PairTerm]:
    """The loads and lookups whose values enter a term, other than through a comparison or as an index."""
    if term.dtype == torch.bool:
        return set()
    return {term} if term.source else set().union(*map(_numbers_in, term.operands))


def _is_ordinary_for_good(build: Builder, x: fx.Node) -> bool:
    return x in build.constants and not weights_behind(x) and bool((value_of(x, {}).abs() <= LARGEST_SCORE).all())


def _all_pairs(keys: Tensor, queries: Tensor) -> Tensor:
    return (keys >= 0) & (queries >= 0)


def _padding(build: Builder, found: AttentionParts) -> KeyPadding:
    """The masks that cover a key for all queries."""
    conditions = Logits(build, found.logits).under_a_softmax().conditions
    return tuple(each for each in conditions if each.is_by_key and each.term.dtype == torch.bool)
