"""Traceable forms of torch's own functions: embeddings, and those that torch would trace wrongly or not at all."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.nn import functional
from torch.nn.modules import transformer
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

import recexport.ops.lookup  # noqa: F401
from recexport.batch.jagged import lengths_between
from recexport.capture.modules.containers import split_runs
from recexport.capture.tracing.substitution import (
    is_exporting,
    skips_bad_ids,
    static,
    stock,
    substitutes,
    substitutes_in_export,
)
from recexport.ops.checks import require
from recexport.ops.errors import ExportError
from recexport.ops.tables.formats import BY_DTYPE
from recexport.ops.tables.layout import UNNAMED, Feature, Layout, float_table

ops = torch.ops.recexport
_embedding, _embedding_bag = stock(functional.embedding), stock(functional.embedding_bag)
_tensor_split = torch.ops.aten.tensor_split


@static
def _layout(rows: int, dim: int, dtype: torch.dtype, padding_id: int | None, pooling: str) -> str:
    table = float_table(UNNAMED, 0, rows, dim, dtype, None if padding_id is None else padding_id % rows)
    return Layout((UNNAMED,), (table,), (Feature(0, 0, pooling),), skips_bad_ids()).dumps()


def _layout_of(weight: Tensor, padding_id: int | None, pooling: str, max_norm: float | None) -> str | None:
    """The layout of a plain embedding, or None if `weight` is no table: it may have a row for each sample, say."""
    if max_norm is not None and is_exporting():
        raise ExportError(
            "an embedding with max_norm rewrites its table on each call",
            hint="renormalise the table once, and set max_norm to None",
        )
    if max_norm is not None or weight.dim() != 2 or weight.dtype not in BY_DTYPE:
        return None
    if is_traceable_wrapper_subclass(weight):  # such as torchao's, which looks its own rows up
        return None
    if not all(isinstance(size, Tensor) or has_static_value(size) for size in weight.shape):
        return None
    return _layout(int(weight.shape[0]), int(weight.shape[1]), weight.dtype, padding_id, pooling)


@substitutes(functional, "embedding")
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    layout = _layout_of(weight, padding_idx, "none", max_norm)
    if layout is None or (_needs_gradient(weight) and (scale_grad_by_freq or sparse)):
        return _embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    return ops.row_lookup([weight], layout, input).to(weight.dtype)


def _needs_gradient(weight: Tensor) -> bool:
    return torch.is_grad_enabled() and weight.requires_grad


@substitutes(functional, "embedding_bag")
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    layout = _layout_of(weight, padding_idx, mode, max_norm)
    if layout is None or (_needs_gradient(weight) and (scale_grad_by_freq or sparse)):
        rest = (max_norm, norm_type, scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset)
        return _embedding_bag(input, weight, offsets, *rest, padding_idx)
    if offsets is None:
        lengths = torch.ones_like(input).sum(1)
    elif include_last_offset:
        lengths = lengths_between(offsets)
    else:
        lengths = lengths_between(torch.cat([offsets, torch.ones_like(input).sum(0, True, dtype=offsets.dtype)]))
    weights = None if per_sample_weights is None else per_sample_weights.reshape(-1)
    return ops.pooled_lookup([weight], layout, input.reshape(-1), lengths[None], weights, None, None).to(weight.dtype)


@substitutes(Tensor, "tensor_split")
@substitutes(torch, "tensor_split")
def tensor_split(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    dim = kwargs.pop("dim", args[1] if len(args) > 1 else 0)
    (indices,) = args[:1] or kwargs.values()
    if not isinstance(indices, Tensor) or indices.dim() != 1:
        return tuple(_tensor_split(input, indices, dim))
    values = input.movedim(dim, 0)
    count = torch.ones(values.shape[0], dtype=torch.int64, device=indices.device).sum(0, True)
    cuts = torch.where(indices < 0, indices + count, indices).clamp(min=0).minimum(count)
    lengths = torch.cat([torch.zeros_like(count), cuts, count]).diff()
    return tuple(piece.movedim(0, dim) for piece in split_runs(values, lengths))


@substitutes_in_export(functional, "one_hot")
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch cannot trace a number of classes that comes from the data."""
    if not isinstance(num_classes, int) or num_classes != -1:
        return torch.ops.aten.one_hot(tensor, num_classes)
    require(tensor >= 0, "a class is negative")
    return (tensor[..., None] == torch.arange(tensor.max().item() + 1, device=tensor.device)).long()


@substitutes(Tensor, "random_")
def random_(x: Tensor, *bounds: Any, generator: torch.Generator | None = None, **named: Any) -> Tensor:
    """torch names an overload of this `from`, which is a syntax error in a graph's code."""
    given = [*bounds, *(named[name] for name in ("from", "to") if name in named)]
    low, high = given if len(given) == 2 else (0, given[0] if given else None)
    if high is None and x.is_floating_point():
        high = round(2 / torch.finfo(x.dtype).eps) + 1  # as far as the type holds each integer
    elif high is None:
        high = 2 if x.dtype == torch.bool else min(torch.iinfo(x.dtype).max + 1, 2**63 - 1)
    options: Any = {} if generator is None else {"generator": generator}
    return x.copy_(torch.randint(low, high, x.shape, device=x.device, **options))


@substitutes(torch.backends.mha, "get_fastpath_enabled")
def attention_has_fast_path() -> bool:
    """Turn off the fused attention kernels: they have no decomposition, and their checks read sizes and masks."""
    return False


@substitutes_in_export(transformer, "_detect_is_causal_mask")
def is_declared_causal(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """torch looks at a mask's values to choose a kernel. The mask itself gives the same result."""
    return is_causal is True


@substitutes_in_export(torch.inference_mode, "__enter__")
@substitutes_in_export(torch.inference_mode, "__exit__")
def without_inference_mode(*args: object) -> None:
    """A program gives no gradients anyway, and torch.export cannot follow writes to inference tensors."""
