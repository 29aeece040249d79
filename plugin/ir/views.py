"""The algebra of reshapes, permutations and broadcasts, on shapes that may hold symbols."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import sympy

from recexport.ir.nodes import Shape

Size: TypeAlias = int | sympy.Expr


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is a whole number whatever the symbols are."""
    if divisor == 0:
        return None
    found = sympy.sympify(size) / divisor
    return int(found) if found.is_Integer else found if found.is_integer else None


def squeezed(shape: Iterable[Size]) -> Shape:
    return tuple(size for size in shape if size != 1)


def with_rank(shape: Shape, rank: int) -> Shape:
    """`shape` as broadcasting sees it."""
    return (1,) * (rank - len(shape)) + shape


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """The shape to which these are known to broadcast."""
    rank = max(map(len, shapes), default=0)
    by_dim = zip(*(with_rank(shape, rank) for shape in shapes))
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in by_dim)


def symbolic_dims(shape: Shape) -> int:
    return sum(not isinstance(size, int) for size in shape)


def inverse_of(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def spans_of(widths: Iterable[Size]) -> list[tuple[int, int]]:
    """The start and the stop of each of these fixed widths, laid end to end."""
    return list(itertools.pairwise(itertools.accumulate(map(int, widths), initial=0)))


def reshaped_part(part: Shape, whole: Shape, target: Shape) -> Shape | None:
    """`part` broadcasts to `whole`. This is the shape that it needs once `whole` is reshaped to `target`.

    There is none if a dimension of `target` would be broadcast only in part.
    """
    pairs = [(own != 1, size) for own, size in zip(with_rank(part, len(whole)), whole) if size != 1]
    groups = itertools.groupby(pairs, key=lambda pair: pair[0])
    blocks = iter([(is_own, math.prod(size for _, size in group)) for is_own, group in groups])
    found: list[Size] = []
    is_own = False
    left: Size | None = 1
    for size in target:
        if size != 1 and left == 1:
            is_own, left = next(blocks, (False, None))
        if left is None or (left := quotient(left, size)) is None:
            return None
        found.append(size if is_own else 1)
    return tuple(found)


class _StridedRun(NamedTuple):
    """Evenly spaced elements of a contiguous tensor. `place` sorts runs from the outermost to the innermost."""

    size: Size
    stride: Size
    place: tuple[int, ...]


def _joined(runs: Iterable[_StridedRun]) -> list[_StridedRun]:
    found: list[_StridedRun] = []
    for run in runs:
        if found and found[-1].stride == run.size * run.stride:
            found[-1] = _StridedRun(found[-1].size * run.size, run.stride, found[-1].place)
        else:
            found.append(run)
    return found


class Rearrangement:
    """Any chain of reshapes and permutations of one tensor, as the runs of it that make up each dimension."""

    def __init__(self, shape: Shape) -> None:
        self._base = shape
        self._own = {
            dim: _StridedRun(size, math.prod(shape[dim + 1 :]), (dim,)) for dim, size in enumerate(shape) if size != 1
        }
        self._dims = [[self._own[dim]] if dim in self._own else [] for dim in range(len(shape))]

    def permute(self, order: Sequence[int]) -> None:
        self._dims = [self._dims[dim] for dim in order]

    def reshape(self, shape: Shape) -> bool:
        """False if a new dimension would end inside a run that it does not divide."""
        runs = _joined(itertools.chain(*self._dims))[::-1]
        self._dims = [[] for _ in shape]
        for own, left in zip(self._dims, shape):
            while left != 1:
                if not runs:
                    return False
                run = runs.pop()
                if (rest := quotient(left, run.size)) is None:
                    if (inner := quotient(run.size, left)) is None:
                        return False
                    runs.append(_StridedRun(inner, run.stride, (*run.place, 1)))
                    run, rest = _StridedRun(left, run.stride * inner, (*run.place, 0)), 1
                own.append(run)
                left = rest
        return not runs

    def normal_form(self) -> tuple[Shape, list[int]]:
        """The shape to give the tensor, and the order for its dimensions. After that, only a reshape is left."""
        pieces = list(itertools.chain(*self._dims))
        runs, wanted = _joined(pieces), tuple(math.prod(run.size for run in own) for own in self._dims)
        if len(runs) <= 1:
            return self._base, list(range(len(self._base)))
        ending_at = {run.stride: dim for dim, run in self._own.items()}
        if all(run.stride in ending_at for run in runs):
            # Whole dimensions move, so no reshape is needed first.
            shape, ends = self._base, [ending_at[run.stride] for run in runs]
            order = sorted(self._own, key=lambda dim: (ends.index(min(end for end in ends if end >= dim)), dim))
        else:
            in_place = sorted(pieces, key=lambda run: run.place)
            sizes = [run.size for run in in_place]
            for dim in [dim for dim, size in enumerate(wanted) if size == 1 and len(pieces) == len(squeezed(wanted))]:
                sizes.insert(dim, 1)
            shape, dims = tuple(sizes), [dim for dim, size in enumerate(sizes) if size != 1]
            order = [dims[in_place.index(run)] for run in pieces]
        units = [dim for dim, size in enumerate(shape) if size == 1]
        if len(shape) == len(wanted) and len(order) == len(squeezed(wanted)):
            return shape, [units.pop(0) if size == 1 else order.pop(0) for size in wanted]
        for dim in units:
            order.insert(dim, dim)
        return shape, order
