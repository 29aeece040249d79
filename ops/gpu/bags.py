"""The index of a jagged batch: each bag's offset and length. One launch checks the lengths, and scans them.

The scan has two levels, so that no program waits for another: each writes the offsets within its chunk of the lengths,
and the chunk's total. A reader adds the totals before its own chunk. In a batch that is not valid, every bag is empty.

An operator that meets a bad batch sets the error word. Each takes the word and returns it, so that a stage has one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

CHUNKS, BLOCK = tl.constexpr(32), tl.constexpr(1024)
# An index holds, in order: each chunk's total, the size of a chunk, the number of ids, where the bags' entries start,
# each key's first bag, and then an offset and a length for each bag.
CHUNK, COUNT, BAGS, FIRSTS = (tl.constexpr(CHUNKS.value + at) for at in range(4))
_AT_ONCE = 128


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def program_number() -> tl.tensor:
    """`tl.program_id(0)` in int64, since the offsets that are computed from it may overflow int32."""
    return tl.program_id(0).to(tl.int64)


@triton.jit
def _scan_kernel(
    index: tl.tensor,
    word: tl.tensor,
    lengths: tl.tensor,
    strides: tl.tensor,
    inverse: tl.tensor,
    count: tl.tensor,
    bags: tl.tensor,
    samples: tl.tensor,
    KEYS: tl.constexpr,
    ROOM: tl.constexpr,
    HAS_STRIDES: tl.constexpr,
    HAS_INVERSE: tl.constexpr,
) -> None:
    program, keys, lanes = program_number(), tl.arange(0, ROOM), tl.arange(0, BLOCK)
    count, bags, samples = tl.cast(count, tl.int64), tl.cast(bags, tl.int64), tl.cast(samples, tl.int64)
    chunk = (bags // (CHUNKS * BLOCK) + 1) * BLOCK
    rows = tl.load(strides + keys, keys < KEYS, other=0) if HAS_STRIDES else tl.where(keys < KEYS, samples, 0)
    rows = rows.to(tl.int64)
    if program == 0:
        tl.store(word, 0)
        tl.store(index + CHUNK, chunk)
        tl.store(index + COUNT, count)
        tl.store(index + BAGS, FIRSTS + KEYS + 1)
        tl.store(index + FIRSTS + keys, tl.cumsum(rows, 0) - rows, keys <= KEYS)

    total, is_bad = tl.zeros([], tl.int64), tl.zeros([BLOCK], tl.int1)
    for first in range(program * chunk, tl.minimum((program + 1) * chunk, bags + 1), BLOCK):
        own = first + lanes
        sizes = tl.load(lengths + own, own < bags, other=0).to(tl.int64)
        is_bad |= (sizes < 0) | (sizes > count)
        entries = index + FIRSTS + KEYS + 1 + 2 * own
        tl.store(entries, total + tl.cumsum(sizes, 0) - sizes, own <= bags)
        tl.store(entries + 1, sizes, own <= bags)
        total += tl.sum(sizes, 0)
    if HAS_INVERSE:
        for first in range(program * BLOCK, KEYS * samples, CHUNKS * BLOCK):
            own = first + lanes
            row = tl.load(inverse + own, own < KEYS * samples, other=0)
            is_bad |= (row < 0) | (row >= tl.load(strides + own // samples, own < KEYS * samples, other=1))
    has_fault = any_of(is_bad) | any_of((rows < 0) | (rows > bags)) | (tl.sum(rows, 0) != bags)
    tl.store(index + program, tl.where(has_fault, count + 1, total))  # which makes `is_valid` false


@triton.jit
def is_valid(index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.load(index + tl.arange(0, CHUNKS)), 0) == tl.load(index + COUNT)


@triton.jit
def _entries(index: tl.tensor, bags: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    wanted, chunks = wanted & is_valid(index), tl.arange(0, CHUNKS)[None, :]
    is_earlier = (chunks + 1) * tl.load(index + CHUNK) <= bags[:, None]
    earlier = tl.sum(tl.where(wanted[:, None] & is_earlier, tl.load(index + chunks), 0), 1)
    entries = index + tl.load(index + BAGS) + 2 * bags
    return earlier + tl.load(entries, wanted, other=0), tl.load(entries + 1, wanted, other=0)


@triton.jit
def bags_of(
    index: tl.tensor, inverse: tl.tensor, key: tl.tensor, own: tl.tensor, samples: tl.tensor, HAS_INVERSE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and lengths of one key's bags for the samples `own`, which are empty past the last sample."""
    rows = tl.load(inverse + key * samples + own, own < samples, other=0) if HAS_INVERSE else own
    return _entries(index, tl.load(index + FIRSTS + key) + rows, own < samples)


@triton.jit
def run_of(index: tl.tensor, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a key's ids begin and end."""
    both = tl.arange(0, 2)
    offsets, _ = _entries(index, tl.load(index + FIRSTS + key + both), both < 2)
    return tl.min(offsets, 0), tl.max(offsets, 0)


@triton.jit
def _lengths_kernel(
    out: tl.tensor,
    word: tl.tensor,
    index: tl.tensor,
    inverse: tl.tensor,
    count: tl.tensor,
    KEY: tl.constexpr,
    AT_ONCE: tl.constexpr,
    HAS_INVERSE: tl.constexpr,
) -> None:
    own = program_number() * AT_ONCE + tl.arange(0, AT_ONCE)
    _, lengths = bags_of(index, inverse, tl.full([], KEY, tl.int64), own, count, HAS_INVERSE)
    tl.store(out + own, lengths, own < count)
    tl.store(word, 1, ~is_valid(index))


@triton.jit
def _count_kernel(out: tl.tensor, index: tl.tensor) -> None:
    first, end = run_of(index, tl.program_id(0))
    tl.store(out + tl.program_id(0), end - first)


def or_else(tensor: Tensor | None, spare: Tensor) -> Tensor:
    """The tensor, or a stand-in if it is None. A kernel needs one even for an argument that it does not read."""
    return spare if tensor is None else tensor.contiguous()


@triton_op("recexport_gpu::scan", mutates_args=())
def scan(lengths: Tensor, strides: Tensor | None, inverse: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """The index of a batch of `count` ids, and a cleared error word."""
    keys, bags = int((lengths if strides is None else strides).shape[0]), lengths.numel()
    index = lengths.new_empty(FIRSTS.value + keys + 1 + 2 * (bags + 1), dtype=torch.int64)
    word, lengths = lengths.new_empty(1, dtype=torch.int32), lengths.contiguous()
    tensors = index, word, lengths, or_else(strides, lengths), or_else(inverse, lengths)
    form = keys, triton.next_power_of_2(keys + 1), strides is not None, inverse is not None
    samples = (lengths if inverse is None else inverse).shape[-1]
    wrap_triton(_scan_kernel)[(CHUNKS.value,)](*tensors, count, bags, samples, *form)
    return index, word


@triton_op("recexport_gpu::lengths", mutates_args=())
def bag_lengths(
    word: Tensor, index: Tensor, inverse: Tensor | None, key: int, count: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The lengths of `count` bags from a key's first on, or of the bags that `inverse` gives to each sample."""
    out, word = index.new_empty(count, dtype=dtype), word.clone()
    launch = wrap_triton(_lengths_kernel)[(count // _AT_ONCE + 1,)]
    launch(out, word, index, or_else(inverse, index), count, key, _AT_ONCE, inverse is not None)
    return out, word


@triton_op("recexport_gpu::count_ids", mutates_args=())
def count_ids(index: Tensor, keys: int) -> Tensor:
    """How many ids each key has."""
    out = index.new_empty(keys)
    wrap_triton(_count_kernel)[(keys,)](out, index)
    return out
