"""Products, norms, attention, convolutions and recurrent layers, in the forms that ONNX Runtime fuses."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recexport.backends.onnx.builder import OnnxOps, Operand, Size, Unsupported, Value
from recexport.backends.onnx.operators.arithmetic import scaled
from recexport.backends.onnx.operators.reductions import extreme
from recexport.backends.onnx.operators.registry import decomposes, translates
from recexport.backends.onnx.operators.shapes import product, transpose

aten = torch.ops.aten


@translates(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.vdot, aten._int_mm.default)
def _matmul(op: OnnxOps, x: Value, y: Value) -> Value:
    """Vectors become matrices first, since ONNX Runtime's fusions mistake them."""
    left, right = x.wide(), y.wide()
    added = [-2] * (x.rank == 1) + [-1] * (y.rank == 1)
    found = op.MatMul(
        op.Unsqueeze(left, [0]) if x.rank == 1 else left, op.Unsqueeze(right, [1]) if y.rank == 1 else right
    )
    return op.Squeeze(found, [axis % max(x.rank, y.rank, 2) for axis in added]) if added else found


@translates(aten.linear)
def _(op: OnnxOps, x: Value, weight: Value, bias: Value | None) -> Value:
    if x.rank == weight.rank == 2 and x.dtype.is_floating_point:
        return op.Gemm(x.wide(), weight.wide(), bias and bias.wide(), transB=1)
    found = _matmul(op, x, transpose(op, weight))
    return found if bias is None else found + bias.wide()


@translates(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def _(op: OnnxOps, bias: Value, x: Value, y: Value, *, beta: Operand, alpha: Operand) -> Value:
    if x.rank == y.rank == 2 and x.dtype.is_floating_point and alpha == beta == 1:
        return op.Gemm(x.wide(), y.wide(), bias.wide())
    found = scaled(_matmul(op, x, y), alpha)
    return found if beta == 0 else found + scaled(bias.wide(), beta)


@decomposes(aten.addbmm.default)
def _(bias: Tensor, x: Tensor, y: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(bias, x.transpose(0, 1).flatten(1), y.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes(aten.bilinear.default)
def _(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = torch.nn.functional.linear(y, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    found = (halfway * x[..., None, :]).sum(-1, dtype=x.dtype)
    return found if bias is None else found + bias


@decomposes(aten.cdist.default, aten._cdist_forward.default)
def _(x: Tensor, y: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    differences = x[..., :, None, :] - y[..., None, :, :]
    return torch.linalg.vector_norm(differences, p, -1) if x.shape[-1] != 0 else differences.sum(-1)


@translates(aten.native_layer_norm)
def _layer_norm(
    op: OnnxOps, x: Value, sizes: Sequence[Size], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    if x.dtype == torch.float64 or 0 in x.shape:  # LayerNormalization's statistics are float32
        return NotImplemented
    scale = op.full(sizes, 1, torch.float32) if weight is None else weight.wide()
    inputs = [x.wide(), scale, bias and bias.wide()]
    return op.node("LayerNormalization", inputs, [torch.float32] * 3, axis=x.rank - len(sizes), epsilon=float(eps))


@translates(aten.layer_norm)
def _(op: OnnxOps, x: Value, sizes: Sequence[Size], weight: Value, bias: Value, eps: float, cudnn: bool) -> Value:
    found = _layer_norm(op, x, sizes, weight, bias, eps)
    return found if found is NotImplemented else found[0]


@translates(aten.group_norm)
def _(op: OnnxOps, x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float, cudnn: bool) -> Value:
    batch, channels, *rest = sizes = op.sizes(x)
    grouped = op.reshape(x.wide(), [batch, groups, op.vector([product([channels, *rest])]) / groups])
    deviations = grouped - op.ReduceMean(grouped, [2])
    found = op.reshape(deviations / op.Sqrt(op.ReduceMean(deviations * deviations, [2]) + eps), sizes)
    each = [channels, *[1] * len(rest)]
    found = found if weight is None else found * op.reshape(weight.to(found.dtype), each)
    return found if bias is None else found + op.reshape(bias.to(found.dtype), each)


@translates(aten._native_batch_norm_legit_no_training)
def _batch_norm(
    op: OnnxOps,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    var: Value,
    momentum: float,
    eps: float,
) -> list[Value]:
    """Written so that a runtime folds it to one multiplication and one addition."""
    wide = x.wide()
    scale = op.Reciprocal(op.Sqrt(var.to(wide.dtype) + eps))
    scale = scale if weight is None else scale * weight.to(wide.dtype)
    shift = -mean.to(wide.dtype) * scale
    shift = shift if bias is None else shift + bias.to(wide.dtype)
    sizes = [op.size(x, 1), *[1] * (x.rank - 2)]
    return [wide * op.reshape(scale, sizes) + op.reshape(shift, sizes)]


@translates(aten.batch_norm)
def _(
    op: OnnxOps,
    x: Value,
    weight: Value,
    bias: Value,
    mean: Value,
    var: Value,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Value:
    return NotImplemented if training else _batch_norm(op, x, weight, bias, mean, var, momentum, eps)[0]


def _shared_heads(op: OnnxOps, x: Value, query: Value) -> Value:
    if x.shape[-3] == query.shape[-3]:
        return x
    heads = op.size(query, -3)
    index = op.arange(heads) / (op.vector([heads]) / op.vector([op.size(x, -3)]))
    return op.Gather(x, index, axis=x.rank - 3).shaped([*x.shape[:-3], query.shape[-3], *x.shape[-2:]])


@translates(aten.scaled_dot_product_attention)
def _(
    op: OnnxOps,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    """A query that may see no key gives zeros."""
    if dropout:
        raise Unsupported("its dropout_p is not 0")
    if enable_gqa:
        key, value = _shared_heads(op, key, query), _shared_heads(op, value, query)
    scores = op.MatMul(query.wide(), transpose(op, key.wide()))
    width = op.tensor(op.size(query, -1), scores.dtype)
    scores = scores / op.Sqrt(op.Max(width, 1)) if scale is None else scaled(scores, scale)
    zero, axis = op.constant(0, scores.dtype), max(query.rank, key.rank) - 1
    bias = None
    if mask is not None:
        bias = op.Where(mask, zero, -math.inf) if mask.dtype == torch.bool else mask.to(scores.dtype)
    if is_causal:
        future = op.Trilu(op.full([op.size(query, -2), op.size(key, -2)], -math.inf, scores.dtype), op.constant(1))
        bias = future if bias is None else bias + future
    found = op.MatMul(op.Softmax(scores if bias is None else scores + bias, axis=axis), value.wide())
    if mask is None or bias is None:
        return found
    rank = max(mask.rank, 2 * is_causal)
    return op.Where(op.Equal(op.ReduceMax(bias, [rank - 1]) if rank else bias, -math.inf), zero, found)


def _each(sizes: Sequence[int], count: int) -> list[int]:
    if any(isinstance(size, Value) for size in sizes):
        raise Unsupported("its window depends on a dynamic size")
    return list(sizes) * count if len(sizes) == 1 else list(sizes)


@translates(aten.convolution)
def _convolution(
    op: OnnxOps,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    count = weight.rank - 2
    window = {"strides": _each(stride, count), "pads": _each(padding, count) * 2, "dilations": _each(dilation, count)}
    if transposed:
        if any(extra >= step for extra, step in zip(_each(output_padding, count), window["strides"])):
            raise Unsupported("its output_padding is not less than its stride")
        window["output_padding"] = _each(output_padding, count)
    name = "ConvTranspose" if transposed else "Conv"
    batched = x.wide() if x.rank == weight.rank else op.Unsqueeze(x.wide(), [0])
    found = op.call(name, batched, weight.wide(), bias and bias.wide(), group=groups, **window)
    return found if x.rank == weight.rank else op.Squeeze(found, [0])


@translates(aten.conv1d, aten.conv2d, aten.conv3d)
def _(
    op: OnnxOps,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    groups: int,
) -> Value:
    if isinstance(padding, str):
        count = weight.rank - 2
        spans = [int(size - 1) * gap for size, gap in zip(weight.shape[2:], _each(dilation, count))]
        spans = spans if padding == "same" else [0] * count
        if any(span % 2 for span in spans):
            odd = [0] * count + [span % 2 for span in spans]
            x = op.Pad(x.wide(), odd, None, list(range(x.rank - count, x.rank))).shaped([None] * x.rank)
        padding = [span // 2 for span in spans]
    return _convolution(op, x, weight, bias, stride, padding, dilation, False, [0], groups)


@translates(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def _(
    op: OnnxOps,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    groups: int,
    dilation: Sequence[int],
) -> Value:
    return _convolution(op, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


def _window_count(op: OnnxOps, size: Size, span: int, stride: int, padding: int, ceil_mode: bool) -> Value:
    room = op.vector([size]) + (2 * padding - span + stride)
    if not ceil_mode:
        return room / stride
    return op.Min((room + (stride - 1)) / stride, (op.vector([size]) + (padding + stride - 1)) / stride)


def _max_pool(
    count: int,
    op: OnnxOps,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Value:
    """One dimension at a time. MaxPool loses NaN and -inf, and rounds its sizes in another way."""
    found, lowest = x.wide(), -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
    settings = (_each(each, count) for each in (kernel, stride or kernel, padding, dilation))
    for dim, (width, step, pad, gap) in enumerate(zip(*settings), x.rank - count):
        windows = _window_count(op, op.size(x, dim), gap * (width - 1) + 1, step, pad, ceil_mode)
        padded = op.Pad(found, [pad, pad + step], lowest, [dim]) if pad or ceil_mode else found
        ends = [windows * step + (at * gap - step + 1) for at in range(width)]
        found = op.Max(*(op.Slice(padded, [at * gap], end, [dim], [step]) for at, end in enumerate(ends)))
    return found


def _avg_pool(
    count: int,
    op: OnnxOps,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Value:
    if not x.dtype.is_floating_point:
        raise Unsupported("it is given integers")
    found = x.wide()
    settings = (_each(each, count) for each in (kernel, stride or kernel, padding))
    divisors: Operand = 1
    for dim, (width, step, pad) in enumerate(zip(*settings), x.rank - count):
        size = op.vector([op.size(x, dim)])
        starts = op.arange(_window_count(op, size, width, step, pad, ceil_mode)) * step
        covered = op.Gather(
            op.Pad(found, [pad, pad + step], None, [dim]), op.Unsqueeze(starts, [1]) + op.arange(width), axis=dim
        )
        found = op.ReduceSum(covered, [dim + 1], keepdims=0)
        margin = 0 if count_include_pad else pad
        counts = op.Min(starts + width, size + (2 * pad - margin)) - op.Max(starts, margin)
        divisors = op.reshape(counts, [-1, *[1] * (x.rank - dim - 1)]) * divisors
    return found / op.tensor(divisor or divisors, found.dtype)


def _adaptive_pool(maximum: bool, op: OnnxOps, x: Value, sizes: Sequence[int]) -> Any:
    found = x.wide()
    for dim, count in enumerate(_each(sizes, 1), x.rank - len(sizes)):
        size, shape = op.vector([op.size(x, dim)]), list(found.shape)
        parts = []
        for at in range(count):
            part = op.Slice(found, size * at / count, (size * (at + 1) + (count - 1)) / count, [dim])
            part = part.shaped([*shape[:dim], None, *shape[dim + 1 :]])
            parts.append(extreme("Max", op, part, dim, True) if maximum else op.ReduceMean(part, [dim]))
        found = op.Concat(*parts, axis=dim).shaped([*shape[:dim], count, *shape[dim + 1 :]])
    return [found] if maximum else found


for _count in (1, 2, 3):
    translates(getattr(aten, f"max_pool{_count}d"))(functools.partial(_max_pool, _count))
    translates(getattr(aten, f"avg_pool{_count}d"))(functools.partial(_avg_pool, _count))
    translates(getattr(aten, f"adaptive_avg_pool{_count}d"))(functools.partial(_adaptive_pool, False))
    translates(getattr(aten, f"adaptive_max_pool{_count}d"))(functools.partial(_adaptive_pool, True))


def _nan_so_far(op: OnnxOps, steps: Value, directions: int) -> tuple[Value, Value]:
    """Addends for the outputs and for the final state: NaN from the first NaN input on, and 0 before it.

    ONNX Runtime's kernels clip their gates, which would turn a NaN into a number.
    """
    own = op.Where(op.IsNaN(op.ReduceL1(steps, [2])), math.nan, op.constant(0, torch.float32))
    scans = (op.Unsqueeze(op.CumSum(own, op.constant(0), reverse=each), [1]) for each in range(directions))
    return op.Concat(*scans, axis=1), op.ReduceSum(own, [0])


def _recurrent(
    name: str,
    gates: Sequence[int],
    attributes: dict[str, Any],
    op: OnnxOps,
    x: Value,
    state: Value | Sequence[Value],
    parameters: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    """`gates` is where each of ONNX's gates is among torch's."""
    states, directions, each = [state] if isinstance(state, Value) else state, 1 + bidirectional, 2 + 2 * has_biases
    if x.dtype == torch.float64 or len(parameters) != layers * directions * each or (train and dropout):
        return NotImplemented  # unrolled, if the length is fixed
    hidden = int(states[0].shape[2])
    order = op.constant([gate * hidden + unit for gate in gates for unit in range(hidden)])
    attributes = {key: given * directions if key == "activations" else given for key, given in attributes.items()}
    attributes |= {"hidden_size": hidden, "direction": "bidirectional" if bidirectional else "forward"}

    def stacked(layer: int, kind: int) -> Value:
        found = parameters[layer * directions * each + kind :: each][:directions]
        return op.Concat(*(op.Unsqueeze(op.Gather(weight.wide(), order), [0]) for weight in found), axis=0)

    def run() -> list[Value]:
        steps, finals = transpose(op, x.wide(), 0, int(batch_first)), []
        for layer in range(layers):
            bias = op.Concat(stacked(layer, 2), stacked(layer, 3), axis=1) if has_biases else None
            initial = [op.Slice(held.wide(), [layer * directions], [(layer + 1) * directions]) for held in states]
            inputs = [steps, stacked(layer, 0), stacked(layer, 1), bias, None, *initial]
            by_step, at_the_end = _nan_so_far(op, steps, directions)
            steps, *last = op.node(name, inputs, [torch.float32] * (1 + len(states)), **attributes)
            steps = op.Reshape(op.Transpose(steps + by_step, perm=[0, 2, 1, 3]), [0, 0, directions * hidden])
            finals.append([state + at_the_end for state in last])
        steps = op.Transpose(steps, perm=[1, 0, 2]) if batch_first else steps
        return [steps, *(op.Concat(*parts, axis=0) for parts in zip(*finals))]

    def skip() -> list[Value]:
        return [op.full([*op.sizes(x)[:2], directions * hidden], 0, torch.float32), *(held.wide() for held in states)]

    return op.branch(op.Size(x) > 0, run, skip)  # ONNX Runtime's kernels abort on an empty batch


translates(aten.gru.input)(functools.partial(_recurrent, "GRU", (1, 0, 2), {"linear_before_reset": 1}))
translates(aten.lstm.input)(functools.partial(_recurrent, "LSTM", (0, 3, 1, 2), {}))
translates(aten.rnn_tanh.input)(functools.partial(_recurrent, "RNN", (0,), {"activations": ["Tanh"]}))
translates(aten.rnn_relu.input)(functools.partial(_recurrent, "RNN", (0,), {"activations": ["Relu"]}))
