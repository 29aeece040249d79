"""Folds each chain of views into one form: at most a reshape, a permutation and a reshape."""

import torch
from torch import fx

from recexport.ir.axes.table import REDUCTIONS, permutation, reduced_dims
from recexport.ir.builder import Builder
from recexport.ir.nodes import argument, dtype_of, is_call, is_whole_slice, operand, rank_of, shape_of
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.views import Rearrangement, squeezed

aten = torch.ops.aten
fold_views = Rules("fold_views", "Merged chains of reshapes, transposes and slices.")
_REARRANGE = (aten.reshape.default, aten.permute.default)


def _followed(chain: list[fx.Node]) -> Rearrangement | None:
    found = Rearrangement(shape_of(operand(chain[0])))
    for step in chain:
        if step.target is aten.permute.default:
            found.permute(permutation(step))
        elif not found.reshape(shape_of(step)):
            return None
    return found


@fold_views.rule(Call(_REARRANGE))
def _chain(build: Builder, node: fx.Node) -> Replacement:
    chain = [node]
    while is_call(earlier := operand(chain[0]), *_REARRANGE) and operand(earlier) not in build.unranked:
        chain.insert(0, earlier)
    for start in range(len(chain)) if 0 not in shape_of(node) else ():
        if (found := _followed(chain[start:])) is not None:
            shape, order = found.normal_form()
            return build.reshape(build.permute(build.reshape(operand(chain[start]), shape), order), shape_of(node))
    return None


def fixed_range(node: fx.Node) -> tuple[int, int, int] | None:
    """(dim, start, stop) of a slice that takes a fixed range of a dimension of fixed size."""
    dim, bounds = argument(node, "dim") % rank_of(node), (argument(node, "start"), argument(node, "end"))
    size = shape_of(operand(node))[dim]
    if argument(node, "step") != 1 or not all(isinstance(each, int | None) for each in (size, *bounds)):
        return None
    start, stop, _ = slice(*bounds).indices(size)
    return dim, start, max(start, stop)


@fold_views.rule(Call(aten.slice.Tensor, "x"))
def _slice(build: Builder, node: fx.Node, x: fx.Node) -> Replacement:
    if (found := fixed_range(node)) is None:
        return x if is_whole_slice(node) else None
    dim, start, stop = found
    if is_call(x, aten.slice.Tensor) and (outer := fixed_range(x)) and outer[0] == dim:
        x, start, stop = operand(x), outer[1] + start, outer[1] + stop
    return build.slice(x, dim, start, stop)


@fold_views.rule(Call(aten.select.int, "x", "dim", "index"))
def _select(build: Builder, node: fx.Node, x: fx.Node, dim: int, index: int | fx.Node) -> Replacement:
    if not isinstance(size := shape_of(x)[dim], int) or not isinstance(index, int):
        return None
    # The lookups recognize one key's lengths as a `select` of a row, so that stays.
    if size == 1 and dim % rank_of(x):
        return build.reshape(x, shape_of(node))
    return build.call(aten.select.int, x, dim % rank_of(x), index % size)


@fold_views.rule(Call(aten.reshape.default, Call(aten.slice.Tensor, "x", name="part")))
def _squeezed_slice(build: Builder, node: fx.Node, x: fx.Node, part: fx.Node) -> Replacement:
    if (found := fixed_range(part)) is None or found[2] - found[1] != 1:
        return None
    dim, shape = found[0], shape_of(part)
    return build.call(aten.select.int, x, dim, found[1]) if shape_of(node) == shape[:dim] + shape[dim + 1 :] else None


@fold_views.rule(Call(aten.reshape.default, Call(aten.select.int, "x", "dim", "index")))
def _unsqueezed_select(build: Builder, node: fx.Node, x: fx.Node, dim: int, index: int | fx.Node) -> Replacement:
    dim, shape = dim % rank_of(x), shape_of(x)
    if not dim or not isinstance(shape[dim], int) or not isinstance(index, int) or index < 0:
        return None
    return build.slice(x, dim, index, index + 1) if shape_of(node) == (*shape[:dim], 1, *shape[dim + 1 :]) else None


def reduction_like(build: Builder, like: fx.Node, x: fx.Node, dims: list[int], keepdim: bool) -> fx.Node:
    assert callable(like.target)
    dtype = argument(like, "dtype")
    return build.call(like.target, x, dims, keepdim, **({} if dtype is None else {"dtype": dtype}))


def _same_dims(dims: list[int], node: fx.Node, other: fx.Node) -> list[int] | None:
    """The dimensions of `other` that are `dims` of `node`, if the two differ only in dimensions of size 1."""
    ours, theirs = ([dim for dim, size in enumerate(shape_of(each)) if size != 1] for each in (node, other))
    fits = squeezed(shape_of(node)) == squeezed(shape_of(other)) and set(dims) <= set(ours)
    return [theirs[ours.index(dim)] for dim in dims] if fits else None


@fold_views.rule(Call(REDUCTIONS, "x"))
def _reduce(build: Builder, node: fx.Node, x: fx.Node) -> Replacement:
    """Reduce without `keepdim`, and ahead of any reshape that only adds or drops dimensions of size 1."""
    if not rank_of(x):
        return None
    dims = reduced_dims(node)
    if all(shape_of(x)[dim] == 1 for dim in dims) and dtype_of(x) == dtype_of(node):
        return build.reshape(x, shape_of(node))
    is_reshaped = is_call(x, aten.reshape.default) and operand(x) not in build.unranked
    if is_reshaped and (theirs := _same_dims(dims, x, operand(x))):
        return build.reshape(reduction_like(build, node, operand(x), theirs, False), shape_of(node))
    return build.reshape(reduction_like(build, node, x, dims, False), shape_of(node))


@fold_views.rule(Call(aten.softmax.int, "x", "dim", None))
def _softmax(build: Builder, node: fx.Node, x: fx.Node, dim: int) -> Replacement:
    """Drop dimensions of size 1 around a softmax, so that it runs along the last one where it can."""
    shape = shape_of(x)
    if not shape or shape[dim] == 1:
        return None
    if is_call(x, aten.reshape.default) or shape[-1] == 1:
        x, dim = build.reshape(x, squeezed(shape)), len(squeezed(shape[: dim % len(shape)]))
    return build.reshape(build.call(aten.softmax.int, x, dim % rank_of(x)), shape)
