"""One spelling for each piece of pointwise arithmetic, and none for arithmetic that changes nothing."""

import math

import torch
from torch import fx
from torch.fx.node import Argument

from recexport.ir.axes.table import FILLS, is_pointwise
from recexport.ir.builder import Builder
from recexport.ir.layouts import is_alias
from recexport.ir.nodes import Target, argument, aten_name, dtype_of, is_call, is_tensor, rank_of, shape_of
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.views import symbolic_dims

aten = torch.ops.aten
arithmetic = Rules("arithmetic", "Respelled pointwise arithmetic, and dropped what changes nothing.")

_FILLED_WITH: dict[Target, int] = {
    **dict.fromkeys((aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default), 0),
    **dict.fromkeys((aten.ones.default, aten.ones_like.default, aten.new_ones.default), 1),
}
_FILLED_WITH_ARGUMENT: dict[Target, str] = {
    **dict.fromkeys((aten.full.default, aten.full_like.default, aten.new_full.default), "fill_value"),
    aten.scalar_tensor.default: "s",
    aten.fill.Scalar: "value",
}
_TENSOR_OVERLOADS: dict[Target, Target] = {
    packet.Scalar: packet.Tensor for packet in (aten.add, aten.sub, aten.mul, aten.div)
}
_READ_THE_SIGN = ("atan2", "copysign", "signbit", "reciprocal", "rsqrt")


def fill_of(given: object) -> float | None:
    """The number that an argument is, or that fills it. A weight has none, since it can be replaced."""
    if isinstance(given, fx.Node) and is_call(given, *_FILLED_WITH_ARGUMENT):
        assert callable(given.target)
        number = argument(given, _FILLED_WITH_ARGUMENT[given.target])
        if not isinstance(number, int | float) or dtype_of(given) == torch.bool:
            return None
        if dtype_of(given).is_floating_point or dtype_of(given).is_complex:
            return number
        return int(number) if math.isfinite(number) else None
    if isinstance(given, fx.Node):
        return _FILLED_WITH.get(given.target) if callable(given.target) else None
    return given if isinstance(given, int | float) else None


@arithmetic.rule(Call((*_FILLED_WITH, *_FILLED_WITH_ARGUMENT)))
def _scalar(build: Builder, node: fx.Node) -> Replacement:
    """A fill of a varying size is a broadcast, and takes no memory."""
    is_broadcast = dtype_of(node).is_floating_point and symbolic_dims(shape_of(node)) and node.target not in FILLS
    number = fill_of(node) if is_broadcast or not rank_of(node) else None
    return None if number is None else build.expand(build.scalar(number, node), shape_of(node))


def _is_on_scalars(node: fx.Node) -> bool:
    if not is_pointwise(node) or not is_tensor(node) or rank_of(node) or not dtype_of(node).is_floating_point:
        return False
    return "device" not in node.kwargs and all(fill_of(x) is not None for x in node.all_input_nodes)


@arithmetic.rule(_is_on_scalars)
def _fold_scalars(build: Builder, node: fx.Node) -> Replacement:
    assert callable(node.target)
    args, kwargs = fx.node.map_arg(
        (node.args, node.kwargs), lambda x: torch.tensor(fill_of(x), dtype=dtype_of(x), device="cpu")
    )
    return build.scalar(node.target(*args, **kwargs).item(), node)


@arithmetic.rule(Call(tuple(_TENSOR_OVERLOADS), "x", "y"))
def _tensor_overload(build: Builder, node: fx.Node, x: fx.Node, y: Argument) -> Replacement:
    assert callable(node.target)
    is_plain = argument(node, "alpha") in (None, 1) and isinstance(y, int | float)
    return build.call(_TENSOR_OVERLOADS[node.target], x, y) if is_plain else None


def _shows_the_sign_of_zero(node: fx.Node) -> bool:
    """Whether pointwise operators and views lead from `node` to one that tells -0.0 from 0.0."""
    seen, waiting = {node}, [node]
    while waiting:
        for user in (x := waiting.pop()).users:
            if aten_name(user) in _READ_THE_SIGN or is_call(user, aten.view.dtype):
                return True
            if aten_name(user) == "div" and user.args[1] is x:
                return True
            if user not in seen and (is_pointwise(user) or is_alias(user) or is_call(user, aten.cat.default)):
                seen.add(user)
                waiting.append(user)
    return False


@arithmetic.rule(Call((aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.sub.Tensor), "x", "y"))
def _identity(build: Builder, node: fx.Node, x: object, y: object) -> Replacement:
    neutral = 1 if is_call(node, aten.mul.Tensor, aten.div.Tensor) else 0
    if fill_of(y) != neutral or not is_tensor(x):
        return None
    # -0.0 + 0.0 is 0.0.
    return (
        None
        if neutral == 0 and dtype_of(x).is_floating_point and _shows_the_sign_of_zero(node)
        else build.expand(x, shape_of(node))
    )


@arithmetic.rule(Call(aten.add.Tensor, "x", Call(aten.neg.default, "y"), 1))
def _plus_a_negation(build: Builder, node: fx.Node, x: Argument, y: fx.Node) -> Replacement:
    fits = is_tensor(x) and dtype_of(x) == dtype_of(y) and dtype_of(y).is_floating_point
    return build.call(aten.sub.Tensor, x, y) if fits else None


@arithmetic.rule(Call(aten.addcmul.default, "x", "y", "z", 1))
def _addcmul(build: Builder, node: fx.Node, x: fx.Node, y: fx.Node, z: fx.Node) -> Replacement:
    fits = all(dtype_of(each) == torch.float32 for each in (x, y, z))
    return build.call(aten.add.Tensor, x, build.call(aten.mul.Tensor, y, z)) if fits else None


@arithmetic.rule(Call(aten.pow.Tensor_Scalar, "x", 2))
def _square(build: Builder, node: fx.Node, x: fx.Node) -> Replacement:
    return build.call(aten.mul.Tensor, x, x)


@arithmetic.rule(Call(aten.clamp.default, "x", "least", None))
@arithmetic.rule(Call((aten.clamp_min.default, aten.maximum.default), "x", "least"))
@arithmetic.rule(Call(aten.threshold.default, "x", "least", 0))
def _relu(build: Builder, node: fx.Node, x: fx.Node, least: object) -> Replacement:
    return build.call(aten.relu.default, x) if fill_of(least) == 0 and dtype_of(x).is_floating_point else None


@arithmetic.rule(Call(aten.mul.Tensor, "x", Call(aten.sigmoid.default, "x", alone=True)))
def _silu(build: Builder, node: fx.Node, x: fx.Node) -> Replacement:
    return build.call(aten.silu.default, x) if dtype_of(x) == torch.float32 else None
