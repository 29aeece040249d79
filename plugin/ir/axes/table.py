"""The table of axes: one row for each operator, in the notation of `equations.py`.

A row is an equation, or a function that writes one for a call. It holds for an overload, or for all of an operator's.
An operator with no row, or a call that its equation does not fit, is taken to mix every dimension.
tests/ir/test_axes.py checks each row against eager.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

import recexport.ops.lookup
import recexport.ops.padding  # noqa: F401
from recexport.ir.axes.equations import MIX, MOVE, Rule, rule_from
from recexport.ir.nodes import (
    INDEX_TYPES,
    RESHAPES,
    argument,
    arguments,
    dtype_of,
    is_call,
    is_tensor,
    operand,
    picked_index,
    rank_of,
    shape_of,
)
from recexport.ops import fused

aten, ops = torch.ops.aten, torch.ops.recexport
Row = str | Callable[[fx.Node], str | None]

FILLS = (aten.zeros_like.default, aten.ones_like.default, aten.full_like.default)
SOFTMAXES = (aten.softmax.int, aten._softmax.default, aten._safe_softmax.default)
REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default)
MATMULS = (aten.matmul.default, aten.bmm.default)

POINTWISE = "*[...] -> [...]"  # also the row of each operator that torch tags as pointwise
ATTENTION = "query[..., q, d], key[..., k, d], value[..., k, e], attn_mask[..., q, k] -> [..., q, e]"


def _listed(labels: Iterable[str]) -> str:
    return ", ".join(labels)


def _reshape(call: fx.Node) -> str:
    """A dimension is mapped if it keeps its size and its stride. `is_reshape` lets a caller follow parts of others."""
    old, new = (
        [(size, math.prod(shape[dim + 1 :])) for dim, size in enumerate(shape)]
        for shape in (shape_of(operand(call)), shape_of(call))
    )
    names = {each: f"d{dim}" for dim, each in enumerate(old) if each in new and each[0] not in (0, 1)}
    return "self[{}] -> [{}]".format(*(_listed(names.get(each, MIX) for each in side) for side in (old, new)))


def _permute(call: fx.Node) -> str:
    names = [f"d{dim}" for dim in range(rank_of(call))]
    return f"self[{_listed(names)}] -> [{_listed(names[dim] for dim in permutation(call))}]"


def _unfold(call: fx.Node) -> str | None:
    if not (names := [f"d{dim}" for dim in range(rank_of(operand(call)))]):
        return None
    names[argument(call, "dimension")] = MOVE
    return f"self[{_listed(names)}] -> [{_listed([*names, MOVE])}]"


def _index(call: fx.Node) -> str:
    """`x[:, i, j]` is `self[a, move, move, b], indices[...] -> [a, ..., b]`."""
    labels, indices = list[str](), argument(call, "indices")
    for index in indices:
        is_mask = index is not None and dtype_of(index) not in INDEX_TYPES
        labels += [f"d{len(labels)}"] if index is None else [MOVE] * (rank_of(index) if is_mask else 1)
    labels += [f"d{dim}" for dim in range(len(labels), rank_of(operand(call)))]
    kept, used = [each for each in labels if each != MOVE], [at for at, each in enumerate(indices) if each is not None]
    at = used[0] if used[-1] - used[0] < len(used) else 0  # indices that are not neighbours go to the front
    has_masks = any(dtype_of(indices[each]) not in INDEX_TYPES for each in used)
    picked, of_indices = ([MOVE] * (rank_of(call) - len(kept)), "") if has_masks else (["..."], ", indices[...]")
    return f"self[{_listed(labels)}]{of_indices} -> [{_listed([*kept[:at], *picked, *kept[at:]])}]"


def _unbroadcast(equation: str) -> Row:
    """For `gather` and `scatter`, which take the start of a longer operand. `{0}` has the dimensions beside `dim`."""

    def row(call: fx.Node) -> str:
        by_dim = list(zip(*map(shape_of, filter(is_tensor, call.all_input_nodes))))
        dims = [dim for dim in range(len(by_dim)) if dim != argument(call, "dim") % len(by_dim)]
        return equation.format(_listed(f"d{dim}" if len(set(by_dim[dim])) == 1 else MIX for dim in dims))

    return row


def _layer_norm(call: fx.Node) -> str:
    return "input[..., {0}] -> [..., {0}]".format(_listed([MIX] * len(argument(call, "normalized_shape"))))


def _attention(call: fx.Node) -> str | None:
    causal = "query[..., mix, d], key[..., mix, d], value[..., mix, e] -> [..., mix, e]"
    equation = causal if argument(call, "is_causal") else ATTENTION
    heads = "..., mix" if argument(call, "enable_gqa") else "..."
    return None if argument(call, "dropout_p") else equation.replace("...", heads)


def _recurrent(call: fx.Node) -> str | None:
    if argument(call, "train") and argument(call, "dropout"):
        return None
    steps = "[b, mix, mix]" if argument(call, "batch_first") else "[mix, b, mix]"
    return f"input{steps}, hx[mix, b, mix] -> {steps}, [mix, b, mix]"


_ROWS: list[tuple[Row, tuple[Any, ...]]] = [
    (POINTWISE, (aten._to_copy.default, aten.alias.default, aten.clone.default, aten.detach.default, *FILLS)),
    (POINTWISE, (aten.where.Scalar, aten.where.ScalarOther, aten.where.ScalarSelf, aten.rsub.Scalar)),
    (POINTWISE, (aten.masked_fill.Scalar, aten.masked_fill.Tensor, aten.__and__.Tensor, aten.__or__.Tensor)),
    (POINTWISE, (aten.gelu.default, aten.silu.default, aten.leaky_relu.default, aten.hardtanh.default)),
    (POINTWISE, (aten.square.default, aten._prelu_kernel.default)),
    ("-> [...]", (aten.full, aten.zeros, aten.ones, aten.new_full, aten.new_zeros, aten.new_ones)),
    # Views and copies
    (_reshape, RESHAPES),
    (_permute, (aten.permute.default, aten.transpose.int)),
    ("self[...] -> [...]", (aten.expand.default,)),
    ("self[..., dim=move] -> [...]", (aten.select.int,)),
    ("self[..., dim=move] -> [..., dim=move]", (aten.slice.Tensor,)),
    (_unfold, (aten.unfold.default,)),
    ("self[..., dims=move] -> [..., dims=move]", (aten.flip,)),
    ("tensors[..., dim=move] -> [..., dim=move]", (aten.cat.default,)),
    ("self[..., dim=move], src[..., dim=move] -> [..., dim=move]", (aten.slice_scatter,)),
    ("values[move, ...] -> [move, move, ...]", (ops.pad_by_offsets,)),
    ("dense[move, move, ...] -> [move, ...]", (ops.unpad_by_offsets,)),
    # Indexing
    (_index, (aten.index.Tensor,)),
    ("self[..., dim=move], index[..., i] -> [..., dim=i]", (aten.index_select.default,)),
    (_unbroadcast("self[{0}, dim=move], index[{0}, dim=i] -> [{0}, dim=i]"), (aten.gather.default,)),
    (_unbroadcast("*[{0}, dim=mix] -> [{0}, dim=mix]"), (aten.scatter, aten.scatter_add, aten.scatter_reduce)),
    ("self[...] -> [...]", (aten.bucketize.Tensor,)),
    (lambda call: None if argument(call, "num_classes") == -1 else "self[...] -> [..., mix]", (aten.one_hot,)),
    ("ids[...] -> [..., mix]", (ops.row_lookup,)),
    # Along some dimensions
    ("self[..., dim=k] -> [...]", (*REDUCTIONS, aten.prod, aten.logsumexp, aten.linalg_vector_norm)),
    ("self[..., dim=k] -> [...]", (aten.var, aten.std, aten.any.dim, aten.all.dim)),
    ("self[..., dim=mix] -> [...]", (aten.max, aten.min, aten.argmax, aten.argmin, aten.any.dims, aten.all.dims)),
    ("self[..., dim=mix] -> [..., dim=mix]", (*SOFTMAXES, aten.log_softmax, aten._log_softmax)),
    ("self[..., dim=mix] -> [..., dim=mix]", (aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp)),
    ("*[..., dim=mix] -> [..., dim=mix]", (aten.sort, aten.argsort, aten.topk, aten.diff)),
    ("self[..., mix, mix] -> [..., mix, mix]", (aten.tril, aten.triu)),
    # Layers
    ("self[..., m, k], other[..., k, n] -> [..., m, n]", (aten.matmul.default,)),
    ("self[..., m, k], mat2[..., k, n] -> [..., m, n]", (aten.bmm.default,)),
    ("x1[..., m, k], x2[..., n, k] -> [..., m, n]", (aten._cdist_forward.default,)),
    ("input[..., k], weight[n, k], bias[..., n] -> [..., n]", (aten.linear.default,)),
    (_layer_norm, (aten.layer_norm.default,)),
    (_attention, (aten.scaled_dot_product_attention.default,)),
    (_recurrent, (aten.gru.input, aten.lstm.input)),
]
_FUSED = {target: record.axes for target, record in fused.RECORDS.items() if record.axes}
TABLE: dict[Any, Row] = {target: row for row, targets in _ROWS for target in targets} | _FUSED


def _row_of(target: object) -> Row | None:
    tags = getattr(target, "tags", ())
    if torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags:
        return POINTWISE
    return TABLE.get(target) or TABLE.get(getattr(target, "overloadpacket", None))


def rule_of(node: fx.Node) -> Rule | None:
    """What the call that gives this tensor does to each dimension. None means that it may mix them all."""
    call, index = (operand(node), picked_index(node)) if is_call(node, operator.getitem) else (node, 0)
    row = _row_of(call.target) if call.op == "call_function" and is_tensor(node) else None
    equation = row(call) if callable(row) else row
    return rule_from(equation, arguments(call), node, index) if equation else None


def is_pointwise_operator(target: object) -> bool:
    return _row_of(target) is POINTWISE


def is_pointwise(node: fx.Node) -> bool:
    return is_pointwise_operator(node.target)


def is_reshape(node: fx.Node) -> bool:
    """Whether the node has its operand's elements, in the same row-major order."""
    return _row_of(node.target) is _reshape


def reduced_dims(node: fx.Node) -> list[int]:
    """The dimensions that a reduction or a `sum_product` takes away, in rising order."""
    if node.target is fused.sum_product:
        dims, rank = argument(node, "dims"), max(map(rank_of, node.all_input_nodes))
    else:
        dims, rank = argument(node, "dim"), rank_of(operand(node))
    return sorted(dim % rank for dim in dims or range(rank))


def permutation(node: fx.Node) -> list[int]:
    """The order in which a `permute`, a `transpose` or a `t` puts its operand's dimensions."""
    order = list(range(rank_of(node)))
    if node.target is aten.permute.default:
        return [order[dim] for dim in argument(node, "dims")]
    first, second = (0, -1) if node.target is aten.t.default else (argument(node, "dim0"), argument(node, "dim1"))
    order[first], order[second] = order[second], order[first]
    return order
