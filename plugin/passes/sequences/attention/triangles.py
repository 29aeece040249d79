"""Triangles and identity matrices as comparisons of positions, which a kernel computes and need not read."""

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.nodes import Shape, dtype_of, is_call, shape_of, tensor_of
from recexport.ir.patterns import Call, Replacement, Rules

aten = torch.ops.aten
compare_positions = Rules("compare_positions", "Wrote triangles as comparisons of positions.")


def compared_positions(
    build: Builder, shape: Shape, like: fx.Node, how: torch._ops.OpOverload, diagonal: object = 0
) -> fx.Node:
    """A mask over the last two dimensions of `shape`: each column's number against its row's plus `diagonal`."""
    rows, columns = (
        build.call(aten.arange.default, build.size(size), device=tensor_of(like).device) for size in shape[-2:]
    )
    rows = build.call(aten.add.Tensor, rows, diagonal) if diagonal else rows  # type: ignore[arg-type]
    return build.call(how, columns, build.reshape(rows, (*shape_of(rows), 1)))


@compare_positions.rule(Call((aten.tril.default, aten.triu.default), "x", "diagonal"))
def _triangle(build: Builder, node: fx.Node, x: fx.Node, diagonal: object) -> Replacement:
    how = aten.le.Tensor if node.target is aten.tril.default else aten.ge.Tensor
    inside = compared_positions(build, shape_of(node), node, how, diagonal)
    if dtype_of(x) != torch.bool:
        return build.call(aten.where.self, inside, x, build.scalar(0, x))
    is_true = is_call(x, aten.ones.default, aten.new_ones.default, aten.ones_like.default)
    return build.expand(inside, shape_of(x)) if is_true else build.call(aten.logical_and.default, x, inside)


@compare_positions.rule(Call((aten.eye.default, aten.eye.m)))
def _identity(build: Builder, node: fx.Node) -> Replacement:
    return build.cast(compared_positions(build, shape_of(node), node, aten.eq.Tensor), dtype_of(node))
