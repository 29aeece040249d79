"""Finds the tokens at which each value is needed.

A demand starts where a model unpads, indexes or masks a sequence, and is passed back from each call to its operands.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import sympy
import torch
from torch import fx

from recexport.ir.axes.table import FILLS, rule_of
from recexport.ir.builder import Builder
from recexport.ir.loops import (
    Loops,
    is_broadcast,
    iterations,
    loops_over,
    pieces_of,
    product,
    rest_of,
    through,
    to_front,
)
from recexport.ir.nodes import (
    INDEX_TYPES,
    ancestors,
    argument,
    arguments,
    dtype_of,
    is_call,
    is_tensor,
    operand,
    rank_of,
    shape_of,
    tensor_of,
)
from recexport.ir.patterns import match
from recexport.ir.tokens import TokenSet, TokenSets, take_rows
from recexport.ir.views import Size, squeezed, symbolic_dims
from recexport.ops import fused
from recexport.ops.formulas import PairFormulas
from recexport.passes.optimize.share_lookups import EXPANSION
from recexport.passes.sequences.masks.leaks import Leaks
from recexport.passes.sequences.masks.reads import MaskedRead, masked_reads
from recexport.passes.sequences.padding.moves import PAD, UNPAD, Move, MoveSource, move_of

aten, ops = torch.ops.aten, torch.ops.recexport
VIEWS = (aten.reshape.default, aten.permute.default, aten.expand.default, aten.slice.Tensor, aten.select.int)
TOKEN_LOOKUPS = (ops.row_lookup.default, ops.padded_lookup.default)  # these can read some tokens only
SEQUENCE_LAYERS = (fused.attention, fused.recurrent)
_LAYERS = (aten.linear.default, aten.layer_norm.default)
_MOST_PARTS = 12  # in a union of token sets. More mean a loop over the positions, which needs them all.
_FEW, _LARGE = 16, 1 << 14  # positions, and weights at each, from which finding the tokens pays
_LONG, _MOST_KEPT = 1000, 0.75  # a size that varies is taken to be long, to estimate the share that a slice keeps


class Demand(NamedTuple):
    """A value is needed only at these tokens."""

    loops: Loops  # the grid, within the value
    tokens: TokenSet


def table_index(build: Builder, node: fx.Node) -> fx.Node | None:
    """The index, if the node picks rows of a constant."""
    if not is_call(node, aten.index_select.default) or operand(node) not in build.constants or argument(node, "dim"):
        return None
    return index if dtype_of(index := operand(node, "index")) in INDEX_TYPES and rank_of(index) == 1 else None


class Demands:
    """`sparse` has the nodes to compute at some tokens only, and `reads` what each of them needs of its operands.

    Views and moves are neither: a demand passes through them. `roots` has the nodes that start a demand.
    """

    def __init__(self, build: Builder) -> None:
        self.build, self.sets = build, TokenSets(build)
        self.sparse: dict[fx.Node, Demand] = {}
        self.reads: dict[fx.Node, dict[str | fx.Node, Demand]] = {}  # by the operand, or by its parameter's name
        self.roots: dict[fx.Node, list[tuple[fx.Node, Demand]]] = {}
        self.whole: set[fx.Node] = set()  # the sparse nodes that are needed in their own shapes too
        self.wanted: dict[fx.Node, list[Demand | None]] = defaultdict(list)  # None asks for the whole value
        self.move_of = functools.cache(functools.partial(move_of, build))
        nodes = build.graph.nodes
        # Elsewhere a sample's padded positions are few or cheap, and one region for the whole sample does better.
        self._sequential = downstream(nodes, is_sequential)
        self._leaks = Leaks(build)
        self._ancestors = functools.cache(ancestors)
        for node in reversed(nodes):
            for source, demand in (
                self._visit(node) if is_tensor(node) and node not in build.constants else _all_of(node)
            ):
                self.wanted[source].append(demand)

    def fits_move(self, node: fx.Node, loops: Loops) -> Move | None:
        """The node's move, if these loops run over the rows that it moves."""
        move, pieces = self.move_of(node), pieces_of(shape_of(node), loops)
        if move is None or not pieces or any(piece.dim is None or piece.dim >= move.dims for piece in pieces):
            return None
        return None if squeezed(rest_of(shape_of(node), pieces)[: move.dims]) else move

    def moved_rows(self, node: fx.Node, source: MoveSource, loops: Loops) -> fx.Node:
        """For each place of these loops over a move, the row of `source` that it copies, or -1."""
        size = iterations(loops)
        return to_front(self.build, source.rows(), pieces_of(shape_of(node), loops) or [], [size])

    def _through_move(self, node: fx.Node, move: Move, demand: Demand) -> Iterator[tuple[fx.Node, Demand | None]]:
        for source in move.sources:
            if is_call(node, PAD) and self.sets.runs(operand(node, "offsets"), shape_of(node)[1]).is_in(demand.tokens):
                yield source.node, None
                continue

            def index(source: MoveSource = source) -> fx.Node:
                rows, places = self.moved_rows(node, source, demand.loops), demand.tokens.places
                return rows if places is None else take_rows(self.build, rows, places, -1)

            size, count = iterations(source.loops), iterations(demand.loops)
            is_few = (
                demand.tokens.make_mask is None
                and symbolic_dims((count,)) == 1
                and count != size
                and not is_call(node, UNPAD)
            )
            key = node, source.node, demand.loops
            yield (
                source.node,
                Demand(source.loops, self.sets.marked(key, size, index, demand.tokens, move.reads, is_few)),
            )

    def _root(self, node: fx.Node) -> list[tuple[fx.Node, Demand]]:
        """The demands that start at a node: it is needed whole, but reads only some tokens of these operands."""
        if (
            (move := self.move_of(node))
            and len(move.sources) == 1
            and not is_call(node, PAD)
            and not match(EXPANSION, node)
        ):
            (source,), own = move.sources, loops_over(node, range(move.dims))
            if is_call(node, UNPAD):
                return [
                    (
                        source.node,
                        Demand(source.loops, self.sets.runs(operand(node, "offsets"), shape_of(source.node)[1])),
                    )
                ]
            size, mask = product(shape_of(node)[: move.dims]), mask_behind(next(iter(move.reads), None))
            if mask and source.loops[0].size == product(shape_of(mask)) and len(source.loops) == 1:
                return [(source.node, Demand(source.loops, self._where_true(mask)))]
            if source.node not in self._sequential or not _may_drop_many(move, size):
                return []
            found = self._through_move(node, move, Demand(own, self.sets.every(size)))
            return [(x, demand) for x, demand in found if demand]
        reads = {read.operand: read for read in reversed(list(masked_reads(node))) if read.operand in self._sequential}
        return [(x, Demand(read.loops, self._kept_by(read))) for x, read in reads.items()]

    def _where_true(self, mask: fx.Node) -> TokenSet:
        return self.sets.where(mask, loops_over(mask, range(rank_of(mask))))

    def _kept_by(self, read: MaskedRead) -> TokenSet:
        tokens, pieces = self.sets.where(*read.mask), pieces_of(shape_of(read.mask.node), read.mask.loops)
        sources = self._leaks.sources([read.operand]) if read.multiplies else None
        if not sources or not pieces:
            return tokens
        build, shape = self.build, (pieces[0].size, product(piece.size for piece in pieces[1:]))

        def with_leaks() -> fx.Node:
            leaks = self._leaks.samples(sources, shape[0])
            return build.call(aten.logical_or.default, build.reshape(tokens.mask, shape), leaks)

        found = self.sets.derived(sources, tokens.size, with_leaks, tokens, self._leaks.reads(sources))
        tokens.within |= {found}
        return found

    def _visit(self, node: fx.Node) -> Iterator[tuple[fx.Node, Demand | None]]:
        wanted = list(dict.fromkeys(self.wanted[node]))
        left: list[Demand | None] = []
        for demand in wanted:
            if demand is None:
                left.append(None)
            elif is_call(node, *VIEWS) and (inner := through(node, operand(node), demand.loops)):
                yield operand(node), None if is_broadcast(inner) else demand._replace(loops=inner)
            elif move := self.fits_move(node, demand.loops):
                yield from self._through_move(node, move, demand)
                yield from ((each, None) for each in move.reads)
            else:
                left.append(demand)
        if not left:
            return
        own = None if is_call(node, *VIEWS) else self._own(node, left if len(left) == len(wanted) else [None])
        if own and (reads := self._reads(node, own)) is not None:
            self.sparse[node], self.reads[node] = own, reads
            given = arguments(node)
            operands = [(given[each] if isinstance(each, str) else each, demand) for each, demand in reads.items()]
            yield from ((x, None if is_broadcast(demand.loops) else demand) for x, demand in operands)
            yield from ((x, None) for x in node.all_input_nodes if x not in dict(operands))
            return
        self.whole.discard(node)
        if roots := self._root(node):
            self.roots[node] = roots
        yield from roots
        yield from ((x, None) for x in node.all_input_nodes if x not in dict(roots))

    def _own(self, node: fx.Node, wanted: list[Demand | None]) -> Demand | None:
        """The tokens at which to compute a node, or None to leave it as it is."""
        demands = [each for each in wanted if each]
        if len(demands) == len(wanted) and len({each.loops for each in demands}) == 1:
            tokens = self.sets.union(each.tokens for each in demands)
            is_before_them = not any(node in self._ancestors(source) for source in tokens.sources)
            if is_before_them and len(tokens.parts) <= _MOST_PARTS:
                return Demand(demands[0].loops, tokens)
        # A region takes only one size that varies, so compute the node with such dimensions flattened.
        dims = [dim for dim, size in enumerate(shape_of(node)) if not isinstance(size, int)]
        if is_call(node, *SEQUENCE_LAYERS) or (len(dims) > 1 and is_call(node, *_LAYERS)):
            self.whole.add(node)
            dims = list(range(max(dims, default=0) + 1))
            return Demand(loops_over(node, dims), self.sets.every(product(shape_of(node)[dim] for dim in dims)))
        return None

    def _reads(self, node: fx.Node, own: Demand) -> dict[str | fx.Node, Demand] | None:
        """What a node needs of its operands, or None if it cannot be computed token by token."""
        pieces = pieces_of(shape_of(node), own.loops)
        if pieces is None or symbolic_dims(rest := rest_of(shape_of(node), pieces)) or not tensor_of(node).is_cpu:
            return None
        if is_call(node, *SEQUENCE_LAYERS):
            return self._reads_of_a_layer(node, own) if own.loops == loops_over(node, [0]) else None
        if is_call(node, *TOKEN_LOOKUPS):
            is_by_id = own.loops == loops_over(node, range(rank_of(node) - 1))
            return {} if is_by_id and dtype_of(node) == torch.float32 and own.tokens.make_mask else None
        if index := table_index(self.build, node):
            inner = through(node, index, own.loops)
            return {index: own._replace(loops=inner)} if inner and not is_broadcast(inner) and rest[0] == 1 else None
        if is_call(node, *FILLS) or (not dtype_of(node).is_floating_point and not squeezed(rest)):
            return None
        # The tokens become a new first dimension, so they must lie where the call takes any number of dimensions.
        if (rule := rule_of(node)) is None or not rule.is_batched or is_call(node, operator.getitem):
            return None
        if any(piece.dim not in (None, *rule.result.batch_dims) for piece in pieces):
            return None
        batched = [each.node for each in rule.operands if each.batch_dims]
        if rule.dims and len(set(map(rank_of, batched))) > 1:
            return None
        found: dict[str | fx.Node, Demand] = {}
        for x in batched:
            is_alike = len({len(each.batch_dims) for each in rule.uses_of(x)}) == 1
            if not is_alike or (inner := through(node, x, own.loops)) is None:
                return None
            found[x] = own._replace(loops=inner)
        # A mask costs more than a few tokens, unless it chooses between two ways to compute them.
        has_two_ways = is_call(node, aten.where.self) and self._sequential.issuperset(node.args[1:])
        for read in () if own.tokens.is_few and not has_two_ways else masked_reads(node, own.loops):
            if read.operand in self._sequential:
                found[read.operand] = Demand(read.loops, self.sets.intersection(own.tokens, self._kept_by(read)))
        return found or None

    def _reads_of_a_layer(self, node: fx.Node, own: Demand) -> dict[str | fx.Node, Demand]:
        build, tokens = self.build, own.tokens

        def rows(name: str, at: TokenSet) -> Demand:
            return Demand(loops_over(operand(node, name), [0]), at)

        if is_call(node, fused.recurrent):
            return {"gates": rows("gates", self.steps_before(node, tokens))}
        size, formulas = shape_of(operand(node, "key"))[0], argument(node, "formulas")
        if mask := mask_behind(argument(node, "key_places")):
            keys = self._where_true(mask)
        elif tokens.make_mask and PairFormulas.parse(formulas).can_leave_out_keys:
            grid, tensors = argument(node, "grid"), argument(node, "tensors")

            def reached() -> fx.Node:
                shape = [build.size_of(grid[0]), build.size_of(grid[2])]
                return build.define(fused.reach, (tokens.places, grid, tensors, formulas), node, shape, torch.bool)

            keys = self.sets.derived(node, size, reached, tokens, tensors)
        else:
            keys = self.sets.every(size)
        return {"query": rows("query", tokens), "key": rows("key", keys), "values": rows("values", keys)}

    def steps_before(self, node: fx.Node, tokens: TokenSet) -> TokenSet:
        """These tokens of a recurrent layer, and all the earlier steps that their states depend on."""
        build, is_reversed = self.build, argument(node, "is_reversed")
        if tokens.make_mask is None:
            return tokens
        shape = shape_of(operand(node, "state"))[0], build.size_of(argument(node, "width"))

        def make() -> fx.Node:
            sums = build.call(aten.cumsum.default, mask := build.reshape(tokens.mask, shape), 1)
            if is_reversed:
                return build.call(aten.gt.Scalar, sums, 0)
            before = build.call(aten.sub.Tensor, sums, build.cast(mask, torch.int64))
            return build.call(aten.lt.Tensor, before, build.call(aten.sum.dim_IntList, mask, [1], True))

        found = self.sets.derived(("steps", is_reversed), tokens.size, make, tokens)
        tokens.within |= {found} - {tokens}
        self.sets.same(("steps", is_reversed), found)
        return found


def _may_drop_many(move: Move, count: Size) -> bool:
    """Whether a move that gives `count` rows may leave enough unread to pay for finding them. `x[:, :-1]` does not."""
    given = iterations(move.sources[0].loops)
    if any(map(is_tensor, move.reads)):
        return count != given
    share = sympy.sympify(count) / given
    return not (share.subs(dict.fromkeys(share.free_symbols, _LONG)) - _MOST_KEPT).is_positive


def mask_behind(places: fx.Node | None) -> fx.Node | None:
    """The mask that `places_of` made these places from, if it did."""
    is_places = isinstance(places, fx.Node) and places.args[1:] == (0,) and is_call(places.args[0], fused.compact)
    return operand(operand(places)) if places and is_places else None


def layer_weights(node: fx.Node) -> Size:
    """How many weights a linear layer applies at each position of a sample. It is 0 for any other call."""
    rows = squeezed(shape_of(node)[:-1]) if is_call(node, aten.linear.default) else ()
    has_positions = symbolic_dims(rows) == 1 and max(size if isinstance(size, int) else 0 for size in rows) >= _FEW
    return product(shape_of(operand(node, "weight"))) if has_positions else 0


def downstream(nodes: list[fx.Node], is_start: Callable[[fx.Node], object]) -> set[fx.Node]:
    """The tensors that pass this test, and those that come from them."""
    found: set[fx.Node] = set()
    for node in filter(is_tensor, nodes):
        if is_start(node) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def is_sequential(node: fx.Node) -> bool:
    """Whether it is attention, a recurrent layer, padding, a large layer, or a value with several varying sizes."""
    return is_call(node, *SEQUENCE_LAYERS, PAD) or symbolic_dims(shape_of(node)) > 1 or layer_weights(node) >= _LARGE


def _all_of(node: fx.Node) -> Iterator[tuple[fx.Node, None]]:
    return ((each, None) for each in node.all_input_nodes)
