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

// The mantissa and the exponent.
std::pair<double, int> split_float(double x) {
  int exponent = 0;
  const double mantissa = std::isfinite(x) ? std::frexp(x, &exponent) : x;
  return {mantissa, exponent};
}

template <class T>
ArrayFunction special_function(std::string_view name) {
  using namespace special;
  UNARY("lgamma", log_gamma(x))
  BINARY("polygamma", polygamma(x, y))
  BINARY("zeta", zeta(x, y))
  BINARY("gammainc", incomplete_gamma(x, y, true))
  BINARY("gammaincc", incomplete_gamma(x, y, false))
  UNARY("erfcx", erfcx(x))
  UNARY("log_ndtr", log_ndtr(x))
  UNARY("bessel_j0", j0(x) + (x - x))  // which makes it NaN at infinity, as in torch
  UNARY("bessel_j1", j1(x) + (x - x))
  UNARY("bessel_y0", y0(x) + (x - x))
  UNARY("bessel_y1", y1(x) + (x - x))
  UNARY("scaled_modified_bessel_k0", scaled_bessel_k(0, x))
  UNARY("scaled_modified_bessel_k1", scaled_bessel_k(1, x))
  return {};
}

ArrayFunction of_float64(std::string_view name) {
  using T = double;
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
  STANDARD(erf)
  UNARY("erfinv", special::erfinv(x))
  UNARY("ndtri", special::ndtri(x))
  UNARY("mantissa", split_float(x).first)
  UNARY("exponent", split_float(x).second)
  UNARY("gelu", x * 0.5 * std::erfc(-x / special::kSqrt2))
  UNARY("gelu_tanh", x * 0.5 * (1 + std::tanh(std::sqrt(2 / special::kPi) * (x + 0.044715 * x * x * x))))
  BINARY("pow", std::pow(x, y))
  BINARY("atan2", std::atan2(x, y))
  BINARY("hypot", std::hypot(x, y))
  BINARY("nextafter", std::nextafter(x, y))
  FUNCTION("muladd", 3, (T x, T y, T z), x * y + z)
  return special_function<T>(name);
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
  BINARY("maximum", std::max(x, y))
  BINARY("minimum", std::min(x, y))
  BINARY("lt", x < y)
  BINARY("le", x <= y)
  BINARY("gt", x > y)
  BINARY("ge", x >= y)
  return {};
}

}  // namespace

ArrayFunction array_function(std::string_view name, int dtype) {
  switch (dtype) {
    case RECEXPORT_FLOAT32: return special_function<float>(name);
    case RECEXPORT_FLOAT64: return of_float64(name);
    case RECEXPORT_INT64: return of_int64(name);
    case RECEXPORT_UINT64: return of_uint64(name);
    default: return {};
  }
}

}  // namespace recexport
