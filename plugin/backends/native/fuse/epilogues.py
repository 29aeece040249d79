"""Fusing an addition or a ReLU into the linear layer or the product before it, while its result is in registers."""

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.nodes import dtype_of, is_tensor, shape_of
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ops import fused

aten = torch.ops.aten
fuse_epilogues = Rules("fuse_epilogues", "Fused a ReLU or an addition into the linear layer or the product before it.")


@fuse_epilogues.rule(
    Call(aten.relu.default, Call(fused.linear, "x", "weight", "bias", "addend", False, "live", alone=True))
)
def _relu(
    build: Builder,
    node: fx.Node,
    x: fx.Node,
    weight: fx.Node,
    bias: fx.Node | None,
    addend: fx.Node | None,
    live: fx.Node | None,
) -> Replacement:
    return build.call(fused.linear, x, weight, bias, addend, True, live)


@fuse_epilogues.rule(
    Call(
        aten.add.Tensor,
        Call(fused.linear, "x", "weight", "bias", None, False, "live", name="layer", alone=True),
        "addend",
        1,
    )
)
def _addend(
    build: Builder,
    node: fx.Node,
    layer: fx.Node,
    x: fx.Node,
    weight: fx.Node,
    bias: fx.Node | None,
    live: fx.Node | None,
    addend: object,
) -> Replacement:
    if (
        not is_tensor(addend)
        or addend is layer
        or (shape_of(layer), dtype_of(layer)) != (shape_of(node), dtype_of(node))
    ):
        return None
    return build.call(fused.linear, x, weight, bias, addend, False, live)


@fuse_epilogues.rule(Call(aten.add.Tensor, Call(aten.mul.Tensor, "a", "b", alone=True), "addend", 1))
def _multiply_add(build: Builder, node: fx.Node, a: object, b: object, addend: object) -> Replacement:
    tensors = [x for x in (addend, a, b) if is_tensor(x) and dtype_of(x) == torch.float32]
    return build.call(aten.addcmul.default, *tensors) if len(tensors) == 3 else None
