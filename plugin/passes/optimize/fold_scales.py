"""A scale for each output of a linear layer, as of a batch norm, becomes part of its weights."""

import math

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.nodes import dtype_of, is_tensor, shape_of
from recexport.ir.patterns import Call, Miss, Replacement, Rules
from recexport.passes.canonicalize.products import is_weight_vector

aten = torch.ops.aten
fold_scales = Rules(
    "fold_scales", "Folded a batch norm, or another scale for each output, into the linear layer before it."
)
_MOST_WEIGHTS = 1 << 22  # a larger matrix, such as a catalogue of items, is not worth a second copy


@fold_scales.rule(Call(aten.mul.Tensor, Call(aten.linear.default, "x", "weight", "bias", alone=True), "scale"))
def _scaled_layer(
    build: Builder, node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None, scale: object
) -> Replacement:
    if not is_tensor(scale) or weight not in build.constants or not is_weight_vector(build, scale, weight):
        return None
    if dtype_of(weight).itemsize < 4 or math.prod(shape_of(weight)) > _MOST_WEIGHTS:
        raise Miss("the layer's weights are too many to copy, or of a 16-bit type")
    outputs = shape_of(weight)[0]
    weight = build.call(aten.mul.Tensor, weight, build.reshape(scale, [outputs, 1]))
    bias = bias and build.call(aten.mul.Tensor, bias, build.reshape(scale, [outputs]))
    return build.call(aten.linear.default, x, weight, bias)
