"""`table(x[:, i:j].long())` -> a lookup that reads those columns of `x` in place, with no copy and no conversion."""

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.nodes import argument, dtype_of, is_call, operand, rank_of, shape_of
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ops import fused

aten = torch.ops.aten
read_columns = Rules("read_columns", "Read ids where they lie in a matrix.")
_TYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


@read_columns.rule(Call(torch.ops.recexport.row_lookup.default, "storage", "layout", "ids"))
def _of_a_matrix(build: Builder, node: fx.Node, storage: list[fx.Node], layout: str, ids: fx.Node) -> Replacement:
    samples, x, cut = shape_of(ids)[:1], ids, None
    while shape_of(x)[:1] == samples:
        if is_call(x, aten.slice.Tensor, aten.select.int) and cut is None:
            cut = x
        elif not (is_call(x, aten.reshape.default) and cut is None) and not (
            is_call(x, aten._to_copy.default) and dtype_of(x) == torch.int64
        ):
            break
        x = operand(x)
    if cut is None or rank_of(x) != 2 or dtype_of(x) not in _TYPES or x in build.unranked or argument(cut, "dim") != 1:
        return None
    (rows, columns), first = shape_of(x), argument(cut, "start") or argument(cut, "index") or 0
    count = shape_of(cut)[1] if rank_of(cut) == 2 else 1
    if (
        (rows,) != samples
        or isinstance(rows, int)
        or not all(isinstance(each, int) for each in (columns, first, count))
    ):
        return None
    if argument(cut, "step") not in (None, 1) or first < -columns or not count:
        return None
    found = build.define(
        fused.column_lookup, (storage, layout, x, first % columns, count), node, (rows, count, shape_of(node)[-1])
    )
    return build.reshape(found, shape_of(node))
