"""Has linear layers over [samples, positions, features] skip the positions that a mask later drops.

A linear layer is told which positions are live. The others hold whatever was in memory, so a reader that multiplies
or adds the mask first gets a `where` that zeroes them.
"""

import contextlib
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.axes.table import SOFTMAXES
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.graph import Graph
from recexport.ir.loops import Loops, loops_over, through
from recexport.ir.nodes import (
    INDEX_TYPES,
    Shape,
    arguments,
    dtype_of,
    is_call,
    is_tensor,
    operand,
    rank_of,
    retarget,
    shape_of,
)
from recexport.ir.patterns import note_miss
from recexport.ir.views import squeezed
from recexport.ops import fused
from recexport.passes.canonicalize.masks import two_valued
from recexport.passes.sequences.masks.leaks import Leaks, any_by_sample
from recexport.passes.sequences.masks.logits import key_masks
from recexport.passes.sequences.masks.reads import MaskedRead, masked_read, masked_scores

aten = torch.ops.aten


class _Mask(NamedTuple):
    """Of `grid` (samples, positions), the positions where `node` is `keeps` are read."""

    node: fx.Node
    keeps: bool
    grid: Shape
    clear: fx.Node | None = None  # a sample in which this mask is nowhere true reads all positions
    leaks: fx.Node | None = None  # and so do these samples

    @property
    def nodes(self) -> list[fx.Node]:
        return list(filter(None, (self.node, self.clear, self.leaks)))


class _Use(NamedTuple):
    value: fx.Node
    user: fx.Node


def _unreshaped(node: fx.Node) -> fx.Node:
    """`node` before dimensions of size 1 were added or taken away."""
    while is_call(node, aten.reshape.default) and squeezed(shape_of(node)) == squeezed(shape_of(operand(node))):
        node = operand(node)
    return node


def _position_dim(node: fx.Node, grid: Shape) -> int | None:
    """Where the positions are in a value that starts with (samples, positions), but for dimensions of size 1."""
    if not is_tensor(node) or squeezed(shape_of(node))[:2] != grid or shape_of(node)[0] != grid[0]:
        return None
    return shape_of(node).index(grid[1], 1)


def _loops_of(node: fx.Node, grid: Shape) -> Loops | None:
    """The loops over a value's samples and positions."""
    return None if (dim := _position_dim(node, grid)) is None else loops_over(node, [0, dim])


def _grid_of(x: fx.Node) -> Shape | None:
    """The samples and positions that a value starts with."""
    grid = squeezed(shape_of(x))[:2] if is_tensor(x) and dtype_of(x).is_floating_point else ()
    is_grid = len(grid) == 2 and not isinstance(grid[0], int) and isinstance(grid[1], int)
    return grid if is_grid and _position_dim(x, grid) is not None else None


def _mask_of(read: MaskedRead, grid: Shape) -> _Mask | None:
    """A read's mask in a canonical form, so that two reads through the same mask compare as equal."""
    node = _unreshaped(read.mask.node)
    if squeezed(shape_of(node)) != grid or read.mask.loops != loops_over(node, range(rank_of(node))):
        return None
    if (found := two_valued(node)) is None or len(set(values := found.values.tolist())) < 2:
        return None
    return _Mask(_unreshaped(found.mask), values[1] == read.mask.truth, grid)


class _Masks:
    """Finds the masked uses of linear layers' results. `of` has each one's mask, and `chosen` those by `where`."""

    def __init__(self, build: Builder) -> None:
        self._build, self._leaks = build, Leaks(build)
        self._scored: set[fx.Node] = set()
        self.of: dict[_Use, _Mask] = {}
        self.chosen: set[_Use] = set()
        for node in build.graph.nodes:
            if is_call(node, fused.linear) or (
                is_tensor(node) and dtype_of(node).is_floating_point and self._scored.intersection(node.all_input_nodes)
            ):
                self._scored.add(node)
            build.visit(node)
            with contextlib.suppress(CannotBuild):
                if node in self._scored and is_call(node, aten.where.self, aten.mul.Tensor, fused.sum_product):
                    self._note_operands(node)
                elif node in self._scored and is_call(node, *SOFTMAXES):
                    self._note_scores(node)

    def _with_leaks(self, mask: _Mask, x: fx.Node) -> _Mask:
        return mask._replace(leaks=self._leaks.samples(self._leaks.sources([x]), mask.grid[0]))

    def _note_operands(self, node: fx.Node) -> None:
        for x in filter(self._scored.__contains__, node.all_input_nodes):
            if (grid := _grid_of(x)) is None:
                continue
            read = masked_read(node, x, _loops_of(x, grid))
            if read and (mask := _mask_of(read, grid)):
                self.of[_Use(x, node)] = self._with_leaks(mask, x) if read.multiplies else mask
                if not read.multiplies:
                    self.chosen.add(_Use(x, node))

    def _note_scores(self, softmax: fx.Node) -> None:
        found = masked_scores(self._build, softmax, self._scored.__contains__)
        if found is None or (grid := _grid_of(found.scores)) is None:
            return
        if any(use.user in found.chain for use in self.of):  # a `where` or a product needs no proof
            return
        conditions, floor, is_proven = found.logits.under_a_softmax()
        if conditions and is_proven and all(each.is_by_key for each in conditions):
            kept, clear = key_masks(self._build, conditions, (grid[0], grid[1]))
            mask = _Mask(kept, True, grid, None if floor is None else clear)
            self.of[_Use(found.scores, found.reader)] = self._with_leaks(mask, found.scores)
        elif (weak := found.logits.weak_mask()) is not None:
            note_miss(found.reader, "skip_padding", f"a score could outweigh a mask of {weak:g}: add -1e9")


def _keeps_positions(user: fx.Node, x: fx.Node, grid: Shape) -> bool:
    """Whether each position of `user` reads only the same position of `x`, where any number at all is harmless."""
    ours, theirs = _loops_of(user, grid), _loops_of(x, grid)
    if ours is None or theirs is None or dtype_of(x) in INDEX_TYPES:  # an index that is out of range is an error
        return False
    return through(user, x, ours) == theirs


def _hoist(node: fx.Node, before: fx.Node) -> bool:
    """Compute `node` ahead of `before`, unless it depends on it."""
    if node is before:
        return False
    if node < before:
        return True
    if not all(_hoist(each, before) for each in node.all_input_nodes):
        return False
    before.prepend(node)
    return True


def _live(build: Builder, mask: _Mask) -> fx.Node:
    """[samples, positions]: those that are read."""
    live = build.reshape(mask.node, mask.grid)
    live = live if mask.keeps else build.call(aten.logical_not.default, live)
    if mask.clear is not None:
        has_a_key = any_by_sample(build, mask.clear, mask.grid[0])
        live = build.call(aten.logical_or.default, live, build.call(aten.logical_not.default, has_a_key))
    return live if mask.leaks is None else build.call(aten.logical_or.default, live, mask.leaks)


def _guard(build: Builder, use: _Use, mask: _Mask, live: fx.Node) -> None:
    """Give a reader zeros in place of the positions that were not computed."""
    build.visit(use.user)
    place = _position_dim(use.value, mask.grid)
    is_live = build.reshape(live, [size if dim in (0, place) else 1 for dim, size in enumerate(shape_of(use.value))])
    use.user.replace_input_with(use.value, build.call(aten.where.self, is_live, use.value, build.scalar(0, use.value)))


def _is_layer(node: fx.Node, grid: Shape) -> bool:
    return is_call(node, fused.linear) and rank_of(node) == 3 and shape_of(operand(node))[:2] == grid


def skip_padding(graph: Graph) -> int:
    """Skipped the padded positions of linear layers whose results are masked there."""
    build, count = Builder(graph), 0
    applied = _Masks(build)
    dropped: dict[_Use, _Mask] = {}
    passed_on: set[_Use] = set()  # those whose user does not apply the mask, and is itself read through it
    readers: dict[fx.Node, set[_Use]] = {}  # for a value that is only read through a mask, the uses that apply it
    layers: dict[_Mask, list[fx.Node]] = {}
    for node in reversed(graph.nodes):
        uses = [_Use(node, user) for user in node.users]
        masks = {dropped.get(use) for use in uses}
        if len(masks) == 1 and (mask := next(iter(masks))):
            readers[node] = {end for use in uses for end in (readers[use.user] if use in passed_on else {use})}
            kept = [_Use(x, node) for x in node.all_input_nodes if _keeps_positions(node, x, mask.grid)]
            dropped.update(dict.fromkeys(kept, mask))
            passed_on.update(kept)
            if _is_layer(node, mask.grid):
                layers.setdefault(mask, []).append(node)
        elif any(mask and _is_layer(node, mask.grid) for mask in masks):
            note_miss(node, "skip_padding", "its result is also read where the mask does not apply")
        for use in applied.of.keys() & {_Use(x, node) for x in node.all_input_nodes}:
            dropped[use] = applied.of[use]
            passed_on.discard(use)
    for mask, found in layers.items():
        if mask.node in build.unranked:
            continue
        if skipping := [layer for layer in found if all(_hoist(each, layer) for each in mask.nodes)]:
            build.visit(min(skipping))
            live = _live(build, mask)
            for layer in skipping:
                retarget(layer, fused.linear, *(arguments(layer) | {"live": live}).values())
            for use in sorted({use for layer in skipping for use in readers[layer]}):
                if use not in applied.chosen:
                    _guard(build, use, mask, live)
            count += len(skipping)
    graph.prune()
    return count
