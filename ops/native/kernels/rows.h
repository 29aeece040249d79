// From an id to the address of its row, and from a row's bytes to floats.
#pragma once

#include <cmath>

#include "step.h"
#include "vector.h"

namespace recexport {
namespace {

// A range of a table's columns, as one feature looks it up. Most tables have one such block.
struct Block {
  int64_t key, column, dim, row_bytes;  // `column` is of the result
  Format format;
  int64_t scale_at;  // in an integer row. If it is 0, the codes follow the scale and the bias.
  int64_t limit, absent_id;
  bool skips_bad_ids, mean, maximum;
  const float* fp8;
  std::shared_ptr<const Table> table;
  std::vector<Shard> shards;
  std::vector<std::uint8_t> zeros;  // in each format, these bytes are a row of zeros
  bool is_plain;                    // whether each id is a row of one shard

  // Returns the position of the first bad id, or -1.
  template <class Id>
  ALWAYS_INLINE int64_t resolve(const Id* __restrict ids, int64_t count, Row* __restrict found) const {
    if (is_plain) {
      const auto base = reinterpret_cast<std::uintptr_t>(shards[0].data), pitch = std::uintptr_t(shards[0].pitch);
      std::uint64_t most = 0;
      for (int64_t i = 0; i < count; ++i) {
        const auto id = std::uint64_t(int64_t(ids[i]));
        most = std::max(most, id);
        found[i] = reinterpret_cast<Row>(base + id * pitch);
      }
      if (most < std::uint64_t(limit)) return -1;
    }
    for (int64_t i = 0; i < count; ++i) {
      if (!find_row(ids[i], found[i]) && !skips_bad_ids) return i;
    }
    return -1;
  }

 private:
  __attribute__((noinline)) bool find_row(int64_t id, Row& row) const {
    row = nullptr;
    if (id < 0 || id >= limit) return false;
    if (id == absent_id) return true;
    if (table->pruning.data) {
      id = index_at(table->pruning, id);
      if (id < -1 || id >= table->rows) return false;
    }
    row = zeros.data();
    for (const Shard& shard : shards) {
      if (id < shard.first_row || id >= shard.first_row + shard.rows) continue;
      row = shard.data + (id - shard.first_row) * shard.pitch;
      break;
    }
    return true;
  }
};

// The blocks of the features that a step reads.
struct Blocks : std::vector<Block> {
  int64_t width = 1;  // of the result

  // `key_count` is that of the step's batch.
  Blocks(const Fields& step, Constants& constants, std::size_t key_count) {
    for (const Fields& feature : step["features"].list()) {
      const auto table = constants.table(feature["table"]);
      const int pooling = feature["pooling"].choice({"none", "sum", "mean", "max"});
      const std::size_t first = size();
      for (const Shard& shard : table->shards) {
        const int64_t column = feature["column"].number() + shard.first_column;
        auto block = std::find_if(begin() + first, end(), [&](const Block& each) { return each.column == column; });
        if (block == end()) {
          block = emplace(end());
          block->key = feature["key"].index(key_count), block->column = column, block->dim = shard.dim;
          block->row_bytes = table->row_bytes(shard.dim), block->format = table->format, block->limit = table->limit;
          block->scale_at = table->scale_at(shard.dim);
          block->absent_id = pooling ? table->padding_id : -1, block->mean = pooling == 2,
          block->maximum = pooling == 3;
          block->skips_bad_ids = step["skips_bad_ids"].flag(), block->fp8 = table->codebook.data();
          block->table = table, block->zeros.resize(block->row_bytes);
        }
        feature.require(shard.dim == block->dim, "has shards that overlap");
        block->shards.push_back(shard);
        block->is_plain =
            block->shards.size() == 1 && shard.rows == table->rows && !table->pruning.data && block->absent_id < 0;
        width = std::max(width, column + shard.dim);
      }
    }
  }
};

ALWAYS_INLINE Floats from_halves(Ints bits) {
#if RECEXPORT_AVX512
  return Floats(_mm512_maskz_cvtph_ps(-1, _mm512_maskz_cvtepi32_epi16(-1, __m512i(bits))));
#else
  const Ints size = bits & 0x7fff;
  const Floats normal = Floats(((size << 13) + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000));
  return Floats(Words(select(size < 0x400, to_floats(size) * 0x1p-24f, normal)) | ((Words(bits) >> 15) << 31));
#endif
}

// An integer row's scale and bias, where they are of float16.
ALWAYS_INLINE std::pair<float, float> scale_and_bias(Row row) {
#if defined(__AVX2__) && defined(__F16C__)
  const __m128 both = _mm_cvtph_ps(_mm_cvtsi32_si128(read<std::int32_t>(row)));
#else
  const Floats both = from_halves(widen<std::uint16_t>(row, 2));
#endif
  return {both[0], both[1]};
}

template <int Times>
struct Repeat {
  static constexpr int from(int lane) { return lane / Times; }
};

// `count` values from `column` on. For an integer row, `row` is the start of its codes, which are yet to be scaled.
template <Format F>
ALWAYS_INLINE Floats decode(const Block& block, Row row, int64_t column, int count) {
  if constexpr (F == Format::fp32) {
    return load(row + 4 * column, count);
  } else if constexpr (F == Format::fp16) {
    return from_halves(widen<std::uint16_t>(row + 2 * column, count));
  } else if constexpr (F == Format::bf16) {
    return Floats(Words(widen<std::uint16_t>(row + 2 * column, count)) << 16);
  } else if constexpr (F == Format::fp8) {
    Floats values{};
    for (int lane = 0; lane < count; ++lane) values[lane] = block.fp8[row[column + lane]];
    return values;
  } else if constexpr (F == Format::int8) {
    return to_floats(widen<std::uint8_t>(row + column, count));
  } else {
    constexpr int bits = F == Format::int4 ? 4 : 2, per_byte = 8 / bits;
    const Ints bytes = widen<std::uint8_t>(row + column / per_byte, count / per_byte);
    const Ints shifts = (lane_numbers() & (per_byte - 1)) * bits;
    return to_floats((shuffle<Repeat<per_byte>>(bytes, bytes) >> shifts) & ((1 << bits) - 1));
  }
}

// A weighted sum of rows, over a few vectors' worth of their columns.
template <Format F, bool ScalesLast, int Vectors>
struct RowSum {
  const Block& block;
  int64_t column;
  int last;  // the lanes of the last vector
  Floats sums[Vectors] = {};
  float bias = 0;

  ALWAYS_INLINE int lanes(int vector) const { return vector == Vectors - 1 ? last : kLanes; }

  ALWAYS_INLINE void add(Row row, float weight) {
    if constexpr (F >= Format::int8) {
      const Row scales = ScalesLast ? row + block.scale_at : std::exchange(row, row + 4);
      const auto [row_scale, row_bias] = F == Format::int8 && ScalesLast  // as Table::scale_dtype has it
                                             ? std::pair(read<float>(scales), read<float>(scales + 4))
                                             : scale_and_bias(scales);
      bias += weight * row_bias, weight *= row_scale;
    }
    UNROLL
    for (int v = 0; v < Vectors; ++v) sums[v] += weight * decode<F>(block, row, column + v * kLanes, lanes(v));
  }

  ALWAYS_INLINE Floats total(int vector) const { return F >= Format::int8 ? sums[vector] + bias : sums[vector]; }

  // Takes the row's value in each column where it is larger. As in torch, a NaN neither replaces nor is replaced.
  ALWAYS_INLINE void keep_larger(Row row) {
    RowSum other{block, column, last};
    other.add(row, 1.f);
    UNROLL
    for (int v = 0; v < Vectors; ++v) sums[v] = select(other.total(v) > total(v), other.total(v), total(v));
    bias = 0;
  }

  ALWAYS_INLINE void write(float* to, float factor) const {
    UNROLL
    for (int v = 0; v < Vectors; ++v) store(to + column + v * kLanes, total(v) * factor, lanes(v));
  }
};

template <Format F, bool ScalesLast = false, class Use>
ALWAYS_INLINE void for_each_span_as(const Block& block, Use use) {
  if constexpr (F >= Format::int8 && !ScalesLast) {
    if (block.scale_at) return for_each_span_as<F, true>(block, use);
  }
  for (int64_t column = 0; column < block.dim;) {
    const int64_t left = ceil_div(block.dim - column, kLanes), vectors = left >= 4 ? 4 : left >= 2 ? 2 : 1;
    const int last = lanes_at(column + (vectors - 1) * kLanes, block.dim);
    if (vectors == 4) use(RowSum<F, ScalesLast, 4>{block, column, last});
    else if (vectors == 2) use(RowSum<F, ScalesLast, 2>{block, column, last});
    else use(RowSum<F, ScalesLast, 1>{block, column, last});
    column += vectors * kLanes;
  }
}

// Calls `use` with an empty RowSum for each span of the block's columns.
template <class Use>
ALWAYS_INLINE void for_each_span(const Block& block, Use use) {
  switch (block.format) {
    case Format::fp32: return for_each_span_as<Format::fp32>(block, use);
    case Format::fp16: return for_each_span_as<Format::fp16>(block, use);
    case Format::bf16: return for_each_span_as<Format::bf16>(block, use);
    case Format::fp8: return for_each_span_as<Format::fp8>(block, use);
    case Format::int8: return for_each_span_as<Format::int8>(block, use);
    case Format::int4: return for_each_span_as<Format::int4>(block, use);
    case Format::int2: return for_each_span_as<Format::int2>(block, use);
  }
}

}  // namespace
}  // namespace recexport
