"""What a padding mask throws away need not be computed.

A linear layer is told how many of each sample's positions are live: up to the last that its mask keeps. The others
hold whatever was in memory, so each reader that does not choose by the mask itself gets a `where` that does.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.graph import Graph
from recexport.ir.nodes import (
    Shape,
    argument,
    arguments,
    dtype_of,
    is_call,
    is_tensor,
    operand,
    rank_of,
    retarget,
    shape_of,
    tensor_of,
)
from recexport.ir.patterns import Call, match, note_miss
from recexport.ir.rows import SOFTMAXES, is_pointwise, permutation
from recexport.ir.views import squeezed
from recexport.ops import fused
from recexport.passes.attention.terms import DROWNS_A_SCORE
from recexport.passes.canonicalize.masks import two_valued

aten = torch.ops.aten


class _Mask(NamedTuple):
    """Of `grid` (samples, positions), the positions where `node` is `keeps` are read."""

    node: fx.Node
    keeps: bool
    grid: Shape
    unless_empty: bool = False  # a sample that keeps no position reads them all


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


def _lines_up(node: fx.Node, other: fx.Node, grid: Shape) -> bool:
    place = _position_dim(node, grid)
    return place is not None and (place, rank_of(node)) == (_position_dim(other, grid), rank_of(other))


def _mask_behind(chooser: object, x: object) -> tuple[_Mask, list[float]] | None:
    """The mask of which `chooser` is a function, if it has an entry for each position of `x`, and its two values."""
    if not is_tensor(chooser) or not is_tensor(x) or x is chooser or not dtype_of(x).is_floating_point:
        return None
    grid = squeezed(shape_of(chooser))
    if len(grid) != 2 or isinstance(grid[0], int) or not isinstance(grid[1], int) or not _lines_up(x, chooser, grid):
        return None
    found = two_valued(_unreshaped(chooser))
    return found and (_Mask(_unreshaped(found.mask), True, grid), found.values.tolist())


def _only_goes_into_a_softmax(node: fx.Node, grid: Shape) -> bool:
    if len(node.users) != 1 or _position_dim(user := next(iter(node.users)), grid) is None:
        return False
    if is_call(user, *SOFTMAXES):
        return argument(user, "dim") % rank_of(user) == _position_dim(user, grid)
    return is_call(user, aten.reshape.default) and _only_goes_into_a_softmax(user, grid)


def _masked(node: fx.Node) -> Iterator[tuple[fx.Node, _Mask]]:
    """The operands of `node` that it reads only where a mask keeps them."""
    if choice := match(Call(aten.where.self, "mask", "a", "b"), node):
        for x, is_chosen in ((choice["a"], True), (choice["b"], False)):
            if (
                choice["a"] is not choice["b"]
                and (found := _mask_behind(choice["mask"], x))
                and len(set(found[1])) == 2
            ):
                yield x, found[0]._replace(keeps=found[1][1] == is_chosen)
    if not (pair := match(Call((aten.mul.Tensor, fused.sum_product, aten.add.Tensor), "a", "b"), node)) or node.kwargs:
        return
    for x, chooser in ((pair["a"], pair["b"]), (pair["b"], pair["a"])):
        if (found := _mask_behind(chooser, x)) is None:
            continue
        mask, (otherwise, chosen) = found
        if node.target is not aten.add.Tensor:
            if (otherwise == 0) != (chosen == 0):
                yield x, mask._replace(keeps=chosen != 0)
        elif max(otherwise, chosen) == 0 and _only_goes_into_a_softmax(node, mask.grid):
            if min(otherwise, chosen) <= DROWNS_A_SCORE:
                yield x, mask._replace(keeps=chosen == 0, unless_empty=min(otherwise, chosen) > -math.inf)
            else:
                note_miss(
                    node, "skip_padding", f"a score could outweigh a mask of {min(otherwise, chosen):g}: add -1e9"
                )


def _keeps_positions(user: fx.Node, x: fx.Node, grid: Shape) -> bool:
    """Whether each position of `user` reads only the same position of `x`."""
    ours, theirs = _position_dim(user, grid), _position_dim(x, grid)
    if ours is None or theirs is None:
        return False
    if is_call(user, aten.reshape.default):
        return True
    if is_call(user, aten.permute.default):
        return permutation(user)[ours] == theirs
    by_row = is_call(user, fused.linear) or (
        is_call(user, aten.layer_norm.default) and len(argument(user, "normalized_shape")) == 1
    )
    return _lines_up(user, x, grid) and (is_pointwise(user) or (by_row and ours < rank_of(user) - 1))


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


def _positions(build: Builder, mask: _Mask) -> fx.Node:
    """1, 2 and so on, as floats."""
    device = tensor_of(mask.node).device
    return build.call(aten.arange.start, 1, int(mask.grid[1]) + 1, dtype=torch.float32, device=device)


def _live(build: Builder, mask: _Mask) -> fx.Node:
    """For each sample, how many positions there are up to the last that is read."""
    positions = _positions(build, mask)
    kept, dropped = positions, build.scalar(0, positions)
    numbered = build.call(
        aten.where.self, build.reshape(mask.node, mask.grid), *((kept, dropped) if mask.keeps else (dropped, kept))
    )
    live = build.call(aten.amax.default, numbered, [1], False)
    if mask.unless_empty:
        return build.call(
            aten.where.self, build.call(aten.eq.Scalar, live, 0), build.scalar(int(mask.grid[1]), live), live
        )
    return live


def _guard(build: Builder, use: _Use, mask: _Mask, live: fx.Node) -> None:
    """Give a reader zeros in place of the positions that were not computed."""
    build.visit(use.user)
    is_live = build.call(aten.le.Tensor, _positions(build, mask), build.reshape(live, (mask.grid[0], 1)))
    place = _position_dim(use.value, mask.grid)
    is_live = build.reshape(is_live, [size if dim in (0, place) else 1 for dim, size in enumerate(shape_of(use.value))])
    use.user.replace_input_with(use.value, build.call(aten.where.self, is_live, use.value, build.scalar(0, use.value)))


def _is_layer(node: fx.Node, grid: Shape) -> bool:
    return is_call(node, fused.linear) and rank_of(node) == 3 and shape_of(operand(node))[:2] == grid


def skip_padding(graph: Graph) -> int:
    """Skipped the padded positions of linear layers whose results are masked there."""
    dropped: dict[_Use, _Mask] = {}
    passed_on: set[_Use] = set()  # those whose user does not apply the mask, and is itself read through it
    readers: dict[fx.Node, set[_Use]] = {}  # for a value that is only read through a mask, the uses that apply it
    layers: dict[_Mask, list[fx.Node]] = {}
    for node in reversed(graph.nodes):
        uses = [_Use(node, user) for user in node.users]
        masks = {dropped.get(use) for use in uses}
        if len(masks) == 1 and (mask := next(iter(masks))):
            readers[node] = {end for use in uses for end in (readers[use.user] if use in passed_on else {use})}
            through = [_Use(x, node) for x in node.all_input_nodes if _keeps_positions(node, x, mask.grid)]
            dropped.update(dict.fromkeys(through, mask))
            passed_on.update(through)
            if _is_layer(node, mask.grid):
                layers.setdefault(mask, []).append(node)
        elif any(mask and _is_layer(node, mask.grid) for mask in masks):
            note_miss(node, "skip_padding", "its result is also read where the mask does not apply")
        for x, mask in _masked(node):
            dropped[_Use(x, node)] = mask
            passed_on.discard(_Use(x, node))
    build, count = Builder(graph), 0
    for mask, found in layers.items():
        skipping = [layer for layer in found if mask.node not in build.unranked and _hoist(mask.node, layer)]
        if skipping:
            build.visit(min(skipping))
            live = _live(build, mask)
            for layer in skipping:
                retarget(layer, fused.linear, *(arguments(layer) | {"live": live}).values())
            for use in sorted({use for layer in skipping for use in readers[layer]}):
                if not is_call(use.user, aten.where.self):
                    _guard(build, use, mask, live)
            count += len(skipping)
    return count
