"""The operands that a node reads only where a mask over samples and positions lets it."""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.loops import Loops, carried, loops_over, pieces_of, rest_of, through
from recexport.ir.nodes import argument, dtype_of, is_call, is_tensor, operand, rank_of, shape_of
from recexport.ir.views import squeezed, symbolic_dims
from recexport.passes.canonicalize.arithmetic import fill_of
from recexport.passes.canonicalize.masks import two_valued

aten = torch.ops.aten


class Mask(NamedTuple):
    node: fx.Node
    loops: Loops  # over all of it
    truth: bool  # where it keeps a place


class MaskedRead(NamedTuple):
    operand: fx.Node
    loops: Loops  # in the operand
    mask: Mask
    multiplies: bool = True  # and so lets a NaN through


def _whole(mask: fx.Node, loops: Loops, truth: bool) -> Mask | None:
    pieces = pieces_of(shape_of(mask), loops)
    is_whole = (
        pieces and all(piece.dim is not None for piece in pieces) and not squeezed(rest_of(shape_of(mask), pieces))
    )
    return Mask(mask, loops, truth) if is_whole else None


def _zero_unless(x: object, loops: Loops | None) -> Mask | None:
    """A mask outside which `x` is zero."""
    if not is_tensor(x) or loops is None or x.op != "call_function":
        return None

    def of(part: object) -> Mask | None:
        return _zero_unless(part, through(x, part, loops)) if is_tensor(part) else None

    if is_call(x, aten.reshape.default, aten.permute.default, aten.expand.default):
        return of(operand(x))
    if found := two_valued(x):
        otherwise, chosen = found.values.tolist()
        return _whole(found.mask, loops, bool(chosen)) if bool(otherwise) != bool(chosen) else None
    if is_call(x, aten.where.self) and 0 in (fillers := [fill_of(each) for each in x.args[1:]]):
        inner = through(x, operand(x), loops)
        return (inner and _whole(operand(x), inner, fillers[1] == 0)) or None
    if is_call(x, aten.mul.Tensor):
        return of(x.args[0]) or of(x.args[1])
    return of(x.args[0]) if is_call(x, aten.div.Tensor) else None


def _is_from_the_request(x: fx.Node) -> bool:
    while is_call(x, aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten._to_copy.default):
        x = operand(x)
    return x.op == "placeholder"


def name_zero_weights(build: Builder, sequential: Collection[fx.Node]) -> None:
    """A request may hold its mask as numbers. A product with those gets a `where` that says so."""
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


def _grids(node: fx.Node) -> Iterator[Loops]:
    """The pairs of dimensions that could be samples and positions."""
    shape = shape_of(node)
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    samples = next((dim for dim in dims if not isinstance(shape[dim], int)), None)
    yield from (loops_over(node, [samples, dim]) for dim in dims if samples is not None and dim != samples)


def masked_reads(node: fx.Node, loops: Loops | None = None) -> Iterator[MaskedRead]:
    """With `loops`, only those whose masks run over these of the node's loops."""
    if not is_tensor(node) or not dtype_of(node).is_floating_point:
        return
    if is_call(node, aten.matmul.default) and loops is None:
        yield from _of_a_weighted_sum(node)
    if not is_call(node, aten.where.self, aten.mul.Tensor):
        return
    for own in _grids(node) if loops is None else [loops]:
        if node.target is aten.where.self:
            inner = through(node, operand(node), own)
            masks = [_whole(operand(node), inner, truth) if inner else None for truth in (True, False)]
            pairs = zip(node.args[1:], masks)
        else:
            of = [_zero_unless(x, through(node, x, own)) if is_tensor(x) else None for x in node.args]
            pairs = zip(node.args, [of[1], None] if of[1] else [None, of[0]])
        for x, mask in pairs:
            in_operand = through(node, x, own) if mask and is_tensor(x) and node.args.count(x) == 1 else None
            if mask and is_tensor(x) and in_operand and all(loop.stride != 0 for loop in in_operand):
                yield MaskedRead(x, in_operand, mask, node.target is aten.mul.Tensor)


def _of_a_weighted_sum(node: fx.Node) -> Iterator[MaskedRead]:
    """A product's zero weights drop rows of the other factor."""
    a, b = (argument(node, name) for name in ("self", "other"))
    if a is b or {rank_of(a), rank_of(b)} != {3} or not symbolic_dims(shape_of(node)[:1]):
        return
    if any(
        carried(node, x, loops_over(node, [0]), lambda dim: dim) != loops_over(x, [0]) or shape_of(x)[0] == 1
        for x in (a, b)
    ):
        return
    of_a, of_b = loops_over(a, [0, 2]), loops_over(b, [0, 1])
    if mask := _zero_unless(a, of_a):
        yield MaskedRead(b, of_b, mask)
    elif mask := _zero_unless(b, of_b):
        yield MaskedRead(a, of_a, mask)
