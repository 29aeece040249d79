"""Operators that only move whole rows, as padding, picking a position and joining sequences do.

Which row goes where is found by running the same operator on the rows' numbers.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.loops import Loops, from_front, loops_over, pieces_of, product
from recexport.ir.nodes import (
    INDEX_TYPES,
    argument,
    arguments,
    cat_dim,
    dtype_of,
    has_uniform_parts,
    is_call,
    operand,
    parts_of,
    rank_of,
    shape_of,
    tensor_of,
)
from recexport.ir.tokens import numbered
from recexport.ir.views import symbolic_dims

aten, ops = torch.ops.aten, torch.ops.recexport
PAD, UNPAD = ops.pad_by_offsets.default, ops.unpad_by_offsets.default


class Source(NamedTuple):
    node: fx.Node
    loops: Loops  # over its rows, with the samples outermost
    rows: Callable[[], fx.Node]  # for each row of the result, the number of the row that it copies, or -1


class Move(NamedTuple):
    dims: int  # how many of the result's first dimensions count its rows
    sources: list[Source]  # a row that none of them gives is zeros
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


def _gather_index(node: fx.Node) -> tuple[fx.Node, int] | None:
    """An index that is the same along the last dimensions, and how many dimensions come before those."""
    index = operand(node, "index")
    if not is_call(index, aten.expand.default) or rank_of(own := operand(index)) != rank_of(node):
        return None
    dims = 2 if rank_of(node) > 2 else 1
    is_by_row = set(shape_of(own)[dims:]) == {1} and shape_of(node)[dims:] == shape_of(operand(node))[dims:]
    return (own, dims) if is_by_row and argument(node, "dim") % rank_of(node) < dims else None


def _of_one_source(build: Builder, node: fx.Node) -> tuple[int, Callable[[fx.Node], fx.Node]] | None:
    """How many of the source's dimensions count its rows, and the operator as a function of their numbers."""
    x = operand(node)
    alike = lambda numbers: build.call_like(node, {x: numbers})  # noqa: E731
    if is_call(node, PAD) and argument(node, "padding") == 0:
        return 1, lambda numbers: build.call(PAD, *(arguments(node) | {"values": numbers, "padding": -1.0}).values())
    if is_call(node, UNPAD):
        return 2, lambda numbers: build.call(aten.sub.Tensor, alike(build.call(aten.add.Tensor, numbers, 1)), 1)
    if is_call(node, aten.index.Tensor):
        indices = argument(node, "indices")
        is_plain = all(each is None or dtype_of(each) in INDEX_TYPES for each in indices) and x not in indices
        return (len(indices), alike) if is_plain and len(indices) <= 2 else None
    if is_call(node, aten.gather.default) and (found := _gather_index(node)):
        (index, dims), dim = found, argument(node, "dim") % rank_of(node)
        return dims, lambda numbers: build.call(
            aten.gather.default,
            numbers,
            dim,
            build.expand(build.reshape(index, shape_of(index)[:dims]), shape_of(node)[:dims]),
        )
    if is_call(node, aten.index_select.default, aten.select.int, aten.slice.Tensor, aten.flip.default):
        given = argument(node, "dims") if node.target is aten.flip.default else [argument(node, "dim")]
        if not given or not rank_of(x):
            return None
        dim, *others = (each % rank_of(x) for each in given)
        dims = 2 if dim or isinstance(shape_of(x)[0], int) else 1
        if others or dim > 1 or given[0] < 0 or (dims == 1 and not is_call(node, aten.index_select.default)):
            return None
        return dims, alike
    return None


def move_of(build: Builder, node: fx.Node) -> Move | None:
    if node.op != "call_function" or node in build.constants or not node.all_input_nodes:
        return None
    if is_call(node, aten.cat.default):
        parts = parts_of(node)
        if (
            cat_dim(node) != 1
            or rank_of(node) < 3
            or not symbolic_dims(shape_of(node)[:1])
            or len(set(parts)) < len(parts)
        ):
            return None
        if not has_uniform_parts(node):
            return None
        rows = functools.partial(_rows_of_part, build, parts)
        return Move(2, [Source(part, grid_of(part, 2), functools.partial(rows, part)) for part in parts], [])
    if not isinstance(node.args[0], fx.Node) or (found := _of_one_source(build, node)) is None:
        return None
    x, (dims, moved) = operand(node), found
    if rank_of(x) <= dims or not symbolic_dims(shape_of(x)[:dims]) or symbolic_dims(shape_of(x)[dims:]):
        return None
    source = Source(x, grid_of(x, dims), functools.cache(lambda: moved(_numbers(build, x, dims))))
    return Move(rank_of(node) - rank_of(x) + dims, [source], [each for each in node.all_input_nodes if each is not x])


def _rows_of_part(build: Builder, parts: list[fx.Node], own: fx.Node) -> fx.Node:
    none = build.call(aten.full.default, [1, 1], -1, dtype=torch.int64, device=tensor_of(own).device)
    return build.cat(
        [_numbers(build, own, 2) if part is own else build.expand(none, shape_of(part)[:2]) for part in parts], 1
    )
