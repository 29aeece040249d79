// The matrix product's inner kernel, which keeps a block of the result in registers.
#pragma once

#include "elementary.h"

namespace recexport {
namespace {

constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;
constexpr int kPanelWidth = kPanelVectors * kLanes;

// An arithmetic multiplies 32-bit words, each of which holds `kPacked` neighbours along the inner dimension.
struct Fp32 {
  using Sum = Floats;
  static constexpr int kPacked = 1;
  static ALWAYS_INLINE Sum add(Sum sum, Floats a, Floats b) { return sum + a * b; }
};

struct Bf16 {
  using Sum = Floats;
  static constexpr int kPacked = 2;
  static ALWAYS_INLINE Sum add(Sum sum, Floats a, Floats b) {
    const Words x = Words(a), y = Words(b);
    return sum + Floats(x << 16) * Floats(y << 16) + Floats(x & 0xffff0000) * Floats(y & 0xffff0000);
  }
};

// Unsigned bytes on the left, signed ones on the right.
struct Int8 {
  using Sum = Ints;
  static constexpr int kPacked = 4;
  static ALWAYS_INLINE Sum add(Sum sum, Floats a, Floats b) {
    UNROLL
    for (int bit = 0; bit < 32; bit += 8) sum += Ints(Words(a) >> bit & 255) * (Ints(Words(b) << (24 - bit)) >> 24);
    return sum;
  }
};

#if RECEXPORT_AVX512
// Only some CPUs with AVX-512 have these instructions. Unlike an intrinsic, asm does not let the compiler use them
// elsewhere.
struct Avx512Bf16 : Bf16 {
  static ALWAYS_INLINE Sum add(Sum sum, Floats a, Floats b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

struct Avx512Vnni : Int8 {
  static ALWAYS_INLINE Sum add(Sum sum, Floats a, Floats b) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#endif

// The right operand: `depth` rows of whole vectors, `stride` words apart.
struct Panel {
  const float* words;
  int64_t stride, depth;
  int64_t following = 0;  // words after these that will be multiplied next
};

// `finish(row, vector, sum)` gets each vector of rows[first...] x panel. The rows are read from `start` on.
template <class Math, int Rows, int Vectors, class Finish>
ALWAYS_INLINE void multiply_block(const float* const* rows, int64_t first, int64_t start, Panel panel,
                                  const Finish& finish) {
  typename Math::Sum sums[Rows][Vectors] = {};
  const float* left[Rows];
  UNROLL
  for (int r = 0; r < Rows; ++r) left[r] = rows[first + r] + start;
  const float* right = panel.words;
  // Each block of rows fetches its share of the next panel, a cache line for each step.
  const int64_t share = first / Rows * panel.depth * 16;
  const bool fetches = Rows >= 6 && share < panel.following;
  auto ahead = reinterpret_cast<std::uintptr_t>(right) + (fetches ? 4 * (panel.depth * panel.stride + share) : 0);
  for (int64_t k = 0; k < panel.depth; ++k, right += panel.stride, ahead += 64) {
    if (Rows >= 6) __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    Floats b[Vectors];
    UNROLL
    for (int v = 0; v < Vectors; ++v) b[v] = load(right + v * kLanes);
    UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats a = Floats(read<std::uint32_t>(left[r] + k) + Words{});
      UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = Math::add(sums[r][v], a, b[v]);
    }
  }
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int v = 0; v < Vectors; ++v) finish(first + r, v, sums[r][v]);
  }
}

template <class Math, int Vectors, class Finish>
__attribute__((noinline)) void multiply_rows(const float* const* rows, int64_t count, int64_t start, Panel panel,
                                             const Finish finish) {
  constexpr int kRows = Vectors == kPanelVectors ? 6 : 8;
  int64_t row = 0;
  // Two blocks of four keep the multipliers busier than one of six and one of two.
  for (; count - row >= kRows && (kRows == 8 || count - row != 8); row += kRows) {
    multiply_block<Math, kRows, Vectors>(rows, row, start, panel, finish);
  }
  for (; count - row >= 4; row += 4) multiply_block<Math, 4, Vectors>(rows, row, start, panel, finish);
  if (count - row >= 2) multiply_block<Math, 2, Vectors>(rows, row, start, panel, finish), row += 2;
  if (count > row) multiply_block<Math, 1, Vectors>(rows, row, start, panel, finish);
}

template <class Math, int Most = kPanelVectors, class Finish>
ALWAYS_INLINE void multiply(const float* const* rows, int64_t count, int64_t start, Panel panel, int vectors,
                            const Finish& finish) {
  if (vectors == Most) return multiply_rows<Math, Most>(rows, count, start, panel, finish);
  if constexpr (Most > 1) multiply<Math, Most - 1>(rows, count, start, panel, vectors, finish);
}

ALWAYS_INLINE float dot(const float* a, const float* b, int64_t count) {
  Floats even{}, odd{};
  int64_t at = 0;
  for (; at + 2 * kLanes <= count; at += 2 * kLanes) {
    even += load(a + at) * load(b + at), odd += load(a + at + kLanes) * load(b + at + kLanes);
  }
  for (; at < count; at += kLanes) even += load(a + at, lanes_at(at, count)) * load(b + at, lanes_at(at, count));
  return sum_of(even + odd);
}

}  // namespace
}  // namespace recexport
