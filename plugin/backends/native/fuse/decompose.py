"""Operators that have no kernel, in terms of those that have."""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from recexport.backends.native.lower import tiles  # noqa: F401
from recexport.backends.native.lower.tensors.writer import OPERATORS
from recexport.backends.native.lower.tiles.registry import LOWERINGS
from recexport.internals import composite_of, registered_decomposition
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.inlining import Vocabulary, inlined
from recexport.ir.nodes import argument, arguments, dtype_of, is_tensor, outputs_of, rank_of, shape_of, value
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.views import inverse_of, symbolic_dims
from recexport.passes.canonicalize.decompose import CONVOLUTIONS
from recexport.passes.sequences.attention.fuse import for_each_head

aten = torch.ops.aten
decompose_for_kernels = Rules(
    "decompose_for_kernels", "Wrote operators that have no kernel in terms of those that have."
)
# Other passes give these their kernels.
_LATER = (aten.linear.default, aten.tril.default, aten.triu.default, aten.eye.default, aten.eye.m)
# torch writes these as loops, or as gathers that are slower than its own kernels.
_BETTER_WHOLE = re.compile("^(gru|lstm|rnn)|upsample|grid_sampler|pool|(reflection|replication)_pad|col2im|im2col|dist")
_TYPES = (torch.float32, torch.bool, torch.int32, torch.int64)
_MOST_TAPS, _MOST_GROUPS = 64, 16


def _has_a_kernel(target: object) -> bool:
    return target in LOWERINGS or target in OPERATORS or target in _LATER


VOCABULARY = Vocabulary(_has_a_kernel, lambda target: composite_of(target) or registered_decomposition(target))


def has_native_types(node: fx.Node) -> bool:
    results = value(node) if isinstance(value(node), list | tuple) else [value(node)]
    tensors = [*results, *map(value, filter(is_tensor, node.all_input_nodes))]
    return all(isinstance(each, torch.Tensor) and each.dtype in _TYPES for each in tensors)


def _lacks_a_kernel(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten" or _has_a_kernel(node.target):
        return False
    return not _BETTER_WHOLE.search(node.target.__name__) and has_native_types(node)


@decompose_for_kernels.rule(_lacks_a_kernel)
def _by_torchs_decomposition(build: Builder, node: fx.Node) -> Replacement:
    assert isinstance(node.target, OpOverload)
    if node in build.constants or (definition := VOCABULARY.definition_of(node.target)) is None:
        return None
    return inlined(build, definition, node, VOCABULARY)


@decompose_for_kernels.rule(Call(torch.ops.recexport.row_lookup.default, "storage", "layout", "ids"))
def _samples_first(build: Builder, node: fx.Node, storage: list[fx.Node], layout: str, ids: fx.Node) -> Replacement:
    """The kernel reads each sample's ids together, and a model may hold them time first."""
    order = sorted(range(rank_of(ids)), key=lambda dim: isinstance(shape_of(ids)[dim], int))
    if symbolic_dims(shape_of(ids)) != 1 or order[0] == 0:
        return None
    return build.permute(build.call_like(node, {ids: build.permute(ids, order)}), [*inverse_of(order), len(order)])


@decompose_for_kernels.rule(Call((aten.group_norm.default, aten.native_group_norm.default), "x"))
def _group_norm(build: Builder, node: fx.Node, x: fx.Node) -> Replacement:
    given, (samples, channels, *rest) = arguments(node), shape_of(x)
    if dtype_of(x) != torch.float32 or symbolic_dims(shape_of(x)[1:]) or 0 in shape_of(x):
        return None
    groups = given.get("num_groups") or given["group"]
    grouped = build.reshape(x, (samples, groups, channels // groups * math.prod(rest)))
    found = build.reshape(
        build.call(aten.layer_norm.default, grouped, [shape_of(grouped)[2]], None, None, given["eps"]), shape_of(x)
    )
    for name, how in (("weight", aten.mul.Tensor), ("bias", aten.add.Tensor)):
        if given[name] is not None:
            found = build.call(how, found, build.reshape(given[name], (channels, *[1] * len(rest))))
    return found if is_tensor(node) else [found]


@decompose_for_kernels.rule(Call(aten.rms_norm.default, "x", "shape", "weight", "eps"))
def _rms_norm(
    build: Builder, node: fx.Node, x: fx.Node, shape: list[int], weight: fx.Node | None, eps: float | None
) -> Replacement:
    if dtype_of(x) != torch.float32:
        return None
    dims = list(range(rank_of(x) - len(shape), rank_of(x)))
    squares = build.call(aten.mean.dim, build.call(aten.mul.Tensor, x, x), dims, True)
    squares = build.call(aten.add.Tensor, squares, torch.finfo(torch.float32).eps if eps is None else eps)
    found = build.call(aten.mul.Tensor, x, build.call(aten.rsqrt.default, squares))
    return found if weight is None else build.call(aten.mul.Tensor, found, weight)


@decompose_for_kernels.rule(Call(aten.bilinear.default, "a", "b", "weight", "bias"))
def _bilinear(
    build: Builder, node: fx.Node, a: fx.Node, b: fx.Node, weight: fx.Node, bias: fx.Node | None
) -> Replacement:
    (outputs, of_a, of_b), stack = shape_of(weight), shape_of(a)[:-1]
    half = build.call(aten.linear.default, b, build.reshape(weight, (outputs * of_a, of_b)))
    terms = build.call(
        aten.mul.Tensor, build.reshape(half, (*stack, outputs, of_a)), build.reshape(a, (*stack, 1, of_a))
    )
    found = build.call(aten.sum.dim_IntList, terms, [len(stack) + 1])
    return found if bias is None else build.call(aten.add.Tensor, found, bias)


@decompose_for_kernels.rule(Call(aten.scaled_dot_product_attention.default, "query"))
def _grouped_queries(build: Builder, node: fx.Node, query: fx.Node) -> Replacement:
    if not (given := arguments(node)).pop("enable_gqa"):
        return None
    given |= {name: for_each_head(build, given[name], shape_of(query)[-3]) for name in ("key", "value")}
    scale = given.pop("scale")
    return build.call(aten.scaled_dot_product_attention.default, *given.values(), scale=scale)


_SPREADS = (aten.var.correction, aten.var.dim, aten.std.correction, aten.std.dim, aten.var_mean.correction)


@decompose_for_kernels.rule(Call(_SPREADS, "x", "dims"))
def _variance(build: Builder, node: fx.Node, x: fx.Node, dims: list[int] | None) -> Replacement:
    if dtype_of(x) != torch.float32 or not rank_of(x):
        return None
    dims, correction = list(dims or range(rank_of(x))), argument(node, "correction")
    correction = int(argument(node, "unbiased") is not False) if correction is None else correction
    if not isinstance(count := math.prod(shape_of(x)[dim] for dim in dims), int) or count <= correction:
        return None
    centred = build.call(aten.sub.Tensor, x, mean := build.call(aten.mean.dim, x, dims, True))
    squares = build.call(
        aten.sum.dim_IntList, build.call(aten.mul.Tensor, centred, centred), dims, argument(node, "keepdim")
    )
    found = build.call(aten.div.Tensor, squares, count - correction)
    if node.target is aten.var_mean.correction:
        return [found, build.reshape(mean, shape_of(found))]
    return build.call(aten.sqrt.default, found) if node.target in (aten.std.correction, aten.std.dim) else found


@decompose_for_kernels.rule(Call((aten.adaptive_avg_pool1d.default, aten.adaptive_max_pool1d.default), "x", [1]))
def _global_pool(build: Builder, node: fx.Node, x: fx.Node) -> Replacement:
    if is_tensor(node):
        return build.call(aten.mean.dim, x, [-1], True)
    return [build.call(aten.amax.default, x, [-1], True)] if list(outputs_of(node)) == [0] else None


def _for_each(numbers: Sequence[int] | int, count: int) -> list[int]:
    numbers = [numbers] if isinstance(numbers, int) else list(numbers)
    return numbers * count if len(numbers) == 1 else numbers


def _taps(
    build: Builder, x: fx.Node, first: int, kernel: Sequence[int], given: dict[str, Any], filler: float
) -> list[fx.Node]:
    """For each place of a window that slides along the dimensions from `first` on, what it sees there."""
    count = len(kernel)
    strides, dilations = _for_each(given["stride"] or kernel, count), _for_each(given.get("dilation") or 1, count)
    spans = [(size - 1) * dilation for size, dilation in zip(kernel, dilations)]
    if given["padding"] == "same":
        paddings = [(span // 2, span - span // 2) for span in spans]
    else:
        paddings = [(each, each) for each in _for_each(0 if given["padding"] == "valid" else given["padding"], count)]
    if math.prod(kernel) > _MOST_TAPS or symbolic_dims(shape_of(x)[first : first + count]) or given.get("ceil_mode"):
        raise CannotBuild
    for dim, widths in enumerate(paddings, first):
        before, after = (
            build.expand(build.scalar(filler, x), (*shape_of(x)[:dim], width, *shape_of(x)[dim + 1 :]))
            for width in widths
        )
        x = build.cat([before] * bool(widths[0]) + [x] + [after] * bool(widths[1]), dim)
    found = []
    for place in itertools.product(*map(range, kernel)):
        tap = x
        for dim, (at, stride, dilation, span) in enumerate(zip(place, strides, dilations, spans), first):
            tap = build.call(
                aten.slice.Tensor, tap, dim, at * dilation, int(shape_of(x)[dim]) - span + at * dilation, stride
            )
        found.append(tap)
    return found


@decompose_for_kernels.rule(Call(CONVOLUTIONS, "x", "weight", "bias"))
def _convolution(build: Builder, node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> Replacement:
    """A linear layer over what the window sees."""
    given, rank = arguments(node), rank_of(x)
    if (
        given.get("transposed")
        or rank != rank_of(weight)
        or dtype_of(x) != torch.float32
        or symbolic_dims(shape_of(weight))
    ):
        return None
    (outputs, inputs, *kernel), groups, last = map(int, shape_of(weight)), given["groups"], [0, *range(2, rank), 1]
    channels_last = functools.partial(build.permute, order=last)
    matrix = build.reshape(channels_last(weight), (outputs, math.prod(kernel) * inputs))
    if inputs == 1 and outputs == groups:
        taps = _taps(build, channels_last(x), 1, kernel, given, 0)
        terms = [
            build.call(aten.mul.Tensor, tap, build.call(aten.select.int, matrix, 1, at)) for at, tap in enumerate(taps)
        ]
        found = functools.reduce(functools.partial(build.call, aten.add.Tensor), terms)
    elif groups > _MOST_GROUPS or not outputs * inputs:
        return None
    else:
        parts = []
        for group in range(groups):
            own = build.slice(x, 1, group * inputs, (group + 1) * inputs)
            if inputs < 8:  # too few to copy as vectors
                seen = channels_last(build.cat(_taps(build, own, 2, kernel, given, 0), 1))
            else:
                seen = build.cat(_taps(build, channels_last(own), 1, kernel, given, 0), -1)
            rows = build.slice(matrix, 0, group * outputs // groups, (group + 1) * outputs // groups)
            parts.append(build.call(aten.linear.default, seen, rows, None))
        found = build.cat(parts, -1)
    found = found if bias is None else build.call(aten.add.Tensor, found, bias)
    return build.permute(found, [0, rank - 1, *range(1, rank - 1)])


_POOLS: dict[Any, int] = {aten.max_pool1d.default: 1, aten.avg_pool1d.default: 1, aten.max_pool2d.default: 2}
_POOLS |= {aten.avg_pool2d.default: 2, aten.max_pool2d_with_indices.default: 2}


@decompose_for_kernels.rule(Call(tuple(_POOLS), "x", "kernel"))
def _pool(build: Builder, node: fx.Node, x: fx.Node, kernel: list[int]) -> Replacement:
    given, kernel = arguments(node), _for_each(kernel, _POOLS[node.target])
    is_mean = "count_include_pad" in given
    if dtype_of(x) != torch.float32 or not (is_tensor(node) or list(outputs_of(node)) == [0]):
        return None
    if is_mean and not given["count_include_pad"] and any(_for_each(given["padding"], 1)):
        return None
    taps = _taps(build, x, rank_of(x) - len(kernel), kernel, given, 0 if is_mean else -math.inf)
    found = functools.reduce(functools.partial(build.call, aten.add.Tensor if is_mean else aten.maximum.default), taps)
    found = build.call(aten.div.Tensor, found, argument(node, "divisor_override") or len(taps)) if is_mean else found
    return found if is_tensor(node) else [found]
