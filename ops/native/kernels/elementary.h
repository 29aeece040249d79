// Elementary functions of a vector, to a few units in the last place. NaN goes through each, as in torch.
#pragma once

#include <cmath>

#include "vector.h"

namespace recexport {
namespace {

ALWAYS_INLINE Floats maximum(Floats a, Floats b) { return select((a > b) | (a != a), a, b); }
ALWAYS_INLINE Floats minimum(Floats a, Floats b) { return select((a < b) | (a != a), a, b); }
// These are one instruction, and give b if either is NaN.
ALWAYS_INLINE Floats larger(Floats a, Floats b) {
#if RECEXPORT_AVX512
  return Floats(_mm512_maskz_max_ps(-1, __m512(a), __m512(b)));
#elif defined(__AVX2__)
  return Floats(_mm256_max_ps(__m256(a), __m256(b)));
#else
  return a > b ? a : b;
#endif
}
ALWAYS_INLINE Floats smaller(Floats a, Floats b) {
#if RECEXPORT_AVX512
  return Floats(_mm512_maskz_min_ps(-1, __m512(a), __m512(b)));
#elif defined(__AVX2__)
  return Floats(_mm256_min_ps(__m256(a), __m256(b)));
#else
  return a < b ? a : b;
#endif
}
ALWAYS_INLINE Floats relu(Floats x) { return larger(Floats{}, x); }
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

// A cheaper exp, for softmax and sigmoid: it is 0 below 2^-126, and infinite from 2^127.5 on.
ALWAYS_INLINE Floats bounded_exponential(Floats x) {
  x = smaller(splat(88.7f), larger(splat(-88.f), x));
  const Floats shifted = x * 1.44269504f + (12582912.f + 127), n = shifted - (12582912.f + 127);
  const Floats r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  return polynomial(r, 1.f, 0.999999701f, 0.499991506f, 0.166676521f, 0.0418978221f, 0.00828929059f) *
         Floats(Words(shifted) << 23);
}

// x = 2^n * (1 + f), and log(1 + f) = 2 atanh(s) with s = f / (2 + f).
struct Logarithm {
  Floats x, n, f;

  ALWAYS_INLINE explicit Logarithm(Floats x) : x(x) {
    const Ints is_tiny = x < 0x1p-126f, bits = Ints(Words(select(is_tiny, x * 0x1p24f, x)) - 0x3f3504f3);
    n = to_floats((bits >> 23) - (is_tiny & 24)), f = Floats((bits & 0x7fffff) + 0x3f3504f3) - 1.f;
  }

  // log(1 + f) + small. The small terms are added first.
  ALWAYS_INLINE Floats of_fraction(Floats small) const {
    const Floats s = f / (2.f + f), z = s * s, half = 0.5f * f * f;
    const Floats rest = z * polynomial(z, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f, 2 / 11.f);
    return f - (half - (s * (half + rest) + small));
  }

  ALWAYS_INLINE Floats where_finite(Floats result) const {
    const Floats otherwise = select(x == 0.f, splat(-INFINITY), select(x < 0.f, splat(NAN), x));
    return select((x > 0.f) & (x < INFINITY), result, otherwise);
  }
};

ALWAYS_INLINE Floats logarithm(Floats x) {
  const Logarithm parts(x);
  return parts.where_finite(parts.n * 0.693145752f + parts.of_fraction(parts.n * 1.42860677e-6f));
}

ALWAYS_INLINE Floats square_root(Floats x) {
#if RECEXPORT_AVX512
  return Floats(_mm512_maskz_sqrt_ps(-1, __m512(x)));
#elif defined(__AVX2__)
  return Floats(_mm256_sqrt_ps(__m256(x)));
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
#endif
}

// sin(x + Quarters * pi / 2), where x = n * pi / 2 + r. The subtraction cancels, so it is done in float64.
template <int Quarters>
ALWAYS_INLINE Floats sine(Floats x) {
  typedef double Doubles __attribute__((vector_size(kLanes * 8)));
  const Floats shifted = x * 0.636619772f + 12582912.f;
  const Doubles n = __builtin_convertvector(shifted - 12582912.f, Doubles), wide = __builtin_convertvector(x, Doubles);
  const Floats r = __builtin_convertvector((wide - n * 0x1.921fb5p0) - n * 0x1.110b4611a6263p-26, Floats), z = r * r;
  const Floats odd = r * polynomial(z, 1.f, -1 / 6.f, 1 / 120.f, -1 / 5040.f, 1 / 362880.f);
  const Floats even = polynomial(z, 1.f, -1 / 2.f, 1 / 24.f, -1 / 720.f, 1 / 40320.f, -1 / 3628800.f);
  const Words quarters = Words(shifted) + Quarters;
  Floats result = Floats(Words(select(Ints(quarters << 31), even, odd)) ^ (quarters >> 1 << 31));
  // From here on, float32 gives n too roughly.
  for (unsigned rest = bits_of(magnitude(x) > 0x1p18f); rest; rest &= rest - 1) {
    const int lane = __builtin_ctz(rest);
    result[lane] = Quarters ? std::cos(x[lane]) : std::sin(x[lane]);
  }
  return result;
}

ALWAYS_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + bounded_exponential(-x)); }

ALWAYS_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats size = magnitude(x);
  const Floats series = size * polynomial(x * x, 1.f, -1 / 3.f, 2 / 15.f, -17 / 315.f, 62 / 2835.f, -1382 / 155925.f);
  return with_sign_of(select(size < 0.35f, series, 1.f - 2.f / (bounded_exponential(2.f * size) + 1.f)), x);
}

// erfc of a magnitude, to 1.5e-7: Abramowitz and Stegun, 7.1.26.
ALWAYS_INLINE Floats error_tail(Floats size) {
  const Floats t = 1.f / (1.f + 0.3275911f * size);
  return t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f) *
         bounded_exponential(-size * size);
}

// erf, by its Taylor series near 0, where 1 - erfc would cancel.
ALWAYS_INLINE Floats error_function(Floats x) {
  const Floats size = magnitude(x);
  const Floats series =
      1.12837917f * size * polynomial(x * x, 1.f, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f, -1 / 1320.f);
  return with_sign_of(select(size < 0.5f, series, 1.f - error_tail(size)), x);
}

ALWAYS_INLINE Floats normal_distribution(Floats x) {
  const Floats tail = 0.5f * error_tail(magnitude(x) * 0.70710678f);
  return select(Ints(x), tail, 1.f - tail);
}

}  // namespace
}  // namespace recexport
