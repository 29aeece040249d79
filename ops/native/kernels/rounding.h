// Rounding to integers, and the divisions that round, on vectors of float32 or float64.
#pragma once

#include <limits>

#include "doubles.h"

namespace recexport {
namespace {

// To the nearest even integer: the sum has no bits left for a fraction.
template <class V>
ALWAYS_INLINE V rounded(V x) {
  constexpr auto kNoFraction = 1 / std::numeric_limits<std::decay_t<decltype(x[0])>>::epsilon();
  return magnitude(x) < kNoFraction ? with_sign_of((magnitude(x) + kNoFraction) - kNoFraction, x) : x;
}

template <class V>
ALWAYS_INLINE V rounded_down(V x) {
  return rounded(x) > x ? rounded(x) - 1 : rounded(x);
}

template <class V>
ALWAYS_INLINE V truncated(V x) {
  return with_sign_of(rounded_down(magnitude(x)), x);
}

#if defined(__AVX2__) && !RECEXPORT_AVX512
ALWAYS_INLINE Floats rounded(Floats x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
ALWAYS_INLINE Floats rounded_down(Floats x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
#endif

// `result`, but with a scalar `function` in the lanes that a quick form cannot take.
template <class Function, class... Vectors>
ALWAYS_INLINE Floats except_at(Ints lanes, Floats result, Function function, Vectors... operands) {
  for (unsigned rest = bits_of(lanes); rest; rest &= rest - 1) {
    const int lane = __builtin_ctz(rest);
    result[lane] = float(function(operands[lane]...));
  }
  return result;
}

// While the quotient has under 24 bits, float64 holds it and its product with y exactly.
ALWAYS_INLINE Floats truncated_remainder(Floats x, Floats y) {
  const Floats a = magnitude(x), b = magnitude(y);
  const Floats rest = in_float64([](Doubles a, Doubles b) { return a - rounded_down(a / b) * b; }, a, b);
  return except_at(~((a < b * 0x1p24f) & (b < INFINITY)), with_sign_of(rest, x), fmodf, x, y);
}

ALWAYS_INLINE Doubles truncated_remainder(Doubles x, Doubles y) {
  for (int lane = 0; lane < kPairs; ++lane) x[lane] = std::fmod(x[lane], y[lane]);
  return x;
}

// These two round as Python does.
template <class V>
ALWAYS_INLINE V floor_remainder(V x, V y) {
  const V rest = truncated_remainder(x, y);
  return ((rest != 0) & ((y < 0) ^ (rest < 0))) ? rest + y : rest;
}

template <class V>
ALWAYS_INLINE V floor_quotient(V x, V y) {
  const V rest = truncated_remainder(x, y), toward_zero = (x - rest) / y;
  const V quotient = ((rest != 0) & ((y < 0) ^ (rest < 0))) ? toward_zero - 1 : toward_zero;
  const V below = rounded_down(quotient), whole = quotient - below > 0.5f ? below + 1 : below;
  return y == 0 ? x / y : quotient == 0 ? with_sign_of(V{}, x / y) : whole;
}

}  // namespace
}  // namespace recexport
