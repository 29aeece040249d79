// The functions of float32 that plans name, on vectors. A boolean is 0 or 1.
#pragma once

#include <string>

#include "array_functions.h"
#include "elementary.h"

namespace recexport {
namespace {

ALWAYS_INLINE Floats truth(Ints mask) { return Floats(mask & Ints(splat(1.f))); }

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
  BINARY("add", x + y)
  BINARY("sub", x - y)
  BINARY("mul", x * y)
  BINARY("div", x / y)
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

  // The rarer ones go lane by lane.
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

}  // namespace
}  // namespace recexport
