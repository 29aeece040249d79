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
    if (kind == sum) run(tile, 0.f, [](Floats total, Floats x, Floats y) { return multiply_add(x, y, total); });
    else if (kind == amax) run(tile, -INFINITY, [](Floats most, Floats x, Floats y) { return maximum(most, x * y); });
    else run(tile, INFINITY, [](Floats least, Floats x, Floats y) { return minimum(least, x * y); });
  }

 private:
  // How a vector's lanes lie in an operand.
  enum Lanes { dense, repeated, strided };

  template <Lanes How>
  ALWAYS_INLINE static Floats lanes_of(const float* from, int64_t stride, int count) {
    return How == dense ? load(from, count) : How == repeated ? splat(*from) : load_strided(from, stride, count);
  }

  // Calls `use` with the two operands' `Lanes` as types.
  template <class Use>
  static void with_lanes(int64_t of_a, int64_t of_b, Use use) {
    const std::integral_constant<Lanes, dense> whole;
    const std::integral_constant<Lanes, repeated> one;
    const std::integral_constant<Lanes, strided> any;
    if (of_a == 1 && of_b == 1) use(whole, whole);
    else if (of_a == 1 && of_b == 0) use(whole, one);
    else if (of_a == 0 && of_b == 1) use(one, whole);
    else use(any, any);
  }

  template <class Combine>
  void run(const Tile& tile, float neutral, Combine combine) const {
    const int rank = int(shape.size());
    const int64_t count = last_loop(tile, shape);
    if (a_stride <= 1 && b_stride <= 1 && length >= kLanes / 2) {
      return with_lanes(a_stride, b_stride, [&](auto of_a, auto of_b) {
        walk<3>(tile, shape, rank - 1, {&a, &b, &out}, [&](auto at) {
          for (int64_t i = 0; i < count; i += 4) along<of_a(), of_b()>(at, i, count, neutral, combine);
        });
      });
    }
    with_lanes(a.inner(), b.inner(), [&](auto of_a, auto of_b) {
      walk<3>(tile, shape, rank - 1, {&a, &b, &out}, [&](auto at) {
        int64_t i = 0;
        for (; i + 4 * kLanes <= count; i += 4 * kLanes) across<4, of_a(), of_b()>(at, i, kLanes, neutral, combine);
        for (; i + 2 * kLanes <= count; i += 2 * kLanes) across<2, of_a(), of_b()>(at, i, kLanes, neutral, combine);
        for (; i < count; i += kLanes) across<1, of_a(), of_b()>(at, i, lanes_at(i, count), neutral, combine);
      });
    });
  }

  // Lanes are neighbouring terms. Four results go together, and share the combining of lanes.
  template <Lanes A, Lanes B, class Combine>
  ALWAYS_INLINE void along(const std::array<float*, 3>& at, int64_t first, int64_t count, float neutral,
                           Combine combine) const {
    const float *x[4], *y[4];
    Floats totals[4];
    UNROLL
    for (int r = 0; r < 4; ++r) {
      const int64_t i = std::min(first + r, count - 1);
      x[r] = at[0] + i * a.inner(), y[r] = at[1] + i * b.inner(), totals[r] = splat(neutral);
    }
    for_each_vector(length, [&](int64_t k, int lanes) __attribute__((always_inline)) {
      UNROLL
      for (int r = 0; r < 4; ++r) {
        Floats u = lanes_of<A>(x[r] + (A == dense ? k : k * a_stride), a_stride, lanes),
               v = lanes_of<B>(y[r] + (B == dense ? k : k * b_stride), b_stride, lanes);
        if (lanes < kLanes) {
          u = select(lane_numbers() < lanes, u, splat(neutral)), v = select(lane_numbers() < lanes, v, splat(1.f));
        }
        totals[r] = combine(totals[r], u, v);
      }
    });
    const auto both = [&](Floats u, Floats v) { return combine(u, v, splat(1.f)); };
    store_strided(at[2] + first * out.inner(), out.inner(), fold_four(totals, both) * factor,
                  int(std::min<int64_t>(4, count - first)));
  }

  // Lanes are neighbouring results.
  template <int Vectors, Lanes A, Lanes B, class Combine>
  ALWAYS_INLINE void across(const std::array<float*, 3>& at, int64_t first, int lanes, float neutral,
                            Combine combine) const {
    const int64_t a_step = A == strided ? a.inner() : A == dense, b_step = B == strided ? b.inner() : B == dense;
    const float *x = at[0] + first * a_step, *y = at[1] + first * b_step;
    Floats totals[Vectors];
    UNROLL
    for (int v = 0; v < Vectors; ++v) totals[v] = splat(neutral);
    for (int64_t k = 0; k < length; ++k, x += a_stride, y += b_stride) {
      UNROLL
      for (int v = 0; v < Vectors; ++v) {
        totals[v] = combine(totals[v], lanes_of<A>(x + v * kLanes * a_step, a_step, lanes),
                            lanes_of<B>(y + v * kLanes * b_step, b_step, lanes));
      }
    }
    UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store_strided(at[2] + (first + v * kLanes) * out.inner(), out.inner(), totals[v] * factor, lanes);
    }
  }
};

// A `safe` one is as in attention, where a row that is all masked gives zeros rather than NaN.
ALWAYS_INLINE void softmax_of(const float* from, float* to, int64_t length, bool is_safe) {
  const auto scores = [&](int64_t at, int lanes) {
    return lanes == kLanes ? load(from + at) : select(lane_numbers() < lanes, load(from + at, lanes), splat(-INFINITY));
  };
  Floats most = splat(-INFINITY), total{};
  for_each_vector(length, [&](int64_t at, int lanes) { most = larger(scores(at, lanes), most); });
  const float peak = fold(most, [](Floats x, Floats y) { return larger(x, y); });
  const bool is_empty = is_safe && peak == -INFINITY;
  for_each_vector(length, [&](int64_t at, int lanes) {
    const Floats weights = bounded_exponential(scores(at, lanes) - (is_empty ? 0.f : peak));
    store(to + at, weights, lanes), total += weights;
  });
  const float sum = sum_of(total), scale = is_empty ? sum : 1.f / sum;
  for_each_vector(length, [&](int64_t at, int lanes) { store(to + at, load(to + at, lanes) * scale, lanes); });
}

struct Softmax : Step {
  bool is_safe;
  int64_t length;
  Loops shape;
  View in, out;

  Softmax(const Fields& fields, const StepScope& scope)
      : is_safe(fields["is_safe"].flag()), length(fields["length"].number(1)), shape(loops_from(fields["shape"])),
        in(fields["source"], scope, Access::read, shape, {{length}}),
        out(fields["out"], scope, Access::write, shape, {{length}}) {}

  void run(const Tile& tile) const override {
    walk<2>(tile, shape, int(shape.size()), {&in, &out}, [&](auto at) { softmax_of(at[0], at[1], length, is_safe); });
  }
};

struct LayerNorm : Step {
  int64_t length;
  float epsilon;
  Loops shape;
  View in, weight, bias, out;

  LayerNorm(const Fields& fields, const StepScope& scope)
      : length(fields["length"].number(1)), epsilon(fields["epsilon"].real()), shape(loops_from(fields["shape"])),
        in(fields["source"], scope, Access::read, shape, {{length}}),
        weight(fields["weight"], scope, Access::read, shape, {{length}}),
        bias(fields["bias"], scope, Access::read, shape, {{length}}),
        out(fields["out"], scope, Access::write, shape, {{length}}) {}

  // Four rows go together, since each sum of one row would wait for the one before.
  void run(const Tile& tile) const override {
    std::array<float*, 4> rows[4];
    int count = 0;
    walk<4>(tile, shape, int(shape.size()), {&in, &weight, &bias, &out}, [&](auto at) {
      if (rows[count++] = at; count == 4) normalise(rows, std::exchange(count, 0));
    });
    std::fill(rows + count, rows + 4, rows[0]);
    if (count) normalise(rows, count);
  }

 private:
  __attribute__((noinline)) void normalise(const std::array<float*, 4>* rows, int count) const {
    const int64_t size = length;
    Floats sums[4] = {}, squares[4] = {};
    for_each_vector(size, [&](int64_t at, int lanes) {
      UNROLL
      for (int r = 0; r < 4; ++r) sums[r] += load(rows[r][0] + at, lanes);
    });
    const Floats means = four_sums(sums) / float(size);
    for_each_vector(size, [&](int64_t at, int lanes) {
      UNROLL
      for (int r = 0; r < 4; ++r) {
        Floats centred = load(rows[r][0] + at, lanes) - means[r];
        if (lanes < kLanes) centred = select(lane_numbers() < lanes, centred, Floats{});
        squares[r] += centred * centred;
      }
    });
    const Floats scales = 1.f / square_root(four_sums(squares) / float(size) + epsilon);
    for (int r = 0; r < count; ++r) {
      const std::array<float*, 4> own = rows[r];
      const float mean = means[r], scale = scales[r];
      for_each_vector(size, [&](int64_t at, int lanes) {
        const Floats scaled = (load(own[0] + at, lanes) - mean) * scale;
        store(own[3] + at, scaled * load(own[1] + at, lanes) + load(own[2] + at, lanes), lanes);
      });
    }
  }
};

// The k largest along a dimension, in falling order, as in k-max pooling. Lanes are neighbouring results.
struct Largest : Step {
  static constexpr int64_t kMost = 64;
  int64_t length, k, source_stride, out_stride;
  Loops shape;
  View in, out;

  Largest(const Fields& fields, const StepScope& scope)
      : length(fields["length"].number(1, kMostElements)), k(fields["k"].number(1, std::min(length, kMost))),
        source_stride(fields["source_stride"].number()), out_stride(fields["out_stride"].number()),
        shape(loops_from(fields["shape"])), in(fields["source"], scope, Access::read, shape, {{length, source_stride}}),
        out(fields["out"], scope, Access::write, shape, {{k, out_stride}}) {}

  void run(const Tile& tile) const override {
    const int64_t count = last_loop(tile, shape);
    // These integers are in the order of their floats, with NaN as the largest. It is its own inverse.
    const auto ordered = [](Ints bits) { return bits ^ Ints(Words(bits >> 31) >> 1); };
    walk<2>(tile, shape, int(shape.size()) - 1, {&in, &out}, [&](auto at) {
      for_each_vector(count, [&](int64_t first, int lanes) {
        Ints best[kMost];
        for (int64_t step = 0; step < length; ++step) {
          const Floats values = load_strided(at[0] + step * source_stride + first * in.inner(), in.inner(), lanes);
          Ints next = ordered(Ints(select(values != values, splat(NAN), values)));
          for (int64_t place = 0; place < std::min(step, k); ++place) {
            const Ints held = best[place];
            best[place] = held > next ? held : next, next = held > next ? next : held;
          }
          if (step < k) best[step] = next;
        }
        for (int64_t place = 0; place < k; ++place) {
          store_strided(at[1] + place * out_stride + first * out.inner(), out.inner(), Floats(ordered(best[place])),
                        lanes);
        }
      });
    });
  }
};

}  // namespace
}  // namespace recexport
