// The rarer functions of a vector of float32, to a few units in the last place. Their coefficients are least-squares
// fits of the relative error, unless they are Taylor's or a source is named.
#pragma once

#include "rounding.h"
#include "special.h"

namespace recexport {
namespace {

constexpr float kLog2 = 0.693147181f, kHalfPi = 1.57079633f;

// x = mantissa * 2^exponent, as in frexp.
struct Split {
  Floats mantissa, exponent;

  ALWAYS_INLINE explicit Split(Floats x) {
    const Ints is_tiny = magnitude(x) < 0x1p-126f, is_plain = (x != 0.f) & (magnitude(x) < INFINITY);
    const Ints bits = Ints(select(is_tiny, x * 0x1p24f, x));
    mantissa = select(is_plain, Floats((bits & ~0x7f800000) | 0x3f000000), x);
    exponent = to_floats(((bits >> 23 & 255) - 126 - (is_tiny & 24)) & is_plain);
  }
};

// The logarithm to the base in which that of e is `of_e`, and that of 2 is `high + low`. The exponent's part is exact,
// so a power of the base gives a whole number, on which a model's buckets may rely.
ALWAYS_INLINE Floats logarithm_to_a_base(Floats x, float of_e, float high, float low) {
  const Logarithm parts(x);
  return parts.where_finite(parts.n * high + (parts.n * low + of_e * parts.of_fraction(Floats{})));
}

// The second term makes up for the rounding of 1 + x.
ALWAYS_INLINE Floats logarithm_of_one_plus(Floats x) {
  const Floats sum = 1.f + x, lost = select((sum > 0.f) & (sum < 0x1p24f), (x - (sum - 1.f)) / sum, Floats{});
  return select(sum == 1.f, x, logarithm(sum) + lost);
}

ALWAYS_INLINE Floats exponential_minus_one(Floats x) {
  const Floats series =
      x * polynomial(x, 1.f, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f, 1 / 40320.f);
  return select(magnitude(x) < 0.5f, series, exponential(x) - 1.f);
}

ALWAYS_INLINE Floats power_of_two(Floats x) {
  const Ints vanishes = x < -151.f;  // arithmetic that underflows is slow
  x = select(vanishes, Floats{}, smaller(splat(129.f), x));
  const Floats shifted = x + 12582912.f, r = x - (shifted - 12582912.f);
  const Floats series =
      polynomial(r, 1.f, 0.693147182f, 0.240226462f, 0.0555032901f, 0.00961851981f, 0.00133998599f, 0.000153375775f);
  const Words whole = Words(shifted) + 254, half = whole >> 1;
  return select(vanishes, Floats{}, series * Floats(half << 23) * Floats((whole - half) << 23));
}

// 2^(y log2 |x|), to about 33 bits, so that a power which float32 holds is exact.
ALWAYS_INLINE Floats power(Floats x, Floats y) {
  const auto raised = [](Doubles n, Doubles f, Doubles by) __attribute__((always_inline)) {
    const Doubles s = f / (2. + f), exact = by * (n + s * kLog2OfE * odd_reciprocals<1, 13>(s * s));
    const Doubles bounded = magnitude(exact) > 200. ? with_sign_of(all_of(200), exact) : exact;
    const Doubles whole = (bounded + kWhole) - kWhole;
    return taylor<0, 1, 9>((bounded - whole) * (1 / kLog2OfE)) * two_to_the(whole);
  };
  const Logarithm parts(magnitude(x));
  const Floats size = in_float64(raised, parts.where_finite(parts.n), parts.f, y);
  const Ints is_whole = rounded(y) == y, is_odd = is_whole & (rounded(0.5f * y) != 0.5f * y);
  return except_at((size != size) | ((x < 0.f) & ~is_whole), with_sign_of(size, Floats(Ints(x) & is_odd)), powf, x, y);
}

ALWAYS_INLINE Floats hypotenuse(Floats x, Floats y) {
  const Floats found = in_float64([](Doubles a, Doubles b) { return square_root(a * a + b * b); }, x, y);
  return select((magnitude(x) == INFINITY) | (magnitude(y) == INFINITY), splat(INFINITY), found);
}

// atan2: the angle in the first octant, and then its reflections.
ALWAYS_INLINE Floats angle_of(Floats y, Floats x) {
  const Floats a = magnitude(x), b = magnitude(y);
  const Ints is_steep = b > a;
  // Two zeros and two infinities have an angle, but no ratio.
  const Floats t = select(a == b, select(a == 0.f, a, splat(1.f)), select(is_steep, a, b) / select(is_steep, b, a));
  const Floats z = t * t,
               higher = polynomial(z, -0.333332777f, 0.199981138f, -0.142603949f, 0.109342352f, -0.0835506842f,
                                   0.0571784563f, -0.0304383114f, 0.0105330823f, -0.00171113748f);
  const Floats least = t + t * z * higher, acute = select(is_steep, kHalfPi - least, least);
  return with_sign_of(select(Ints(x), 2 * kHalfPi - acute, acute), y);
}

ALWAYS_INLINE Floats other_leg(Floats x) { return square_root((1.f - x) * (1.f + x)); }

// (e^|x| + sign * e^-|x|) / 2, by way of e^(|x| / 2), since e^|x| overflows before the result does.
ALWAYS_INLINE Floats mean_of_exponentials(Floats x, float sign) {
  const Floats root = exponential(0.5f * magnitude(x)), half = 0.5f * root * root;
  return half + sign * 0.25f / half;
}

ALWAYS_INLINE Floats hyperbolic_sine(Floats x) {
  const Floats series = x * polynomial(x * x, 1.f, 1 / 6.f, 1 / 120.f, 1 / 5040.f, 1 / 362880.f, 1 / 39916800.f);
  return select(magnitude(x) < 1.f, series, with_sign_of(mean_of_exponentials(x, -1), x));
}

// asinh or acosh: log(1 + excess), or log(2 x) where the squares in that excess could overflow.
ALWAYS_INLINE Floats hyperbolic_area(Floats x, Floats excess) {
  const Ints is_large = x > 0x1p30f;
  return logarithm_of_one_plus(select(is_large, x, excess)) + select(is_large, splat(kLog2), Floats{});
}

ALWAYS_INLINE Floats inverse_hyperbolic_sine(Floats x) {
  const Floats size = magnitude(x);
  return with_sign_of(hyperbolic_area(size, size + x * x / (1.f + square_root(1.f + x * x))), x);
}

ALWAYS_INLINE Floats inverse_hyperbolic_cosine(Floats x) {
  return select(x < 1.f, splat(NAN), hyperbolic_area(x, (x - 1.f) + square_root((x - 1.f) * (x + 1.f))));
}

ALWAYS_INLINE Floats inverse_hyperbolic_tangent(Floats x) {
  return with_sign_of(0.5f * logarithm_of_one_plus(2.f * magnitude(x) / (1.f - magnitude(x))), x);
}

// erfc. A rounded x^2 would spoil e^(-x^2), so that is of x's upper bits, whose square is exact, times a correction.
ALWAYS_INLINE Floats complementary_error(Floats x) {
  const Floats size = smaller(splat(10.25f), magnitude(x)), upper = Floats(Ints(size) & ~0xfff);
  const Floats t = 2.f / (2.f + size), excess = (upper - size) * (upper + size);
  const Floats scaled =
      t * polynomial(2.f * t - 1.f, 0.510791361f, 0.343580484f, 0.139735833f, 0.0182177704f, -0.0107521052f,
                     -0.00321663287f, 0.00152350101f, 0.000360949227f, -0.000266418007f, 2.52569298e-05f);
  const Floats tail = scaled * polynomial(excess, 1.f, 1.f, 1 / 2.f, 1 / 6.f, 1 / 24.f) * exponential(-upper * upper);
  return select(x == 0.f, splat(1.f), select(x < 0.f, 2.f - tail, tail));
}

// erfinv(x) / x for w = -log(1 - x^2) of up to 16, by Giles's approximation.
ALWAYS_INLINE Floats inverse_error_ratio(Floats w) {
  const Floats middle = polynomial(w - 2.5f, 1.50140941f, 0.246640727f, -0.00417768164f, -0.00125372503f,
                                   0.00021858087f, -4.39150654e-06f, -3.5233877e-06f, 3.43273939e-07f, 2.81022636e-08f);
  if (!any_of(w >= 5.f)) return middle;
  const Floats tail = polynomial(square_root(w) - 3.f, 2.83297682f, 1.00167406f, 0.00943887047f, -0.0076224613f,
                                 0.00573950773f, -0.00367342844f, 0.00134934322f, 0.000100950558f, -0.000200214257f);
  return select(w < 5.f, middle, select(w == INFINITY, w, tail));
}

ALWAYS_INLINE Floats inverse_error(Floats x) { return x * inverse_error_ratio(-logarithm((1.f - x) * (1.f + x))); }

// ndtri.
ALWAYS_INLINE Floats inverse_normal_distribution(Floats p) {
  const Floats w = -logarithm(4.f * p * (1.f - p)), found = 2.82842712f * (p - 0.5f) * inverse_error_ratio(w);
  return except_at(w > 15.f, found, special::ndtri, p);
}

// Neighbouring floats of one sign have neighbouring bits.
ALWAYS_INLINE Floats next_after(Floats x, Floats y) {
  const Floats next = Floats(Words(x) + Words(((x < y) ^ (x > 0.f)) | 1));
  const Floats moved = select(x == 0.f, with_sign_of(splat(0x1p-149f), y), next);
  return select((x != x) | (y != y), splat(NAN), select(x == y, y, moved));
}

}  // namespace
}  // namespace recexport
