"""Simplifies concatenations, so that an outer concatenation, a slice or a linear layer reads their parts directly."""

import math
import sys

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.nodes import cat_dim, dtype_of, has_uniform_parts, is_call, operand, parts_of, rank_of, shape_of
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.passes.canonicalize.fold_views import fixed_range

aten = torch.ops.aten
open_cats = Rules("open_cats", "Read the parts of a concatenation where they are.")
_REPEATS_FOR_A_BROADCAST = 3


@open_cats.rule(Call(aten.cat.default, "parts"))
def _flatten(build: Builder, node: fx.Node, parts: list[fx.Node]) -> Replacement:
    """Splice in nested concatenations, cast the parts to one type, and drop the empty ones."""
    dim, flat = cat_dim(node), []
    for part in parts:
        # A concatenation with other users is computed anyway, so it stays one part.
        is_nested = is_call(part, aten.cat.default) and cat_dim(part) == dim and len(part.users) == 1
        if rank_of(part) == rank_of(node) and shape_of(part)[dim] != 0:
            flat += parts_of(part) if is_nested and has_uniform_parts(part) and part not in build.unranked else [part]
    return build.cat([build.cast(part, dtype_of(node)) for part in flat], dim) if flat else None


@open_cats.rule(Call(aten.cat.default, "parts"))
def _repeated_part(build: Builder, node: fx.Node, parts: list[fx.Node]) -> Replacement:
    if len(parts) < _REPEATS_FOR_A_BROADCAST or len(set(parts)) > 1:
        return None
    before, after = shape_of(parts[0])[: cat_dim(node)], shape_of(parts[0])[cat_dim(node) :]
    opened = build.reshape(parts[0], (*before, 1, *after))
    return build.reshape(build.expand(opened, (*before, len(parts), *after)), shape_of(node))


@open_cats.rule(Call(aten.cat.default, "parts"))
def _chunks_of_one_tensor(build: Builder, node: fx.Node, parts: list[fx.Node]) -> Replacement:
    """`stack(x.chunk(n, i), j)` and `cat(x.chunk(n, i), j)`, as for heads, only rearrange `x`."""
    dim, is_stacked = cat_dim(node), all(is_call(part, aten.reshape.default) for part in parts)
    chunks = list(map(operand, parts)) if is_stacked else parts
    if len(parts) < 2 or not has_uniform_parts(node) or not all(is_call(each, aten.slice.Tensor) for each in chunks):
        return None
    x, shape, (along, start, stop) = operand(chunks[0]), shape_of(chunks[0]), fixed_range(chunks[0]) or (0, 0, 0)
    spans = [(x, (along, start + at * (stop - start), stop + at * (stop - start))) for at in range(len(parts))]
    if [(operand(each), fixed_range(each)) for each in chunks] != spans:
        return None
    if x in build.unranked or {shape_of(part) for part in parts} != {(*shape[:dim], *[1] * is_stacked, *shape[dim:])}:
        return None
    order = [each for each in range(len(shape) + 1) if each != along]
    x = build.slice(x, along, start, start + len(parts) * (stop - start))
    opened = build.reshape(x, (*shape[:along], len(parts), *shape[along:]))
    return build.reshape(build.permute(opened, [*order[:dim], along, *order[dim:]]), shape_of(node))


def _along_the_last(build: Builder, cat: fx.Node) -> fx.Node:
    """The same values, with the dimensions from the joined one onwards as one."""
    dim = cat_dim(cat)
    shapes = {part: (*shape_of(part)[:dim], math.prod(shape_of(part)[dim:])) for part in parts_of(cat)}
    return build.cat([build.reshape(part, shapes[part]) for part in parts_of(cat)], dim)


@open_cats.rule(Call(aten.cat.default, "parts"))
def _stacked_rows(build: Builder, node: fx.Node, parts: list[fx.Node]) -> Replacement:
    """Stacking vectors is joining them and then one reshape."""
    dim = cat_dim(node)

    def is_opened(part: fx.Node) -> bool:
        if not is_call(part, aten.reshape.default) or operand(part) in build.unranked:
            return False
        return shape_of(operand(part))[:-1] == shape_of(node)[:dim]

    fits = 0 < dim < rank_of(node) - 1 and has_uniform_parts(node) and all(map(is_opened, parts))
    return build.reshape(_along_the_last(build, node), shape_of(node)) if fits else None


@open_cats.rule(Call(aten.reshape.default, Call(aten.cat.default, name="joined", alone=True)))
def _flattened(build: Builder, node: fx.Node, joined: fx.Node) -> Replacement:
    dim = cat_dim(joined)
    fits = 0 < dim < rank_of(joined) - 1 and shape_of(node)[:-1] == shape_of(joined)[:dim]
    return _along_the_last(build, joined) if fits and has_uniform_parts(joined) else None


def _part_that_holds(joined: fx.Node, dim: int, start: int, stop: int) -> tuple[fx.Node, int] | None:
    """The part that holds this range of a concatenation, and where the range starts in it.

    A negative start counts from the end, and then so does the stop.
    """
    parts = parts_of(joined) if dim % rank_of(joined) == cat_dim(joined) and has_uniform_parts(joined) else []
    is_from_the_end = start < 0
    for part in reversed(parts) if is_from_the_end else parts:
        if not isinstance(width := shape_of(part)[dim], int):
            break
        start, stop = (start + width, stop + width) if is_from_the_end else (start, stop)
        if start >= 0 and stop <= width:
            return part, start
        start, stop = (start, stop) if is_from_the_end else (start - width, stop - width)
    return None


@open_cats.rule(Call(aten.slice.Tensor, Call(aten.cat.default, name="joined"), "dim", "start", "end", 1))
def _slice_of_a_part(
    build: Builder, node: fx.Node, joined: fx.Node, dim: int, start: object, end: object
) -> Replacement:
    is_last = isinstance(start, int) and start < 0 and end in (None, sys.maxsize)
    span = fixed_range(node) or ((dim, start, 0) if is_last and isinstance(start, int) else None)
    if span is None or (found := _part_that_holds(joined, *span)) is None:
        return None
    (dim, start, stop), (part, at) = span, found
    return build.slice(part, dim, at, at + stop - start)


@open_cats.rule(Call(aten.select.int, Call(aten.cat.default, name="joined"), "dim", "index"))
def _selection_from_a_part(build: Builder, node: fx.Node, joined: fx.Node, dim: int, index: object) -> Replacement:
    # The lookups recognize one key's lengths as a `select` of a row, so that stays.
    found = (
        dtype_of(node).is_floating_point and isinstance(index, int) and _part_that_holds(joined, dim, index, index + 1)
    )
    return build.call(aten.select.int, found[0], dim, found[1]) if found else None
