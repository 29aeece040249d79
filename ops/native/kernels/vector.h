// The CPU's widest float vector. Intrinsics only stand in where compilers do the portable form badly.
#pragma once

#include <algorithm>
#include <utility>

#include "integers.h"

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__)
#define RECEXPORT_AVX512 1
#endif
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define UNROLL _Pragma("GCC unroll 16")

namespace recexport {
namespace {

#if RECEXPORT_AVX512
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef std::int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef std::uint32_t Words __attribute__((vector_size(kLanes * 4)));

constexpr int kPairs = kLanes / 2;
typedef double Doubles __attribute__((vector_size(kPairs * 8)));
typedef int64_t Longs __attribute__((vector_size(kPairs * 8)));
typedef std::uint64_t Pairs __attribute__((vector_size(kPairs * 8)));

// How many lanes the vector at `start` has, of `count` values in all.
constexpr int lanes_at(int64_t start, int64_t count) { return int(std::min<int64_t>(kLanes, count - start)); }

ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }
ALWAYS_INLINE Floats load(const float* from) { return read<Floats>(from); }
ALWAYS_INLINE void store(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }
ALWAYS_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
ALWAYS_INLINE Floats select(Ints mask, Floats yes, Floats no) { return mask < 0 ? yes : no; }

// A bit for each lane in which a comparison holds.
ALWAYS_INLINE unsigned bits_of(Ints mask) {
#if RECEXPORT_AVX512
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#else
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}
ALWAYS_INLINE bool any_of(Ints mask) { return bits_of(mask); }

// Calls `visit(at, lanes)` for each vector of `count` values. The compiler knows that all but the last are whole.
template <class Visit>
ALWAYS_INLINE void for_each_vector(int64_t count, Visit visit) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) visit(at, kLanes);
  if (at < count) visit(at, int(count - at));
}

// The first `count` lanes alone touch memory. The others load as zero.
ALWAYS_INLINE Floats load(const void* from, int count) {
#if RECEXPORT_AVX512
  if (__builtin_constant_p(count) && count == 8) return Floats(_mm512_maskz_broadcast_f32x8(255, read<__m256>(from)));
  return Floats(_mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), from));
#else
  if (count == kLanes) return read<Floats>(from);
#if defined(__AVX2__)
  return Floats(_mm256_maskload_ps(static_cast<const float*>(from), __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count)));
#else
  Floats values{};
  for (int lane = 0; lane < count; ++lane) values[lane] = read<float>(static_cast<const char*>(from) + 4 * lane);
  return values;
#endif
#endif
}

ALWAYS_INLINE void store(float* to, Floats values, int count) {
#if RECEXPORT_AVX512
  if (__builtin_constant_p(count) && count == 8) std::memcpy(to, &values, 32);
  else _mm512_mask_storeu_ps(to, __mmask16((1u << count) - 1), __m512(values));
#else
  if (count == kLanes) return store(to, values);
#if defined(__AVX2__)
  // In pieces, since a masked store is slow on AMD's CPUs.
  __m128 part = _mm256_castps256_ps128(__m256(values));
  if (count & 4) _mm_storeu_ps(to, part), to += 4, part = _mm256_extractf128_ps(__m256(values), 1);
  if (count & 2) std::memcpy(to, &part, 8), to += 2, part = _mm_movehl_ps(part, part);
  if (count & 1) _mm_store_ss(to, part);
#else
  for (int lane = 0; lane < count; ++lane) to[lane] = values[lane];
#endif
#endif
}

ALWAYS_INLINE Floats load_strided(const float* from, int64_t stride, int count) {
  if (stride == 1) return load(from, count);
  if (stride == 0) return splat(*from);
  Floats values{};
  for (int lane = 0; lane < count; ++lane) values[lane] = from[lane * stride];
  return values;
}

ALWAYS_INLINE void store_strided(float* to, int64_t stride, Floats values, int count) {
  if (stride == 1) return store(to, values, count);
  for (int lane = 0; lane < count; ++lane) to[lane * stride] = values[lane];
}

// `count` unsigned integers of type T, one to a lane.
template <class T>
ALWAYS_INLINE Ints widen(const std::uint8_t* from, int count) {
#if RECEXPORT_AVX512
  const auto mask = __mmask16((1u << count) - 1);
  if constexpr (sizeof(T) == 1) return Ints(_mm512_maskz_cvtepu8_epi32(-1, _mm_maskz_loadu_epi8(mask, from)));
  else return Ints(_mm512_maskz_cvtepu16_epi32(-1, _mm256_maskz_loadu_epi16(mask, from)));
#else
#if defined(__AVX2__)
  if (count == kLanes && sizeof(T) == 1) return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
  if (count == kLanes && sizeof(T) == 2) return Ints(_mm256_cvtepu16_epi32(read<__m128i>(from)));
#endif
  typedef T Narrow __attribute__((vector_size(kLanes * sizeof(T))));
  if (count == kLanes) return __builtin_convertvector(read<Narrow>(from), Ints);
  Ints values{};
  for (int lane = 0; lane < count; ++lane) values[lane] = read<T>(from + lane * sizeof(T));
  return values;
#endif
}

template <class Pick, std::size_t... Lane>
ALWAYS_INLINE Ints shuffle(Ints a, Ints b, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::from(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::from(Lane)...});
#endif
}

// Lane i takes lane `Pick::from(i)` of a followed by b.
template <class Pick, class Vector>
ALWAYS_INLINE Vector shuffle(Vector a, Vector b) {
  return Vector(shuffle<Pick>(Ints(a), Ints(b), std::make_index_sequence<kLanes>{}));
}

struct Identity {
  template <std::size_t... Lane>
  static constexpr Ints lanes(std::index_sequence<Lane...>) {
    return Ints{int(Lane)...};
  }
};
ALWAYS_INLINE Ints lane_numbers() { return Identity::lanes(std::make_index_sequence<kLanes>{}); }

template <int Distance>
struct Swap {
  static constexpr int from(int lane) { return lane ^ Distance; }
};

// Combines all lanes into one value.
template <int Distance = kLanes / 2, class Combine>
ALWAYS_INLINE float fold(Floats values, Combine combine) {
  if constexpr (Distance == 0) return values[0];
  else return fold<Distance / 2>(combine(values, shuffle<Swap<Distance>>(values, values)), combine);
}

ALWAYS_INLINE float sum_of(Floats values) {
  return fold(values, [](Floats a, Floats b) { return a + b; });
}

// Within each four lanes, takes `Run` lanes of a and then of b in turn, from their first or their second half.
template <int Run, int Half>
struct Unpack {
  static constexpr int from(int lane) {
    return lane / 4 * 4 + Half * 2 + (Run == 1 ? lane % 4 / 2 : lane % 2) + lane / Run % 2 * kLanes;
  }
};

// The lanes of a and then of b that lie in even, or in odd, runs of `Run`.
template <int Run, int Odd>
struct Alternate {
  static constexpr int from(int lane) { return (lane & Run ? lane - Run + kLanes : lane) + Odd * Run; }
};

// Transposes each four lanes of four vectors.
ALWAYS_INLINE void transpose_fours(Floats* rows) {
  const Floats a = shuffle<Unpack<1, 0>>(rows[0], rows[1]), b = shuffle<Unpack<1, 1>>(rows[0], rows[1]);
  const Floats c = shuffle<Unpack<1, 0>>(rows[2], rows[3]), d = shuffle<Unpack<1, 1>>(rows[2], rows[3]);
  rows[0] = shuffle<Unpack<2, 0>>(a, c), rows[1] = shuffle<Unpack<2, 1>>(a, c);
  rows[2] = shuffle<Unpack<2, 0>>(b, d), rows[3] = shuffle<Unpack<2, 1>>(b, d);
}

// The first four lanes are the `fold`s of four vectors.
template <class Combine>
ALWAYS_INLINE Floats fold_four(Floats* rows, Combine combine) {
  transpose_fours(rows);
  Floats found = combine(combine(rows[0], rows[1]), combine(rows[2], rows[3]));
  if constexpr (kLanes > 8) found = combine(found, shuffle<Swap<kLanes / 2>>(found, found));
  if constexpr (kLanes > 4) found = combine(found, shuffle<Swap<4>>(found, found));
  return found;
}

ALWAYS_INLINE Floats four_sums(Floats* rows) {
  return fold_four(rows, [](Floats a, Floats b) { return a + b; });
}

template <int Run = 4>
ALWAYS_INLINE void transpose_runs(Floats* rows) {
  if constexpr (Run < kLanes) {
    UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & Run) continue;
      const Floats a = rows[i], b = rows[i + Run];
      rows[i] = shuffle<Alternate<Run, 0>>(a, b), rows[i + Run] = shuffle<Alternate<Run, 1>>(a, b);
    }
    transpose_runs<2 * Run>(rows);
  }
}

// to[j * to_stride + i] = row_at(i)[j], for i < rows and j < columns.
template <class RowAt>
void transpose_rows(RowAt row_at, float* to, int64_t to_stride, int64_t rows, int64_t columns) {
  const auto move_block = [&](int64_t row, int64_t column, int height, int width) __attribute__((always_inline)) {
    Floats block[kLanes];
    UNROLL
    for (int i = 0; i < kLanes; ++i) block[i] = i < height ? load(row_at(row + i) + column, width) : Floats{};
    UNROLL
    for (int i = 0; i < kLanes; i += 4) transpose_fours(block + i);
    transpose_runs(block);
    UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i < width) store(to + (column + i) * to_stride + row, block[i], height);
    }
  };
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      if (row + kLanes <= rows && column + kLanes <= columns) move_block(row, column, kLanes, kLanes);
      else move_block(row, column, lanes_at(row, rows), lanes_at(column, columns));
    }
  }
}

inline void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
                      int64_t columns) {
  transpose_rows([=](int64_t row) { return from + row * from_stride; }, to, to_stride, rows, columns);
}

// A compiler may fuse a * b + c in one copy of a loop and not in another, and Inductor's flags fuse none.
ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if RECEXPORT_AVX512
  return Floats(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c)));
#elif defined(__AVX2__) && defined(__FMA__)
  return Floats(_mm256_fmadd_ps(__m256(a), __m256(b), __m256(c)));
#elif defined(__aarch64__)
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

}  // namespace
}  // namespace recexport
