"""Which keys and which pairs a call of attention can leave out, and the formulas that tell its kernel so."""

import functools
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.constants import value_of
from recexport.ir.loops import iterations, loops_over, pieces_of, through
from recexport.ir.nodes import argument, is_call, operand, shape_of
from recexport.ir.tokens import run_mask
from recexport.ir.views import Size
from recexport.ops.formulas import PairFormulas
from recexport.passes.sequences.masks import terms
from recexport.passes.sequences.masks.bounds import ANY, BOOLEAN, ZERO, bounds
from recexport.passes.sequences.masks.leaks import Leaks
from recexport.passes.sequences.masks.logits import Logits, Masking, key_masks
from recexport.passes.sequences.masks.pairs import VIEWS, laid_out
from recexport.passes.sequences.masks.terms import KEY, SAMPLE, SCORE, PairOperand, PairTerm, apply, negated, number

aten = torch.ops.aten


class AttentionParts(NamedTuple):
    """`after(softmax(logits(query @ key.T))) @ values`, as found in a graph."""

    query: PairOperand
    key: PairOperand
    values: PairOperand
    logits: PairTerm
    softmax: str
    after: PairTerm = SCORE
    chain: Collection[fx.Node] = ()  # the nodes between the products


def _padded_keys(build: Builder, values: PairOperand) -> fx.Node | None:
    """If the values come straight from padding with zeros, the mask of the keys that are not padding."""
    x, loops = values.node, values.loops[SAMPLE] + values.loops[KEY]
    while is_call(x, *VIEWS, aten.slice.Tensor, aten.select.int) and (inner := through(x, operand(x), loops)):
        x, loops = operand(x), inner
    if not is_call(x, torch.ops.recexport.pad_by_offsets.default) or argument(x, "padding") != 0:
        return None
    is_grid = pieces_of(shape_of(x), loops) == pieces_of(shape_of(x), loops_over(x, [0, 1]))
    return (
        run_mask(build, operand(x, "offsets"), shape_of(x)[1])
        if is_grid and iterations(values.loops[KEY]) == shape_of(x)[1]
        else None
    )


def _masking(found: AttentionParts, logits: Logits) -> Masking:
    if bounds(found.after, {SCORE: ZERO}) != ZERO:
        return Masking([])
    return logits.as_weights() if found.softmax == "none" else logits.under_a_softmax(found.after != SCORE)


def _needed_keys(
    build: Builder, found: AttentionParts, logits: Logits, masking: Masking, grid: tuple[Size, Size]
) -> fx.Node | None:
    conditions, floor, is_proven = masking
    by_key = [each for each in conditions if each.is_by_key]
    if floor is None:
        masks = [key_masks(build, by_key, grid).kept] if by_key else []
        if found.softmax == "none" and logits.range.is_finite:
            masks += filter(None, [_padded_keys(build, found.values)])
        return functools.reduce(functools.partial(build.call, aten.logical_and.default), masks) if masks else None
    if by_key != conditions or not is_proven:  # a query that other masks leave with no key needs them all
        return None
    kept, clear = key_masks(build, by_key, grid)
    has_none = build.call(aten.logical_not.default, build.call(aten.any.dim, clear, 1, True))
    return build.call(aten.logical_or.default, kept, has_none)


def _finite_if(build: Builder, found: AttentionParts, logits: Logits) -> PairTerm | None:
    """A condition on pairs: a query's result is finite if it holds at one of its keys. None if each is finite."""
    weights = logits.range if found.softmax == "none" else bounds(found.after, {SCORE: BOOLEAN})
    if logits.range == ANY or not weights.is_finite:
        return number(0, torch.bool)
    sees = logits.above_minus_infinity() if found.softmax == "plain" else None
    return None if sees is None or _holds_for_each_query(build, sees) else sees


class Skipping(NamedTuple):
    keys: fx.Node | None  # the mask of those that are needed
    formulas: dict[str, PairTerm]
    masking: Masking


def skipping(build: Builder, found: AttentionParts, grid: tuple[Size, Size]) -> Skipping:
    """What attention can leave out: keys by a mask of `grid`, and pairs by a formula."""
    logits, leaks = Logits(build, found.logits), Leaks(build)
    conditions, floor, _ = masking = _masking(found, logits)
    keys = _needed_keys(build, found, logits, masking, grid)
    formulas = {"logits": logits.where_kept(conditions), "after": found.after}
    if by_pair := [each.keeps() for each in conditions if floor is not None or not each.is_by_key]:
        formulas["keeps"] = functools.reduce(functools.partial(apply, "and"), by_pair)
    if floor is not None:
        formulas["unmasked"] = found.logits

    divisions = {
        node
        for node in filter(leaks.may_divide_by_zero, found.chain)
        if node.args[-1] not in found.chain  # a function of the score is not stored, and so cannot be tested
    }
    sources = leaks.sources(x.node for x in (found.query, found.key, found.values)) | divisions
    if (conditions or keys) and (leaking := leaks.samples(sources, grid[0])):
        keys = keys and build.call(aten.logical_or.default, keys, leaking)
        formulas["logits"] = found.logits
        if by_pair:
            formulas["keeps"] = apply("or", formulas["keeps"], _per_sample(leaking))

    sees = _finite_if(build, found, logits)
    if by_zero := leaks.samples(divisions, grid[0]):
        sees = apply("and", sees or number(1, torch.bool), negated(_per_sample(by_zero)))
    return Skipping(keys, formulas | ({"sees": sees} if sees else {}), masking)


def _per_sample(mask: fx.Node) -> PairTerm:
    return PairTerm("load", torch.bool, source=PairOperand(mask, (loops_over(mask, [0]), (), (), ())))


def _holds_for_each_query(build: Builder, sees: PairTerm) -> bool:
    """Whether the masks are constants that leave each query a key, as a causal one does."""
    if any(part.source and part.source.node not in build.constants for part in terms.parts_of_term(sees)):
        return False
    numbered = FormulaInputs(build, torch.device("cpu"))
    formulas = PairFormulas("none", {"sees": terms.program(sees, numbered.number)})
    tensors = [value_of(x, build.graph.weights) for x in numbered.nodes]
    return bool(formulas.evaluate("sees", tensors, torch.ones(())).any(2).all())


class FormulaInputs:
    """Numbers the tensors that attention's formulas read, laid out as [samples, heads, keys, queries]."""

    def __init__(self, build: Builder, device: torch.device) -> None:
        self._build, self._device = build, device
        self.nodes: dict[fx.Node, int] = {}

    def number(self, term: PairTerm) -> int:
        build = self._build
        if term.source is None:
            dtype = torch.float32 if term.dtype == torch.bool else term.dtype
            x = build.call(aten.full.default, [1] * 4, term.number, dtype=dtype, device=self._device)
        else:
            x = build.cast(laid_out(build, term.source), term.dtype)
            x = x if term.function == "lookup" else build.reshape(x, shape_of(x)[:4])
        return self.nodes.setdefault(x, len(self.nodes))
