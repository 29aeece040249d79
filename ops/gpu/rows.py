"""Reading a piece's rows, in any table format, and writing them. `descriptor.py` says what a piece is.

Addresses are rounded down to their alignment. They are aligned already, but this lets the compiler use wide loads.
"""

import triton
import triton.language as tl

from recexport.ops.gpu.descriptor import FORMAT_BITS, Piece, RowShard


def _places(record: type[Piece | RowShard], names: str) -> list[tl.constexpr]:
    return [tl.constexpr(record._fields.index(name)) for name in names.split()]


PIECE_SIZE, SHARD_SIZE = tl.constexpr(len(Piece._fields)), tl.constexpr(len(RowShard._fields))
KEY, POOLING, CHECKS, LIMIT, ROWS, PADDING_ID = _places(Piece, "key pooling checks limit rows padding_id")
PRUNING, PRUNING_BYTES, SHARDS, SHARD_COUNT = _places(Piece, "pruning pruning_bytes shards shard_count")
FORMAT, EXPONENT_BITS, EXPONENT_BIAS, VALUES, SCALE = _places(Piece, "format exponent_bits exponent_bias values scale")
WIDTH, EARLIER, PITCH, COLUMN = _places(Piece, "width earlier pitch column")
ADDRESS, ROW_BYTES, FIRST_ROW, SHARD_ROWS = _places(RowShard, "address pitch first_row rows")
FORMAT_COUNT = tl.constexpr(len(FORMAT_BITS))
FP32, FP16, BF16, FP64, FP8, INT8, INT4, INT2, TORCH_INT8 = (
    tl.constexpr(FORMAT_BITS[name])
    for name in ("fp32", "fp16", "bf16", "fp64", "fp8", "int8", "int4", "int2", "torch_int8")
)


@triton.jit
def rows_of(piece: tl.tensor, ids: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row of each id, which is -1 for a pruned one, and which of the wanted ids are good."""
    good = wanted & (ids >= 0) & (ids < tl.load(piece + LIMIT))
    rows, pruning = ids, tl.load(piece + PRUNING)
    if pruning != 0:
        if tl.load(piece + PRUNING_BYTES) == 4:
            rows = tl.load(pruning.to(tl.pointer_type(tl.int32)) + ids, good, other=-1).to(tl.int64)
        else:
            rows = tl.load(pruning.to(tl.pointer_type(tl.int64)) + ids, good, other=-1)
        good = good & (rows >= -1) & (rows < tl.load(piece + ROWS))
    return rows, good


@triton.jit
def _load_block(
    starts: tl.tensor, held: tl.tensor, count: tl.tensor, TYPE: tl.constexpr, MOST: tl.constexpr, AT_ONCE: tl.constexpr
) -> tl.tensor:
    """[starts, MOST]: the first `count` values from each address."""
    UNIT: tl.constexpr = AT_ONCE * TYPE.primitive_bitwidth // 8
    pointers = tl.multiple_of((starts // UNIT * UNIT).to(tl.pointer_type(TYPE)), UNIT)
    columns = tl.arange(0, MOST)[None, :]
    return tl.load(pointers[:, None] + columns, held[:, None] & (columns < count // AT_ONCE * AT_ONCE), other=0)


@triton.jit
def _load_codes(
    starts: tl.tensor,
    held: tl.tensor,
    count: tl.tensor,
    BITS: tl.constexpr,
    MOST: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
) -> tl.tensor:
    """[starts, MOST]: unsigned codes, low bits first."""
    TYPE: tl.constexpr = tl.uint32 if IS_ALIGNED else tl.uint8
    EACH: tl.constexpr = TYPE.primitive_bitwidth // BITS
    words = _load_block(starts, held, (count + EACH - 1) // EACH, TYPE, MOST // EACH, 1).to(tl.int32)
    codes = (words[:, :, None] >> (tl.arange(0, EACH) * BITS)[None, None, :]) & ((1 << BITS) - 1)
    return tl.reshape(codes, [starts.shape[0], MOST])


@triton.jit
def _load_word(starts: tl.tensor, held: tl.tensor, IS_ALIGNED: tl.constexpr) -> tl.tensor:
    if IS_ALIGNED:
        return tl.load((starts // 4 * 4).to(tl.pointer_type(tl.int32)), held, other=0)
    else:
        parts = _load_block(starts, held, 4, tl.uint8, 4, 1).to(tl.int32)
        return tl.sum(parts << (tl.arange(0, 4) * 8)[None, :], 1)


@triton.jit
def _power_of_2(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _decode(
    piece: tl.tensor,
    starts: tl.tensor,
    held: tl.tensor,
    KIND: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
) -> tl.tensor:
    """As `decode` of each record in ops/tables/formats.py."""
    values, width = starts + tl.load(piece + VALUES), tl.load(piece + WIDTH).to(tl.int32)
    if KIND == FP32:
        found = _load_block(values, held, width, tl.float32, COLUMNS, 4 if IS_ALIGNED else 1)
    elif KIND == FP64:
        found = _load_block(values, held, width, tl.float64, COLUMNS, 2 if IS_ALIGNED else 1)
    elif KIND == FP16:
        found = _load_block(values, held, width, tl.float16, COLUMNS, 8 if IS_ALIGNED else 1).to(tl.float32)
    elif KIND == BF16:
        halves = _load_block(values, held, width, tl.uint16, COLUMNS, 8 if IS_ALIGNED else 1)
        found = (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif KIND == FP8:
        codes = _load_codes(values, held, width, 8, COLUMNS, IS_ALIGNED)
        places = 7 - tl.load(piece + EXPONENT_BITS).to(tl.int32)
        exponent, mantissa = (codes & 127) >> places, codes & ((1 << places) - 1)
        found = mantissa.to(tl.float32) * _power_of_2(-places) + (exponent > 0).to(tl.float32)
        found *= _power_of_2(tl.maximum(exponent, 1) - tl.load(piece + EXPONENT_BIAS).to(tl.int32))
        found = tl.where(codes > 127, -found, found)
    else:
        codes = _load_codes(values, held, width, 4 if KIND == INT4 else (2 if KIND == INT2 else 8), COLUMNS, IS_ALIGNED)
        scales = starts + tl.load(piece + SCALE)
        word = _load_word(scales, held, IS_ALIGNED)
        if KIND == TORCH_INT8:
            scale = word.to(tl.float32, bitcast=True)
            bias = _load_word(scales + 4, held, IS_ALIGNED).to(tl.float32, bitcast=True)
        else:
            scale = word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
            bias = (word >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        found = codes.to(tl.float32) * scale[:, None] + bias[:, None]
    return found


@triton.jit
def read_rows(
    piece: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    TYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMATS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """[rows, COLUMNS], with zeros for a row that is not wanted or that no shard holds."""
    starts = tl.zeros(rows.shape, tl.int64)
    for number in range(0, tl.load(piece + SHARD_COUNT)):
        shard = piece + tl.load(piece + SHARDS) + number * SHARD_SIZE
        local = rows - tl.load(shard + FIRST_ROW)
        is_inside = wanted & (local >= 0) & (local < tl.load(shard + SHARD_ROWS))
        starts = tl.where(is_inside, tl.load(shard + ADDRESS) + local * tl.load(shard + ROW_BYTES), starts)
    found, format = tl.zeros([rows.shape[0], COLUMNS], TYPE), tl.load(piece + FORMAT)
    for bit in tl.static_range(FORMAT_COUNT):
        if FORMATS >> bit & 1:  # noqa: SIM102, as this is settled while compiling, and the next is not
            if format == 1 << bit:
                found = _decode(piece, starts, starts != 0, 1 << bit, COLUMNS, ALIGNED >> bit & 1).to(TYPE)
    return found


@triton.jit
def write_rows(
    out: tl.tensor,
    piece: tl.tensor,
    start: tl.tensor,
    places: tl.tensor,
    wanted: tl.tensor,
    values: tl.tensor,
    VECTOR: tl.constexpr,
) -> None:
    """Store the piece's columns of these rows of its result, which begins at `start` in `out`."""
    starts = (start + places.to(tl.int64) * tl.load(piece + PITCH) + tl.load(piece + COLUMN)) // VECTOR * VECTOR
    columns, width = tl.arange(0, values.shape[1])[None, :], tl.load(piece + WIDTH).to(tl.int32) // VECTOR * VECTOR
    tl.store(out + starts[:, None] + columns, values, wanted[:, None] & (columns < width))
