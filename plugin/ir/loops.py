"""Following some of a tensor's dimensions, such as its samples and positions, through the calls of a graph.

They are held as loops over its elements in row-major order, each a size and a stride, so a reshape does not change
them. The samples and positions of a [B, L, 8] tensor are the one loop `(B * L, 8)`, as are the rows of a [B * L, 8].
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sympy
from torch import fx

from recexport.ir.axes.equations import Labelled
from recexport.ir.axes.table import is_reshape, rule_of
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.nodes import Shape, shape_of
from recexport.ir.views import Size, inverse_of


class Loop(NamedTuple):
    size: Size
    stride: Size  # 0 where the tensor is broadcast


Loops = tuple[Loop, ...]  # the outermost first


class LoopPiece(NamedTuple):
    """The part of a loop that lies in one dimension. That dimension splits into (the rest, `size`, `inner`)."""

    size: Size
    dim: int | None  # None where the tensor is broadcast
    inner: Size = 1


def _without_exact_divisions(size: Size) -> sympy.Expr:
    """`size` with its exact floor divisions worked out. A `-1` in a reshape leaves one."""
    size = sympy.sympify(size)
    if type(size).__name__ in ("FloorDiv", "CleanDiv") and (found := exactly_over(*size.args)) is not None:
        return sympy.sympify(found)
    return size.func(*map(_without_exact_divisions, size.args)) if size.is_Add or size.is_Mul or size.is_Pow else size


@functools.lru_cache(maxsize=4096)
def exactly_over(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is a whole polynomial."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    numerator, denominator = sympy.fraction(
        sympy.together(sympy.cancel(_without_exact_divisions(size) / _without_exact_divisions(divisor)))
    )
    if denominator != 1:
        return None
    return int(numerator) if numerator.is_Integer else sympy.factor(numerator)


def product(sizes: Iterable[Size]) -> Size:
    return exactly_over(math.prod(sizes), 1) or 0


def _part_of(size: Size, divisor: Size) -> Size:
    if (found := exactly_over(size, divisor)) is None:
        raise CannotBuild
    return found


def pieces_of(shape: Shape, loops: Loops) -> list[LoopPiece] | None:
    """The loops, cut at the dimensions of `shape`. None if one ends inside a dimension that it does not divide."""
    found: list[LoopPiece] = []
    for size, stride in reversed(loops):
        if stride == 0:
            found.append(LoopPiece(size, None))
            continue
        for dim in reversed(range(len(shape))):
            inner = exactly_over(stride, product(shape[dim + 1 :]))
            room = inner and exactly_over(shape[dim], inner)
            if size == 1 or inner is None or not room or room == 1:
                continue
            own = size if exactly_over(room, size) else room
            if (rest := exactly_over(size, own)) is None:
                return None
            found.append(LoopPiece(own, dim, inner))
            size, stride = rest, product((stride, own))
        if size != 1:
            return None
    return found[::-1]


def loops_of(shape: Shape, pieces: Iterable[LoopPiece]) -> Loops:
    """The inverse of `pieces_of`. Neighbours are joined, so that equal loops compare as equal."""
    found: list[Loop] = []
    for size, dim, inner in pieces:
        stride = 0 if dim is None else product((inner, *shape[dim + 1 :]))
        if found and found[-1].stride == product((size, stride)):
            found[-1] = Loop(product((found[-1].size, size)), stride)
        elif size != 1:
            found.append(Loop(product([size]), stride))
    return tuple(found)


def loops_over(node: fx.Node, dims: Iterable[int]) -> Loops:
    return loops_of(shape_of(node), [LoopPiece(shape_of(node)[dim], dim) for dim in dims])


def rest_of(shape: Shape, pieces: Sequence[LoopPiece]) -> Shape:
    """The shape that is left, of the same rank, for one iteration of the loops."""
    return tuple(
        _part_of(size, product(piece.size for piece in pieces if piece.dim == dim)) for dim, size in enumerate(shape)
    )


def carried(start: Labelled, end: Labelled, loops: Loops) -> Loops | None:
    """Loops over one tensor of a call, as loops over another. None if the call mixes or moves along them."""
    if (pieces := pieces_of(shape_of(start.node), loops)) is None:
        return None
    found, shape = [], shape_of(end.node)
    for piece in pieces:
        if piece.dim is not None and not start.is_named(piece.dim):
            return None
        if piece.dim is None or (dim := end.dim_of(start.labels[piece.dim])) is None or shape[dim] == 1:
            found.append(LoopPiece(piece.size, None))
        elif exactly_over(shape[dim], shape_of(start.node)[piece.dim]) == 1:
            found.append(piece._replace(dim=dim))
        else:
            return None
    return loops_of(shape, found)


def through(node: fx.Node, source: fx.Node, loops: Loops) -> Loops | None:
    """Loops over a node, as loops over an operand, if each iteration reads only its own part of that operand."""
    if is_reshape(node):
        is_whole = exactly_over(math.prod(shape_of(node)), math.prod(shape_of(source))) == 1
        return loops if is_whole and pieces_of(shape_of(source), loops) is not None else None
    rule = rule_of(node)
    found = {carried(rule.result, each, loops) for each in rule.uses_of(source)} if rule else set()
    return found.pop() if len(found) == 1 else None


def is_broadcast(loops: Loops) -> bool:
    """Whether some iterations of the loops read the same elements."""
    return any(loop.stride == 0 for loop in loops)


def is_varying(loops: Loops) -> bool:
    """Whether some iterations of the loops read different elements."""
    return any(loop.stride != 0 for loop in loops)


def iterations(loops: Loops) -> Size:
    return product(loop.size for loop in loops)


def _factored(shape: Shape, pieces: Sequence[LoopPiece]) -> tuple[list[Size], list[int]]:
    """A shape in which each piece is a dimension, and the order that puts those first."""
    sizes: list[Size] = []
    places: dict[LoopPiece, int] = {}
    for dim, left in enumerate(shape):
        own = [piece for piece in pieces if piece.dim == dim]
        # A piece lies outside another if its inner size is a multiple of the other's.
        for piece in sorted(own, key=lambda a: sum(exactly_over(b.inner, a.inner) is not None for b in own)):
            sizes += [outer] if (outer := _part_of(left, product((piece.size, piece.inner)))) != 1 else []
            places[piece], left = len(sizes), piece.inner
            sizes.append(piece.size)
        sizes += [left] if left != 1 else []
    first = [places[piece] for piece in pieces if piece.dim is not None]
    return sizes, first + [dim for dim in range(len(sizes)) if dim not in first]


def to_front(build: Builder, x: fx.Node, pieces: Sequence[LoopPiece], shape: Sequence[Size]) -> fx.Node:
    """`x`, permuted so that these pieces come first, and reshaped to `shape`."""
    sizes, order = _factored(shape_of(x), pieces)
    return build.reshape(x if order == sorted(order) else build.permute(build.reshape(x, sizes), order), shape)


def from_front(build: Builder, x: fx.Node, pieces: Sequence[LoopPiece], shape: Shape) -> fx.Node:
    """The inverse of `to_front`."""
    sizes, order = _factored(shape, pieces)
    if order != sorted(order):
        x = build.permute(build.reshape(x, [sizes[dim] for dim in order]), inverse_of(order))
    return build.reshape(x, shape)


def laid_over(build: Builder, x: fx.Node, pieces: Sequence[LoopPiece], shape: Shape) -> fx.Node:
    """`x` in a shape that broadcasts to `shape`, in which its dimensions are these pieces."""
    shape = tuple(size if any(piece.dim == dim for piece in pieces) else 1 for dim, size in enumerate(shape))
    x = build.expand(build.reshape(x, (*shape_of(x), 1)), (*shape_of(x), product(rest_of(shape, pieces))))
    return from_front(build, x, pieces, shape)
