"""Triangles and identity matrices as comparisons of positions, which a kernel computes and need not read."""

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.nodes import dtype_of, is_call, shape_of, tensor_of
from recexport.ir.patterns import Call, Replacement, Rules

aten = torch.ops.aten
compare_positions = Rules("compare_positions", "Wrote triangles as comparisons of positions.")


def _compared(build: Builder, node: fx.Node, how: torch._ops.OpOverload, diagonal: object) -> fx.Node:
    """Each column's number against its row's plus `diagonal`."""
    rows, columns = (
        build.call(aten.arange.default, build.size(size), device=tensor_of(node).device) for size in shape_of(node)[-2:]
    )
    rows = build.call(aten.add.Tensor, rows, diagonal) if diagonal else rows  # type: ignore[arg-type]
    return build.call(how, columns, build.reshape(rows, (*shape_of(rows), 1)))


@compare_positions.rule(Call((aten.tril.default, aten.triu.default), "x", "diagonal"))
def _triangle(build: Builder, node: fx.Node, x: fx.Node, diagonal: object) -> Replacement:
    inside = _compared(build, node, aten.le.Tensor if node.target is aten.tril.default else aten.ge.Tensor, diagonal)
    if dtype_of(x) != torch.bool:
        return build.call(aten.where.self, inside, x, build.scalar(0, x))
    is_true = is_call(x, aten.ones.default, aten.new_ones.default, aten.ones_like.default)
    return build.expand(inside, shape_of(x)) if is_true else build.call(aten.logical_and.default, x, inside)


@compare_positions.rule(Call((aten.eye.default, aten.eye.m)))
def _identity(build: Builder, node: fx.Node) -> Replacement:
    return build.cast(_compared(build, node, aten.eq.Tensor, 0), dtype_of(node))
