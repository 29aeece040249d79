"""Has linear layers leave out the rows that a gate multiplies by zero, such as those of an expert that was not chosen.

Which rows those are is read from the gate on each batch. They hold whatever was in memory, so the product with the
gate gets a `where` that zeroes them.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.axes.table import is_reshape, rule_of
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.graph import Graph
from recexport.ir.loops import Loop, LoopPiece, carried, laid_over, loops_of, loops_over, pieces_of, product
from recexport.ir.matmuls import is_matmul
from recexport.ir.nodes import (
    INDEX_TYPES,
    Shape,
    ancestors,
    argument,
    arguments,
    aten_name,
    cat_dim,
    dtype_of,
    is_call,
    is_tensor,
    operand,
    rank_of,
    shape_of,
    tensor_of,
)
from recexport.ir.parts import loop_in_operand, piece_of, ranges_in
from recexport.ir.views import squeezed, symbolic_dims, with_rank
from recexport.ops import fused
from recexport.passes.canonicalize.indexing import counts_along
from recexport.passes.sequences.masks.leaks import Leaks

aten = torch.ops.aten
_PRODUCTS = (aten.mul.Tensor, aten.matmul.default, fused.sum_product)
_CHOICES = ("scatter", "scatter_add", "index_put", "one_hot", "relu")  # these leave zeros, as masks do
LEAST_WEIGHTS = 1024  # in a layer, below which finding its rows costs as much as computing them
MOST_EXPERTS = 256


class _Use(NamedTuple):
    """`user` reads `value` only where `live`, which has a dimension for each of these loops over the value."""

    user: fx.Node
    value: fx.Node
    live: fx.Node
    loops: tuple[Loop, ...]


class _Need(NamedTuple):
    """A value reaches a result only where `live`, and then only through `uses`."""

    live: fx.Node
    loops: tuple[Loop, ...]
    uses: frozenset[_Use]


def _is_float32(x: object) -> bool:
    return is_tensor(x) and dtype_of(x) == torch.float32


def _pieces(shape: Shape, loops: tuple[Loop, ...]) -> list[LoopPiece]:
    pieces = [piece for loop in loops if (piece := piece_of(shape, loop))]
    if len(pieces) < len(loops):
        raise CannotBuild
    return pieces


class _Needs:
    """Works back from each gate. `layers` has those whose results are needed only at some rows."""

    def __init__(self, build: Builder) -> None:
        self._build, self._leaks = build, Leaks(build)
        self._wanted: dict[fx.Node, list[_Need | None]] = defaultdict(list)  # None asks for the whole value
        self._layered: set[fx.Node] = set()  # the values that come from a layer that could leave out rows
        self._sparse: set[fx.Node] = set()  # those that come from a choice or a mask, and from no layer since
        self.layers: dict[fx.Node, _Need] = {}
        nodes = [node for node in build.graph.nodes if node not in build.constants]
        for node in nodes:
            if _can_skip(node) or (_is_float32(node) and self._layered.intersection(node.all_input_nodes)):
                self._layered.add(node)
            is_choice = aten_name(node) in _CHOICES or (is_tensor(node) and dtype_of(node) == torch.bool)
            is_layer = is_matmul(node) or is_call(node, fused.linear, fused.attention)
            if is_choice or (not is_layer and self._sparse.intersection(node.all_input_nodes)):
                self._sparse.add(node)
        for node in reversed(nodes):
            try:
                found = dict(self._of_operands(node)) if node in self._layered else {}
            except CannotBuild:
                found = {}
            for x in node.all_input_nodes:
                self._wanted[x].append(found.get(x))

    def _own(self, node: fx.Node) -> _Need | None:
        needs = [each for each in self._wanted[node] if each]
        if len(needs) < len(self._wanted[node]) or len({each.loops for each in needs}) != 1:
            return None
        either = functools.partial(self._build.call, aten.logical_or.default)
        live = functools.reduce(either, dict.fromkeys(each.live for each in needs))
        return _Need(live, needs[0].loops, frozenset().union(*(each.uses for each in needs)))

    def _of_operands(self, node: fx.Node) -> Iterator[tuple[fx.Node, _Need]]:
        if not self._build.unranked.isdisjoint([node, *node.all_input_nodes]):
            return
        if (need := self._own(node)) is None or is_call(node, aten.gather.default, aten.index.Tensor):
            yield from self._gated(node)
            return
        if _can_skip(node):
            self.layers[node] = need
        pieces = _pieces(shape_of(node), need.loops)
        along = [
            at for at, piece in enumerate(pieces) if is_call(node, aten.cat.default) and piece.dim == cat_dim(node)
        ]
        if along:
            yield from self._of_parts(node, need, pieces, along[0])
            return
        for x in filter(self._layered.__contains__, node.all_input_nodes):
            loops = tuple(filter(None, (loop_in_operand(node, x, loop) for loop in need.loops)))
            if len(loops) == len(need.loops) and all(loop.stride for loop in loops):
                yield x, need._replace(loops=loops)
            elif is_reshape(node) and (split := pieces_of(shape_of(x), need.loops)):  # tokens that were flattened
                loops = tuple(loop for piece in split for loop in loops_of(shape_of(x), [piece]))
                yield x, _Need(self._build.reshape(need.live, [loop.size for loop in loops]), loops, need.uses)
        if is_call(
            node, aten.where.self
        ):  # in a chain of them, an expert's own mask keeps fewer rows, and replaces the above
            yield from self._gated(node)

    def _of_parts(self, cat: fx.Node, need: _Need, pieces: list[LoopPiece], at: int) -> Iterator[tuple[fx.Node, _Need]]:
        """Each of the stacked experts has its own columns of the gate."""
        spans = list(ranges_in(cat, pieces[at]))
        if len(cat.all_input_nodes) < len(spans) or sum(piece.dim == cat_dim(cat) for piece in pieces) > 1:
            return
        for part, start, length in spans:
            if isinstance(start, int) and isinstance(length, int) and not symbolic_dims(shape_of(need.live)[at:][:1]):
                own = [piece._replace(size=length) if piece is pieces[at] else piece for piece in pieces]
                live = self._build.slice(need.live, at, start, start + length)
                loops = tuple(loop for piece in own for loop in loops_of(shape_of(part), [piece]))
                yield part, _Need(self._build.reshape(live, squeezed(shape_of(live))), loops, need.uses)

    def _gated(self, node: fx.Node) -> Iterator[tuple[fx.Node, _Need]]:
        """The needs that start at a node."""
        build = self._build
        operands = list(arguments(node).values()) if is_call(node, aten.where.self, *_PRODUCTS) else []
        if picked := _picks(build, node):
            x, (dim, index) = operand(node), picked
            sizes = [*shape_of(index)[:dim], shape_of(x)[dim], *shape_of(index)[dim + 1 :]]
            if all(size in (1, own) for size, own in zip(sizes, shape_of(x))):
                chosen = build.call(aten.scatter.value, build.expand(build.scalar(0, x), sizes), dim, index, 1.0)
                loops = [(dim, loop) for dim, size in enumerate(sizes) if size != 1 for loop in loops_over(x, [dim])]
                yield from self._need(node, x, build.call(aten.ne.Scalar, chosen, 0), dict(loops))
        elif is_call(node, aten.where.self) and node.args[1] is not node.args[2]:
            for x, is_chosen in zip(operands[1:], (True, False)):
                if is_tensor(x) and x in self._layered:
                    mask = operand(node) if is_chosen else build.call(aten.logical_not.default, operand(node))
                    yield from self._need(node, x, mask, _loops_of_a_gate(node, operand(node), x))
        elif is_call(node, *_PRODUCTS) and all(map(_is_float32, operands[:2])):
            for x, gate in itertools.permutations(operands[:2]):
                if x in self._layered and gate in self._sparse and gate is not x:
                    live = build.call(aten.ne.Scalar, gate, 0)
                    yield from self._need(node, x, live, _loops_of_a_gate(node, gate, x), multiplies=True)

    def _need(
        self, node: fx.Node, x: fx.Node, live: fx.Node, loops: dict[int, Loop], multiplies: bool = False
    ) -> Iterator[tuple[fx.Node, _Need]]:
        """`loops` has the loop over `x` for each dimension of `live`."""
        build, share = self._build, product(shape_of(x)) / product(loop.size for loop in loops.values())
        if not loops or getattr(share, "free_symbols", None) or x in ancestors(live):
            return
        if shared := [dim for dim, loop in loops.items() if not loop.stride]:  # as by the gates of several tasks
            live = build.call(aten.gt.Scalar, build.call(aten.amax.default, build.cast(live, torch.float32), shared), 0)
        own = tuple(loop for loop in loops.values() if loop.stride)
        live = build.reshape(live, [loop.size for loop in own])
        if own:
            live = self._with_leaks(live, x) if multiplies else live
            yield x, _Need(live, own, frozenset([_Use(node, x, live, own)] if multiplies else []))

    def _with_leaks(self, live: fx.Node, x: fx.Node) -> fx.Node:
        """NaN times zero is NaN, so nothing is left out in a sample that may bring one about."""
        given = (node for node in ancestors(x) if node.op == "placeholder" and node not in self._build.constants)
        sources = self._leaks.sources([x]).union(node for node in given if _is_float32(node) and rank_of(node))
        for node in self._leaks.reads(sources):
            self._wanted[node].append(None)
        shape = shape_of(live)
        dim = next((dim for dim, size in enumerate(shape) if not isinstance(size, int)), 0)
        if (leaks := self._leaks.samples(sources, shape[dim])) is None:
            return live
        leaks = self._build.reshape(leaks, [size if at == dim else 1 for at, size in enumerate(shape)])
        return self._build.call(aten.logical_or.default, live, leaks)


def _picks(build: Builder, node: fx.Node) -> tuple[int, fx.Node] | None:
    """The dimension and the index by which `x.gather(...)` or `x[arange(n)[:, None], index]` picks among a few."""
    if is_call(node, aten.gather.default):
        dim, index = argument(node, "dim") % max(rank_of(node), 1), operand(node, "index")
        index = operand(index) if is_call(index, aten.expand.default) else index
        shape = with_rank(shape_of(index), rank_of(node))
    elif is_call(node, aten.index.Tensor) and len(indices := argument(node, "indices")) == 2 and all(indices):
        dim, index, (samples, _, *rest) = 1, indices[1], shape_of(operand(node))
        if rank_of(indices[0]) != rank_of(index) or counts_along(indices[0], samples, rank_of(index)) != 0:
            return None
        if shape_of(index)[0] != samples or dtype_of(index) not in INDEX_TYPES:
            return None
        shape = (samples, product(shape_of(index)[1:]), *[1] * len(rest))
    else:
        return None
    count = shape_of(operand(node))[dim] if shape else 0
    if not isinstance(count, int) or not 0 < count <= MOST_EXPERTS:
        return None
    # A negative index counts from the end. The call itself refuses one that is out of range.
    return dim, build.call(aten.remainder.Scalar, build.cast(build.reshape(index, shape), torch.int64), count)


def _can_skip(node: fx.Node) -> bool:
    is_free = is_call(node, fused.linear) and not argument(node, "live") and not argument(node, "addend")
    return is_free and _is_float32(node) and math.prod(shape_of(operand(node, "weight"))[-2:]) >= LEAST_WEIGHTS


def _loops_of_a_gate(node: fx.Node, gate: fx.Node, x: fx.Node) -> dict[int, Loop]:
    """For each dimension of one operand of a call, the loop over another that the call pairs with it."""
    if (rule := rule_of(node)) is None:
        raise CannotBuild
    found = {}
    for dim, size in enumerate(shape_of(gate)):
        if size != 1:
            if not (loops := carried(rule.uses_of(gate)[0], rule.uses_of(x)[0], loops_over(gate, [dim]))):
                raise CannotBuild
            found[dim] = loops[0]
    return found


def _skipping(build: Builder, layer: fx.Node, need: _Need) -> fx.Node:
    """The layer at its live rows. One whose outputs are those of several experts becomes a group of layers."""
    (x, weight, bias, *_), shape = arguments(layer).values(), shape_of(layer)
    columns = [piece for piece in _pieces(shape, need.loops) if piece.dim == len(shape) - 1]
    if columns:
        width = min(piece.inner for piece in columns)
        *stack, depth = shape_of(weight)[:-2] + shape_of(weight)[-1:]
        rows, experts = shape[: len(shape) - 1 - len(stack)], shape[-1] // width
        if width == 1 or width * depth < LEAST_WEIGHTS:
            raise CannotBuild
        shape = (*rows, math.prod(stack) * experts, width)
        x = build.expand(build.reshape(x, (*rows, *stack, 1, depth)), (*rows, *stack, experts, depth))
        x, weight = build.reshape(x, (*shape[:-1], depth)), build.reshape(weight, (*shape[-2:], depth))
        bias = bias and build.reshape(bias, shape[-2:])
    live = laid_over(build, need.live, _pieces(shape, need.loops), shape[:-1])
    return build.reshape(build.define(fused.linear, (x, weight, bias, None, None, live), layer, shape), shape_of(layer))


def skip_gated(graph: Graph) -> int:
    """Skipped the rows of linear layers that a gate multiplies by zero."""
    build, count, uses = Builder(graph), 0, set[_Use]()
    for layer, need in _Needs(build).layers.items():
        build.like = layer
        try:
            if tensor_of(layer).is_cpu and layer not in ancestors(need.live):
                guards = {use: _pieces(shape_of(use.value), use.loops) for use in need.uses - uses}
                new = _skipping(build, layer, need)
                for use, pieces in sorted(guards.items(), key=lambda guard: guard[0].user):
                    live, zero = laid_over(build, use.live, pieces, shape_of(use.value)), build.scalar(0, use.value)
                    use.user.replace_input_with(use.value, build.call(aten.where.self, live, use.value, zero))
                layer.replace_all_uses_with(new)
                count, uses = count + 1, uses | need.uses
        except CannotBuild:
            continue
    graph.prune()
    graph.sort()
    return count
