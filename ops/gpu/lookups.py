"""The lookups of ops/lookup.py, each as one launch for any number of tables.

`pieces` and `variant` come from a `Descriptor`, and `index` and the error `word` from `bags.scan`. The result is one
flat buffer. A grid has one more program than it needs, so that an empty batch is checked too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from recexport.ops.gpu.bags import any_of, bags_of, count_ids, is_valid, or_else, program_number, run_of
from recexport.ops.gpu.descriptor import POOLINGS, Variant
from recexport.ops.gpu.rows import (
    CHECKS,
    EARLIER,
    KEY,
    PADDING_ID,
    PIECE_SIZE,
    POOLING,
    WIDTH,
    read_rows,
    rows_of,
    write_rows,
)

MEAN, MAXIMUM = tl.constexpr(POOLINGS.index("mean")), tl.constexpr(POOLINGS.index("max"))
CHECKED_AT_ONCE = tl.constexpr(256)
_TILE = 2048  # values that a program holds: 16 for each thread
_IDS_AT_ONCE = 4  # of each bag


@triton.jit
def _for_each_step(values: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(values[:, None], [values.shape[0], STEPS]), [values.shape[0] * STEPS])


@triton.jit
def _has_bad_id(piece: tl.tensor, index: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Whether this program's share of the key's ids has a bad one. It covers ids that no result reads, too."""
    is_bad = tl.zeros([CHECKED_AT_ONCE], tl.int1)
    if tl.load(piece + CHECKS) != 0:
        first, end = run_of(index, tl.load(piece + KEY))
        own, step = program_number(), tl.num_programs(0).to(tl.int64) * CHECKED_AT_ONCE
        for start in range(first + own * CHECKED_AT_ONCE, end, step):
            places = start + tl.arange(0, CHECKED_AT_ONCE)
            _, good = rows_of(piece, tl.load(ids + places, places < end, other=0).to(tl.int64), places < end)
            is_bad |= (places < end) & ~good
    return any_of(is_bad)


@triton.jit
def _pool_kernel(
    out: tl.tensor,
    word: tl.tensor,
    pieces: tl.tensor,
    index: tl.tensor,
    ids: tl.tensor,
    inverse: tl.tensor,
    weights: tl.tensor,
    samples: tl.tensor,
    spare_weights: tl.tensor,
    SAMPLES: tl.constexpr,
    STEPS: tl.constexpr,
    HAS_INVERSE: tl.constexpr,
    HAS_WEIGHTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMATS: tl.constexpr,
    ALIGNED: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    TYPE: tl.constexpr = out.dtype.element_ty
    LANES: tl.constexpr = SAMPLES * STEPS
    piece, own = pieces + tl.program_id(1) * PIECE_SIZE, program_number() * SAMPLES + tl.arange(0, SAMPLES)
    offsets, lengths = bags_of(index, inverse, tl.load(piece + KEY), own, samples, HAS_INVERSE)
    firsts = _for_each_step(offsets, STEPS) + tl.arange(0, LANES) % STEPS
    ends, pooling = _for_each_step(offsets + lengths, STEPS), tl.load(piece + POOLING)

    totals = tl.where(pooling == MAXIMUM, float("-inf"), tl.zeros([LANES, COLUMNS], TYPE))
    counts, is_bad = tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.int1)
    for step in range(0, tl.max(lengths, 0), STEPS):
        wanted = firsts + step < ends
        found = tl.load(ids + firsts + step, wanted, other=0).to(tl.int64)
        rows, good = rows_of(piece, found, wanted)
        is_bad |= wanted & ~good
        counted = good & (found != tl.load(piece + PADDING_ID))
        counts += counted.to(tl.int32)
        values = read_rows(piece, rows, counted, TYPE, COLUMNS, FORMATS, ALIGNED)
        if HAS_WEIGHTS:
            values *= tl.load(weights + firsts + step, counted & (spare_weights == 0), other=0).to(TYPE)[:, None]
        if pooling == MAXIMUM:
            totals = tl.where(counted[:, None], tl.maximum(totals, values), totals)
        else:
            totals += values

    by_bag, sizes = tl.reshape(totals, [SAMPLES, STEPS, COLUMNS]), tl.sum(tl.reshape(counts, [SAMPLES, STEPS]), 1)
    pooled = tl.sum(by_bag, 1)
    if pooling == MAXIMUM:
        pooled = tl.where(sizes[:, None] > 0, tl.max(by_bag, 1), 0)
    if pooling == MEAN:
        pooled /= tl.maximum(sizes, 1).to(TYPE)[:, None]
    write_rows(out, piece, tl.load(piece + EARLIER) * samples, own, own < samples, pooled, VECTOR)
    has_fault = _has_bad_id(piece, index, ids) if HAS_INVERSE else any_of(is_bad) & (tl.load(piece + CHECKS) != 0)
    tl.store(word, 1, has_fault | ~is_valid(index) | (spare_weights != 0))


@triton.jit
def _pad_kernel(
    out: tl.tensor,
    word: tl.tensor,
    pieces: tl.tensor,
    index: tl.tensor,
    ids: tl.tensor,
    inverse: tl.tensor,
    samples: tl.tensor,
    SAMPLES: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCKS: tl.constexpr,
    LENGTH: tl.constexpr,
    PADDING_BITS: tl.constexpr,
    IS_SINGLE: tl.constexpr,
    HAS_INVERSE: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMATS: tl.constexpr,
    ALIGNED: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    TYPE: tl.constexpr = out.dtype.element_ty
    piece = pieces + tl.program_id(1) * PIECE_SIZE
    key, own = tl.load(piece + KEY), program_number() // BLOCKS * SAMPLES + tl.arange(0, SAMPLES)
    if IS_SINGLE and not HAS_INVERSE:
        first, end = run_of(index, key)
        offsets, lengths = first + own, ((own < samples) & (end - first == samples)).to(tl.int64)
    else:
        offsets, lengths = bags_of(index, inverse, key, own, samples, HAS_INVERSE)
    has_fault = _has_bad_id(piece, index, ids) | ~is_valid(index)
    if IS_SINGLE:
        has_fault |= any_of((own < samples) & (lengths != 1)) & (tl.load(piece + WIDTH) != 0)
    tl.store(word, 1, has_fault)

    positions = tl.program_id(0) % BLOCKS * STEPS + tl.arange(0, SAMPLES * STEPS) % STEPS
    sample = _for_each_step(own, STEPS)
    is_place, wanted = (sample < samples) & (positions < LENGTH), positions < _for_each_step(lengths, STEPS)
    found = tl.load(ids + _for_each_step(offsets, STEPS) + positions, is_place & wanted, other=0).to(tl.int64)
    rows, good = rows_of(piece, found, is_place & wanted)
    values = read_rows(piece, rows, good, TYPE, COLUMNS, FORMATS, ALIGNED)
    padding = tl.full([], PADDING_BITS, tl.int64).to(tl.float64, bitcast=True).to(TYPE)
    start = tl.load(piece + EARLIER) * samples * LENGTH
    values = tl.where(wanted[:, None], values, padding)
    write_rows(out, piece, start, sample * LENGTH + positions, is_place, values, VECTOR)


@triton.jit
def _gather_kernel(
    out: tl.tensor,
    word: tl.tensor,
    pieces: tl.tensor,
    index: tl.tensor,
    counts: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    LANES: tl.constexpr,
    ROOM: tl.constexpr,
    HAS_KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMATS: tl.constexpr,
    ALIGNED: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    piece = pieces + tl.program_id(1) * PIECE_SIZE
    if HAS_KEYS:
        first, end = run_of(index, tl.load(piece + KEY))
        others, is_piece = pieces + tl.arange(0, ROOM) * PIECE_SIZE, tl.arange(0, ROOM) < tl.num_programs(1)
        is_earlier = is_piece & (tl.load(others + EARLIER, is_piece, other=0) < tl.load(piece + EARLIER))
        rows_each = tl.load(counts + tl.load(others + KEY, is_earlier, other=0))
        start = tl.sum(rows_each * tl.load(others + WIDTH, is_earlier, other=0), 0)
        tl.store(word, 1, ~is_valid(index))
    else:
        first, start = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
        end = first + count
    is_bad = tl.zeros([LANES], tl.int1)
    for block in range(program_number() * LANES, end - first, tl.num_programs(0).to(tl.int64) * LANES):
        own = block + tl.arange(0, LANES)
        wanted = own < end - first
        rows, good = rows_of(piece, tl.load(ids + first + own, wanted, other=0).to(tl.int64), wanted)
        is_bad |= wanted & ~good
        values = read_rows(piece, rows, good, out.dtype.element_ty, COLUMNS, FORMATS, ALIGNED)
        write_rows(out, piece, start, own, wanted, values, VECTOR)
    tl.store(word, 1, any_of(is_bad) & (tl.load(piece + CHECKS) != 0))


@triton_op("recexport_gpu::pool", mutates_args=())
def pool(
    word: Tensor,
    pieces: Tensor,
    variant: list[int],
    size: int,
    dtype: torch.dtype,
    ids: Tensor,
    index: Tensor,
    inverse: Tensor | None,
    samples: int,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Pooled lookups. Each result is [samples, its width]."""
    out, word, (count, *form) = ids.new_empty(size, dtype=dtype), word.clone(), Variant(*variant)
    tensors = out, word, pieces, index, ids.contiguous(), or_else(inverse, index), or_else(weights, index)
    at_once, spare = _TILE // form[0] // _IDS_AT_ONCE, 0 if weights is None else weights.numel() - ids.numel()
    launch = wrap_triton(_pool_kernel)[(samples // at_once + 1, count)]
    launch(*tensors, samples, spare, at_once, _IDS_AT_ONCE, inverse is not None, weights is not None, *form)
    return out, word


@triton_op("recexport_gpu::pad", mutates_args=())
def pad(
    word: Tensor,
    pieces: Tensor,
    variant: list[int],
    size: int,
    dtype: torch.dtype,
    ids: Tensor,
    index: Tensor,
    inverse: Tensor | None,
    samples: int,
    length: int | None,
    padding_bits: int,
) -> tuple[Tensor, Tensor]:
    """Padded lookups. Each result is [samples, length, its width]. Without a length, each sample must have one id.

    The padding is a float64's bits, since the code that Inductor writes cannot spell an infinity.
    """
    out, word, (count, *form) = ids.new_empty(size, dtype=dtype), word.clone(), Variant(*variant)
    lanes, places = _TILE // form[0], 1 if length is None else length
    steps = min(lanes, triton.next_power_of_2(max(places, 1)))
    at_once, blocks = lanes // steps, triton.cdiv(max(places, 1), steps)
    tensors = out, word, pieces, index, ids.contiguous(), or_else(inverse, index)
    launch = wrap_triton(_pad_kernel)[((samples // at_once + 1) * blocks, count)]
    launch(*tensors, samples, at_once, steps, blocks, places, padding_bits, length is None, inverse is not None, *form)
    return out, word


@triton_op("recexport_gpu::gather", mutates_args=())
def gather(
    word: Tensor,
    pieces: Tensor,
    variant: list[int],
    size: int,
    dtype: torch.dtype,
    ids: Tensor,
    index: Tensor | None = None,
    counts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Sequence lookups, with a row for each id. `counts` has each key's number of ids. Plain ids have no index."""
    out, word, (count, *form) = ids.new_empty(size, dtype=dtype), word.clone(), Variant(*variant)
    lanes, keys = _TILE // form[0], 1 if counts is None else counts.shape[0]
    tensors = out, word, pieces, or_else(index, pieces), or_else(counts, pieces), ids.contiguous()
    launch = wrap_triton(_gather_kernel)[(ids.numel() // (lanes * keys) + 1, count)]
    launch(*tensors, ids.numel(), lanes, triton.next_power_of_2(count), index is not None, *form)
    return out, word


def _sequences(
    word: Tensor,
    pieces: Tensor,
    variant: list[int],
    dtype: torch.dtype,
    ids: Tensor,
    index: Tensor,
    keys: list[int],
    dims: list[int],
) -> list[Tensor]:
    """[ids of its key, dim] for each feature, and then the error word."""
    counts = count_ids(index, max(keys) + 1)
    rows = {key: counts[key].item() for key in dict.fromkeys(keys)}
    for count in rows.values():
        torch._check(count >= 0)
    sizes = [rows[key] * dim for key, dim in zip(keys, dims)]
    out, word = gather(word, pieces, variant, sum(sizes), dtype, ids, index, counts)
    return [*(part.view(rows[key], dim) for part, key, dim in zip(out.split_with_sizes(sizes), keys, dims)), word]


# It is an operator only until its graph is traced again, which gives each count its symbol.
sequences = torch.library.custom_op("recexport_gpu::sequences", _sequences, mutates_args=())
sequences.register_fake(_sequences)
DECOMPOSITIONS = {torch.ops.recexport_gpu.sequences.default: _sequences}
