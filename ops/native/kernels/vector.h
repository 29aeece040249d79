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

// How many lanes the vector at `start` has, of `count` values in all.
constexpr int lanes_at(int64_t start, int64_t count) { return int(std::min<int64_t>(kLanes, count - start)); }

ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }
ALWAYS_INLINE Floats load(const float* from) { return read<Floats>(from); }
ALWAYS_INLINE void store(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }
ALWAYS_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
ALWAYS_INLINE Floats select(Ints mask, Floats yes, Floats no) {
  return Floats((mask & Ints(yes)) | (~mask & Ints(no)));
}

// The first `count` lanes alone touch memory. The others load as zero.
ALWAYS_INLINE Floats load(const void* from, int count) {
#if RECEXPORT_AVX512
  return Floats(_mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), from));
#else
  if (count == kLanes) return read<Floats>(from);
  Floats values{};
  for (int lane = 0; lane < count; ++lane) values[lane] = read<float>(static_cast<const char*>(from) + 4 * lane);
  return values;
#endif
}

ALWAYS_INLINE void store(float* to, Floats values, int count) {
#if RECEXPORT_AVX512
  _mm512_mask_storeu_ps(to, __mmask16((1u << count) - 1), __m512(values));
#else
  if (count == kLanes) return store(to, values);
  for (int lane = 0; lane < count; ++lane) to[lane] = values[lane];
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

template <int Half>
struct Interleave {
  static constexpr int from(int lane) { return lane / 2 + lane % 2 * kLanes + Half * kLanes / 2; }
};

// to[j * to_stride + i] = from[i * from_stride + j], for i < rows and j < columns.
inline void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
                      int64_t columns) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      const int height = lanes_at(row, rows), width = lanes_at(column, columns);
      Floats block[kLanes], next[kLanes];
      UNROLL
      for (int i = 0; i < kLanes; ++i) {
        block[i] = i < height ? load(from + (row + i) * from_stride + column, width) : Floats{};
      }
      UNROLL
      for (int stage = 1; stage < kLanes; stage *= 2) {
        UNROLL
        for (int i = 0; i < kLanes / 2; ++i) {
          next[2 * i] = shuffle<Interleave<0>>(block[i], block[i + kLanes / 2]);
          next[2 * i + 1] = shuffle<Interleave<1>>(block[i], block[i + kLanes / 2]);
        }
        UNROLL
        for (int i = 0; i < kLanes; ++i) block[i] = next[i];
      }
      UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i < width) store(to + (column + i) * to_stride + row, block[i], height);
      }
    }
  }
}

}  // namespace
}  // namespace recexport
