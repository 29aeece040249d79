"""Tokens: the places of a grid, such as [samples, positions], at which a value is needed."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.loops import Loops, iterations, pieces_of, product, through, to_front
from recexport.ir.nodes import argument, dtype_of, is_call, operand, shape_of, tensor_of
from recexport.ir.views import Size
from recexport.ops import fused

aten = torch.ops.aten


def run_mask(build: Builder, offsets: fx.Node, width: Size) -> fx.Node:
    shape = (shape_of(offsets)[0] - 1, width)
    return build.define(fused.run_mask, (offsets, build.size(width)), offsets, shape, torch.bool)


def places_of(build: Builder, mask: fx.Node, count: Size | None = None) -> fx.Node:
    """The places where a mask is true. Unless it is given, their count is a new size."""
    return build.call(operator.getitem, _compacted(build, mask, count), 0)


def _compacted(build: Builder, mask: fx.Node, count: Size | None = None) -> fx.Node:
    def results() -> tuple[torch.Tensor, ...]:
        sizes = build.graph.new_size() if count is None else count, product(shape_of(mask))
        return tuple(build.graph.fake(tensor_of(mask), [size], torch.int64) for size in sizes)

    return build.define_several(fused.compact, (mask, "" if count is None else str(count)), results)


def take_rows(build: Builder, rows: fx.Node, index: fx.Node, fill: float | None = 0.0) -> fx.Node:
    return build.define(fused.take_rows, (rows, index, fill), rows, (*shape_of(index), *shape_of(rows)[1:]))


def numbered(build: Builder, shape: Iterable[Size], like: fx.Node) -> fx.Node:
    """0, 1, 2 and so on, in this shape."""
    shape = tuple(shape)
    return build.reshape(
        build.call(aten.arange.default, build.size(product(shape)), device=tensor_of(like).device), shape
    )


@dataclass(eq=False)
class TokenSet:
    """Some of the places of a grid. Its nodes are built when first asked for. Without `make_mask`, it has all."""

    build: Builder
    size: Size  # of the grid
    make_mask: Callable[[], fx.Node] | None = None
    sources: frozenset[fx.Node] = frozenset()  # the nodes that the mask is computed from
    parts: frozenset["TokenSet"] = frozenset()  # of a union
    within: frozenset["TokenSet"] = frozenset()  # others that are known to hold all of these
    is_few: bool = False  # about one for each sample

    @functools.cached_property
    def mask(self) -> fx.Node:
        assert self.make_mask is not None
        return self.make_mask()

    @functools.cached_property
    def places(self) -> fx.Node | None:
        return None if self.make_mask is None else places_of(self.build, self.mask)

    @functools.cached_property
    def numbers(self) -> fx.Node | None:
        """For each place of the grid, the number of its token or -1."""
        return (
            None if self.make_mask is None else self.build.call(operator.getitem, _compacted(self.build, self.mask), 1)
        )

    @property
    def count(self) -> Size:
        return self.size if self.places is None else shape_of(self.places)[0]

    def flat_mask(self) -> fx.Node:
        return self.build.reshape(self.mask, [self.size])

    def is_in(self, other: "TokenSet") -> bool:
        if self is other or other.make_mask is None or any(each.is_in(other) for each in self.within):
            return True
        return all(each.is_in(other) for each in self.parts) if self.parts else any(map(self.is_in, other.parts))


class TokenSets:
    """Makes token sets, and gives the same object for the same tokens where it can tell."""

    def __init__(self, build: Builder) -> None:
        self._build = build
        self._known: dict[Hashable, TokenSet] = {}

    def _once(self, key: Hashable, size: Size, make_mask: Callable[[], fx.Node] | None, **facts: object) -> TokenSet:
        if key not in self._known:
            self._known[key] = TokenSet(self._build, product([size]), make_mask, **facts)  # type: ignore[arg-type]
        return self._known[key]

    def every(self, size: Size) -> TokenSet:
        return self._once(product([size]), size, None)

    def runs(self, offsets: fx.Node, width: Size) -> TokenSet:
        make = functools.partial(run_mask, self._build, offsets, width)
        return self._once((offsets, width), (shape_of(offsets)[0] - 1) * width, make, sources=frozenset([offsets]))

    def where(self, mask: fx.Node, loops: Loops, truth: bool = True) -> TokenSet:
        """The tokens at which a mask is `truth`. The grid is these loops over the mask."""
        while is_call(mask, aten.logical_not.default, aten.reshape.default, aten.permute.default):
            if dtype_of(operand(mask)) != torch.bool or (inner := through(mask, operand(mask), loops)) is None:
                break
            mask, loops, truth = operand(mask), inner, truth != (mask.target is aten.logical_not.default)
        size, pieces = iterations(loops), pieces_of(shape_of(mask), loops) or []
        is_plain = loops == ((size, 1),)
        if is_call(mask, fused.run_mask) and truth and is_plain:
            return self.runs(argument(mask, "offsets"), shape_of(mask)[1])

        def make() -> fx.Node:
            flat = mask if is_plain else to_front(self._build, mask, pieces, [size])
            return flat if truth else self._build.call(aten.logical_not.default, flat)

        return self._once((mask, loops, truth), size, make, sources=frozenset([mask]))

    def marked(
        self,
        key: Hashable,
        size: Size,
        index: Callable[[], fx.Node],
        of: TokenSet,
        sources: Iterable[fx.Node],
        is_few: bool,
    ) -> TokenSet:
        """The tokens that an index points to. It is computed from the tokens `of` and from `sources`."""

        def make() -> fx.Node:
            return self._build.define(fused.mark, (index(), self._build.size(size)), index(), [size], torch.bool)

        return self._once((key, of), size, make, sources=of.sources.union(sources), is_few=is_few or of.is_few)

    def derived(
        self, key: Hashable, size: Size, make: Callable[[], fx.Node], of: TokenSet, sources: Iterable[fx.Node] = ()
    ) -> TokenSet:
        return self._once((key, of), size, make, sources=of.sources.union(sources))

    def same(self, key: Hashable, tokens: TokenSet) -> None:
        """Record that the derivation `key` leaves these tokens as they are."""
        self._known[key, tokens] = tokens

    def union(self, given: Iterable[TokenSet]) -> TokenSet:
        kept: list[TokenSet] = []
        for each in (part for tokens in given for part in sorted(tokens.parts, key=self._order) or [tokens]):
            if not any(each.is_in(other) for other in kept):
                kept = [other for other in kept if not other.is_in(each)] + [each]
        if len(kept) == 1:
            return kept[0]
        facts = {
            "sources": frozenset().union(*(each.sources for each in kept)),
            "is_few": all(each.is_few for each in kept),
        }
        make = functools.partial(self._combined, aten.logical_or.default, kept)
        return self._once(frozenset(kept), kept[0].size, make, parts=frozenset(kept), **facts)

    def intersection(self, a: TokenSet, b: TokenSet) -> TokenSet:
        if a.is_in(b) or b.is_in(a):
            return a if a.is_in(b) else b
        make, both = functools.partial(self._combined, aten.logical_and.default, [a, b]), frozenset((a, b))
        return self._once(
            ("both", both), a.size, make, sources=a.sources | b.sources, within=both, is_few=a.is_few or b.is_few
        )

    def _order(self, tokens: TokenSet) -> int:
        return list(self._known.values()).index(tokens)

    def _combined(self, how: torch._ops.OpOverload, parts: list[TokenSet]) -> fx.Node:
        return functools.reduce(functools.partial(self._build.call, how), (each.flat_mask() for each in parts))
