"""A tensor whose size is read has to be computed whole. Arithmetic on earlier sizes gives the same number."""

import contextlib
import operator
from typing import cast

import torch
from torch import fx

from recexport.ir.axes.table import is_reshape
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.graph import ASSERTIONS, Graph
from recexport.ir.nodes import argument, is_call, is_tensor, operand, rank_of, shape_of
from recexport.ir.views import Size

aten = torch.ops.aten


def feeds_an_assertion(size: fx.Node) -> bool:
    """Such a size must be measured, since the name that it was traced with holds only if the assertion does."""
    return any(is_call(user, *ASSERTIONS) or (not is_tensor(user) and feeds_an_assertion(user)) for user in size.users)


def _size(build: Builder, size: Size) -> fx.Node | int:
    """An input may have a product as its size, though no node has the factors yet."""
    holder = next((x for x in build.graph.inputs if is_tensor(x) and size in shape_of(x)), None)
    if holder is None or isinstance(size, int):
        return cast(fx.Node | int, build.number(size))  # a size is whole
    return build.call(aten.sym_size.int, holder, shape_of(holder).index(size))


def _size_without(build: Builder, x: fx.Node, dim: int) -> fx.Node | int:
    """A size of `x`, from the nodes before it."""
    build.visit(x)
    shape = shape_of(x)
    try:
        return _size(build, shape[dim])
    except CannotBuild:
        if not is_reshape(x):
            raise
    count, others = (  # as for a -1
        build.times(*(_size(build, size) for size in sizes))
        for sizes in (shape_of(operand(x)), (*shape[:dim], *shape[dim + 1 :]))
    )
    return build.call(operator.floordiv, count, build.call(torch.sym_max, others, 1))


def _is_only_measured(x: fx.Node) -> bool:
    return all(is_call(user, aten.sym_size.int) and not feeds_an_assertion(user) for user in x.users)


def compute_sizes(graph: Graph) -> None:
    """Drop the tensors that are computed only for their sizes, where those follow from earlier ones."""
    build = Builder(graph, is_final=True)
    for x in reversed(graph.nodes):
        if x._erased or x.op != "call_function" or not is_tensor(x) or not x.users or not _is_only_measured(x):
            continue
        with contextlib.suppress(CannotBuild):
            for user in list(x.users):
                size = _size_without(build, x, argument(user, "dim") % rank_of(x))
                if isinstance(size, fx.Node):
                    user.replace_all_uses_with(size)
        graph.prune()
