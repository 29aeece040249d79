// Elementary functions of a vector, to a few units in the last place. NaN goes through each, as in torch.
#pragma once

#include <cmath>

#include "vector.h"

namespace recexport {
namespace {

ALWAYS_INLINE Floats maximum(Floats a, Floats b) { return select((a > b) | (a != a), a, b); }
ALWAYS_INLINE Floats minimum(Floats a, Floats b) { return select((a < b) | (a != a), a, b); }
ALWAYS_INLINE Floats relu(Floats x) { return select(x < 0.f, Floats{}, x); }
ALWAYS_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7fffffff); }
ALWAYS_INLINE Floats with_sign_of(Floats x, Floats sign) { return Floats(Ints(x) | (Ints(sign) & INT32_MIN)); }
// To the nearest integer, for magnitudes under 2^22: the sum has no bits left for a fraction.
ALWAYS_INLINE Floats nearest(Floats x) { return (x + 12582912.f) - 12582912.f; }

template <class... Rest>
ALWAYS_INLINE Floats polynomial(Floats x, float lowest, Rest... higher) {
  if constexpr (sizeof...(higher) == 0) return splat(lowest);
  else return lowest + x * polynomial(x, higher...);
}

// e^x = 2^n * e^r, with |r| <= ln(2) / 2.
ALWAYS_INLINE Floats exponential(Floats x) {
  // Masked scores come here in bulk, and arithmetic that underflows is slow.
  const Ints vanishes = x < -104.f;
  const Floats bounded = select(vanishes | (x != x), Floats{}, select(x > 89.f, splat(89.f), x));
  const Floats n = nearest(bounded * 1.44269504f), r = (bounded - n * 0.693359375f) + n * 2.12194440e-4f;
  const Floats series = polynomial(r, 1.f, 1.f, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
  // In two factors, so that neither leaves the range of exponents.
  const Ints whole = __builtin_convertvector(n, Ints), half = whole >> 1;
  const Floats result = series * Floats((half + 127) << 23) * Floats((whole - half + 127) << 23);
  return select(vanishes, Floats{}, select(x != x, x, result));
}

ALWAYS_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exponential(-x)); }

ALWAYS_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats size = magnitude(x);
  const Floats series = size * polynomial(x * x, 1.f, -1 / 3.f, 2 / 15.f, -17 / 315.f, 62 / 2835.f, -1382 / 155925.f);
  return with_sign_of(select(size < 0.35f, series, 1.f - 2.f / (exponential(2.f * size) + 1.f)), x);
}

// Abramowitz and Stegun, 7.1.26, and the Taylor series where that one cancels.
ALWAYS_INLINE Floats error_function(Floats x) {
  const Floats size = magnitude(x), t = 1.f / (1.f + 0.3275911f * size);
  const Floats tail = t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const Floats series =
      1.12837917f * size * polynomial(x * x, 1.f, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f, -1 / 1320.f);
  return with_sign_of(select(size < 0.5f, series, 1.f - tail * exponential(-x * x)), x);
}

template <class Function>
ALWAYS_INLINE Floats each_lane(Floats x, Function function) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = function(x[lane]);
  return x;
}

}  // namespace
}  // namespace recexport
