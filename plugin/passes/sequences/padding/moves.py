"""Moves: calls that only copy whole rows, as padding, picking a position and joining sequences do.

Which row goes where is found by running the same operator on the rows' numbers.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.axes.equations import MOVE, Labelled, Rule
from recexport.ir.axes.table import rule_of
from recexport.ir.builder import Builder
from recexport.ir.loops import Loops, from_front, loops_over, pieces_of, product
from recexport.ir.nodes import (
    INDEX_TYPES,
    argument,
    arguments,
    dtype_of,
    is_call,
    operand,
    rank_of,
    shape_of,
    tensor_of,
)
from recexport.ir.tokens import numbered
from recexport.ir.views import squeezed, symbolic_dims, with_rank

aten, ops = torch.ops.aten, torch.ops.recexport
PAD, UNPAD = ops.pad_by_offsets.default, ops.unpad_by_offsets.default


class MoveSource(NamedTuple):
    node: fx.Node
    loops: Loops  # over its rows, with the samples outermost
    rows: Callable[[], fx.Node]  # for each row of the result, the number of the row that it copies, or -1


class Move(NamedTuple):
    dims: int  # how many of the result's first dimensions count its rows
    sources: list[MoveSource]  # a row that none of them gives is zeros
    reads: list[fx.Node]  # the nodes that decide which row goes where


def grid_of(x: fx.Node, dims: int) -> Loops:
    """The loops over the first dimensions of `x`, but with the samples of a [positions, samples] tensor first."""
    is_time_major = dims == 2 and isinstance(shape_of(x)[0], int) and not isinstance(shape_of(x)[1], int)
    return loops_over(x, range(dims)[:: -1 if is_time_major else 1])


def _numbers(build: Builder, x: fx.Node, dims: int) -> fx.Node:
    shape = shape_of(x)[:dims]
    return from_front(
        build, numbered(build, [product(shape)], x), pieces_of(shape_of(x), grid_of(x, dims)) or [], shape
    )


def call_on(build: Builder, node: fx.Node, operands: dict[fx.Node, fx.Node], new_dims: int = 0) -> fx.Node:
    """The node's call on other operands, which may have new dimensions in front or lack some at the end."""
    rule, given = rule_of(node), arguments(node)
    assert rule is not None and callable(node.target)
    for name, dims in rule.dims.items():
        given[name] = dims[0] + new_dims if isinstance(given[name], int) else [dim + new_dims for dim in dims]
    positional = list(given)[: max([len(node.args), *(list(given).index(name) + 1 for name in rule.dims)])]
    args, kwargs = [given[name] for name in positional], {k: v for k, v in node.kwargs.items() if k not in positional}
    args, kwargs = fx.node.map_arg((args, kwargs), lambda old: operands.get(old, old))
    return build.call(node.target, *args, **kwargs)


def _row_dims(rule: Rule, x: Labelled) -> int | None:
    """How many of the first dimensions of a moved operand count its rows: samples, and perhaps positions."""
    shape, last = shape_of(x.node), max(dim for dim, label in enumerate(x.labels) if label == MOVE)
    if last == 0 and not isinstance(shape[0], int) and len(rule.moved) == len(rule.operands):
        return None  # a slice or a concatenation of samples
    for dims in range(last + 1, min(3, len(shape))):
        row = x.labels[dims:]
        is_kept = rule.result.labels[-len(row) :] == row and all(map(x.is_named, range(dims, len(shape))))
        fits = symbolic_dims(shape[:dims]) and not symbolic_dims(shape[dims:])
        if is_kept and fits and all(_for_whole_rows(each, row) for each in rule.operands if each not in rule.moved):
            return dims
    return None


def _for_whole_rows(index: Labelled, row: tuple[str, ...]) -> fx.Node | None:
    """An index before it was expanded along these labels. None if it differs within a row, or is a mask."""
    if dtype_of(index.node) not in INDEX_TYPES:
        return None
    if set(row).isdisjoint(index.labels):
        return index.node
    own = operand(index.node) if is_call(index.node, aten.expand.default) else index.node
    return None if squeezed(with_rank(shape_of(own), len(index.labels))[-len(row) :]) else own


def _moved_numbers(build: Builder, rule: Rule, own: fx.Node, dims: int) -> fx.Node:
    """The call on the numbers of the rows of `own`, which gives -1 wherever it copies none of those."""
    node, numbers, row = rule.result.node, _numbers(build, own, dims), rule.uses_of(own)[0].labels[dims:]
    if is_call(node, PAD):
        return build.call(PAD, numbers, argument(node, "offsets"), argument(node, "width"), -1.0)
    if is_call(node, UNPAD):  # it fills with 0
        return build.call(aten.sub.Tensor, build.call_like(node, {own: build.call(aten.add.Tensor, numbers, 1)}), 1)
    operands = {own: numbers}
    for each in rule.operands:
        if each in rule.moved and each.node is not own:
            none = build.call(aten.full.default, [1] * dims, -1, dtype=torch.int64, device=tensor_of(own).device)
            operands[each.node] = build.expand(none, shape_of(each.node)[:dims])
        elif each not in rule.moved and not set(row).isdisjoint(each.labels) and (index := _for_whole_rows(each, row)):
            index = build.reshape(index, with_rank(shape_of(index), len(each.labels))[:dims])
            operands[each.node] = build.expand(index, shape_of(each.node)[:dims])
    return call_on(build, node, operands)


def move_of(build: Builder, node: fx.Node) -> Move | None:
    """The node as a move, if all that it does is to copy whole rows of samples or of positions."""
    if node in build.constants or (rule := rule_of(node)) is None or not rule.moved:
        return None
    moved = [each.node for each in rule.moved]
    if any(len(rule.uses_of(x)) > 1 or (dtype_of(x), rank_of(x)) != (dtype_of(node), rank_of(moved[0])) for x in moved):
        return None
    dims, *others = {_row_dims(rule, each) for each in rule.moved}
    if dims is None or others or (is_call(node, PAD) and argument(node, "padding") != 0):
        return None
    sources = [
        MoveSource(x, grid_of(x, dims), functools.cache(functools.partial(_moved_numbers, build, rule, x, dims)))
        for x in moved
    ]
    reads = [each for each in node.all_input_nodes if each not in moved]
    return Move(rank_of(node) - rank_of(moved[0]) + dims, sources, reads)
