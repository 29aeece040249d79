// From an id to the address of its row, and from a row's bytes to floats. ops/layout.py has the formats.
#pragma once

#include <cmath>
#include <stdexcept>

#include "plan.h"

namespace recexport {

using Row = const std::uint8_t*;  // null for an id that is as if absent
enum class Format { fp32, fp16, bf16, fp8, int8, int4, int2 };

inline Format format_named(const std::string& name) {
  const char* names[] = {"fp32", "fp16", "bf16", "fp8", "int8", "int4", "int2"};
  for (int index = 0; index < 7; ++index) {
    if (name == names[index]) return Format(index);
  }
  throw std::invalid_argument(name);
}

struct Shard {
  Row data;
  int64_t first_row, rows, pitch;

  explicit Shard(Text& text)
      : data(text.address<std::uint8_t>()), first_row(text.number()), rows(text.number()), pitch(text.number()) {}
};

// One key's way through a table, or through one block of its columns.
struct Table {
  int64_t key, column, dim, row_bytes;
  Format format;
  int64_t limit, rows, absent_id;
  bool skips_bad_ids, mean;
  const void* pruning;
  int64_t pruning_bytes;
  const float* fp8;
  std::vector<Shard> shards;
  std::vector<std::uint8_t> zeros;  // in each format, these bytes are a row of zeros

  explicit Table(Text& text)
      : key(text.number()), column(text.number()), dim(text.number()), row_bytes(text.number()),
        format(format_named(text.word())), limit(text.number()), rows(text.number()), absent_id(text.number()),
        skips_bad_ids(text.number()), mean(text.number()), pruning(text.address<void>()), pruning_bytes(text.number()),
        fp8(text.address<float>()), shards(text.parts<Shard>()), zeros(row_bytes) {}

  // Checks the ids as it goes.
  template <class Id>
  ALWAYS_INLINE void resolve(const Id* __restrict ids, int64_t count, Row* __restrict found) const {
    if (shards.size() == 1 && !pruning && absent_id < 0) {
      const auto base = reinterpret_cast<std::uintptr_t>(shards[0].data), pitch = std::uintptr_t(shards[0].pitch);
      std::uint64_t most = 0;
      for (int64_t i = 0; i < count; ++i) {
        const auto id = std::uint64_t(int64_t(ids[i]));
        most = std::max(most, id);
        found[i] = reinterpret_cast<Row>(base + id * pitch);
      }
      if (most < std::uint64_t(limit)) return;
    }
    for (int64_t i = 0; i < count; ++i) found[i] = row_of(ids[i]);
  }

 private:
  Row bad() const {
    if (!skips_bad_ids) throw Refused{};
    return nullptr;
  }

  __attribute__((noinline)) Row row_of(int64_t id) const {
    if (id < 0 || id >= limit) return bad();
    if (id == absent_id) return nullptr;
    if (pruning) {
      id =
          pruning_bytes == 8 ? static_cast<const int64_t*>(pruning)[id] : static_cast<const std::int32_t*>(pruning)[id];
      if (id < -1 || id >= rows) return bad();
    }
    for (const Shard& shard : shards) {
      if (id >= shard.first_row && id < shard.first_row + shard.rows) {
        return shard.data + (id - shard.first_row) * shard.pitch;
      }
    }
    return zeros.data();
  }
};

ALWAYS_INLINE Floats from_half(Ints bits) {
#if RECEXPORT_AVX512
  return Floats(_mm512_maskz_cvtph_ps(-1, _mm512_maskz_cvtepi32_epi16(-1, __m512i(bits))));
#else
  const Ints size = bits & 0x7fff;
  const Floats normal = Floats(((size << 13) + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000));
  return Floats(Words(select(size < 0x400, to_floats(size) * 0x1p-24f, normal)) | ((Words(bits) >> 15) << 31));
#endif
}

// An integer row's scale and bias.
ALWAYS_INLINE std::pair<float, float> scale_and_bias(Row row) {
#if defined(__AVX2__) && defined(__F16C__)
  const __m128 both = _mm_cvtph_ps(_mm_cvtsi32_si128(read<std::int32_t>(row)));
#else
  const Floats both = from_half(widen<std::uint16_t>(row, 2));
#endif
  return {both[0], both[1]};
}

template <int Times>
struct Repeat {
  static constexpr int from(int lane) { return lane / Times; }
};

// `count` values from `column` on. Those of an integer row are its codes, yet to be scaled.
template <Format F>
ALWAYS_INLINE Floats decode(const Table& table, Row row, int64_t column, int count) {
  if constexpr (F == Format::fp32) {
    return load(row + 4 * column, count);
  } else if constexpr (F == Format::fp16) {
    return from_half(widen<std::uint16_t>(row + 2 * column, count));
  } else if constexpr (F == Format::bf16) {
    return Floats(Words(widen<std::uint16_t>(row + 2 * column, count)) << 16);
  } else if constexpr (F == Format::fp8) {
    Floats values{};
    for (int lane = 0; lane < count; ++lane) values[lane] = table.fp8[row[column + lane]];
    return values;
  } else if constexpr (F == Format::int8) {
    return to_floats(widen<std::uint8_t>(row + 4 + column, count));
  } else {
    constexpr int bits = F == Format::int4 ? 4 : 2, per_byte = 8 / bits;
    const Ints bytes = widen<std::uint8_t>(row + 4 + column / per_byte, count / per_byte);
    const Ints shifts = (lane_numbers() & (per_byte - 1)) * bits;
    return to_floats((shuffle<Repeat<per_byte>>(bytes, bytes) >> shifts) & ((1 << bits) - 1));
  }
}

// A weighted sum of rows, over a few vectors' worth of their columns.
template <Format F, int Vectors>
struct RowSum {
  const Table& table;
  int64_t column;
  int last;  // the lanes of the last vector
  Floats sums[Vectors] = {};
  float bias = 0;

  ALWAYS_INLINE int lanes(int vector) const { return vector == Vectors - 1 ? last : kLanes; }

  ALWAYS_INLINE void add(Row row, float weight) {
    if constexpr (F >= Format::int8) {
      const auto [row_scale, row_bias] = scale_and_bias(row);
      bias += weight * row_bias, weight *= row_scale;
    }
    UNROLL
    for (int v = 0; v < Vectors; ++v) sums[v] += weight * decode<F>(table, row, column + v * kLanes, lanes(v));
  }

  ALWAYS_INLINE void write(float* to, float factor) const {
    UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats sum = F >= Format::int8 ? sums[v] + bias : sums[v];
      store(to + column + v * kLanes, sum * factor, lanes(v));
    }
  }
};

template <Format F, class Use>
ALWAYS_INLINE void for_each_span_as(const Table& table, Use use) {
  for (int64_t column = 0; column < table.dim;) {
    const int64_t left = ceil_div(table.dim - column, kLanes), vectors = left >= 4 ? 4 : left >= 2 ? 2 : 1;
    const int last = lanes_at(column + (vectors - 1) * kLanes, table.dim);
    if (vectors == 4) use(RowSum<F, 4>{table, column, last});
    else if (vectors == 2) use(RowSum<F, 2>{table, column, last});
    else use(RowSum<F, 1>{table, column, last});
    column += vectors * kLanes;
  }
}

// Calls `use` with an empty RowSum for each span of the table's columns.
template <class Use>
ALWAYS_INLINE void for_each_span(const Table& table, Use use) {
  switch (table.format) {
    case Format::fp32: return for_each_span_as<Format::fp32>(table, use);
    case Format::fp16: return for_each_span_as<Format::fp16>(table, use);
    case Format::bf16: return for_each_span_as<Format::bf16>(table, use);
    case Format::fp8: return for_each_span_as<Format::fp8>(table, use);
    case Format::int8: return for_each_span_as<Format::int8>(table, use);
    case Format::int4: return for_each_span_as<Format::int4>(table, use);
    case Format::int2: return for_each_span_as<Format::int2>(table, use);
  }
}

}  // namespace recexport
