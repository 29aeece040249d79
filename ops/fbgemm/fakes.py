"""A fake for each FBGEMM operator that we lower. None fixes a size, and none needs to know that one is not 0 or 1."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from recexport.ops.errors import ExportError
from recexport.ops.segments import with_rows
from recexport.ops.tables.formats import BY_FBGEMM_CODE, INT8, Float, Format

Function = TypeVar("Function", bound=Callable[..., Any])

FAKES: dict[str, Callable[..., Any]] = {}

LOOKUP = "int_nbit_split_embedding_codegen_lookup_function"
POOLINGS = {0: "sum", 1: "mean", 2: "none"}  # by FBGEMM's code


def fakes(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FAKES.update(dict.fromkeys(names, function))
        return function

    return register


def unsupported(operator: str, option: str, hint: str | None = None) -> ExportError:
    return ExportError(f"fbgemm::{operator} cannot be exported with {option}", hint=hint)


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _given_or_new(size: int | None) -> int:
    return cast(int, torch.library.get_ctx().new_dynamic_size()) if size is None else size


@fakes(
    "asynchronous_inclusive_cumsum",
    "asynchronous_exclusive_cumsum",
    "invert_permute",
    "jagged_softmax_forward",
    "jagged_dense_elementwise_mul_forward",
    "jagged_dense_dense_elementwise_add_jagged_output_forward",
    "permute_pooled_embs",
    "permute_pooled_embs_auto_grad",
    "permute_pooled_embs_split",
    "permute_pooled_embs_auto_grad_split",
    "pruned_array_lookup",
    "pruned_array_lookup_from_row_idx",
    "pruned_hashmap_lookup",
)
def _like_first(first: Tensor, *_: object) -> Tensor:
    return _like(first)


@fakes("asynchronous_complete_cumsum")
def _complete_cumsum(lengths: Tensor) -> Tensor:
    return lengths.new_empty(*lengths.shape[:-1], lengths.shape[-1] + 1)


@fakes("offsets_range")
def _offsets_range(offsets: Tensor, size: int) -> Tensor:
    return offsets.new_empty(size)


@fakes("lengths_range")
def _lengths_range(lengths: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    return lengths.new_empty(_given_or_new(None if shape is None else math.prod(shape)))


@fakes("segment_sum_csr")
def _segment_sum(batch_size: int, offsets: Tensor, values: Tensor) -> Tensor:
    return values.new_empty(offsets.shape[0] - 1)


@fakes("expand_into_jagged_permute")
def _expand_permute(permute: Tensor, input_offsets: Tensor, output_offsets: Tensor, size: int) -> Tensor:
    return input_offsets.new_empty(size)


@fakes("permute_1D_sparse_data", "permute_2D_sparse_data")
def _permute(
    permute: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None = None, total: int | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    total = _given_or_new(total)
    permuted_weights = None if weights is None else with_rows(weights, total)
    return with_rows(lengths, permute.shape[0]), with_rows(values, total), permuted_weights


@fakes("permute_2D_sparse_data_input1D")
def _permute_flat(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    stride: int,
    weights: Tensor | None = None,
    total: int | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    return lengths.new_empty(permute.shape[0] * stride), *_permute(permute, lengths, values, weights, total)[1:]


@fakes("keyed_jagged_index_select_dim1")
def _select_samples(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch: int,
    weights: Tensor | None = None,
    total: int | None = None,
) -> list[Tensor]:
    total = _given_or_new(total)
    selected = [with_rows(values, total), lengths.new_empty(lengths.shape[0] // batch * indices.shape[0])]
    return selected if weights is None else [*selected, with_rows(weights, total)]


@fakes("jagged_index_select_2d_forward_v2")
def _select_runs(
    values: Tensor, indices: Tensor, input_ends: Tensor, output_ends: Tensor, rows: int | None = None
) -> Tensor:
    return with_rows(values, _given_or_new(rows))


@fakes("group_index_select_dim0")
def _group_select(inputs: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
    return [with_rows(tensor, index.shape[0]) for tensor, index in zip(inputs, indices)]


@fakes("batch_index_select_dim0")
def _batch_select(
    inputs: Tensor, indices: Tensor, counts: list[int], rows: list[int], columns: list[int], *_: object
) -> Tensor:
    return inputs.new_empty(sum(count * width for count, width in zip(counts, columns)))


@fakes("jagged_to_padded_dense", "jagged_to_padded_dense_forward")
def _padded(values: Tensor, offsets: list[Tensor], widths: list[int], *_: object) -> Tensor:
    return values.new_empty(offsets[0].shape[0] - 1, *widths, *values.shape[1:])


@fakes("jagged_1d_to_dense", "jagged_2d_to_dense")
def _padded_once(values: Tensor, offsets: Tensor, width: int, *_: object) -> Tensor:
    return _padded(values, [offsets], [width])


@fakes("pack_segments")
def _packed(values: Tensor, lengths: Tensor, width: int) -> Tensor:
    return values.new_empty(lengths.shape[0], width, *values.shape[1:])


@fakes("dense_to_jagged_forward")
def _unpadded(dense: Tensor, offsets: list[Tensor], total: int | None = None) -> Tensor:
    return dense.new_empty(_given_or_new(total), dense.shape[-1])


@fakes("jagged_dense_elementwise_add")
def _dense_sum(values: Tensor, offsets: list[Tensor], dense: Tensor) -> Tensor:
    return dense.new_empty(dense.shape, dtype=torch.promote_types(values.dtype, dense.dtype))


@fakes(
    "jagged_dense_elementwise_add_jagged_output",
    "jagged_dense_dense_elementwise_add_jagged_output",
    "jagged_dense_elementwise_mul",
)
def _jagged_result(values: Tensor, offsets: list[Tensor], *_: object) -> tuple[Tensor, list[Tensor]]:
    return _like(values), [_like(level) for level in offsets]


@fakes("jagged_softmax")
def _softmax(values: Tensor, offsets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return _like(values), _like(offsets)


@fakes("jagged_dense_bmm_forward")
def _dense_product(values: Tensor, offsets: Tensor, dense: Tensor, width: int) -> Tensor:
    return values.new_empty(values.shape[0], dense.shape[-1])


@fakes("jagged_dense_bmm")
def _dense_product_and_offsets(values: Tensor, offsets: Tensor, dense: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return _dense_product(values, offsets, dense, width), _like(offsets)


@fakes("jagged_jagged_bmm", "jagged_jagged_bmm_forward")
def _jagged_product(left: Tensor, right: Tensor, offsets: Tensor, width: int) -> Tensor:
    return left.new_empty(offsets.shape[0] - 1, left.shape[-1], right.shape[-1])


def heads_of(vectors: Tensor, offsets: Tensor) -> int:
    """The number of heads, or vectors for each run. It does not depend on the batch, so the trace may fix it."""
    return int(vectors.shape[0] // (offsets.shape[0] - 1))


@fakes("batched_dense_vec_jagged_2d_mul", "batched_dense_vec_jagged_2d_mul_forward")
def _vector_product(vectors: Tensor, values: Tensor, offsets: Tensor) -> Tensor:
    return vectors.new_empty(vectors.shape[0], values.shape[-1] // heads_of(vectors, offsets))


def key_spans(keys: list[list[str]], lengths: list[list[int]]) -> dict[str, tuple[int, int, int]]:
    """Each key's tensor, first column and width. Of two keys with one name, the first counts."""
    spans: dict[str, tuple[int, int, int]] = {}
    for tensor, (names, widths) in enumerate(zip(keys, lengths)):
        for index, name in enumerate(names):
            spans.setdefault(name, (tensor, sum(widths[:index]), widths[index]))
    return spans


def group_widths(keys: list[list[str]], lengths: list[list[int]], groups: list[list[str]]) -> list[int]:
    spans = key_spans(keys, lengths)
    return [sum(spans[key][2] for key in group) for group in groups]


@fakes("kt_regroup_arguments")
def _regroup_arguments(
    like: Tensor, keys: list[list[str]], lengths: list[list[int]], groups: list[list[str]]
) -> tuple[Tensor | list[int], ...]:
    shapes = (sum(map(len, groups)), 6), (len(keys),), (len(groups),)
    return *(like.new_empty(shape, dtype=torch.int32) for shape in shapes), group_widths(keys, lengths, groups)


@fakes("permute_multi_embedding", "permute_multi_embedding_function")
def _regrouped(
    pooled: list[Tensor], moves: object, in_widths: object, out_widths: object, widths: list[int], *_: object
) -> list[Tensor]:
    return [pooled[0].new_empty(pooled[0].shape[0], width) for width in widths]


@fakes("regroup_keyed_tensor")
def _regrouped_by_key(
    pooled: list[Tensor], keys: list[list[str]], lengths: list[list[int]], groups: list[list[str]]
) -> list[Tensor]:
    return _regrouped(pooled, None, None, None, group_widths(keys, lengths, groups))


def indexed(device: torch.device) -> torch.device:
    """`cuda` as the device that it stands for now. A graph that holds it without an index does not lower."""
    if device.type != "cuda" or device.index is not None:
        return device
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


def gathering_device(tensors: list[Tensor], target: torch.device) -> torch.device:
    """The device of the result of `all_to_one_device` or `sum_reduce_to_one`, whose CPU kernels ignore `target`."""
    return torch.device("cpu") if all(tensor.device.type == "cpu" for tensor in tensors) else indexed(target)


@fakes("merge_pooled_embeddings")
def _merged(pooled: list[Tensor], other_size: int, target: torch.device, dim: int = 1) -> Tensor:
    shape = list(pooled[0].shape)
    shape[dim] = sum(tensor.shape[dim] for tensor in pooled)
    return pooled[0].new_empty(shape, device=indexed(target))


@fakes("all_to_one_device")
def _gathered(tensors: list[Tensor], target: torch.device) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape, device=gathering_device(tensors, target)) for tensor in tensors]


@fakes("sum_reduce_to_one")
def _summed(tensors: list[Tensor], target: torch.device) -> Tensor:
    return _gathered(tensors, target)[0]


@fakes("zero_collision_hash")
def _slots(
    ids: Tensor,
    identities: Tensor,
    probes: int,
    circular: bool = False,
    hours: int = -1,
    readonly: bool = False,
    *_: object,
) -> tuple[Tensor, None]:
    if not readonly:
        # Its schema hides that it writes, so a graph would be free to drop or reorder the call.
        raise unsupported("zero_collision_hash", "readonly=False", "Put the module in inference mode.")
    return ids.new_empty(ids.shape[0], dtype=torch.int64), None


@fakes("jagged_unique_indices")
def _unique(bases: Tensor, groups: Tensor, offsets: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
    unique, inverse = ids.new_empty(_given_or_new(None)), ids.new_empty(ids.shape, dtype=torch.int64)
    return offsets.new_empty(offsets.shape[0] - 1), _like(offsets), unique, inverse


@fakes("block_bucketize_sparse_features_inference")
def _bucketized_with_mapping(
    lengths: Tensor,
    ids: Tensor,
    positions: bool,
    sequence: bool,
    block_sizes: Tensor,
    buckets: int,
    weights: Tensor | None = None,
    strides: Tensor | None = None,
    max_stride: int = -1,
    boundaries: list[Tensor] | None = None,
    mapping: bool = False,
    *_: object,
) -> tuple[Tensor | None, ...]:
    optional = (_like(ids) if wanted else None for wanted in (positions, sequence, mapping))
    new_weights = None if weights is None else _like(weights)
    return lengths.new_empty(lengths.numel() * buckets), _like(ids), new_weights, *optional


@fakes("block_bucketize_sparse_features")
def _bucketized(*args: Any) -> tuple[Tensor | None, ...]:
    return _bucketized_with_mapping(*args[:7])[:5]


def integer_output(format: Format) -> ExportError:
    return unsupported(LOOKUP, f"output_dtype={format.name.upper()}", "Ask for FP32, FP16 or BF16.")


@fakes(LOOKUP)
def _embeddings(
    storage: Tensor,
    managed_storage: Tensor,
    placements: Tensor,
    starts: Tensor,
    formats: Tensor,
    dim_offsets: Tensor,
    total_dim: int,
    int2_dim: int,
    int4_dim: int,
    int8_dim: int,
    fp16_dim: int,
    fp32_dim: int,
    ids: Tensor,
    offsets: Tensor,
    pooling: int,
    weights: Tensor | None,
    output: int = 1,
    cache: Tensor | None = None,
    cache_locations: Tensor | None = None,
    row_alignment: int | None = None,
    fp8_dim: int | None = 0,
    *_: object,
) -> Tensor:
    features, format = starts.shape[0], BY_FBGEMM_CODE[output]
    if format.bits < 8:  # the result would be of a quantized type, which no fake tensor has
        raise integer_output(format)
    if POOLINGS[pooling] == "none":
        rows, columns = ids.shape[0], max(int2_dim, int4_dim, int8_dim, fp16_dim, fp32_dim, fp8_dim or 0)
        columns = columns + format.scale_bias_bytes
    else:
        # A pooled int8 row has its scale and bias in fp32.
        rows, columns = (offsets.shape[0] - 1) // features, total_dim + (8 * features if format is INT8 else 0)
    return ids.new_empty(rows, columns, dtype=format.dtype if isinstance(format, Float) else torch.uint8)
