// The step of `cdist`.
#pragma once

#include "elementary.h"
#include "step.h"

namespace recexport {
namespace {

// The distances from a vector of `a` to each of `count` vectors of `b`. Their differences are never stored.
struct Distances : Step {
  int64_t power, length, count, b_stride;
  Loops shape;
  View a, b, out;

  Distances(const Fields& fields, const StepScope& scope)
      : power(fields["power"].number(1, 2)), length(fields["length"].number(1, kMostElements)),
        count(fields["count"].number(1, kMostElements)), b_stride(fields["b_stride"].number()),
        shape(loops_from(fields["shape"])), a(fields["a"], scope, Access::read, shape, {{length}}),
        b(fields["b"], scope, Access::read, shape, {{count, b_stride}, {length}}),
        out(fields["out"], scope, Access::write, shape, {{count}}) {}

  void run(const Tile& tile) const override {
    // The same few vectors of b serve every row, while they are in cache.
    for (int64_t first = 0; first < count; first += kTogether) {
      walk<3>(tile, shape, int(shape.size()), {&a, &b, &out},
              [&](auto at) { power == 1 ? measure<1>(at, first) : measure<2>(at, first); });
    }
  }

 private:
  static constexpr int kTogether = 8;

  template <int Power>
  void measure(const std::array<float*, 3>& at, int64_t first) const {
    const float* others[kTogether];
    Floats totals[kTogether] = {};
    UNROLL
    for (int n = 0; n < kTogether; ++n) others[n] = at[1] + std::min(first + n, count - 1) * b_stride;
    for_each_vector(length, [&](int64_t i, int lanes) __attribute__((always_inline)) {
      const Floats own = load(at[0] + i, lanes);
      UNROLL
      for (int n = 0; n < kTogether; ++n) {
        const Floats apart = own - load(others[n] + i, lanes);
        totals[n] = Power == 1 ? totals[n] + magnitude(apart) : multiply_add(apart, apart, totals[n]);
      }
    });
    UNROLL
    for (int n = 0; n < kTogether; n += 4) {
      const Floats sums = four_sums(totals + n);
      const int lanes = int(std::min<int64_t>(4, count - first - n));
      if (lanes > 0) store(at[2] + first + n, Power == 1 ? sums : square_root(sums), lanes);
    }
  }
};

}  // namespace
}  // namespace recexport
