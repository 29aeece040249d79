// Uniform random numbers, from which a plan computes every other distribution.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "seeds.h"
#include "strided.h"
#include "vector.h"

namespace recexport {
namespace {

using std::uint32_t, std::uint64_t;

constexpr int kBlocks = 16;

// Each lane has a word in its low half. The high half is ignored.
ALWAYS_INLINE Pairs wide_product(Pairs words, uint32_t factor) {
#if RECEXPORT_AVX512
  return Pairs(_mm512_maskz_mul_epu32(255, __m512i(words), _mm512_set1_epi64(factor)));
#elif defined(__AVX2__)
  return Pairs(_mm256_mul_epu32(__m256i(words), _mm256_set1_epi64x(factor)));
#else
  return (words & 0xffffffff) * uint64_t(factor);
#endif
}

// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3") gives 128 bits for each key and counter.
// These are the blocks of the counters from (low, high) on, where `low` is a multiple of kBlocks.
ALWAYS_INLINE std::array<uint64_t, 2 * kBlocks> philox(uint64_t key, uint64_t low, uint64_t high) {
  constexpr int kVectors = kBlocks / kPairs;  // these take turns, since each round waits for the one before
  Pairs lanes{}, a[kVectors], b[kVectors], c[kVectors], d[kVectors];
  for (int lane = 0; lane < kPairs; ++lane) lanes[lane] = lane;
  for (int at = 0; at < kVectors; ++at) {
    a[at] = lanes + (low + at * kPairs), b[at] = a[at] >> 32, c[at] = Pairs{} + high, d[at] = c[at] >> 32;
  }
  Pairs first_key = Pairs{} + key, second_key = first_key >> 32;
  for (int round = 0; round < 10; ++round, first_key += 0x9E3779B9, second_key += 0xBB67AE85) {
    UNROLL for (int at = 0; at < kVectors; ++at) {
      const Pairs first = wide_product(a[at], 0xD2511F53), second = wide_product(c[at], 0xCD9E8D57);
      a[at] = (second >> 32) ^ b[at] ^ first_key, b[at] = second;
      c[at] = (first >> 32) ^ d[at] ^ second_key, d[at] = first;
    }
  }
  std::array<uint64_t, 2 * kBlocks> bits;
  UNROLL for (int at = 0; at < kVectors; ++at) {
    const Pairs ab = (a[at] & 0xffffffff) | (b[at] << 32), cd = (c[at] & 0xffffffff) | (d[at] << 32);
    std::memcpy(&bits[at * kPairs], &ab, sizeof ab), std::memcpy(&bits[kBlocks + at * kPairs], &cd, sizeof cd);
  }
  return bits;
}

// Floats in [0, 1), or int64s in [0, below).
struct Random : Call {
  Result result;
  std::optional<Expression> below;

  Random(const Fields& fields, Scope& scope) : result(fields, scope) {
    if (result.dtype == RECEXPORT_INT64) below.emplace(fields["below"], scope);
    else fields.require(result.dtype == RECEXPORT_FLOAT32 || result.dtype == RECEXPORT_FLOAT64, "draws another type");
  }

  void run(Frame& frame) const override {
    const int64_t limit = below ? (*below)(frame) : 1;
    if (limit <= 0) bad_shapes("it draws an integer from an empty range");
    const Tensor& out = frame.define(result.value, result.like(frame));
    if (below) fill<int64_t>(out, [&](uint64_t bits) { return int64_t(__uint128_t(bits) * uint64_t(limit) >> 64); });
    else if (out.dtype == RECEXPORT_FLOAT32) fill<float>(out, [](uint32_t bits) { return int(bits >> 8) * 0x1p-24f; });
    else fill<double>(out, [](uint64_t bits) { return (bits >> 11) * 0x1p-53; });
  }

  template <class T, class FromBits>
  static void fill(const Tensor& out, FromBits from_bits) {
    const auto [key, call] = next_draw();
    T* const to = static_cast<T*>(out.data);
    std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t> bits[16 * kBlocks / sizeof(T)];
    constexpr int64_t kAtOnce = std::size(bits);
    for (int64_t start = 0, count = elements(out); start < count; start += kAtOnce) {
      std::memcpy(bits, philox(key, start / kAtOnce * kBlocks, call).data(), sizeof bits);
      std::transform(bits, bits + std::min(kAtOnce, count - start), to + start, from_bits);
    }
  }
};

}  // namespace
}  // namespace recexport
