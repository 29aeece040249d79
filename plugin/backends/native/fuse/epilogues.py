"""Fusing an addition or an activation into the linear layer or the product before it, while its result is in cache."""

import torch
from torch import fx
from torch.fx.node import Argument

from recexport.ir.builder import Builder
from recexport.ir.formulas import formula_of
from recexport.ir.nodes import arguments, dtype_of, is_tensor, shape_of
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.views import with_rank
from recexport.ops import fused

aten = torch.ops.aten
fuse_epilogues = Rules(
    "fuse_epilogues", "Fused an activation or an addition into the linear layer or the product before it."
)
_ACTIVATIONS = (aten.relu.default, aten.gelu.default, aten.silu.default, aten.sigmoid.default, aten.tanh.default)
_LAYER = Call(fused.linear, name="layer", alone=True, when=lambda layer: arguments(layer)["activation"] is None)


def _with(build: Builder, layer: fx.Node, **changes: Argument) -> fx.Node:
    return build.define(fused.linear, list((arguments(layer) | changes).values()), layer, shape_of(layer))


@fuse_epilogues.rule(Call(_ACTIVATIONS, _LAYER))
def _activation(build: Builder, node: fx.Node, layer: fx.Node) -> Replacement:
    """Only a ReLU is free. The others gain from skipping the rows that the layer does."""
    name = formula_of(node).function
    return _with(build, layer, activation=name) if name == "relu" or arguments(layer)["live"] else None


@fuse_epilogues.rule(Call(aten.add.Tensor, _LAYER, "addend", 1))
def _addend(build: Builder, node: fx.Node, layer: fx.Node, addend: object) -> Replacement:
    given = arguments(layer)
    if not is_tensor(addend) or addend is layer or given["addend"]:
        return None
    if (shape_of(layer), dtype_of(layer)) != (shape_of(node), dtype_of(node)):
        return None
    outputs, rank = shape_of(given["weight"])[:-1], len(shape_of(layer))
    is_a_bias = addend in build.constants and with_rank(shape_of(addend), rank) == with_rank(outputs, rank)
    if is_a_bias and not given["bias"] and dtype_of(addend) == dtype_of(layer):
        return _with(build, layer, bias=build.reshape(addend, outputs))
    return _with(build, layer, addend=addend)


@fuse_epilogues.rule(Call(aten.add.Tensor, Call(aten.mul.Tensor, "a", "b", alone=True), "addend", 1))
def _multiply_add(build: Builder, node: fx.Node, a: object, b: object, addend: object) -> Replacement:
    tensors = [x for x in (addend, a, b) if is_tensor(x) and dtype_of(x) == torch.float32]
    return build.call(aten.addcmul.default, *tensors) if len(tensors) == 3 else None
