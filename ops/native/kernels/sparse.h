// The product's kernel for rows that are mostly zeros, as a ReLU leaves them. It skips the zeros.
//
// Each multiplication then loads its own weights, which is as quick as the multiplier only from the nearest cache. So
// all rows pass over one small strip of the weights before the next.
#pragma once

#include "gemm.h"
#include "tensor.h"

namespace recexport {
namespace {

constexpr int kSparseVectors = 8;
constexpr int64_t kSparseWidth = kSparseVectors * kLanes, kSparseDepth = kLanes == 16 ? 48 : 88;

// The lanes of four or eight that a mask keeps, first to last.
struct KeptLanes {
  std::uint8_t lanes[256][8] = {};

  constexpr KeptLanes() {
    for (int mask = 0; mask < 256; ++mask) {
      for (int lane = 0, count = 0; lane < 8; ++lane) {
        if (mask >> lane & 1) lanes[mask][count++] = std::uint8_t(lane);
      }
    }
  }
};

// Which of the values from `start` on are not zero, in each row.
struct Nonzeros {
  static constexpr int64_t kPitch = kSparseDepth + 16;
  const float* const* rows;
  int64_t count, start;
  std::uint8_t* places;  // for each row, how many there are, and then each

  Nonzeros(const float* const* rows, int64_t count, int64_t start, int64_t depth)
      : rows(rows), count(count), start(start) {
    static constexpr KeptLanes kept;
    static thread_local Reusable<std::uint8_t> memory;
    places = memory.with_room_for(count * kPitch);
    for (int64_t row = 0; row < count; ++row) {
      const float* const from = rows[row] + start;
      std::uint8_t *const first = places + row * kPitch + 1, *to = first;
      for_each_vector(depth, [&](int64_t at, int lanes) {
        const unsigned bits = bits_of(load(from + at, lanes) != 0.f);
        for (int half = 0; half < kLanes; half += 8) {
          const std::uint64_t eight =
              read<std::uint64_t>(kept.lanes[bits >> half & 255]) + (at + half) * 0x0101010101010101;
          std::memcpy(to, &eight, 8), to += __builtin_popcount(bits >> half & 255);
        }
      });
      first[-1] = std::uint8_t(to - first);
    }
  }
};

// A strip is some panels, `apart` floats from each other. A row's sums start as `initial(row, column)`, and end at
// `result(row)`, at no less than `floor`. `next` is the strip that will follow.
template <class Initial, class Result>
__attribute__((noinline)) void multiply_nonzeros(const Nonzeros& left, const float* strip, int64_t apart,
                                                 const float* next, const Initial initial, const Result result,
                                                 Floats floor) {
  constexpr int kPanels = kSparseVectors / kPanelVectors;
  constexpr int64_t kLines = kSparseDepth * kPanelWidth / 16;
  const int64_t lines_for_each = left.count < 12 ? 0 : ceil_div(kLines, left.count);
  for (int64_t row = 0; row < left.count; ++row) {
    for (int64_t line = row * lines_for_each; line < (row + 1) * lines_for_each; ++line) {
      for (int panel = 0; panel < kPanels; ++panel) {
        __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(next) + 4 * (panel * apart + line * 16)), 0, 2);
      }
    }
    Floats sums[kSparseVectors];
    UNROLL
    for (int v = 0; v < kSparseVectors; ++v) sums[v] = initial(row, v * kLanes);
    const float* const values = left.rows[row] + left.start;
    const std::uint8_t* place = left.places + row * Nonzeros::kPitch + 1;
    for (const std::uint8_t* const end = place + place[-1]; place < end; ++place) {
      const Floats a = splat(values[*place]);
      const float* const right = strip + *place * kPanelWidth;
      UNROLL
      for (int v = 0; v < kSparseVectors; ++v)
        sums[v] += a * load(right + v / kPanelVectors * apart + v % kPanelVectors * kLanes);
    }
    float* const to = result(row);
    UNROLL
    for (int v = 0; v < kSparseVectors; ++v) store(to + v * kLanes, larger(floor, sums[v]));
  }
}

}  // namespace
}  // namespace recexport
