"""A dot interaction keeps one triangle of its Gram matrix, so the rest need not be computed."""

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.nodes import rank_of, shape_of
from recexport.ir.patterns import Call, Miss, Replacement, Rules
from recexport.ops import fused

aten = torch.ops.aten
dot_triangle = Rules("dot_triangle", "Computed only the used pairs of a dot interaction.")
_GRAM = Call(aten.matmul.default, "x", Call(aten.permute.default, "x", [0, 2, 1]), name="gram")


@dot_triangle.rule(Call(aten.index_select.default, Call(aten.reshape.default, _GRAM, name="flat"), 1, "places"))
def _pairs(build: Builder, node: fx.Node, x: fx.Node, gram: fx.Node, flat: fx.Node, places: fx.Node) -> Replacement:
    count = shape_of(x)[1]
    if not isinstance(count, int) or rank_of(places) != 1 or shape_of(flat) != (shape_of(x)[0], count * count):
        return None
    if places not in build.constants:
        raise Miss("its pairs vary from batch to batch")
    if len(gram.users) > 1 or len(flat.users) > 1:
        raise Miss("the whole Gram matrix is used elsewhere")
    firsts = build.call(aten.div.Tensor_mode, places, count, rounding_mode="floor")
    return build.call(fused.dot_pairs, x, firsts, build.call(aten.remainder.Scalar, places, count))
