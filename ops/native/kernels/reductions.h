// Steps that combine values along one of a sample's dimensions.
#pragma once

#include "elementary.h"
#include "step.h"

namespace recexport {
namespace {

// The sum, maximum or minimum of a * b, times a factor. The product is never stored.
struct Reduce : Step {
  enum Kind { sum, amax, amin } kind;
  float factor;
  int64_t length, a_stride, b_stride;  // of the dimension that is reduced
  Loops shape;                         // of those that are kept
  View a, b, out;

  Reduce(const Fields& fields, const StepScope& scope)
      : kind(Kind(fields["kind"].choice({"sum", "amax", "amin"}))), factor(fields["factor"].real()),
        length(fields["length"].number(1, kMostElements)), a_stride(fields["a_stride"].number()),
        b_stride(fields["b_stride"].number()), shape(loops_from(fields["shape"])),
        a(fields["a"], scope, Access::read, shape, {{length, a_stride}}),
        b(fields["b"], scope, Access::read, shape, {{length, b_stride}}),
        out(fields["out"], scope, Access::write, shape) {}

  void run(const Tile& tile) const override {
    if (kind == sum) run(tile, 0.f, [](Floats x, Floats y) { return x + y; });
    else if (kind == amax) run(tile, -INFINITY, [](Floats x, Floats y) { return maximum(x, y); });
    else run(tile, INFINITY, [](Floats x, Floats y) { return minimum(x, y); });
  }

 private:
  template <class Combine>
  void run(const Tile& tile, float neutral, Combine combine) const {
    const int rank = int(shape.size());
    if (a_stride <= 1 && b_stride <= 1 && length >= kLanes / 2) {
      return walk<3>(tile, shape, rank, {&a, &b, &out}, [&](auto at) {
        Floats total = splat(neutral);
        for (int64_t i = 0; i < length; i += kLanes) {
          const int lanes = lanes_at(i, length);
          const Floats term =
              load_strided(at[0] + i * a_stride, a_stride, lanes) * load_strided(at[1] + i * b_stride, b_stride, lanes);
          total = combine(total, select(lane_numbers() < lanes, term, splat(neutral)));
        }
        *at[2] = fold(total, combine) * factor;
      });
    }
    const int64_t count = rank == 1 ? shape[0] * tile.rows : shape.back();
    walk<3>(tile, shape, rank - 1, {&a, &b, &out}, [&](auto at) {
      int64_t i = 0;
      for (; i + 4 * kLanes <= count; i += 4 * kLanes) across<4>(at, i, kLanes, neutral, combine);
      for (; i < count; i += kLanes) across<1>(at, i, lanes_at(i, count), neutral, combine);
    });
  }

  // Lanes are neighbouring results.
  template <int Vectors, class Combine>
  ALWAYS_INLINE void across(const std::array<float*, 3>& at, int64_t first, int lanes, float neutral,
                            Combine combine) const {
    const int64_t a_step = a.inner(), b_step = b.inner();
    Floats totals[Vectors];
    UNROLL
    for (int v = 0; v < Vectors; ++v) totals[v] = splat(neutral);
    for (int64_t k = 0; k < length; ++k) {
      UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int64_t i = first + v * kLanes;
        totals[v] = combine(totals[v], load_strided(at[0] + k * a_stride + i * a_step, a_step, lanes) *
                                           load_strided(at[1] + k * b_stride + i * b_step, b_step, lanes));
      }
    }
    UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store_strided(at[2] + (first + v * kLanes) * out.inner(), out.inner(), totals[v] * factor, lanes);
    }
  }
};

struct Softmax : Step {
  bool is_safe;  // as in attention, where a row that is all masked gives zeros rather than NaN
  int64_t length;
  Loops shape;
  View in, out;

  Softmax(const Fields& fields, const StepScope& scope)
      : is_safe(fields["is_safe"].flag()), length(fields["length"].number(1)), shape(loops_from(fields["shape"])),
        in(fields["source"], scope, Access::read, shape, {{length}}),
        out(fields["out"], scope, Access::write, shape, {{length}}) {}

  void run(const Tile& tile) const override {
    walk<2>(tile, shape, int(shape.size()), {&in, &out}, [&](auto at) {
      const auto scores = [&](int64_t i) {
        const int lanes = lanes_at(i, length);
        return select(lane_numbers() < lanes, load(at[0] + i, lanes), splat(-INFINITY));
      };
      Floats most = splat(-INFINITY), total{};
      for (int64_t i = 0; i < length; i += kLanes) most = maximum(most, scores(i));
      const float peak = fold(most, [](Floats x, Floats y) { return maximum(x, y); });
      if (is_safe && peak == -INFINITY) return void(std::fill_n(at[1], length, 0.f));
      for (int64_t i = 0; i < length; i += kLanes) {
        const Floats weights = exponential(scores(i) - peak);
        store(at[1] + i, weights, lanes_at(i, length)), total += weights;
      }
      const float scale = 1.f / sum_of(total);
      for (int64_t i = 0; i < length; i += kLanes)
        store(at[1] + i, load(at[1] + i, lanes_at(i, length)) * scale, lanes_at(i, length));
    });
  }
};

}  // namespace
}  // namespace recexport
