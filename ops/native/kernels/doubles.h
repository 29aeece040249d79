// Functions of a vector of float64, to a few units in the last place.
#pragma once

#include "elementary.h"

namespace recexport {
namespace {

// Adding it rounds to an integer, which is then in the lowest bits.
constexpr double kWhole = 0x1.8p52;
constexpr double kLog2OfE = 0x1.71547652b82fep0, kLog2High = 0x1.62e42feep-1, kLog2Low = 0x1.a39ef35793c76p-33;

ALWAYS_INLINE Doubles all_of(double value) { return value - Doubles{}; }
ALWAYS_INLINE Doubles magnitude(Doubles x) { return Doubles(Longs(x) & INT64_MAX); }
ALWAYS_INLINE Doubles with_sign_of(Doubles x, Doubles sign) { return Doubles(Longs(x) | (Longs(sign) & INT64_MIN)); }
ALWAYS_INLINE Doubles square_root(Doubles x) {
  for (int lane = 0; lane < kPairs; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

// `function` of vectors of float32, computed in float64.
template <class Function, class... Vectors>
ALWAYS_INLINE Floats in_float64(Function function, Vectors... operands) {
  typedef double Both __attribute__((vector_size(kLanes * 8)));
  union Wide {
    Both both;
    Doubles halves[2];
  } result;
  const auto apply = [&](const auto&... wide) __attribute__((always_inline)) {
    result.halves[0] = function(wide.halves[0]...), result.halves[1] = function(wide.halves[1]...);
  };
  apply(Wide{__builtin_convertvector(operands, Both)}...);
  return __builtin_convertvector(result.both, Floats);
}

constexpr double factorial(int n) { return n ? n * factorial(n - 1) : 1; }

// The sum of x^k / (First + k * Step)!, up to 1 / Last!.
template <int First, int Step, int Last>
ALWAYS_INLINE Doubles taylor(Doubles x) {
  constexpr double coefficient = 1 / factorial(First);
  if constexpr (First >= Last) return all_of(coefficient);
  else return coefficient + x * taylor<First + Step, Step, Last>(x);
}

// The sum of 2 z^k / (First + 2 k), up to 2 / Last.
template <int First, int Last>
ALWAYS_INLINE Doubles odd_reciprocals(Doubles z) {
  if constexpr (First >= Last) return all_of(2. / First);
  else return 2. / First + z * odd_reciprocals<First + 2, Last>(z);
}

ALWAYS_INLINE Doubles two_to_the(Doubles whole) { return Doubles(Pairs(whole + (kWhole + 1023)) << 52); }

// e^x = 2^n * (1 + rest), with 2^n in two factors, so that neither leaves the range of exponents.
struct Exponential {
  Doubles rest, first, second;

  ALWAYS_INLINE explicit Exponential(Doubles x) {
    const Longs vanishes = x < -746.;  // arithmetic that underflows is slow
    x = vanishes ? Doubles{} : x > 710. ? all_of(710) : x;
    const Doubles n = (x * kLog2OfE + kWhole) - kWhole, r = (x - n * kLog2High) - n * kLog2Low;
    const Doubles half = (n * 0.5 + kWhole) - kWhole, z = r * r;
    rest = r + z * (taylor<2, 2, 12>(z) + r * taylor<3, 2, 13>(z));
    first = two_to_the(half), second = vanishes ? Doubles{} : two_to_the(n - half);
  }
};

ALWAYS_INLINE Doubles exponential(Doubles x) {
  const Exponential parts(x);
  return (1. + parts.rest) * parts.first * parts.second;
}

// As for float32.
ALWAYS_INLINE Doubles logarithm(Doubles x) {
  constexpr std::uint64_t kRootOfAHalf = 0x3fe6a09e667f3bcd, kFraction = (1ull << 52) - 1;
  const Longs is_tiny = x < 0x1p-1022;
  const Pairs bits = Pairs(is_tiny ? x * 0x1p54 : x) + (Pairs(all_of(1)) - kRootOfAHalf);
  const Doubles n = Doubles(bits >> 52 | Pairs(all_of(kWhole))) - (is_tiny ? all_of(kWhole + 1077) : kWhole + 1023);
  const Doubles f = Doubles((bits & kFraction) + kRootOfAHalf) - 1., s = f / (2. + f), z = s * s, half = 0.5 * f * f;
  const Doubles result = n * kLog2High + (f - (half - (s * (half + z * odd_reciprocals<3, 21>(z)) + n * kLog2Low)));
  return ((x > 0.) & (x < double(INFINITY))) ? result : x == 0. ? all_of(-INFINITY) : x < 0. ? all_of(NAN) : x;
}

ALWAYS_INLINE Doubles hyperbolic_tangent(Doubles x) {
  const Exponential parts(magnitude(x) > 20. ? all_of(40) : 2. * magnitude(x));
  const Doubles scale = parts.first * parts.second, less_one = parts.rest * scale + (scale - 1.);
  return with_sign_of(less_one / (less_one + 2.), x);
}

// sin(x + Quarters * pi / 2). The first two parts of pi / 2 have 33 bits, so their products with n are exact.
template <int Quarters>
ALWAYS_INLINE Doubles sine(Doubles x) {
  const Doubles shifted = x * 0x1.45f306dc9c883p-1 + kWhole, n = shifted - kWhole;
  const Doubles r = ((x - n * 0x1.921fb544p0) - n * 0x1.0b4611a6p-34) - n * 0x1.3198a2e037073p-69, z = -r * r;
  const Pairs quarters = Pairs(shifted) + Quarters;
  const Doubles chosen = Longs(quarters << 63) < 0 ? taylor<0, 2, 16>(z) : r * taylor<1, 2, 17>(z);
  Doubles result = Doubles(Pairs(chosen) ^ (quarters >> 1 << 63));
  if (!any_of(Ints(magnitude(x) > 0x1p20))) return result;
  for (int lane = 0; lane < kPairs; ++lane) {
    if (std::abs(x[lane]) > 0x1p20) result[lane] = Quarters ? std::cos(x[lane]) : std::sin(x[lane]);
  }
  return result;
}

// exp(-|x|) I(N, x), for N of 0 or 1, by its power series, or beyond 30 by its asymptotic expansion.
template <int N>
Doubles scaled_bessel_i(Doubles x) {
  const Doubles size = magnitude(x), near = size > 30. ? Doubles{} : size;
  Doubles term = N ? near / 2 : all_of(1), total = term;
  for (int k = 1; any_of(Ints(term > total * 0x1p-52)); ++k) total += term *= near * near * (0.25 / (k * (k + N)));
  total *= exponential(-near);
  if (any_of(Ints(size > 30.))) {
    Doubles far = term = all_of(1);
    for (int k = 1; k < 20; ++k) far += term *= ((2. * k - 1) * (2 * k - 1) - 4 * N) / (8. * k * size);
    total = size > 30. ? far * 0.3989422804014327 / square_root(size) : total;  // 1 / sqrt(2 pi)
  }
  return N ? with_sign_of(total, x) : total;
}

}  // namespace
}  // namespace recexport
