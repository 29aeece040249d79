"""Whether attention keeps the queries of a prefix from all later keys, as a causal mask does, on any batch."""

import math
from collections.abc import Callable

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
from recexport.passes.sequences.masks.bounds import UNDERFLOW, ZERO, Range, bounds, hull
from recexport.passes.sequences.masks.pairs import laid_out
from recexport.passes.sequences.masks.terms import KEY, QUERY, SCORE, PairTerm, parts_of_term

aten = torch.ops.aten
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


class _Masks:
    """The ranges that the constant masks in some logits have at chosen pairs. `read` has the weights behind those."""

    def __init__(self, build: Builder, logits: PairTerm) -> None:
        self._build, self._logits = build, logits
        self.read: set[str] = set()

    def _constant(self, term: PairTerm) -> Tensor | None:
        """[..., keys, queries]: the constant that a term loads, or whose top left corner it loads."""
        if term.function != "load" or term.source is None or not term.varies >= {"key", "query"}:
            return None
        x, loops = term.source
        if x in self._build.constants:
            x = laid_out(self._build, term.source)
            self.read |= weights_behind(x)
            return value_of(x, self._build.graph.weights).movedim(-1, 0)
        if (loops[QUERY], loops[KEY]) != tuple(loops_over(x, [rank_of(x) - at]) for at in (2, 1)):
            return None
        while is_call(x, aten.slice.Tensor) and not argument(x, "start") and argument(x, "step") == 1:
            x = operand(x)
        if x not in self._build.constants:
            return None
        self.read |= weights_behind(x)
        return value_of(x, self._build.graph.weights).mT

    def logits_at(self, pairs: _Pairs, distances: tuple[int, int]) -> Range:
        facts = {}
        for term in parts_of_term(self._logits):
            if (values := self._constant(term)) is not None:
                keys, queries = (torch.arange(size, device="cpu") for size in values.shape[-2:])
                chosen = values[..., pairs(keys[:, None], queries)].float()
                facts |= {term: hull([chosen.min().item(), chosen.max().item()])} if chosen.numel() else {}
            elif known := _compared(term, distances):
                facts[term] = known
        return bounds(self._logits, facts)


def hides_later_keys(build: Builder, found: AttentionParts, prefix: Size, fixed: set[str]) -> bool:
    """Whether the first `prefix` queries give no weight to any later key. Adds the weights that say so to `fixed`."""

    def hidden(keys: Tensor, queries: Tensor) -> Tensor:
        return (keys >= prefix) & (queries < prefix) if isinstance(prefix, int) else keys > queries

    masks = _Masks(build, found.logits)
    later = masks.logits_at(hidden, (1, 1 << 40))
    if bounds(found.after, {SCORE: ZERO}) != ZERO:
        return False
    if found.softmax == "none" or later.high == -math.inf:
        is_hidden = later == ZERO or found.softmax != "none"
    else:
        # A finite mask takes a key's weight only while the query has a key that no mask covers, such as its own.
        is_hidden = later.high + UNDERFLOW < masks.logits_at(torch.eq, (0, 0)).low
        if not is_hidden and later.high < -UNDERFLOW:
            raise Miss("a padded position may have only masked keys, and then sees the candidate: let each see itself")
    if is_hidden:
        fixed |= masks.read
    return is_hidden
