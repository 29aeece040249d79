// The matrix product's inner kernel, which keeps a block of the result in registers.
#pragma once

#include <array>

#include "elementary.h"

namespace recexport {
namespace {

constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;
constexpr int kPanelWidth = kPanelVectors * kLanes;

// Each precision's struct multiplies 32-bit words, which hold `kPacked` neighbours along the inner dimension.
struct Fp32 {
  using Sum = Floats;
  static constexpr int kPacked = 1, kOffset = 0, kRows = 6;
  static ALWAYS_INLINE Sum add(Sum sum, Floats a, Floats b) { return sum + a * b; }
};

struct Bf16 {
  using Sum = Floats;
  static constexpr int kPacked = 2, kOffset = 0, kRows = 6;
  static ALWAYS_INLINE Sum add(Sum sum, Floats a, Floats b) {
    const Words x = Words(a), y = Words(b);
    return sum + Floats(x << 16) * Floats(y << 16) + Floats(x & 0xffff0000) * Floats(y & 0xffff0000);
  }
};

// Rows and columns are scaled so that no sum can overflow.
struct Int16 {
  using Sum = Ints;
  static constexpr int kPacked = 2, kOffset = 0, kRows = 6;
  static ALWAYS_INLINE Sum add(Sum sum, Floats a, Floats b) {
#if RECEXPORT_AVX512
    sum += Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
    asm("" : "+v"(sum));  // or GCC regroups the sums, and spills them
    return sum;
#elif defined(__AVX2__)
    sum += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
    asm("" : "+x"(sum));
    return sum;
#else
    return sum + (Ints(Words(a) << 16) >> 16) * (Ints(Words(b) << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
  }
};

// Bytes from -127 to 127, those on the left with `kOffset` added.
struct Int8 {
  using Sum = Ints;
  static constexpr int kPacked = 4, kOffset = 0, kRows = 4;
  // x86 multiplies unsigned bytes by signed ones. With the left's sign moved to the right, no pair of them saturates.
  static ALWAYS_INLINE Sum add(Sum sum, Floats a, Floats b) {
#if RECEXPORT_AVX512
    const __m512i x = __m512i(a), y = _mm512_mask_sub_epi8(__m512i(b), _mm512_movepi8_mask(x), __m512i{}, __m512i(b));
    return sum + Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(_mm512_abs_epi8(x), y), _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(a)), _mm256_sign_epi8(__m256i(b), __m256i(a)));
    sum += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    asm("" : "+x"(sum));
    return sum;
#else
    UNROLL
    for (int bit = 24; bit >= 0; bit -= 8) sum += (Ints(Words(a) << bit) >> 24) * (Ints(Words(b) << bit) >> 24);
    return sum;
#endif
  }
};

// The same where no byte on the left is negative, which saves x86 half of the work.
template <int Offset>
struct PositiveInt8 : Int8 {
  static constexpr int kOffset = Offset;
#if RECEXPORT_AVX512
  static ALWAYS_INLINE Sum add(Sum sum, Floats a, Floats b) {
    return sum + Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(a), __m512i(b)), _mm512_set1_epi16(1)));
  }
#elif defined(__AVX2__)
  static ALWAYS_INLINE Sum add(Sum sum, Floats a, Floats b) {
    sum += Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(a), __m256i(b)), _mm256_set1_epi16(1)));
    asm("" : "+x"(sum));
    return sum;
  }
#endif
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

struct Avx512Int16 : Int16 {
  static ALWAYS_INLINE Sum add(Sum sum, Floats a, Floats b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

struct Avx512Vnni : Int8 {
  static constexpr int kOffset = 128, kRows = 6;
  static ALWAYS_INLINE Sum add(Sum sum, Floats a, Floats b) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#endif

template <class Math>
constexpr bool kIsInteger = std::is_same_v<typename Math::Sum, Ints>;

// The right operand: `depth` rows of whole vectors, `stride` words apart.
struct Panel {
  const float* words;
  int64_t stride, depth;
  int64_t following = 0;  // words after these that will be multiplied next
  int64_t apart = 0;      // words to the panel beside it, for a block that is wider than one
};

// The left operand, as an address for each of its rows. They are read from `start` on.
struct ByRows {
  const float* const* rows;
  int64_t start = 0;

  template <int Rows>
  ALWAYS_INLINE auto block(int64_t first) const {
    std::array<const float*, Rows> own;
    UNROLL
    for (int r = 0; r < Rows; ++r) own[r] = rows[first + r] + start;
    return [own](int r, int64_t k) __attribute__((always_inline)) { return own[r] + k; };
  }
};

// The left operand, as an address for each of its columns.
struct ByColumns {
  const float* const* columns;
  int64_t start = 0;

  template <int Rows>
  ALWAYS_INLINE auto block(int64_t first) const {
    return [columns = columns, skipped = start + first](int r, int64_t k) { return columns[k] + skipped + r; };
  }
};

struct FromZero {};

// `finish(row, vector, sum)` gets each vector of left[first...] x panel. Given `start(row, vector)`, each sum starts
// from that and takes its terms in order, so that it rounds alike in a block of any size.
template <class Math, int Rows, int Vectors, class Left, class Finish, class Start = FromZero>
ALWAYS_INLINE void multiply_block(Left whole, int64_t first, Panel panel, const Finish& finish,
                                  const Start& start = {}) {
  constexpr bool kIsOrdered = !std::is_same_v<Start, FromZero>;
  // Else a small block keeps several sets of sums, or each addition would wait for the one before.
  constexpr int kSets = kIsOrdered ? 1 : Rows * Vectors <= 2 ? 4 : Rows * Vectors <= 4 ? 2 : 1;
  typename Math::Sum sums[kSets][Rows][Vectors] = {};
  if constexpr (kIsOrdered) {
    UNROLL
    for (int at = 0; at < Rows * Vectors; ++at)
      sums[0][at / Vectors][at % Vectors] = start(first + at / Vectors, at % Vectors);
  }
  const auto left = whole.template block<Rows>(first);
  const float* right = panel.words;
  // Each block of rows fetches its share of the next panel, a cache line for each step.
  const int64_t share = first / Rows * panel.depth * 16;
  constexpr bool kMayFetch = Rows >= (kIsOrdered ? 3 : 6);
  const bool fetches = kMayFetch && share < panel.following;
  auto ahead = reinterpret_cast<std::uintptr_t>(right) + (fetches ? 4 * (panel.depth * panel.stride + share) : 0);
  const auto step = [&](int set, int64_t k) __attribute__((always_inline)) {
    Floats b[Vectors];
    UNROLL
    for (int v = 0; v < Vectors; ++v) b[v] = load(right + v / kPanelVectors * panel.apart + v % kPanelVectors * kLanes);
    UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats a = Math::kPacked == 1 ? splat(*left(r, k)) : Floats(read<std::uint32_t>(left(r, k)) + Words{});
      UNROLL
      for (int v = 0; v < Vectors; ++v) sums[set][r][v] = Math::add(sums[set][r][v], a, b[v]);
    }
    right += panel.stride;
  };
  int64_t k = 0;
  if constexpr (kSets > 1) {
    for (; k + kSets <= panel.depth; k += kSets) {
      UNROLL
      for (int set = 0; set < kSets; ++set) step(set, k + set);
    }
  }
  for (; k < panel.depth; ++k, ahead += 64) {
    if (kMayFetch) __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    step(0, k);
  }
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int v = 0; v < Vectors; ++v) {
      UNROLL
      for (int set = 1; set < kSets; ++set) sums[0][r][v] += sums[set][r][v];
      finish(first + r, v, sums[0][r][v]);
    }
  }
}

template <class Math, int Vectors, class Left, class Finish, class Start>
__attribute__((noinline)) void multiply_rows(Left left, int64_t count, Panel panel, const Finish finish,
                                             const Start start) {
  constexpr int kRows = Vectors == kPanelVectors ? Math::kRows : 8;
  int64_t row = 0;
  const auto block = [&](auto rows) __attribute__((always_inline)) {
    multiply_block<Math, rows(), Vectors>(left, row, panel, finish, start), row += rows();
  };
  // Two blocks of four keep the multipliers busier than one of six and one of two. Ordered sums take as long for one
  // row as for four, so they have blocks of three and five too.
  constexpr bool kIsOrdered = !std::is_same_v<Start, FromZero>;
  const auto is_awkward = [](int64_t left_over) { return left_over == 8 || (kIsOrdered && left_over == 7); };
  while (kRows > 4 && count - row >= kRows && (kRows == 8 || !is_awkward(count - row))) {
    block(std::integral_constant<int, kRows>());
  }
  if constexpr (kIsOrdered) {
    if (count - row == 5) block(std::integral_constant<int, 5>());
  }
  while (count - row >= 4) block(std::integral_constant<int, 4>());
  if constexpr (kIsOrdered) {
    if (count - row == 3) block(std::integral_constant<int, 3>());
  }
  if (count - row >= 2) block(std::integral_constant<int, 2>());
  if (count > row) block(std::integral_constant<int, 1>());
}

template <class Math, int Most = kPanelVectors, class Left, class Finish, class Start = FromZero>
ALWAYS_INLINE void multiply(Left left, int64_t count, Panel panel, int vectors, const Finish& finish,
                            const Start& start = {}) {
  if (vectors == Most) return multiply_rows<Math, Most>(left, count, panel, finish, start);
  if constexpr (Most > 1) multiply<Math, Most - 1>(left, count, panel, vectors, finish, start);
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
