"""One form for each use of a mask: `where` chooses, `lt` compares, and a mask as numbers is a cast or a `where`."""

from typing import NamedTuple

import torch
from torch import Tensor, fx

from recexport.ir.axes.table import FILLS, is_pointwise
from recexport.ir.builder import Builder
from recexport.ir.nodes import dtype_of, is_call, is_tensor, operand, rank_of, shape_of, tensor_of
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.passes.canonicalize.arithmetic import fill_of

aten = torch.ops.aten
masks = Rules("masks", "Wrote masks, and choices by them, in one form.")
_DEEPEST = 5


class TwoValued(NamedTuple):
    """A tensor that is `values[0]` where `mask` is false, and `values[1]` where it is true."""

    mask: fx.Node
    values: Tensor


def two_valued(node: fx.Node, depth: int = _DEEPEST) -> TwoValued | None:
    """`node` as a function of one mask. Any mask is at least a function of itself."""
    derived = _derived(node, depth) if depth else None
    if derived is None and dtype_of(node) == torch.bool:
        return TwoValued(node, torch.tensor([False, True], device="cpu"))
    return derived


def _derived(node: fx.Node, depth: int) -> TwoValued | None:
    if not is_pointwise(node) or node.target in FILLS or "device" in node.kwargs or not rank_of(node):
        return None
    mask, given = None, {}
    for x in node.all_input_nodes:
        if not is_tensor(x):
            return None
        if not rank_of(x) and (number := fill_of(x)) is not None:
            given[x] = torch.tensor(number, dtype=dtype_of(x), device="cpu")
        elif (found := two_valued(x, depth - 1)) and mask in (None, found.mask) and shape_of(x) == shape_of(node):
            mask, given[x] = found
        else:
            return None
    assert callable(node.target)
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
    try:
        return None if mask is None else TwoValued(mask, node.target(*args, **kwargs))
    except RuntimeError:  # a division by zero, say, for a value that no batch need have
        return None


def _is_on_tensors(node: fx.Node) -> bool:
    return is_tensor(node) and is_pointwise(node)


@masks.rule(Call((aten.masked_fill.Scalar, aten.masked_fill.Tensor), "x", "mask", "filler"))
def _masked_fill(build: Builder, node: fx.Node, x: fx.Node, mask: fx.Node, filler: fx.Node | float) -> Replacement:
    if not dtype_of(x).is_floating_point or (isinstance(filler, fx.Node) and not is_tensor(filler)):
        return None
    if isinstance(filler, fx.Node) and tensor_of(filler).device != tensor_of(x).device:
        return None
    filler = build.cast(filler, dtype_of(x)) if isinstance(filler, fx.Node) else build.scalar(filler, x)
    return build.call(aten.where.self, mask, filler, x)


@masks.rule(_is_on_tensors)
def _function_of_a_mask(build: Builder, node: fx.Node) -> Replacement:
    if (found := _derived(node, _DEEPEST)) is None:
        return None
    otherwise, chosen = found.values.tolist()
    if (otherwise, chosen) == (0, 1):
        return build.cast(found.mask, dtype_of(node))
    if dtype_of(node) == torch.bool:
        return build.call(aten.logical_not.default, found.mask) if otherwise and not chosen else None
    if dtype_of(node).is_floating_point:
        return build.call(aten.where.self, found.mask, build.scalar(chosen, node), build.scalar(otherwise, node))
    return None


@masks.rule(Call(aten.where.self, Call(aten.logical_not.default, "mask", name="given"), "a", "b"))
@masks.rule(
    Call(aten.where.self, Call(aten.reshape.default, Call(aten.logical_not.default, "mask"), name="given"), "a", "b")
)
def _negated_choice(
    build: Builder, node: fx.Node, mask: fx.Node, given: fx.Node, a: fx.Node, b: fx.Node
) -> Replacement:
    fits = dtype_of(mask) == torch.bool and mask not in build.unranked
    return build.call(aten.where.self, build.reshape(mask, shape_of(given)), b, a) if fits else None


@masks.rule(Call((aten.gt.Tensor, aten.le.Tensor, aten.ge.Tensor), "a", "b"))
def _comparison(build: Builder, node: fx.Node, a: fx.Node, b: object) -> Replacement:
    if not is_tensor(b):
        return None
    if node.target is aten.gt.Tensor:
        return build.call(aten.lt.Tensor, b, a)
    if dtype_of(a).is_floating_point or dtype_of(b).is_floating_point:  # NaN is neither below nor above
        return None
    opposite = build.call(aten.lt.Tensor, *((a, b) if node.target is aten.ge.Tensor else (b, a)))
    return build.call(aten.logical_not.default, opposite)


@masks.rule(Call(aten.mul.Tensor, "x", "mask"))
def _times_a_mask(build: Builder, node: fx.Node, x: object, mask: object) -> Replacement:
    if not is_tensor(x) or not is_tensor(mask) or not dtype_of(x).is_floating_point:
        return None
    is_mask = dtype_of(mask) == torch.bool or (dtype_of(mask) == torch.int64 and dtype_of(x) == torch.float32)
    return build.call(aten.mul.Tensor, x, build.cast(mask, dtype_of(x))) if is_mask else None


@masks.rule(Call((aten.add.Tensor, aten.sub.Tensor), "x", "bias", 1))
def _additive_mask(build: Builder, node: fx.Node, x: object, bias: object) -> Replacement:
    """A two-valued bias is always added, never subtracted, and holds no negative zero."""
    if not is_tensor(x) or not is_tensor(bias) or dtype_of(x) != dtype_of(bias) or not dtype_of(x).is_floating_point:
        return None
    choice = operand(bias) if is_call(bias, aten.reshape.default) else bias
    if not is_call(choice, aten.where.self) or choice in build.unranked or (found := _derived(choice, 1)) is None:
        return None
    values = (found.values if node.target is aten.add.Tensor else -found.values) + 0.0
    otherwise, chosen = (build.scalar(number, x) for number in values.tolist())
    added = build.reshape(build.call(aten.where.self, found.mask, chosen, otherwise), shape_of(bias))
    return None if added is bias else build.call(aten.add.Tensor, x, added)
