"""`f(x.expand(n, ...))` -> `f(x).expand(n, ...)`, so that one user's history is not worked on for each candidate.

It holds for each operator that maps the repeated dimension, however views have moved or merged that.
"""

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.loops import Loop
from recexport.ir.nodes import (
    INDEX_TYPES,
    argument,
    arguments,
    cat_dim,
    dtype_of,
    has_uniform_parts,
    is_call,
    is_tensor,
    parts_of,
    rank_of,
    shape_of,
)
from recexport.ir.parts import (
    VIEWS,
    Parts,
    Span,
    around,
    loop_in_operand,
    loop_in_result,
    piece_of,
    repeated,
    repeats_of,
    tensor_operands,
    viewed,
)
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.views import squeezed
from recexport.passes.canonicalize.arithmetic import fill_of
from recexport.passes.canonicalize.fold_views import fixed_range
from recexport.passes.canonicalize.products import MATMUL

aten = torch.ops.aten
repeat_late = Rules("repeat_late", "Computed once what is the same in each copy of a repeated value.")


def _reads_copies(node: fx.Node, x: fx.Node, loop: Loop) -> bool:
    inner = loop_in_operand(node, x, loop)
    return inner is not None and (not inner.stride or inner in repeats_of(x))


@repeat_late.rule(lambda node: is_tensor(node) and not is_call(node, *VIEWS))
def _of_copies(build: Builder, node: fx.Node) -> Replacement:
    operands = [] if node in build.constants else tensor_operands(node)
    if not build.unranked.isdisjoint(operands):
        return None
    for loop in (loop_in_result(node, x, each) for x in operands for each in repeats_of(x)):
        if loop and all(_reads_copies(node, x, loop) for x in operands):
            once = Parts(build, lambda each, _: each is node).of(node, (Span(loop, 0, 1),))
            return repeated(build, once, shape_of(node), loop)
    return None


@repeat_late.rule(MATMUL)
def _repeated_matrices(build: Builder, node: fx.Node, a: fx.Node, b: fx.Node) -> Replacement:
    """Where copies share a dimension of the stack, as with heads, they get their own. One matrix then serves them."""
    if not shape_of(a)[:-2] == shape_of(b)[:-2] == shape_of(node)[:-2]:
        return None
    for x, other in ((b, a), (a, b)):
        for loop in repeats_of(x):
            before, after = around(shape_of(x), loop)
            if (piece := piece_of(shape_of(x), loop)) and piece.dim not in (None, *range(rank_of(x))[-2:]):
                once = build.reshape(Parts(build, lambda *_: False).of(x, (Span(loop, 0, 1),)), (*before, 1, *after))
                opened = build.reshape(other, (*before, loop.size, *after[:-2], *shape_of(other)[-2:]))
                return build.reshape(build.call_like(node, {x: once, other: opened}), shape_of(node))
    return None


@repeat_late.rule(Call(aten.index.Tensor, "x", ["index"]))
@repeat_late.rule(Call(aten.index_select.default, "x", 0, "index"))
def _one_row_for_all(build: Builder, node: fx.Node, x: fx.Node, index: fx.Node) -> Replacement:
    """x[zeros(n)] -> x[zeros(1)].expand(n, ...)"""
    if dtype_of(index) not in INDEX_TYPES or (row := fill_of(index)) is None or shape_of(index) in ((), (1,)):
        return None
    one = build.expand(build.scalar(row, index), [1])
    return build.expand(build.call_like(node, {index: one}), shape_of(node))


def _holds_copies(x: fx.Node) -> bool:
    """Whether a value, or a part of it, repeats more than one number."""
    if is_call(x, aten.cat.default):
        return any(map(_holds_copies, parts_of(x)))
    return bool(repeats_of(x) and squeezed(shape_of(viewed(x))))


@repeat_late.rule(Call(aten.slice.Tensor, Call(aten.cat.default, name="joined", when=_holds_copies)))
def _window_over_copies(build: Builder, node: fx.Node, joined: fx.Node) -> Replacement:
    """cat([history, candidate], 1)[:, 1:] -> cat([history[:, 1:], candidate], 1)"""
    if (span := fixed_range(node)) is None or span[0] != cat_dim(joined) or not has_uniform_parts(joined):
        return None
    (dim, start, stop), kept = span, []
    for part in parts_of(joined):
        if start < (width := shape_of(part)[dim]) and stop > 0:
            kept.append(build.slice(part, dim, max(start, 0), min(stop, width)))
        start, stop = start - width, stop - width
    return build.cat(kept, dim) if kept else None


@repeat_late.rule(Call((aten.slice_scatter.default, aten.select_scatter.default), "x", "new", "dim"))
def _written_into_copies(build: Builder, node: fx.Node, x: fx.Node, new: fx.Node, dim: int) -> Replacement:
    """`x[:, i:j] = new` joins `new` with the rest of `x`, so that a repeated value in either stays one."""
    if not (_holds_copies(x) or _holds_copies(new)) or dtype_of(new) != dtype_of(x):
        return None
    size, index = shape_of(x)[dim], argument(node, "index")
    bounds = (index, index + 1 or None) if isinstance(index, int) else map(arguments(node).get, ("start", "end"))
    if node.all_input_nodes[2:] or not isinstance(size, int) or argument(node, "step") not in (None, 1):
        return None
    start, stop, _ = slice(*bounds).indices(size)
    new = build.reshape(new, [stop - start if at == dim % rank_of(x) else own for at, own in enumerate(shape_of(x))])
    before, after = (build.slice(x, dim % rank_of(x), *ends) for ends in ((0, start), (stop, size)))
    return build.cat([before, new, after], dim) if start < stop else None
