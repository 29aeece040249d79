"""What a padding mask throws away need not be computed."""

from typing import Any

import torch
from torch import Tensor, fx

from recexport.ir.graph import Graph
from recexport.ir.nodes import RESHAPES, is_call, shape_of, value
from recexport.ir.rows import is_pointwise, permutation
from recexport.ops import fused

aten = torch.ops.aten
# Whether each comparison is true of padding, and which of its operands holds the positions.
_COMPARISONS = {
    aten.ge.Tensor: (True, 0),
    aten.le.Tensor: (True, 1),
    aten.lt.Tensor: (False, 0),
    aten.gt.Tensor: (False, 1),
}
_NEGATIONS = (aten.bitwise_not.default, aten.logical_not.default)


def _squeezed(node: Any) -> tuple[Any, ...]:
    return tuple(size for size in shape_of(node) if size != 1)


def _source(node: Any) -> Any:
    """`node` before dimensions of size 1 were added or taken away."""
    while is_call(node, *RESHAPES) and _squeezed(node) == _squeezed(node.args[0]):
        node = node.args[0]
    return node


def _position_dim(node: Any, grid: tuple[Any, ...]) -> int | None:
    """Where the positions are in a value that starts with (samples, positions), but for dimensions of size 1."""
    if not isinstance(value(node), Tensor) or _squeezed(node)[:2] != grid or shape_of(node)[0] != grid[0]:
        return None
    return shape_of(node).index(grid[1], 1)


def _lengths_behind(mask: Any, marks_padding: bool) -> tuple[Any, tuple[Any, ...]] | None:
    """(lengths, (samples, positions)), if `mask` is `arange(positions) >= lengths[:, None]` or its negation."""
    grid, mask = _squeezed(mask), _source(mask)
    while is_call(mask, *_NEGATIONS):
        mask, marks_padding = _source(mask.args[0]), not marks_padding
    if mask.target not in _COMPARISONS or _COMPARISONS[mask.target][0] != marks_padding:
        return None
    side = _COMPARISONS[mask.target][1]
    positions, lengths = mask.args[side], mask.args[1 - side]
    if len(grid) != 2 or not isinstance(grid[1], int) or isinstance(grid[0], int) or _squeezed(lengths) != grid[:1]:
        return None
    positions = _source(positions.args[0] if is_call(positions, aten.expand.default) else positions)
    counts_from_0 = is_call(positions, aten.arange.default) or (
        is_call(positions, aten.arange.start) and positions.args[0] == 0
    )
    lengths = _source(lengths)
    fits = counts_from_0 and shape_of(positions) == grid[1:] and shape_of(lengths) == grid[:1]
    return (lengths, grid) if fits and not value(lengths).is_floating_point() else None


def _masked(node: Any) -> list[tuple[Any, Any, bool]]:
    """(operand, mask, whether the operand is dropped where the mask is true)"""
    if is_call(node, aten.masked_fill.Scalar, aten.masked_fill.Tensor):
        return [(node.args[0], node.args[1], True)]
    if is_call(node, aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf):
        return [(node.args[1], node.args[0], False), (node.args[2], node.args[0], True)]
    return []


def _keeps_positions(user: Any, operand: Any, grid: tuple[Any, ...]) -> bool:
    """Whether each position of `user` reads only the same position of `operand`."""
    ours, theirs = _position_dim(user, grid), _position_dim(operand, grid)
    if ours is None or theirs is None:
        return False
    if is_call(user, *RESHAPES):
        return True
    if is_call(user, aten.transpose.int, aten.permute.default):
        return permutation(user)[ours] == theirs
    same_rank = value(user).dim() == value(operand).dim()
    by_row = is_call(user, fused.linear) or (is_call(user, aten.layer_norm.default) and len(user.args[1]) == 1)
    return same_rank and ours == theirs and (is_pointwise(user) or (by_row and ours < value(user).dim() - 1))


def _hoist(node: fx.Node, before: fx.Node) -> bool:
    """Compute `node` ahead of `before`, unless it depends on it."""
    if node is before:
        return False
    if node < before:
        return True
    if not all(_hoist(operand, before) for operand in node.all_input_nodes):
        return False
    before.prepend(node)
    return True


def skip_padding(graph: Graph) -> int:
    """Skipped the padded positions of linear layers whose results are masked there."""
    dropped: dict[tuple[fx.Node, fx.Node], Any] = {}  # for a use of a value, the lengths past which it is not read
    layers = []
    for node in reversed(graph.nodes):
        reasons = {dropped.get((node, user)) for user in node.users}
        if len(reasons) == 1 and (found := reasons.pop()):
            dropped.update(
                {
                    (operand, node): found
                    for operand in node.all_input_nodes
                    if _keeps_positions(node, operand, found[1])
                }
            )
            if is_call(node, fused.linear) and value(node).dim() == 3 and shape_of(node.args[0])[:2] == found[1]:
                layers.append((node, found[0]))
        for operand, mask, where_true in _masked(node):
            if (
                isinstance(operand, fx.Node)
                and node.args.count(operand) == 1
                and (found := _lengths_behind(mask, where_true))
            ):
                places = {(_position_dim(each, found[1]), value(each).dim()) for each in (operand, mask, node)}
                if len(places) == 1 and places.pop()[0] is not None:
                    dropped[operand, node] = found
    layers = [(node, lengths) for node, lengths in layers if _hoist(lengths, node)]
    for node, lengths in layers:
        node.update_arg(5, graph.call(node, aten._to_copy.default, lengths, dtype=torch.float32))
    return len(layers)
