"""Rewrites composite operators, such as `einsum` and `stack`, into a few primitives that every back end has.

torch's own composite definitions do most of it. An operator needs a rule here only if it has a kernel of its own.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from recexport.internals import composite_of, expression_of, registered_decomposition
from recexport.ir.axes.table import FILLS, REDUCTIONS, SOFTMAXES, is_pointwise_operator, permutation
from recexport.ir.builder import Builder
from recexport.ir.inlining import Vocabulary, inlined
from recexport.ir.nodes import (
    RESHAPES,
    argument,
    arguments,
    dtype_of,
    is_tensor,
    outputs_of,
    rank_of,
    shape_of,
    tensor_of,
    value,
)
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.views import Size, spans_of, symbolic_dims, with_rank

aten = torch.ops.aten
decompose = Rules("decompose", "Wrote operators in terms of a few primitives.")

# torch defines these by others too, but each back end has a better form of them, or they check their input.
_WHOLE = {
    aten.reshape.default,
    aten.linear.default,
    aten.matmul.default,
    aten.softmax.int,
    aten.layer_norm.default,
    aten.scaled_dot_product_attention.default,
    aten.diff.default,
    aten.one_hot.default,
}
_RECURRENT = ("gru", "lstm", "rnn")
_SPLITS = (aten.split_with_sizes.default, aten.split.Tensor, aten.unsafe_split.Tensor)
_ADDED_PRODUCTS = (aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
_ONLY_MOVE_VALUES = (aten.constant_pad_nd.default, aten.roll.default)
_PRIMITIVES = {
    aten.stack.default,
    *_WHOLE,
    *RESHAPES,
    *REDUCTIONS,
    *SOFTMAXES,
    *FILLS,
    *_SPLITS,
    *_PRODUCTS,
    *_ADDED_PRODUCTS,
    *(aten.permute.default, aten.transpose.int, aten.t.default, aten.expand.default, aten.repeat.default),
    *(aten.slice.Tensor, aten.select.int, aten.unbind.int, aten.cat.default, aten.index_select.default),
    *(aten.full.default, aten.scalar_tensor.default, aten.arange.default, aten.linalg_vector_norm.default),
}


def _is_primitive(target: OpOverload) -> bool:
    return target in _PRIMITIVES or (is_pointwise_operator(target) and composite_of(target) is None)


def _definition_of(target: OpOverload) -> Callable[..., Any] | None:
    """What eager itself runs. An operator with a kernel of its own stays whole, unless it only moves values."""
    return registered_decomposition(target) if target in _ONLY_MOVE_VALUES else composite_of(target)


_VOCABULARY = Vocabulary(
    _is_primitive, lambda target, *_: () if _is_primitive(target) else filter(None, [_definition_of(target)])
)


def _rolls_a_size_that_varies(node: fx.Node) -> bool:
    shape = shape_of(node)
    return bool(symbolic_dims(tuple(shape[dim] for dim in argument(node, "dims")) or shape))


def _is_defined_by_torch(node: fx.Node) -> bool:
    target = node.target
    if not isinstance(target, OpOverload) or target.namespace != "aten" or target in _WHOLE:
        return False
    if target is aten.roll.default and _rolls_a_size_that_varies(
        node
    ):  # its definition divides by that, which may be 0
        return False
    gives_tensors = is_tensor(node) or isinstance(value(node), list | tuple)
    is_defined = _definition_of(target) is not None
    return gives_tensors and is_defined and not target.__name__.startswith(_RECURRENT)


@decompose.rule(_is_defined_by_torch)
def _as_torch_defines_it(build: Builder, node: fx.Node) -> Replacement:
    assert isinstance(node.target, OpOverload)
    definition = _definition_of(node.target)
    return definition and inlined(build, definition, node, _VOCABULARY)


@decompose.rule(Call(aten.stack.default, "parts", "dim"))
def _stack(build: Builder, node: fx.Node, parts: list[fx.Node], dim: int) -> Replacement:
    dim, shape = dim % rank_of(node), shape_of(node)
    return build.cat([build.reshape(part, (*shape[:dim], 1, *shape[dim + 1 :])) for part in parts], dim)


@decompose.rule(Call((*RESHAPES, aten.squeeze.default), "x"))
def _reshape(build: Builder, node: fx.Node, x: fx.Node) -> Replacement:
    return build.reshape(x, shape_of(node))


@decompose.rule(Call((aten.permute.default, aten.transpose.int, aten.t.default), "x"))
def _permute(build: Builder, node: fx.Node, x: fx.Node) -> Replacement:
    return build.permute(x, permutation(node)) if rank_of(x) > 1 else x


@decompose.rule(Call(aten.expand.default, "x"))
def _expand(build: Builder, node: fx.Node, x: fx.Node) -> Replacement:
    return build.expand(x, shape_of(node))


@decompose.rule(Call(aten.repeat.default, "x", "repeats"))
def _repeat(build: Builder, node: fx.Node, x: fx.Node, repeats: list[fx.Node | int]) -> Replacement:
    own: list[Size] = []
    wide: list[Size] = []
    for size, times in zip(with_rank(shape_of(x), len(repeats)), map(expression_of, map(value, repeats))):
        own += [size] if 1 in (size, times) else [1, size]
        wide += [size * times] if 1 in (size, times) else [times, size]
    return build.reshape(build.expand(build.reshape(x, own), wide), shape_of(node))


@decompose.rule(Call(_SPLITS, "x", "_", "dim"))
def _split(build: Builder, node: fx.Node, x: fx.Node, _: object, dim: int) -> Replacement:
    sizes = [expression_of(part.shape[dim]) for part in value(node)]
    if not all(isinstance(size, int) for size in (*sizes, shape_of(x)[dim])):
        return None
    return [build.slice(x, dim % rank_of(x), *span) for span in spans_of(sizes)]


@decompose.rule(Call(aten.unbind.int, "x", "dim"))
def _unbind(build: Builder, node: fx.Node, x: fx.Node, dim: int) -> Replacement:
    return [build.call(aten.select.int, x, dim % rank_of(x), index) for index in range(len(value(node)))]


@decompose.rule(Call(_PRODUCTS, "a", "b"))
def _product(build: Builder, node: fx.Node, a: fx.Node, b: fx.Node) -> Replacement:
    return build.call(aten.matmul.default, a, b)


@decompose.rule(Call(_ADDED_PRODUCTS))
def _added_product(build: Builder, node: fx.Node) -> Replacement:
    def spelled(addend: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
        return a @ b * alpha + addend * beta if beta else a @ b * alpha  # with beta=0, a NaN in the addend is ignored

    # With alpha=0, whether a NaN in the product is ignored depends on the kernel.
    return inlined(build, spelled, node, _VOCABULARY) if argument(node, "alpha") != 0 else None


_CONVOLUTIONS = (
    aten.convolution.default,
    aten.conv1d.default,
    aten.conv1d.padding,
    aten.conv2d.default,
    aten.conv2d.padding,
)


@decompose.rule(Call(_CONVOLUTIONS, "x", "weight", "bias"))
def _convolution_of_width_1(
    build: Builder, node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None
) -> Replacement:
    given, rank = arguments(node), rank_of(x)
    is_padded = not isinstance(given["padding"], str) and any(given["padding"])
    if rank != rank_of(weight) or math.prod(shape_of(weight)[2:]) != 1 or given["groups"] != 1:
        return None
    if is_padded or given.get("transposed") or set(given["stride"]) != {1}:
        return None
    channels_last, matrix = build.permute(x, [0, *range(2, rank), 1]), build.reshape(weight, shape_of(weight)[:2])
    return build.permute(
        build.call(aten.linear.default, channels_last, matrix, bias), [0, rank - 1, *range(1, rank - 1)]
    )


@decompose.rule(Call(aten._native_batch_norm_legit_no_training.default, "x"))
def _batch_norm(build: Builder, node: fx.Node, x: fx.Node) -> Replacement:
    def spelled(
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        momentum: float,
        eps: float,
    ) -> list[Tensor]:
        scale = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
        shift = -(mean * scale) if bias is None else bias - mean * scale
        by_channel = [-1] + [1] * (x.dim() - 2)
        return [x * scale.reshape(by_channel) + shift.reshape(by_channel)]

    # torch normalises 16-bit values in fp32 inside one kernel, which separate steps would not.
    return inlined(build, spelled, node, _VOCABULARY) if dtype_of(x).itemsize >= 4 else None


@decompose.rule(Call(aten.linalg_vector_norm.default, "x", 2, "dims", "keepdim", None))
def _euclidean_norm(build: Builder, node: fx.Node, x: fx.Node, dims: list[int] | None, keepdim: bool) -> Replacement:
    if dtype_of(x) != torch.float32 or not dims:
        return None
    return inlined(build, lambda x: (x * x).sum(dims, keepdim).sqrt(), node, _VOCABULARY, [x])


@decompose.rule(Call(aten.native_layer_norm.default))
def _layer_norm(build: Builder, node: fx.Node) -> Replacement:
    return [build.call(aten.layer_norm.default, *node.args)]


@decompose.rule(Call(aten._scaled_dot_product_flash_attention_for_cpu.default, "queries", "keys", "values"))
def _attention(build: Builder, node: fx.Node, queries: fx.Node, keys: fx.Node, values: fx.Node) -> Replacement:
    options = [argument(node, name) for name in ("attn_mask", "dropout_p", "is_causal")]
    target = aten.scaled_dot_product_attention.default
    return [build.call(target, queries, keys, values, *options, scale=argument(node, "scale"))]


@decompose.rule(Call((aten.max.dim, aten.min.dim), "x", "dim", "keepdim"))
def _extremum(build: Builder, node: fx.Node, x: fx.Node, dim: int, keepdim: bool) -> Replacement:
    target = aten.amax.default if node.target is aten.max.dim else aten.amin.default
    return [build.call(target, x, [dim], keepdim)] if list(outputs_of(node)) == [0] else None


@decompose.rule(Call(aten._softmax.default, "x", "dim", False))
def _softmax(build: Builder, node: fx.Node, x: fx.Node, dim: int) -> Replacement:
    return build.call(aten.softmax.int, x, dim)


@decompose.rule(Call((aten.clone.default, aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default), "x"))
def _copy(build: Builder, node: fx.Node, x: fx.Node) -> Replacement:
    return None if tensor_of(x).is_conj() or tensor_of(x).is_neg() else x  # the copy carries out a lazy conjugation


@decompose.rule(Call(aten._to_copy.default, "x"))
def _cast(build: Builder, node: fx.Node, x: fx.Node) -> Replacement:
    if tensor_of(x).layout != tensor_of(node).layout:
        return None
    if tensor_of(x).device == tensor_of(node).device:
        return build.cast(x, dtype_of(node))
    return build.call(aten._to_copy.default, x, dtype=dtype_of(node), device=tensor_of(node).device)


@decompose.rule(Call((aten.copy.default, aten.fill.Tensor), "old", "new"))
def _overwritten(build: Builder, node: fx.Node, old: fx.Node, new: object) -> Replacement:
    """`old[:] = new` keeps only the shape and the type of `old`."""
    if not is_tensor(new) or dtype_of(new).is_complex or rank_of(new) > rank_of(old):
        return None
    return build.expand(build.cast(new, dtype_of(old)), shape_of(old))


@decompose.rule(Call(aten.slice_scatter.default, "old", "new"))
def _whole_slice_overwritten(build: Builder, node: fx.Node, old: fx.Node, new: fx.Node) -> Replacement:
    return new if shape_of(new) == shape_of(old) else None
