"""Computing a part of a value from the same part of its operands, and putting parts together again.

A part is a range of one of the loops of `ir/loops.py`, so it can be followed through any reshape.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.axes.table import is_reshape, rule_of
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.loops import Loop, LoopPiece, Loops, carried, exactly_over, loops_over, pieces_of, product, through
from recexport.ir.nodes import Shape, cat_dim, has_uniform_parts, is_call, is_tensor, operand, parts_of, shape_of
from recexport.ir.views import Size

aten = torch.ops.aten
VIEWS = (aten.reshape.default, aten.permute.default, aten.expand.default)


class Span(NamedTuple):
    """`length` iterations of a loop, from `start` on."""

    loop: Loop
    start: Size
    length: Size


Spans = tuple[Span, ...]


def piece_of(shape: Shape, loop: Loop) -> LoopPiece | None:
    """Where a loop lies, if that is within one dimension."""
    pieces = pieces_of(shape, (loop,))
    return pieces[0] if pieces and len(pieces) == 1 and pieces[0].dim is not None else None


def loop_in_operand(node: fx.Node, x: fx.Node, loop: Loop) -> Loop | None:
    """`through` for one loop, which must stay within one dimension unless `x` is broadcast along it."""
    found = through(node, x, (loop,))
    return found[0] if found and len(found) == 1 and (not found[0].stride or piece_of(shape_of(x), found[0])) else None


def loop_in_result(node: fx.Node, x: fx.Node, loop: Loop) -> Loop | None:
    """The inverse of `loop_in_operand`. None if the call reduces, mixes or moves `x` along the loop."""
    if is_reshape(node):
        found: Loops = (loop,)
    elif (rule := rule_of(node)) and (uses := rule.uses_of(x)):
        found = carried(uses[0], rule.result, (loop,)) or ()
    else:
        return None
    return found[0] if len(found) == 1 and piece_of(shape_of(node), found[0]) else None


def viewed(x: fx.Node) -> fx.Node:
    """The value that `x` reshapes, permutes or repeats."""
    return viewed(operand(x)) if is_call(x, *VIEWS) else x


def repeats_of(x: fx.Node) -> list[Loop]:
    """The loops along which `x` holds copies, since it is a view of an `expand`."""
    if not is_call(x, *VIEWS):
        return []
    found = [loop_in_result(x, operand(x), loop) for loop in repeats_of(operand(x))]
    if is_call(x, aten.expand.default):
        own = (loop for dim in range(len(shape_of(x))) for loop in loops_over(x, [dim]))
        found += [loop for loop in own if (inner := loop_in_operand(x, operand(x), loop)) and not inner.stride]
    return [loop for loop in found if loop]


def tensor_operands(node: fx.Node) -> list[fx.Node]:
    """The tensors that a call reads. A `getitem` reads those of the call whose result it picks."""
    return list(filter(is_tensor, (operand(node) if is_call(node, operator.getitem) else node).all_input_nodes))


def around(shape: Shape, loop: Loop) -> tuple[Shape, Shape]:
    """The sizes before and after a loop, once it is a dimension of its own."""
    if (piece := piece_of(shape, loop)) is None or piece.dim is None:
        raise CannotBuild
    outer = exactly_over(shape[piece.dim], product((piece.size, piece.inner)))
    return (
        (*shape[: piece.dim], *([] if outer == 1 else [outer])),
        (*([] if piece.inner == 1 else [piece.inner]), *shape[piece.dim + 1 :]),
    )


def _part_shape(shape: Shape, spans: Spans) -> Shape:
    sizes = list(shape)
    for span in spans:
        if (piece := piece_of(shape, span.loop)) is None or piece.dim is None:
            raise CannotBuild
        sizes[piece.dim] = product((exactly_over(sizes[piece.dim], piece.size), span.length))
    return tuple(sizes)


def repeated(build: Builder, x: fx.Node, shape: Shape, loop: Loop) -> fx.Node:
    """A value of this shape that is `x` at each iteration of the loop."""
    before, after = around(shape, loop)
    return build.reshape(build.expand(build.reshape(x, (*before, 1, *after)), (*before, loop.size, *after)), shape)


def joined(build: Builder, parts: Sequence[fx.Node], shape: Shape, spans: Spans) -> fx.Node:
    """A value of this shape from its parts, one for each of these consecutive spans of a loop."""
    before, after = around(shape, spans[0].loop)
    opened = [build.reshape(part, (*before, span.length, *after)) for part, span in zip(parts, spans)]
    return build.reshape(build.cat(opened, len(before)), shape)


def sliced(build: Builder, x: fx.Node, spans: Spans) -> fx.Node:
    """The part of `x`, as a view of it."""
    # From the outermost in, since the stride of a loop depends only on what lies inside it.
    for span in sorted(spans, key=lambda a: sum(exactly_over(b.loop.stride, a.loop.stride) is not None for b in spans)):
        before, after = around(shape := shape_of(x), span.loop)
        bounds = map(build.number, (span.start, span.start + span.length))
        x = build.call(aten.slice.Tensor, build.reshape(x, (*before, span.loop.size, *after)), len(before), *bounds)
        x = build.reshape(x, _part_shape(shape, (span,)))
    return x


def ranges_in(cat: fx.Node, piece: LoopPiece) -> Iterator[tuple[fx.Node, Size | None, Size | None]]:
    """Each part of a concatenation, with its start and its length in iterations of a piece of the joined dimension."""
    widths = [shape_of(part)[cat_dim(cat)] for part in parts_of(cat)]
    is_outermost = has_uniform_parts(cat) and exactly_over(sum(widths), product((piece.size, piece.inner))) == 1
    for part, start, width in zip(parts_of(cat), itertools.accumulate(widths, initial=0), widths):
        first, length = (exactly_over(size, piece.inner) if is_outermost else None for size in (start, width))
        yield part, first, length


class Parts:
    """Builds parts of values. It looks through views and concatenations, and through the calls that it `recomputes`."""

    def __init__(self, build: Builder, recomputes: Callable[[fx.Node, Spans], bool]) -> None:
        self.build, self._recomputes = build, recomputes
        self._built: dict[tuple[fx.Node, Spans], fx.Node] = {}

    def of(self, node: fx.Node, spans: Spans) -> fx.Node:
        if spans and (node, spans) not in self._built:
            found = self._computed(node, spans) or sliced(self.build, node, spans)
            if shape_of(found) != (shape := _part_shape(shape_of(node), spans)):
                found = self.build.reshape(found, shape)
            self._built[node, spans] = found
        return self._built[node, spans] if spans else node

    def _computed(self, node: fx.Node, spans: Spans) -> fx.Node | None:
        build, shape = self.build, _part_shape(shape_of(node), spans)
        if is_call(node, aten.cat.default) and (found := self._of_a_cat(node, spans)):
            return found
        if not is_call(node, *VIEWS) and not self._recomputes(node, spans):
            return None
        if (operands := self._operands(node, tensor_operands(node), spans)) is None:
            return None
        if is_call(node, aten.reshape.default, aten.expand.default):
            return (build.reshape if is_reshape(node) else build.expand)(operands[operand(node)], shape)
        if is_call(node, operator.getitem):
            operands = {operand(node): build.call_like(operand(node), operands)}
        return build.call_like(node, operands)

    def _operands(self, node: fx.Node, operands: list[fx.Node], spans: Spans) -> dict[fx.Node, fx.Node] | None:
        """The parts of these operands that the part of the node reads."""
        inner = {x: [loop_in_operand(node, x, span.loop) for span in spans] for x in operands}
        if not inner or any(None in loops for loops in inner.values()):
            return None
        return {
            x: self.of(x, tuple(span._replace(loop=loop) for span, loop in zip(spans, loops) if loop and loop.stride))
            for x, loops in inner.items()
        }

    def _of_a_cat(self, cat: fx.Node, spans: Spans) -> fx.Node | None:
        """The part that some of a concatenation's operands make up."""
        for span in spans:
            if (piece := piece_of(shape_of(cat), span.loop)) is None or piece.dim != cat_dim(cat):
                continue
            starts = [start for _, start, _ in ranges_in(cat, piece)] + [piece.size]
            if span.start not in starts or span.start + span.length not in starts:
                return None
            chosen = parts_of(cat)[starts.index(span.start) : starts.index(span.start + span.length)]
            operands = self._operands(cat, chosen, tuple(each for each in spans if each is not span))
            return self.build.cat([operands[part] for part in chosen], cat_dim(cat)) if operands else None
        return None
