"""With few queries, attention need not project its keys and values at each position:

    q @ (x @ W.T + b).T  ->  (q @ W) @ x.T + q @ b
    p @ (x @ W.T + b)    ->  (p @ x) @ W.T + p.sum(-1) * b

Each head has its own rows of W, and all heads read the same x.
"""

import torch
from torch import fx

from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.loops import LoopPiece, loops_over, pieces_of, product, through, to_front
from recexport.ir.matmuls import is_plain_layer
from recexport.ir.nodes import argument, arguments, is_call, operand, rank_of, shape_of
from recexport.ir.parts import Parts, Span, viewed
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.views import Size, inverse_of, symbolic_dims
from recexport.passes.canonicalize.fold_views import fixed_range
from recexport.passes.canonicalize.products import MATMUL
from recexport.passes.sequences.attention.find import spelled_out

aten = torch.ops.aten
reassociate = Rules("reassociate", "Projected attention's few queries and results, and not its keys and values.")
_REARRANGE, _PICK = (aten.reshape.default, aten.permute.default), (aten.slice.Tensor, aten.select.int)
_LEAST_GAIN = 3  # skipping padding, which this rules out, would have saved about half
_LEAST_WEIGHTS = 1024  # a smaller layer costs less than the calls that would replace it


def _path_to_a_layer(build: Builder, x: fx.Node) -> list[fx.Node] | None:
    """The views from `x` back to a linear layer, if they alone read it or their parts of it."""
    path = [x]
    while is_call(path[-1], *_REARRANGE, *_PICK):
        path.append(operand(path[-1]))
    if not is_plain_layer(path[-1], build.constants):
        return None
    if any(len(each.users) > 1 and not all(is_call(user, *_PICK) for user in each.users) for each in path):
        return None
    is_large = product(shape_of(operand(path[-1], "weight"))) >= _LEAST_WEIGHTS
    return path if is_large and build.unranked.isdisjoint(path) else None


def _pays(queries: Size, keys: Size, depth: Size) -> bool:
    """For each input of the layer and each head, `keys * depth` products become `queries * (keys + depth)`."""
    return not symbolic_dims((queries, keys, depth)) and _LEAST_GAIN * queries * (keys + depth) <= keys * depth


def _without_picks(build: Builder, path: list[fx.Node]) -> fx.Node:
    """The same value from a layer that computes only the slice that it needs."""
    found = path[-1]
    for node, source in zip(path[-2::-1], path[::-1]):
        if not is_call(node, *_PICK):
            found = build.call_like(node, {source: found})
            continue
        dim, index = argument(node, "dim") % rank_of(source), argument(node, "index")
        span = (dim, index, index + 1) if isinstance(index, int) else index is None and fixed_range(node)
        if not span or span[1] < 0 or not (loops := loops_over(found, [dim])):
            raise CannotBuild
        part = _part_of_a_layer(build, found, Span(loops[0], span[1], span[2] - span[1]))
        found = build.reshape(part, shape_of(node))
    return found


def _part_of_a_layer(build: Builder, view: fx.Node, span: Span) -> fx.Node:
    layer = viewed(view)
    return Parts(build, lambda each, _: each is layer).of(view, (span,))


def _pieces_in_the_layer(y: fx.Node, dims: range) -> tuple[fx.Node, list[LoopPiece]]:
    """The layer that `y` is a view of, and where these dimensions of `y` lie in its result."""
    loops = loops_over(y, dims)
    while is_call(y, *_REARRANGE) and (inner := through(y, operand(y), loops)) is not None:
        y, loops = operand(y), inner
    if not is_call(y, aten.linear.default) or (pieces := pieces_of(shape_of(y), loops)) is None:
        raise CannotBuild
    return y, pieces


def _reassociated(build: Builder, a: fx.Node, y: fx.Node) -> fx.Node:
    """`a @ y`, where `y` rearranges the result of a linear layer."""
    rank, (queries, inner) = rank_of(y), shape_of(a)[-2:]
    spans = range(rank - 2), range(rank - 2, rank - 1), range(rank - 1, rank)
    (layer, stack), (_, summed), (_, kept) = (_pieces_in_the_layer(y, dims) for dims in spans)
    x, weight, bias = arguments(layer).values()

    def is_column(piece: LoopPiece) -> bool:
        return piece.dim == rank_of(layer) - 1

    are_keys = all(map(is_column, summed))
    depth, positions = (summed, kept) if are_keys else (kept, summed)
    if not all(map(is_column, depth)) or any(map(is_column, positions)):
        raise CannotBuild
    samples, heads = ([piece for piece in stack if is_column(piece) == wanted] for wanted in (False, True))
    of_samples, (count, width, length) = (
        [each.size for each in samples],
        (product(each.size for each in pieces) for pieces in (heads, depth, positions)),
    )
    inputs, matmul = shape_of(x)[-1], lambda left, right: build.call(aten.matmul.default, left, right)
    x = to_front(build, x, [*samples, *positions], (*of_samples, length, inputs))
    rows = [piece._replace(dim=0) for piece in (*heads, *depth)]
    weight, bias = (
        to_front(build, weight, rows, (count, width, inputs)),
        bias and to_front(build, bias, rows, (count, 1, width)),
    )

    order = [*map(stack.index, (*samples, *heads)), len(stack), len(stack) + 1]
    a = build.permute(build.reshape(a, (*(each.size for each in stack), queries, inner)), order)
    by_head, together = (*of_samples, count, queries), (*of_samples, count * queries)
    a = build.reshape(a, (*by_head, inner))
    if are_keys:
        found = matmul(build.reshape(matmul(a, weight), (*together, inputs)), build.transpose(x))
        found = build.reshape(found, (*by_head, length))
        offset = bias and build.call(aten.sum.dim_IntList, build.call(aten.mul.Tensor, a, bias), [-1], True)
    else:
        found = matmul(
            build.reshape(matmul(build.reshape(a, (*together, inner)), x), (*by_head, inputs)), build.transpose(weight)
        )
        offset = bias and build.call(aten.mul.Tensor, build.call(aten.sum.dim_IntList, a, [-1], True), bias)
    found = build.call(aten.add.Tensor, found, offset) if offset else found
    found = build.reshape(found, (*(each.size for each in (*samples, *heads)), *shape_of(found)[-2:]))
    return build.permute(found, inverse_of(order))


@reassociate.rule(MATMUL)
def _product(build: Builder, node: fx.Node, a: fx.Node, b: fx.Node) -> Replacement:
    (*stack, rows, inner), columns = shape_of(a), shape_of(b)[-1]
    if shape_of(b)[:-2] != tuple(stack) or a is b:
        return None
    if _pays(rows, inner, columns) and (path := _path_to_a_layer(build, b)):
        return build.reshape(_reassociated(build, a, _without_picks(build, path)), shape_of(node))
    if _pays(columns, inner, rows) and (path := _path_to_a_layer(build, a)):
        found = _reassociated(build, build.transpose(b), build.transpose(_without_picks(build, path)))
        return build.transpose(build.reshape(found, (*stack, columns, rows)))
    return None


@reassociate.rule(Call(aten.scaled_dot_product_attention.default, "query", "key", "values"))
def _attention(build: Builder, node: fx.Node, query: fx.Node, key: fx.Node, values: fx.Node) -> Replacement:
    is_alike = shape_of(query)[:-2] == shape_of(key)[:-2]
    fits = is_alike and _pays(shape_of(query)[-2], *shape_of(key)[-2:])
    return spelled_out(build, node) if fits and any(_path_to_a_layer(build, x) for x in (key, values)) else None
