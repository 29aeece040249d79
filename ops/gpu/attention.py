"""`ops.fused.attention` as one launch. Each Triton program takes a block of queries, and loops over blocks of keys.

No score is stored, and a block whose pairs are all masked costs only its mask. `formulas.py` writes the functions of a
pair, and the kernel that hands them to `attend`.
"""

import triton
import triton.language as tl

from recexport.ops.gpu.bags import any_of

QUERIES, KEYS = tl.constexpr(32), tl.constexpr(32)  # in a block


@triton.jit
def _tokens_of(offsets: tl.tensor, sample: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if offsets is None:
        return sample * width, (sample + 1) * width
    else:
        return tl.load(offsets + sample), tl.load(offsets + sample + 1)


@triton.jit
def _positions(
    places: tl.tensor, tokens: tl.tensor, wanted: tl.tensor, sample: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Each token's position in its sample. A masked lane gets 0, so that formulas stay inside their tensors."""
    own = tokens if places is None else tl.load(places + tokens, wanted, other=0)
    return tl.where(wanted, own - sample * width, 0)


@triton.jit
def _load_tokens(
    source: tl.tuple, tokens: tl.tensor, wanted: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """Load one head of these tokens. `source` is (the rows, an index into them or None, the columns to load)."""
    rows = tokens if source[1] is None else tl.load(source[1] + tokens, wanted, other=-1).to(tl.int64)
    inside = (wanted & (rows >= 0))[:, None] & (source[2] < DEPTH)[None, :]
    return tl.load(source[0] + ((rows * HEADS + head) * DEPTH)[:, None] + source[2][None, :], inside, other=0)


@triton.jit
def attend(
    out: tl.tensor,
    query: tl.tuple,
    key: tl.tuple,
    values: tl.tuple,
    query_tokens: tl.tuple,
    key_tokens: tl.tuple,
    tensors: tl.tuple,
    logits: tl.constexpr,
    keeps: tl.constexpr,
    after: tl.constexpr,
    unmasked: tl.constexpr,
    SOFTMAX: tl.constexpr,
    FLOOR: tl.constexpr,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUES_DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The kernel's body. `query_tokens` and `key_tokens` are each (places, offsets, padded length).

    `places` lists the tokens that are not padding, and `offsets` where each sample's start in it. Both are None if
    every token is computed.
    """
    queries, keys = query_tokens[2], key_tokens[2]
    program, blocks = tl.program_id(0).to(tl.int64), queries // QUERIES + 1
    sample, head = program // blocks // HEADS, program // blocks % HEADS
    first_query, end_of_queries = _tokens_of(query_tokens[1], sample, queries)
    first_key, end_of_keys = _tokens_of(key_tokens[1], sample, keys)
    first_query += program % blocks * QUERIES
    end_of_keys = tl.where(first_query < end_of_queries, end_of_keys, first_key)
    own = first_query + tl.arange(0, QUERIES)
    is_query = own < end_of_queries
    rows = _positions(query_tokens[0], own, is_query, sample, queries)[:, None]
    query_rows, one = _load_tokens(query, own, is_query, head, HEADS, DEPTH), tl.full([1, 1], 1, tl.float32)

    # An online softmax, as in FlashAttention, in up to three laps over the keys:
    #   0. The pairs that the mask keeps.
    #   1. All pairs again, for fully masked queries. A finite mask such as -1e9 still gives their keys weights.
    #   2. A function that follows the softmax, which needs its final sum.
    all_masked = tl.zeros([QUERIES, 1], tl.int1)
    largest, total = tl.full([QUERIES, 1], float("-inf"), tl.float32), tl.zeros([QUERIES, 1], tl.float32)
    mixed = tl.zeros([QUERIES, values[2].shape[0]], tl.float32)
    for lap in tl.static_range(3):
        end = end_of_keys
        if lap == 1 and unmasked is not None:
            all_masked = is_query[:, None] & (largest <= FLOOR)
            # If keys were left out, scores as low as their mask give NaN. The native kernel refuses the batch.
            start = tl.where(end_of_keys - first_key < keys, float("nan"), 0.0)
            largest, total = tl.where(all_masked, float("-inf"), largest), tl.where(all_masked, start, total)
            mixed, end = tl.where(all_masked, 0.0, mixed), tl.where(any_of(all_masked), end_of_keys, first_key)
        if lap == 0 or (lap == 1 and unmasked is not None) or (lap == 2 and after is not None):
            for first in range(first_key, end, KEYS):
                tokens = first + tl.arange(0, KEYS)
                is_key = tokens < end_of_keys
                columns = _positions(key_tokens[0], tokens, is_key, sample, keys)[None, :]
                is_pair = is_query[:, None] & is_key[None, :]
                counts = is_pair & all_masked
                if lap != 1:
                    counts |= is_pair & (keeps(tensors, sample, head, columns, rows, keys, queries, one) != 0)
                is_needed = any_of(counts)
                if lap == 2 and SOFTMAX == "plain":  # a fully masked query gives `after` NaN at every key
                    is_needed |= any_of(is_pair & (total == 0))
                if is_needed:
                    key_rows = _load_tokens(key, tokens, is_key, head, HEADS, DEPTH)
                    scores = tl.dot(query_rows, tl.trans(key_rows), input_precision=PRECISION)
                    if lap == 0 or unmasked is None:
                        weights = logits(tensors, sample, head, columns, rows, keys, queries, scores)
                    else:
                        weights = unmasked(tensors, sample, head, columns, rows, keys, queries, scores)
                    weights = tl.where(counts, weights, 0.0 if SOFTMAX == "none" else float("-inf"))
                    if SOFTMAX != "none":
                        earlier = largest
                        if lap < 2:
                            largest = tl.maximum(largest, tl.max(weights, 1)[:, None])
                        origin = tl.where(largest == float("-inf"), 0.0, largest)
                        weights = tl.exp(weights - origin)
                        if lap < 2:
                            rescale = tl.exp(earlier - origin)
                            total, mixed = total * rescale + tl.sum(weights, 1)[:, None], mixed * rescale
                    if lap == 2:
                        weights /= tl.where(total == 0, 1.0, total) if SOFTMAX == "safe" else total
                        weights = tl.where(
                            is_pair, after(tensors, sample, head, columns, rows, keys, queries, weights), 0.0
                        )
                    if lap == 2 or after is None:
                        value_rows = _load_tokens(values, tokens, is_key, head, HEADS, VALUES_DEPTH)
                        mixed = tl.dot(weights, value_rows, mixed, input_precision=PRECISION)
        if lap == 1 and after is not None:
            mixed = tl.zeros(mixed.shape, tl.float32)
    if SOFTMAX != "none" and after is None:
        mixed /= tl.where((total == 0) & ((keys == 0) | (SOFTMAX == "safe")), 1.0, total)
    depths = values[2][None, :]
    tl.store(
        out + ((own * HEADS + head) * VALUES_DEPTH)[:, None] + depths,
        mixed,
        is_query[:, None] & (depths < VALUES_DEPTH),
    )
