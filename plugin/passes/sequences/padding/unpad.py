"""Rewrites a sequence model to compute [tokens, ...] tensors in place of padded ones, by its `Demands`."""

import functools
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.axes.table import permutation, rule_of
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.graph import Graph
from recexport.ir.loops import (
    LoopPiece,
    Loops,
    from_front,
    is_varying,
    iterations,
    loops_over,
    pieces_of,
    product,
    rest_of,
    through,
    to_front,
)
from recexport.ir.nodes import (
    Shape,
    ancestors,
    arguments,
    is_call,
    is_tensor,
    operand,
    shape_of,
)
from recexport.ir.patterns import note_miss
from recexport.ir.tokens import TokenSet, numbered, take_rows
from recexport.ir.views import squeezed, with_rank
from recexport.ops import fused
from recexport.passes.sequences.masks.reads import masked_reads
from recexport.passes.sequences.padding.demands import (
    SEQUENCE_LAYERS,
    TOKEN_LOOKUPS,
    VIEWS,
    Demand,
    Demands,
    downstream,
    is_sequential,
    layer_weights,
    table_index,
)
from recexport.passes.sequences.padding.moves import PAD, UNPAD, Move, call_on
from recexport.passes.sequences.padding.sizes import compute_sizes
from recexport.passes.sequences.padding.split import split_layers

aten, ops = torch.ops.aten, torch.ops.recexport


class TokenRows(NamedTuple):
    """A value at some tokens: `table[picks]`, with zeros for a negative pick, or else the table itself.

    A row of the table has the value's rank, with size 1 for the grid's dimensions.
    """

    table: fx.Node
    picks: fx.Node | None = None


def _pieces(node: fx.Node, loops: Loops) -> list[LoopPiece]:
    if (pieces := pieces_of(shape_of(node), loops)) is None:
        raise CannotBuild
    return pieces


def _rest(node: fx.Node, loops: Loops) -> Shape:
    return rest_of(shape_of(node), _pieces(node, loops))


class _TokenRewriter:
    """Builds the calls that compute each sparse node at its tokens, and that read them from there."""

    def __init__(self, demands: Demands) -> None:
        self._demands, self._build = demands, demands.build
        self._computed: dict[fx.Node, fx.Node] = {}  # each sparse node, at its own tokens

    def gains(self, node: fx.Node, loops: Loops) -> bool:
        """Whether reading this node by tokens saves work: it comes from a sparse node, or from padding."""
        if is_call(node, *VIEWS) and (inner := through(node, operand(node), loops)):
            return self.gains(operand(node), inner)
        if move := self._demands.fits_move(node, loops):
            return is_call(node, PAD, UNPAD) or any(self.gains(source.node, source.loops) for source in move.sources)
        return node in self._demands.sparse and self._demands.sparse[node].loops == loops

    def rows(self, node: fx.Node, loops: Loops, at: TokenSet | fx.Node) -> TokenRows:
        """A value at some tokens, or at an index of places in which -1 stands for zeros."""
        build, rest = self._build, _rest(node, loops)
        index = lambda: at.places if isinstance(at, TokenSet) else at  # noqa: E731
        is_broadcast = is_call(node, aten.expand.default)
        if (
            is_call(node, *VIEWS)
            and (inner := through(node, operand(node), loops))
            and (is_broadcast or self.gains(node, loops))
        ):
            found = self.rows(operand(node), inner, at)
            return found._replace(table=_viewed(build, node, found.table, rest))
        if not self.gains(node, loops):
            return self._of_whole(node, loops, index())
        if move := self._demands.fits_move(node, loops):
            return self._moved(node, move, loops, index())
        own = self._demands.sparse[node].tokens
        if at is own:
            return TokenRows(self._computed[node])
        return TokenRows(self._computed[node], index() if own.numbers is None else self._through(own.numbers, index()))

    def _moved(self, node: fx.Node, move: Move, loops: Loops, index: fx.Node | None) -> TokenRows:
        build, parts = self._build, []
        for source in move.sources:
            table, own = self.rows(
                source.node, source.loops, self._through(self._demands.moved_rows(node, source, loops), index)
            )
            parts.append(TokenRows(build.reshape(table, (shape_of(table)[0], *_rest(node, loops))), own))
        if len(parts) == 1:
            return parts[0]
        return TokenRows(functools.reduce(functools.partial(build.call, aten.add.Tensor), map(self.gathered, parts)))

    def _through(self, numbers: fx.Node, index: fx.Node | None) -> fx.Node:
        return numbers if index is None else take_rows(self._build, numbers, index, -1)

    def _of_whole(self, node: fx.Node, loops: Loops, index: fx.Node | None) -> TokenRows:
        build, pieces = self._build, _pieces(node, loops)
        held = [1 if piece.dim is None else piece.size for piece in pieces]
        table = to_front(build, node, pieces, (product(held), *_rest(node, loops)))
        if held == (sizes := [piece.size for piece in pieces]):
            return TokenRows(table, index)
        spread = build.reshape(build.expand(numbered(build, held, node), sizes), [product(sizes)])
        return TokenRows(table, self._through(spread, index))

    def gathered(self, rows: TokenRows) -> fx.Node:
        return rows.table if rows.picks is None else take_rows(self._build, rows.table, rows.picks)

    def _operand(self, node: fx.Node, x: fx.Node, demand: Demand, own: TokenSet) -> fx.Node:
        build = self._build
        if not is_varying(demand.loops):
            found = build.expand(build.reshape(x, (1, *shape_of(x))), (own.count, *shape_of(x)))
        else:
            found = self.gathered(self.rows(x, demand.loops, own))
        rule = rule_of(node)
        assert rule is not None
        lacking = len(rule.result.batch_dims) - len(rule.uses_of(x)[0].batch_dims)  # which it is broadcast along
        return build.reshape(found, (own.count, *[1] * lacking, *shape_of(found)[1:]))

    def compute(self, node: fx.Node) -> None:
        build, (loops, tokens), reads = self._build, self._demands.sparse[node], self._demands.reads[node]
        if is_call(node, *SEQUENCE_LAYERS):
            self._computed[node] = self._layer(node, tokens, reads)
            return
        shape = (tokens.count, *_rest(node, loops))
        if is_call(node, *TOKEN_LOOKUPS):
            found = self._lookup(node, tokens)
        elif index := table_index(build, node):
            own = self.gathered(self.rows(index, reads[index].loops, tokens))
            found = take_rows(build, operand(node), build.reshape(own, [tokens.count]), None)
        else:
            operands = {
                x: self._operand(node, x, demand, tokens) for x, demand in reads.items() if isinstance(x, fx.Node)
            }
            found = call_on(build, node, operands, new_dims=1)
        self._computed[node] = build.reshape(found, shape)

    def _lookup(self, node: fx.Node, tokens: TokenSet) -> fx.Node:
        target = fused.row_lookup_at if node.target is ops.row_lookup.default else fused.padded_lookup_at
        return self._build.define(
            target, (*arguments(node).values(), tokens.places), node, (tokens.count, shape_of(node)[-1])
        )

    def _layer(self, node: fx.Node, tokens: TokenSet, reads: dict[str | fx.Node, Demand]) -> fx.Node:
        build, given = self._build, arguments(node)
        for name, demand in reads.items():
            assert isinstance(name, str)
            table, index = self.rows(given[name], *demand)
            given[name] = build.reshape(table, (shape_of(table)[0], *shape_of(given[name])[1:]))
            given["index" if name == "gates" else f"{name}_index"] = index
        if is_call(node, fused.attention):
            computed = tokens
            given |= {"query_places": tokens.places, "key_places": reads["key"].tokens.places}
        else:
            given["places"] = (computed := reads["gates"].tokens).places
        assert callable(node.target)
        found = build.define(node.target, tuple(given.values()), node, (computed.count, *shape_of(node)[1:]))
        if computed is not tokens:
            assert computed.numbers is not None
            found = take_rows(build, found, self._through(computed.numbers, tokens.places))
        return build.reshape(found, (tokens.count, 1, *shape_of(node)[1:]))

    def whole(self, node: fx.Node, loops: Loops, move: Move | None = None) -> fx.Node:
        """A value in its own shape, with zeros at the places that were not computed."""
        build, pieces = self._build, _pieces(node, loops)
        every = self._demands.sets.every(iterations(loops))
        table, index = self._moved(node, move, loops, None) if move else self.rows(node, loops, every)
        if index is not None:  # with a dimension for each piece, a region for the samples can do this
            table = take_rows(build, table, build.reshape(index, [piece.size for piece in pieces]))
        return from_front(build, table, pieces, shape_of(node))


def _viewed(build: Builder, view: fx.Node, table: fx.Node, rest: Shape) -> fx.Node:
    shape = (shape_of(table)[0], *rest)
    if is_call(view, aten.expand.default):
        return build.expand(build.reshape(table, (shape[0], *with_rank(shape_of(table)[1:], len(rest)))), shape)
    if is_call(view, aten.permute.default):
        return build.permute(table, [0, *(dim + 1 for dim in permutation(view))])
    if is_call(view, aten.reshape.default):
        return build.reshape(table, shape)
    return call_on(build, view, {operand(view): table}, new_dims=1)


class _Replacement(NamedTuple):
    old: fx.Node
    new: fx.Node
    user: fx.Node | None = None  # or all of them


def _replacements(demands: Demands) -> Iterator[_Replacement]:
    writer, build = _TokenRewriter(demands), demands.build
    for node in build.graph.nodes:
        build.like = node
        if node in demands.sparse:
            writer.compute(node)
        if node in demands.whole:
            yield _Replacement(node, writer.whole(node, demands.sparse[node].loops))
        for x, demand in demands.roots.get(node, ()):
            if not writer.gains(x, demand.loops):
                continue
            if move := demands.move_of(node):
                yield _Replacement(node, writer.whole(node, loops_over(node, range(move.dims)), move))
            else:
                yield _Replacement(x, writer.whole(x, demand.loops), node)


def _is_from_the_request(x: fx.Node) -> bool:
    while is_call(x, aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten._to_copy.default):
        x = operand(x)
    return x.op == "placeholder"


def _mark_zero_weights(build: Builder, sequential: Collection[fx.Node]) -> None:
    """Rewrite `x * w` as `x * where(w != 0, w, 0)` for an input `w`, which may be a mask held as numbers."""
    for node in build.graph.nodes:
        build.visit(node)
        if not is_call(node, aten.mul.Tensor, aten.matmul.default) or any(masked_reads(node)):
            continue
        for x, weights in itertools.permutations(node.all_input_nodes, 2):
            if x not in sequential or not is_tensor(weights) or not _is_from_the_request(weights):
                continue
            if len(squeezed(shape_of(weights))) == 2 < len(squeezed(shape_of(x))):
                kept = build.call(aten.ne.Scalar, weights, 0)
                node.replace_input_with(weights, build.call(aten.where.self, kept, weights, build.scalar(0, weights)))


def _demands_of(graph: Graph) -> Demands:
    build = Builder(graph, is_final=True)
    for node in graph.nodes:
        build.visit(node)
    return Demands(build)


def unpad_sequences(graph: Graph) -> int:
    """Computed sequences only at the tokens that can reach a result."""
    try:
        _mark_zero_weights(Builder(graph), downstream(graph.nodes, lambda x: is_sequential(x) or layer_weights(x)))
        demands = _demands_of(graph)
        if demands.roots and split_layers(demands):
            graph.prune()
            graph.sort()
            demands = _demands_of(graph)
        changes = [change for change in _replacements(demands) if change.new is not change.old]
    except CannotBuild:
        note_miss(graph.results[0], unpad_sequences.__name__, "its sizes do not divide into samples and positions")
        changes = []
    for old, new, user in changes:
        behind = ancestors(new)  # may hold the old node, where the two turn out to share calls
        for each in [user] if user else list(old.users):
            if each not in behind:
                each.replace_input_with(old, new)
    graph.prune()
    graph.sort()
    if changes:
        compute_sizes(graph)
    return len(changes)
