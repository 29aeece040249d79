// The functions of floats that plans name, on vectors. A boolean is 0 or 1.
#pragma once

#include <string>

#include "array_functions.h"
#include "transcendental.h"

namespace recexport {
namespace {

ALWAYS_INLINE Floats truth(Ints mask) { return Floats(mask & Ints(splat(1.f))); }

// The functions that are long, or rare. Each is called through a pointer, so that they all share one copy of the loops.
inline auto called_unary(const std::string& name) -> Floats (*)(Floats) {
#define UNARY(NAME, VALUE) \
  if (name == NAME) return [](Floats x) { return VALUE; };
  UNARY("log1p", logarithm_of_one_plus(x))
  UNARY("expm1", exponential_minus_one(x))
  UNARY("log2", logarithm_to_a_base(x, 1.44269504f, 1, 0))
  UNARY("log10", logarithm_to_a_base(x, 0.434294482f, 0.30102539f, 4.60503898e-6f))
  UNARY("exp2", power_of_two(x))
  UNARY("erfc", complementary_error(x))
  UNARY("erfinv", inverse_error(x))
  UNARY("ndtri", inverse_normal_distribution(x))
  UNARY("i0e", in_float64(scaled_bessel_i<0>, x))
  UNARY("i1e", in_float64(scaled_bessel_i<1>, x))
  UNARY("tan", sine<0>(x) / sine<1>(x))
  UNARY("asin", angle_of(x, other_leg(x)))
  UNARY("acos", angle_of(other_leg(x), x))
  UNARY("atan", angle_of(x, splat(1.f)))
  UNARY("sinh", hyperbolic_sine(x))
  UNARY("cosh", mean_of_exponentials(x, 1))
  UNARY("asinh", inverse_hyperbolic_sine(x))
  UNARY("acosh", inverse_hyperbolic_cosine(x))
  UNARY("atanh", inverse_hyperbolic_tangent(x))
  UNARY("mantissa", Split(x).mantissa)
  UNARY("exponent", Split(x).exponent)
#undef UNARY
  return nullptr;
}

inline auto called_binary(const std::string& name) -> Floats (*)(Floats, Floats) {
#define BINARY(NAME, VALUE) \
  if (name == NAME) return [](Floats x, Floats y) { return VALUE; };
  BINARY("pow", power(x, y))
  BINARY("atan2", angle_of(x, y))
  BINARY("hypot", hypotenuse(x, y))
  BINARY("nextafter", next_after(x, y))
  BINARY("fmod", truncated_remainder(x, y))
  BINARY("remainder", floor_remainder(x, y))
  BINARY("floor_div", floor_quotient(x, y))
#undef BINARY
  return nullptr;
}

// Calls `use(arity, function)`, with the arity as a type. Returns whether there is a function of this name.
template <class Use>
bool with_function(const std::string& name, Use use) {
  using V = Floats;
#define FUNCTION(NAME, ARITY, PARAMETERS, VALUE) \
  if (name == NAME) return use(std::integral_constant<std::size_t, ARITY>{}, [] PARAMETERS { return VALUE; }), true;
#define UNARY(NAME, VALUE) FUNCTION(NAME, 1, (V x), VALUE)
#define BINARY(NAME, VALUE) FUNCTION(NAME, 2, (V x, V y), VALUE)
  UNARY("copy", x)
  UNARY("neg", -x)
  UNARY("abs", magnitude(x))
  UNARY("relu", relu(x))
  UNARY("exp", exponential(x))
  UNARY("log", logarithm(x))
  UNARY("sqrt", square_root(x))
  UNARY("sin", sine<0>(x))
  UNARY("cos", sine<1>(x))
  UNARY("sigmoid", sigmoid(x))
  UNARY("silu", x / (1.f + bounded_exponential(-x)))
  UNARY("tanh", hyperbolic_tangent(x))
  UNARY("erf", error_function(x))
  UNARY("gelu", x * normal_distribution(x))
  UNARY("gelu_tanh", x / (1.f + bounded_exponential(x * (-1.59576912f - 0.0713548163f * x * x))))
  UNARY("round", rounded(x))
  UNARY("floor", rounded_down(x))
  UNARY("ceil", -rounded_down(-x))
  UNARY("trunc", truncated(x))
  BINARY("add", x + y)
  BINARY("sub", x - y)
  BINARY("mul", x * y)
  BINARY("div", x / y)
  BINARY("trunc_div", truncated(x / y))
  BINARY("copysign", with_sign_of(magnitude(x), y))
  BINARY("maximum", maximum(x, y))
  BINARY("minimum", minimum(x, y))
  BINARY("prelu", select(x > 0.f, x, x * y))
  BINARY("eq", truth(x == y))
  BINARY("ne", truth(x != y))
  BINARY("lt", truth(x < y))
  BINARY("le", truth(x <= y))
  BINARY("gt", truth(x > y))
  BINARY("ge", truth(x >= y))
  FUNCTION("where", 3, (V x, V y, V z), select(x != 0.f, y, z))
  FUNCTION("muladd", 3, (V x, V y, V z), x * y + z)
#undef BINARY
#undef UNARY
#undef FUNCTION

  if (const auto function = called_unary(name)) return use(std::integral_constant<std::size_t, 1>{}, function), true;
  if (const auto function = called_binary(name)) return use(std::integral_constant<std::size_t, 2>{}, function), true;

  // The special functions go lane by lane.
  const ArrayFunction rare = array_function(name, RECEXPORT_FLOAT32);
  const auto by_lane = [apply = rare.apply](auto... vectors) {
    const void* const operands[] = {&vectors...};
    V out;
    apply(&out, operands, kLanes);
    return out;
  };
  if (rare.arity == 1) use(std::integral_constant<std::size_t, 1>{}, by_lane);
  if (rare.arity == 2) use(std::integral_constant<std::size_t, 2>{}, by_lane);
  return rare.apply;
}

// The same for those functions of float64 that have a form on vectors, and that Operation does not share with integers.
template <class Use>
void with_function_of_doubles(const std::string& name, Use use) {
  using V = Doubles;
#define FUNCTION(NAME, ARITY, PARAMETERS, VALUE) \
  if (name == NAME) use(std::integral_constant<std::size_t, ARITY>{}, [] PARAMETERS { return VALUE; });
#define UNARY(NAME, VALUE) FUNCTION(NAME, 1, (V x), VALUE)
#define BINARY(NAME, VALUE) FUNCTION(NAME, 2, (V x, V y), VALUE)
  UNARY("abs", magnitude(x))
  UNARY("relu", x < 0 ? V{} : x)
  UNARY("exp", exponential(x))
  UNARY("log", logarithm(x))
  UNARY("sqrt", square_root(x))
  UNARY("sin", sine<0>(x))
  UNARY("cos", sine<1>(x))
  UNARY("sigmoid", 1 / (1 + exponential(-x)))
  UNARY("silu", x / (1 + exponential(-x)))
  UNARY("tanh", hyperbolic_tangent(x))
  UNARY("i0e", scaled_bessel_i<0>(x))
  UNARY("i1e", scaled_bessel_i<1>(x))
  UNARY("round", rounded(x))
  UNARY("floor", rounded_down(x))
  UNARY("ceil", -rounded_down(-x))
  UNARY("trunc", truncated(x))
  BINARY("div", x / y)
  BINARY("trunc_div", truncated(x / y))
  BINARY("fmod", truncated_remainder(x, y))
  BINARY("remainder", floor_remainder(x, y))
  BINARY("floor_div", floor_quotient(x, y))
  BINARY("copysign", with_sign_of(magnitude(x), y))
  BINARY("prelu", x > 0 ? x : x * y)
  FUNCTION("where", 3, (V x, V y, V z), x != 0 ? y : z)
#undef BINARY
#undef UNARY
#undef FUNCTION
}

}  // namespace
}  // namespace recexport
