#include "array_functions.h"

#include <numeric>
#include <utility>

#include "special.h"

namespace recexport {
namespace {

template <class T, class Function, std::size_t... N>
void each_element(void* out, const void* const* operands, int64_t count, Function function, std::index_sequence<N...>) {
  const T* const from[] = {static_cast<const T*>(operands[N])...};
  for (int64_t at = 0; at < count; ++at) static_cast<T*>(out)[at] = T(function(from[N][at]...));
}

// Each of these returns the function of elements of type T, if it has the `name` that is sought.
#define FUNCTION(NAME, ARITY, PARAMETERS, VALUE)                                                             \
  if (name == NAME) {                                                                                        \
    return {ARITY, [](void* out, const void* const* operands, int64_t count) {                               \
              each_element<T>(                                                                               \
                  out, operands, count, [] PARAMETERS { return VALUE; }, std::make_index_sequence<ARITY>{}); \
            }};                                                                                              \
  }
#define UNARY(NAME, VALUE) FUNCTION(NAME, 1, (T x), VALUE)
#define BINARY(NAME, VALUE) FUNCTION(NAME, 2, (T x, T y), VALUE)
#define STANDARD(NAME) UNARY(#NAME, std::NAME(x))

template <class T>
ArrayFunction ordering(std::string_view name) {
  BINARY("maximum", x > y || x != x ? x : y)
  BINARY("minimum", x < y || x != x ? x : y)
  BINARY("lt", x < y)
  BINARY("le", x <= y)
  BINARY("gt", x > y)
  BINARY("ge", x >= y)
  return {};
}

// These two round as Python does.
template <class T>
T float_remainder(T x, T y) {
  const T rest = std::fmod(x, y);
  return rest != 0 && (y < 0) != (rest < 0) ? rest + y : rest;
}

template <class T>
T floor_quotient(T x, T y) {
  if (y == 0) return x / y;
  const T rest = std::fmod(x, y), quotient = (x - rest) / y - (rest != 0 && (y < 0) != (rest < 0));
  return quotient == 0 ? std::copysign(T(0), x / y) : std::floor(quotient) + (quotient - std::floor(quotient) > 0.5f);
}

// To the nearest even integer, in a form that vectorizes on any CPU: the sum has no bits left for a fraction.
template <class T>
T rounded(T x) {
  constexpr T kWhole = 1 / std::numeric_limits<T>::epsilon();
  return std::abs(x) < kWhole ? std::copysign((std::abs(x) + kWhole) - kWhole, x) : x;
}

template <class T>
T rounded_down(T x) {
  return rounded(x) > x ? rounded(x) - 1 : rounded(x);
}

// The mantissa and the exponent.
template <class T>
std::pair<T, int> split_float(T x) {
  int exponent = 0;
  const T mantissa = std::isfinite(x) ? std::frexp(x, &exponent) : x;
  return {mantissa, exponent};
}

template <class T>
ArrayFunction of_any_float(std::string_view name) {
  using namespace special;
  STANDARD(log1p)
  STANDARD(expm1)
  STANDARD(log2)
  STANDARD(log10)
  STANDARD(exp2)
  STANDARD(erfc)
  STANDARD(tan)
  STANDARD(asin)
  STANDARD(acos)
  STANDARD(atan)
  STANDARD(sinh)
  STANDARD(cosh)
  STANDARD(asinh)
  STANDARD(acosh)
  STANDARD(atanh)
  UNARY("round", rounded(x))
  UNARY("floor", rounded_down(x))
  UNARY("ceil", -rounded_down(-x))
  UNARY("trunc", std::copysign(rounded_down(std::abs(x)), x))
  UNARY("mantissa", split_float(x).first)
  UNARY("exponent", split_float(x).second)
  BINARY("pow", std::pow(x, y))
  BINARY("atan2", std::atan2(x, y))
  BINARY("hypot", std::hypot(x, y))
  BINARY("copysign", std::copysign(x, y))
  BINARY("nextafter", std::nextafter(x, y))
  BINARY("fmod", std::fmod(x, y))
  BINARY("remainder", float_remainder(x, y))
  BINARY("floor_div", floor_quotient(x, y))
  BINARY("trunc_div", std::trunc(x / y))
  UNARY("lgamma", log_gamma(x))
  BINARY("polygamma", polygamma(x, y))
  BINARY("zeta", zeta(x, y))
  BINARY("gammainc", incomplete_gamma(x, y, true))
  BINARY("gammaincc", incomplete_gamma(x, y, false))
  UNARY("erfinv", erfinv(x))
  UNARY("erfcx", erfcx(x))
  UNARY("ndtri", ndtri(x))
  UNARY("log_ndtr", log_ndtr(x))
  UNARY("bessel_j0", j0(x) + (x - x))  // which makes it NaN at infinity, as in torch
  UNARY("bessel_j1", j1(x) + (x - x))
  UNARY("bessel_y0", y0(x) + (x - x))
  UNARY("bessel_y1", y1(x) + (x - x))
  UNARY("i0e", scaled_bessel_i(0, x))
  UNARY("i1e", scaled_bessel_i(1, x))
  UNARY("scaled_modified_bessel_k0", scaled_bessel_k(0, x))
  UNARY("scaled_modified_bessel_k1", scaled_bessel_k(1, x))
  return {};
}

ArrayFunction of_float64(std::string_view name) {
  using T = double;
  STANDARD(abs)
  STANDARD(exp)
  STANDARD(log)
  STANDARD(sqrt)
  STANDARD(sin)
  STANDARD(cos)
  STANDARD(tanh)
  STANDARD(erf)
  UNARY("relu", x < 0 ? 0 : x)
  UNARY("sigmoid", 1 / (1 + std::exp(-x)))
  UNARY("silu", x / (1 + std::exp(-x)))
  UNARY("gelu", x * 0.5 * std::erfc(-x / special::kSqrt2))
  UNARY("gelu_tanh", x * 0.5 * (1 + std::tanh(std::sqrt(2 / special::kPi) * (x + 0.044715 * x * x * x))))
  BINARY("add", x + y)
  BINARY("sub", x - y)
  BINARY("mul", x * y)
  BINARY("div", x / y)
  BINARY("prelu", x > 0 ? x : x * y)
  BINARY("eq", x == y)
  BINARY("ne", x != y)
  FUNCTION("where", 3, (T x, T y, T z), x != 0 ? y : z)
  FUNCTION("muladd", 3, (T x, T y, T z), x * y + z)
  const ArrayFunction found = ordering<T>(name);
  return found.apply ? found : of_any_float<T>(name);
}

std::uint64_t wrapping_power(std::uint64_t base, std::uint64_t exponent) {
  std::uint64_t result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}

std::uint64_t magnitude(int64_t x) { return x < 0 ? -std::uint64_t(x) : x; }
std::uint64_t divisor(std::uint64_t y) { return y ? y : (refuse_division_by_zero(), 1); }

ArrayFunction of_int64(std::string_view name) {
  using T = int64_t;
  BINARY("pow", y < 0 && magnitude(x) != 1 ? 0 : wrapping_power(x, y))
  BINARY("gcd", std::gcd(magnitude(x), magnitude(y)))
  return {};
}

ArrayFunction of_uint64(std::string_view name) {
  using T = std::uint64_t;
  UNARY("abs", x)
  BINARY("shift_right", y < 64 ? x >> y : 0)
  BINARY("floor_div", x / divisor(y))
  BINARY("trunc_div", x / divisor(y))
  BINARY("remainder", x % divisor(y))
  BINARY("fmod", x % divisor(y))
  BINARY("pow", wrapping_power(x, y))
  BINARY("gcd", std::gcd(x, y))
  return ordering<T>(name);
}

}  // namespace

ArrayFunction array_function(std::string_view name, int dtype) {
  switch (dtype) {
    case RECEXPORT_FLOAT32: return of_any_float<float>(name);
    case RECEXPORT_FLOAT64: return of_float64(name);
    case RECEXPORT_INT64: return of_int64(name);
    case RECEXPORT_UINT64: return of_uint64(name);
    default: return {};
  }
}

}  // namespace recexport
