// Uniform random numbers, from which a plan computes every other distribution.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "seeds.h"
#include "strided.h"

namespace recexport {
namespace {

using std::uint32_t, std::uint64_t;

constexpr int kBlocks = 16;  // made at once, so that the compiler vectorizes across them

// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3") gives 128 bits for each key and counter.
// These are the blocks of the counters from (low, high) on, where `low` is a multiple of kBlocks.
std::array<uint32_t, 4 * kBlocks> philox(uint64_t key, uint64_t low, uint64_t high) {
  std::array<uint32_t, 4 * kBlocks> words;
  for (int block = 0; block < kBlocks; ++block) {
    uint32_t a = uint32_t(low) + block, b = uint32_t(low >> 32), c = uint32_t(high), d = uint32_t(high >> 32);
    uint32_t first_key = uint32_t(key), second_key = uint32_t(key >> 32);
    for (int round = 0; round < 10; ++round, first_key += 0x9E3779B9, second_key += 0xBB67AE85) {
      const uint64_t first = uint64_t(0xD2511F53) * a, second = uint64_t(0xCD9E8D57) * c;
      a = uint32_t(second >> 32) ^ b ^ first_key, b = uint32_t(second);
      c = uint32_t(first >> 32) ^ d ^ second_key, d = uint32_t(first);
    }
    words[block] = a, words[kBlocks + block] = b, words[2 * kBlocks + block] = c, words[3 * kBlocks + block] = d;
  }
  return words;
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
