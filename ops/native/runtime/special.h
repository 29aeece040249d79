// The special functions that the C library lacks, in float64. At poles and outside their domains they give what
// torch gives. Each loop ends after a bounded number of steps, whatever its argument.
#pragma once

#include <math.h>

#include <array>
#include <cmath>
#include <limits>

namespace recexport::special {

constexpr double kPi = 3.14159265358979323846, kSqrt2 = 1.41421356237309504880;
constexpr double kEpsilon = std::numeric_limits<double>::epsilon();
// The Bernoulli numbers B2, B4, and so on.
constexpr double kBernoulli[] = {1. / 6,       -1. / 30, 1. / 42,      -1. / 30,     5. / 66,
                                 -691. / 2730, 7. / 6,   -3617. / 510, 43867. / 798, -174611. / 330};

// std::lgamma writes to a global, which threads would share.
inline double log_gamma(double x) {
  int sign;
  return lgamma_r(x, &sign);
}

// By reflection and the recurrence, up to where the asymptotic series holds.
inline double digamma(double x) {
  if (x == 0) return std::copysign(INFINITY, -x);
  if (x < 0) return x == std::trunc(x) ? NAN : digamma(1 - x) - kPi / std::tan(kPi * (x - std::trunc(x)));
  double total = 0, over = 1;  // a fraction, which takes one division
  for (; x < 10; x += 1) total = total * x - over, over *= x;
  const double z = 1 / (x * x);
  double series = 0;
  for (int k = std::size(kBernoulli); k > 0; --k) series = (series + kBernoulli[k - 1] / (2 * k)) * z;
  return total / over - series + std::log(x) - 0.5 / x;
}

// The sum of (q + k)^-s over k >= 0, by the Euler-Maclaurin formula.
inline double zeta(double s, double q) {
  if (s == 1) return INFINITY;
  if (s < 1) return NAN;
  if (q <= 0 && q == std::floor(q)) return INFINITY;
  if ((q <= 0 && s != std::floor(s)) || std::isinf(s + q)) return NAN;
  // The terms below zero mirror those of another such sum.
  if (q < 0) return zeta(s, q - std::floor(q)) + std::pow(-1, s) * (zeta(s, std::ceil(q) - q) - zeta(s, 1 - q));
  double total = 0;
  for (int k = 0; k < 16; ++k, q += 1) total += std::pow(q, -s);
  const double last = std::pow(q, -s);
  if (last == 0) return total;
  total += last * (q / (s - 1) + 0.5);
  double term = last * s / (2 * q), order = 2;
  for (double number : kBernoulli) {
    total += number * term;
    term *= (s + order - 1) * (s + order) / ((order + 1) * (order + 2) * q * q), order += 2;
  }
  return total;
}

inline double polygamma(double n, double x) {
  if (n == 0) return digamma(x);
  if (n == 1 && x == INFINITY) return 0;
  if (n == 1 && x < 0.5) return std::pow(kPi / std::sin(kPi * x), 2) - zeta(2, 1 - x);
  return -std::pow(-1, n) * std::tgamma(n + 1) * zeta(n + 1, x);
}

// The regularized incomplete gamma function: the lower one, P, or else the upper one, Q = 1 - P.
inline double incomplete_gamma(double a, double x, bool is_lower) {
  const auto given_lower = [&](double lower) { return is_lower ? lower : 1 - lower; };
  if (!(a >= 0 && x >= 0) || (a == x && (a == 0 || std::isinf(a)))) return NAN;
  if (a == 0 || std::isinf(x)) return given_lower(1);
  if (x == 0 || std::isinf(a)) return given_lower(0);
  if (a > 1e6) {  // the first two terms of Temme's uniform expansion
    const double excess = (x - a) / a;
    const double eta = std::copysign(std::sqrt(2 * (excess - std::log1p(excess))), excess);
    const double term = std::abs(excess) < 1e-3 ? eta / 12 - 1. / 3 : 1 / excess - 1 / eta;
    const double rest = std::exp(-a * eta * eta / 2) / std::sqrt(2 * kPi * a) * term;
    const double sign = is_lower ? -1 : 1;
    return 0.5 * std::erfc(sign * eta * std::sqrt(a / 2)) + sign * rest;
  }
  constexpr int kMostSteps = 20'000;
  const double factor = std::exp(a * std::log(x) - x - log_gamma(a));
  if (x < a + 1) {
    double term = 1, total = 1;
    for (int k = 1; k < kMostSteps && term > total * kEpsilon; ++k) total += term *= x / (a + k);
    return given_lower(factor * total / a);
  }
  // Legendre's continued fraction, by Lentz's method.
  double b = x + 1 - a, c = INFINITY, d = 1 / b, upper = factor * d;
  for (int k = 1; k < kMostSteps && upper != 0; ++k) {
    const double numerator = k * (a - k);
    b += 2, d = 1 / (b + numerator * d), c = b + numerator / c, upper *= c * d;
    if (std::abs(c * d - 1) <= kEpsilon) break;
  }
  return is_lower ? 1 - upper : upper;
}

// exp(x^2) erfc(x). For a large x, whose erfc underflows, it is Laplace's continued fraction.
inline double erfcx(double x) {
  if (x < 8) return std::exp(x * x) * std::erfc(x);
  double tail = x;
  for (int k = 16; k > 0; --k) tail = x + 0.5 * k / tail;
  return 1 / (std::sqrt(kPi) * tail);
}

inline double log_ndtr(double x) {
  const double t = x / kSqrt2;
  return x < -1 ? std::log(erfcx(-t) / 2) - t * t : std::log1p(-std::erfc(t) / 2);
}

// The x >= 0 whose erf is `inside` and whose erfc is `outside`. Both are given, since either may be too small to
// derive from the other. Halley's method refines Winitzki's approximation.
inline double inverse_error_function(double inside, double outside) {
  if (!(outside > 0)) return outside == 0 ? INFINITY : NAN;
  const bool is_near_zero = inside < 0.5;
  const double logarithm = is_near_zero ? std::log1p(-inside * inside) : std::log(outside * (2 - outside));
  const double middle = 2 / (kPi * 0.147) + logarithm / 2;
  double x = inside < 1e-4 ? inside : std::sqrt(std::sqrt(middle * middle - logarithm / 0.147) - middle);
  for (int step = 0; step < 4; ++step) {
    const double error = is_near_zero ? std::erf(x) - inside : outside - std::erfc(x);
    const double change = error / (2 / std::sqrt(kPi) * std::exp(-x * x) + x * error);
    x -= change;
    if (std::abs(change) < 1e-7 * x) break;
  }
  return x;
}

inline double erfinv(double x) { return std::copysign(inverse_error_function(std::abs(x), 1 - std::abs(x)), x); }

inline double ndtri(double p) {
  const double outside = 2 * (p < 0.5 ? p : 1 - p);
  return std::copysign(kSqrt2 * inverse_error_function(1 - outside, outside), p - 0.5);
}

// exp(x) K(n, x), for n of 0 or 1. Up to 2 it is the power series. Beyond, it is the integral over all u of
// exp(-u^2) (1 + u^2 / x)^n / sqrt(2 x + u^2), for which the trapezoid rule converges geometrically.
inline double scaled_bessel_k(int n, double x) {
  if (!(x > 0)) return x == 0 ? INFINITY : NAN;
  double total = 0;
  if (x <= 2) {
    double term = 1, weight = 0.11593151565841245 - std::log(x);  // log 2 - Euler's constant
    for (int k = 1; k < 15; ++k) {
      total += term * (n ? (weight + 0.5 / k) * (1. / k) : weight);
      term *= x * x * (0.25 / (k * k)), weight += 1. / k;
    }
    return std::exp(x) * (n ? 1 / x - x / 2 * total : total);
  }
  constexpr double kStep = 0.3;
  static const auto kWeights = [] {
    std::array<double, 22> found{kStep};
    for (std::size_t k = 1; k < found.size(); ++k) found[k] = 2 * kStep * std::exp(-kStep * kStep * k * k);
    return found;
  }();
  for (int k = 0; k < int(kWeights.size()); ++k) {
    const double ratio = kStep * kStep * k * k / x;
    total += kWeights[k] * (1 + n * ratio) / std::sqrt(2 + ratio);
  }
  return total / std::sqrt(x);
}

}  // namespace recexport::special
